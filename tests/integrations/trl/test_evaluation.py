import pytest
from transformers import DataCollatorForSeq2Seq
from trl import SFTTrainer

from tokguard import GuardedSFTTrainer, GuardError, TokGuardCallback

import kit

SOUND = kit.dataset(lambda i: kit.text_row(100 + i), 6)
NULL = kit.dataset(kit.text_row, 6, {4: {"text": None}})
prepares_later = kit.needs("trl", (1, 0), "the preparation of a dataset passed to evaluate()")


def guarded(**options):
    return GuardedSFTTrainer(**kit.sft(kit.tokenizer(), kit.dataset(kit.text_row), **options))


@pytest.mark.parametrize(
    ("rows", "where"), [(NULL, "the evaluation set"), ({"a": SOUND, "b": NULL}, "the evaluation set 'b'")]
)
def test_a_fault_in_an_evaluation_set_stops_the_start_and_names_the_set(rows, where):
    with pytest.raises(GuardError) as raised:
        guarded(eval_dataset=rows)
    found = kit.finding(raised.value.report, "bad-row")
    assert (found.where, found.rows) == (where, (4,))


def test_sound_evaluation_sets_are_counted_and_evaluated():
    trainer = guarded(eval_dataset={"a": SOUND, "b": SOUND.select([0, 1])}, eval_strategy="steps", eval_steps=1)
    trainer.train()
    assert {"eval_a_loss", "eval_b_loss"} <= set(trainer.evaluate())
    assert "all 2 rows of the evaluation set 'b'" in trainer.guard_report.checked
    assert not kit.alarms(trainer.guard_report)


@prepares_later
def test_a_dataset_passed_to_evaluate_after_training_is_checked():
    trainer = guarded()
    trainer.train()
    assert "eval_loss" in trainer.evaluate(SOUND)
    assert "eval_x_loss" in trainer.evaluate({"x": SOUND})
    with pytest.raises(GuardError) as raised:
        trainer.evaluate(NULL)
    assert kit.finding(raised.value.report, "bad-row").rows == (4,)
    assert "eval_loss" in trainer.evaluate(SOUND.select([0, 1]))


def test_tokenized_rows_passed_to_evaluate_are_checked():
    rows = kit.dataset(lambda i: {"input_ids": [5, 6 + i, 2]}, 6, {3: {"input_ids": [5, 10**6, 2]}})
    with pytest.raises(GuardError) as raised:
        guarded().evaluate(rows)
    assert kit.finding(raised.value.report, "id-out-of-range").rows == (3,)


def test_the_callback_logs_a_fault_in_the_evaluation_set_and_lets_the_run_finish():
    tok, callback = kit.tokenizer(), TokGuardCallback()
    evaluation = kit.dataset(lambda i: {"input_ids": [5, 6 + i, 2], "labels": [-100] * 3}, 6)
    options = {"eval_strategy": "steps", "eval_steps": 1, "dataset_kwargs": {"skip_prepare_dataset": True}}
    rows = kit.dataset(lambda i: {"input_ids": [5, 6 + i, 2], "labels": [5, 6 + i, 2]})
    collator = DataCollatorForSeq2Seq(tok)
    trainer = SFTTrainer(
        **kit.sft(tok, rows, eval_dataset=evaluation, callbacks=[callback], data_collator=collator, **options)
    )
    assert trainer.train().global_step == 1
    assert kit.finding(callback.report, "no-targets").where == "the evaluation set"
