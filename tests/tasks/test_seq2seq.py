"""An encoder and a decoder, on T5's and RoBERTa's tokenizers."""

import pytest
import transformers as hf

from tokguard import GuardError, check_data, guarded

import kit
from rules.trials import rules_in, verdict

pytestmark = pytest.mark.parametrize("name", [kit.T5, kit.ROBERTA])


def model_for(tok):
    if tok.bos_token is None:
        shape = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=len(tok), **shape))
    shape = {f"{half}_{key}": 1 for half in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    return hf.BartForConditionalGeneration(
        hf.BartConfig(vocab_size=len(tok), d_model=8, max_position_embeddings=64, **shape)
    )


def rows_of(tok, target=kit.reply, source=kit.ask, **options):
    return kit.dataset(lambda i: {**tok(source(i)), "labels": tok(text_target=target(i), **options).input_ids})


def judged(tok, rows, **options):
    model = model_for(tok)
    collator = hf.DataCollatorForSeq2Seq(tok, model, **options)
    try:
        run = guarded(hf.Seq2SeqTrainer)(
            model, hf.Seq2SeqTrainingArguments(**kit.QUICK), collator, rows, processing_class=tok
        )
        run.train()
    except GuardError as stop:
        return stop.report
    return run.guard_report


def test_labels_unlike_the_inputs_and_one_word_answers_are_sound(name):
    tok = kit.tokenizer(name)
    report = judged(tok, rows_of(tok, lambda i: ("yes", "no")[i % 2]))
    assert (rules_in(report), report.complete, report.checked) == ([], True, ["all 24 rows"])


def test_labels_padded_in_advance_are_stopped_until_the_padding_is_masked(name):
    tok = kit.tokenizer(name)
    rows = rows_of(tok, padding="max_length", max_length=16)
    assert rules_in(judged(tok, rows)) == ["padding-trained"]
    masked = rows.map(lambda row: {"labels": [-100 if at == tok.pad_token_id else at for at in row["labels"]]})
    assert rules_in(judged(tok, masked)) == []


def test_a_collator_that_pads_labels_with_the_pad_id_is_named(name):
    tok = kit.tokenizer(name)
    rows = rows_of(tok, lambda i: "and so on " * (1 + i % 9))
    assert rules_in(judged(tok, rows, label_pad_token_id=tok.pad_token_id)) == ["padding-trained"]


def test_labels_without_an_eos_are_stopped(name):
    tok = kit.tokenizer(name)
    report = judged(tok, rows_of(tok, add_special_tokens=False))
    assert (rules_in(report), verdict(report, "stop-not-trained")[0]) == (["stop-not-trained"], "error")


def test_text_that_becomes_unk_is_named_in_sources_and_targets(name):
    tok = kit.tokenizer(name)
    rows = rows_of(tok, lambda i: "{x}" if i == 4 else kit.reply(i), lambda i: "a < b" if i == 9 else kit.ask(i))
    report = judged(tok, rows)
    assert [found.rows for found in report.findings] == ([(4, 9)] if name == kit.T5 else [])


def test_only_a_table_of_positions_limits_a_source(name):
    tok = kit.tokenizer(name)
    report = judged(tok, rows_of(tok, source=lambda i: kit.ask(i) * (100 if i == 6 else 1)))
    assert [(found.rule, found.rows) for found in report.findings] == (
        [] if name == kit.T5 else [("beyond-context", (6,))]
    )


def test_the_preflight_takes_the_task_from_the_model(name):
    tok = kit.tokenizer(name)
    report = check_data(model_for(tok), rows_of(tok, padding="max_length", max_length=16), processing_class=tok)
    assert rules_in(report) == ["padding-trained"]
    assert "checked for seq2seq, going by the model" in report.summary
