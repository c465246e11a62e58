"""What tokguard assumes of `datasets.map` and of TRL's use of `formatting_func`."""

import pytest

from tokguard.upstream import formatter, mapping

import kit


def failure(handler, **options):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        kit.dataset(lambda i: {"n": i}).map(handler, **options)
    return caught.value


@pytest.mark.parametrize("kind", [None, "numpy", "pandas", "arrow"])
@pytest.mark.parametrize("batched", [False, True])
def test_map_input_is_what_map_passes(kind, batched):
    data, seen = kit.dataset(kit.text_row, 1).with_format(kind), []
    data.map(seen.append, batched=batched)
    made = mapping.map_input(data, data.with_format("arrow")[:1], batched=batched, input_columns=None)
    assert (type(made), mapping.is_lazy(made), repr(made)) == (type(seen[0]), kind is None, repr(seen[0]))


def test_a_handler_that_returns_nothing_leaves_the_dataset_unchanged():
    data = kit.dataset(kit.text_row)
    assert mapping.is_unchanged(data.map(lambda row: row.update(text="new")), data)
    assert not mapping.is_unchanged(data.map(lambda row: {}), data)


def test_a_traceback_tells_where_map_failed():
    assert mapping.failed_rows(failure(lambda row: {"n": 1 // (row["n"] - 5)})) == [5]
    assert mapping.failed_rows(failure(lambda row: 1)) is None
    in_worker = failure(lambda row: 1 // 0, num_proc=2)
    assert mapping.failed_on_rows(in_worker)
    assert mapping.failed_in_handler(in_worker)
    assert not mapping.failed_to_store(in_worker)
    assert mapping.failed_to_store(failure(lambda batch: {"other": [1]}, batched=True))
    assert not mapping.failed_on_rows(failure(dict, remove_columns="nope"))


@pytest.mark.parametrize(
    ("extra", "text_field"),
    [
        ({}, "text"),
        ({}, "q"),
        ({"input_ids": [5, 6]}, "text"),
        ({"prompt": "Why", "completion": " not"}, "text"),
        (kit.chat_row(0), "text"),
        ({"conversations": [{"from": "user", "value": "Why"}, {"from": "assistant", "value": "So"}]}, "text"),
    ],
)
def test_trl_trains_on_the_formatters_text_only_if_no_column_wins(extra, text_field):
    from trl import SFTTrainer

    tok, row = kit.tokenizer(), {"q": "Which?", **extra}
    options = {"formatting_func": lambda row: "formatted", "dataset_text_field": text_field}
    trainer = SFTTrainer(**kit.sft(tok, kit.dataset(lambda i: row, 2), completion_only_loss=False, **options))
    trained = "formatted" in tok.decode(trainer.train_dataset[0]["input_ids"])
    assert trained == (formatter.trained_column(row, text_field) == "text")


def test_only_older_trl_retries_a_formatter_on_batches():
    from trl import SFTTrainer

    data = kit.dataset(lambda i: {"n": i})
    try:
        SFTTrainer(**kit.sft(kit.tokenizer(), data, formatting_func=lambda batch: [str(n) for n in batch["n"]]))
    except TypeError:
        assert not formatter.retries_on_batches()
    else:
        assert formatter.retries_on_batches()
