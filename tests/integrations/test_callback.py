from pathlib import Path

import pytest
import torch
import transformers as hf
from trl import SFTTrainer

from tokguard import GuardedSFTTrainer, GuardError, GuardMixin, TokGuardCallback, check_checkpoint

import kit

SAVING = {"save_strategy": "steps", "save_steps": 1}


def spoiled():
    return kit.set_flags(kit.tokenizer(), "<|im_end|>", rstrip=True)


def strips(folder):
    return hf.AutoTokenizer.from_pretrained(folder).added_tokens_decoder[2].rstrip


def test_given_the_tokenizer_it_repairs_before_the_trainer_tokenizes():
    tok = spoiled()
    callback = TokGuardCallback(tok)
    trainer = SFTTrainer(**kit.sft(tok, kit.dataset(kit.chat_row), callbacks=[callback], **SAVING))
    trainer.train()
    assert kit.finding(callback.report, "token-flags").fixed
    assert not kit.alarms(callback.report)
    assert not strips("run/checkpoint-1")
    assert "unknown-role" in dict(callback.report.skipped)


def test_given_the_tokenizer_it_is_quiet_on_plain_text_after_a_repair():
    tok = spoiled()
    callback = TokGuardCallback(tok)
    SFTTrainer(**kit.sft(tok, kit.dataset(kit.text_row), callbacks=[callback])).train()
    assert not kit.alarms(callback.report)


def test_rows_that_bad_flags_changed_stop_the_run_with_the_one_line_fix():
    trainer = SFTTrainer(**kit.sft(spoiled(), kit.dataset(kit.chat_row), callbacks=[TokGuardCallback()]))
    with pytest.raises(GuardError, match=r"(?s)token-flags.*fix_tokenizer\(tokenizer\)"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_bad_flags_that_changed_no_row_are_kept_out_of_every_save():
    callback = TokGuardCallback()
    trainer = SFTTrainer(**kit.sft(spoiled(), kit.dataset(kit.text_row), callbacks=[callback], **SAVING))
    trainer.train()
    trainer.save_model("final")
    assert kit.finding(callback.report, "token-flags").severity == "warning"
    assert not strips("run/checkpoint-1")
    assert not strips("final")


def test_added_later_and_on_a_resumed_run():
    SFTTrainer(**kit.sft(kit.tokenizer(), kit.dataset(kit.chat_row), **SAVING)).train()
    trainer = SFTTrainer(**kit.sft(kit.tokenizer(), kit.dataset(kit.chat_row), max_steps=2, **SAVING))
    trainer.add_callback(callback := TokGuardCallback())
    trainer.train(resume_from_checkpoint=True)
    assert callback.report.checked == ["all 24 rows"]
    assert [path.parent.name for path in Path("run").glob("*/tokguard.json")] == ["checkpoint-2"]


def test_a_guarded_trainer_resumes_from_its_own_checkpoint_and_tokenizer():
    GuardedSFTTrainer(**kit.sft(spoiled(), kit.dataset(kit.chat_row), **SAVING)).train()
    tok = hf.AutoTokenizer.from_pretrained("run/checkpoint-1")
    trainer = GuardedSFTTrainer(**kit.sft(tok, kit.dataset(kit.chat_row), max_steps=2, **SAVING))
    assert trainer.train(resume_from_checkpoint=True).global_step == 2
    assert not kit.alarms(trainer.guard_report)
    assert not check_checkpoint("run").findings


def test_a_processor_stands_in_for_the_tokenizer():
    tok = spoiled()
    processor = hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), tok)
    callback = TokGuardCallback(processor)
    rows = kit.dataset(lambda i: dict(tok(kit.ask(i) + tok.eos_token))).map(lambda row: {"labels": row["input_ids"]})
    settings, collator = hf.TrainingArguments(**kit.QUICK | SAVING), hf.DataCollatorForSeq2Seq(tok)
    hf.Trainer(kit.model_for(tok), settings, collator, rows, processing_class=processor, callbacks=[callback]).train()
    assert kit.finding(callback.report, "token-flags").fixed
    assert not kit.alarms(callback.report)
    assert not strips("run/checkpoint-1")
    assert Path("run/checkpoint-1/tokguard.json").exists()


def test_a_plain_trainer_with_a_torch_dataset_has_its_labels_judged():
    tok = kit.tokenizer(kit.GPT2, pad_token="<|endoftext|>")

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, i):
            return tok(kit.ask(i) + tok.eos_token)

    collator = hf.DataCollatorForLanguageModeling(tok, mlm=False)
    trainer = hf.Trainer(kit.model_for(tok), hf.TrainingArguments(**kit.QUICK), collator, Rows())
    trainer.add_callback(TokGuardCallback)
    with pytest.raises(GuardError, match="stop-not-trained"):
        trainer.train()


def test_without_any_tokenizer_nothing_is_shown_as_passed(capsys):
    rows, callback = kit.dataset(lambda i: {"input_ids": [5, 6, 2], "labels": [5, 6, 2]}), TokGuardCallback()
    model = kit.model_for(kit.tokenizer())
    hf.Trainer(model, hf.TrainingArguments(**kit.QUICK), train_dataset=rows, callbacks=[callback]).train()
    assert "no tokenizer" in dict(callback.report.skipped)["no-targets"]
    assert "no tokenizer" in dict(callback.report.skipped)["token-flags"]
    assert "no problems" not in capsys.readouterr().err


def test_something_that_is_no_tokenizer_is_refused():
    with pytest.raises(TypeError, match="takes a tokenizer or a processor, not a str"):
        TokGuardCallback(kit.CHAT)


def test_the_mixin_guards_a_subclass_with_arguments_of_its_own():
    class Weighted(SFTTrainer):
        def __init__(self, weight, **options):
            super().__init__(**options)
            self.weight = weight

    class Guarded(GuardMixin, Weighted):
        pass

    assert Guarded(0.5, **kit.sft(kit.tokenizer(), kit.dataset(kit.text_row))).weight == 0.5
    with pytest.raises(GuardError, match="bad-row"):
        Guarded(0.5, **kit.sft(kit.tokenizer(), kit.dataset(kit.text_row, swap={3: {"text": None}})))


def test_a_collator_swapped_in_after_construction_is_judged():
    tok = kit.tokenizer()
    trainer = GuardedSFTTrainer(**kit.sft(tok, kit.dataset(kit.text_row)))
    sound, trainer.data_collator = trainer.data_collator, lambda rows: 1 / 0
    with pytest.raises(GuardError, match="collator-error"):
        trainer.train()
    trainer.data_collator = sound
    assert trainer.train().global_step == 1
    assert trainer.guard_report.ok
