"""The faults that tokguard was made for, each shown on the bare stack and then on a guarded one."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from trl import SFTTrainer

from tokguard import GuardedSFTTrainer, GuardError, check_checkpoint, guarded_map, per_row

import kit


def add_eos(row):
    return {"text": row["text"] + "<|im_end|>"}


def test_a_row_handler_on_batches_is_stopped_and_trains_once_lifted():
    rows = kit.dataset(kit.text_row)
    with pytest.raises(TypeError, match="can only concatenate list"):
        rows.map(add_eos, batched=True)
    with pytest.raises(GuardError, match=r"handler-not-batched.*add_eos"):
        guarded_map(rows, add_eos, batched=True)
    trainer = GuardedSFTTrainer(**kit.sft(kit.tokenizer(), guarded_map(rows, per_row(add_eos), batched=True)))
    assert trainer.train().global_step == 1
    assert not kit.alarms(trainer.guard_report)


def cohere():
    import transformers

    special = ["<PAD>", "<UNK>", "<CLS>", "<SEP>", "<MASK_TOKEN>", "<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>"]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    learner = trainers.BpeTrainer(
        vocab_size=300, special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    backend.train_from_iterator([kit.text_row(i)["text"] for i in range(9)], learner)
    backend.save("tokenizer.json")
    kind = getattr(transformers, "CohereTokenizer", None) or transformers.CohereTokenizerFast
    return kind.from_pretrained(".", pad_token="<PAD>", eos_token="<|END_OF_TURN_TOKEN|>")


def test_an_empty_batch_is_named_before_it_reaches_a_cohere_tokenizer():
    def formatter(row):
        return [text for text in row["text"] if len(text) > 1]

    tok, rows = cohere(), kit.dataset(kit.text_row)
    with pytest.raises(IndexError):
        tok([])
    with pytest.raises((IndexError, AttributeError)):
        SFTTrainer(**kit.sft(tok, rows, formatting_func=formatter))
    with pytest.raises(GuardError) as raised:
        GuardedSFTTrainer(**kit.sft(tok, rows, formatting_func=formatter))
    assert kit.alarms(raised.value.report) & {"empty-batch", "handler-needs-batch"}
    with pytest.raises(GuardError, match=r"error\[empty-batch\]"):
        GuardedSFTTrainer(**kit.sft(tok, rows, formatting_func=lambda row: []))
    trainer = GuardedSFTTrainer(**kit.sft(tok, rows, formatting_func=lambda row: row["text"]))
    assert trainer.train().global_step == 1
    assert not kit.alarms(trainer.guard_report)


def test_strip_flags_reach_neither_the_rows_nor_the_checkpoint():
    def run(kind):
        tok = kit.set_flags(kit.tokenizer(), "<|im_end|>", lstrip=True, rstrip=True)
        trainer = kind(**kit.sft(tok, kit.dataset(kit.chat_row)))
        trainer.train()
        trainer.save_model(kind.__name__)
        saved = Tokenizer.from_file(f"{kind.__name__}/tokenizer.json")
        served = saved.decode(saved.encode("a <|im_end|>\nb").ids, skip_special_tokens=False)
        return trainer, tok.decode(trainer.train_dataset[0]["input_ids"]), served

    _, trained, served = run(SFTTrainer)
    assert "<|im_end|>\n" not in trained + served
    trainer, trained, served = run(GuardedSFTTrainer)
    assert "<|im_end|>\n<|im_start|>" in trained
    assert served == "a <|im_end|>\nb"
    assert kit.finding(trainer.guard_report, "token-flags").fixed
    assert not check_checkpoint("GuardedSFTTrainer").findings
