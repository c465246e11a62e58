"""Every form of data and of preparation: quiet when sound, and with the user's row numbers when not."""

import importlib.util
import shutil
from pathlib import Path

import pytest
import transformers
from datasets import Dataset, concatenate_datasets
from hypothesis import given, settings
from hypothesis import strategies as st

import kit
from kit import ask, chat_row, dataset, dialogue, pair_row, reply, text_row
from rules.trials import (
    FILLER,
    MASKING,
    assert_quiet,
    builds_labels,
    chatty,
    drops_rows,
    judged,
    small,
    tokenized,
    trainer,
    verdict,
)

FORMS = {
    "text": lambda question, answer: {"text": f"{question} {answer}"},
    "prompt and completion": lambda question, answer: {"prompt": question, "completion": f" {answer}"},
    "messages": lambda question, answer: {"messages": dialogue(question, answer)},
    "messages as prompt and completion": lambda question, answer: dict(
        zip(("prompt", "completion"), ([message] for message in dialogue(question, answer)), strict=True)
    ),
    "ShareGPT": lambda question, answer: {
        "conversations": [{"from": m["role"], "value": m["content"]} for m in dialogue(question, answer)]
    },
    "ids": lambda question, answer: {"input_ids": chatty().encode(f"{question} {answer}<|im_end|>")},
}
PREPARATIONS = [
    pytest.param({}, id="plain"),
    pytest.param({"padding_free": True, "max_length": None}, id="padding-free"),
    pytest.param({"packing": True, "max_length": 64}, id="packed"),
    pytest.param({"packing": True, "max_length": 64, "packing_strategy": "wrapped"}, id="wrapped", marks=builds_labels),
    pytest.param(
        {"packing": True, "max_length": 64, "packing_strategy": "bfd_split"},
        id="split",
        marks=kit.needs("trl", (1, 0), "bfd_split"),
    ),
    pytest.param({"shuffle_dataset": True}, id="shuffled", marks=kit.needs("trl", (1, 0), "shuffle_dataset")),
    pytest.param({"dataset_num_proc": 2}, id="two processes"),
]


def rows_in(form, swap=None):
    return dataset(lambda i: FORMS[form](ask(i), reply(i)), swap=swap)


@pytest.mark.parametrize("preparation", PREPARATIONS)
@pytest.mark.parametrize("form", FORMS)
def test_sound_rows_are_all_checked_and_quiet(form, preparation):
    if kit.release("trl") < (1, 0) and preparation.get("packing") and "completion" in form:
        pytest.skip("this trl lacks masks in packed rows")
    tok = small() if form == "prompt and completion" else chatty()
    assert assert_quiet(tok, rows_in(form), **preparation).checked == ["all 24 rows"]


@pytest.mark.parametrize("preparation", [PREPARATIONS[0], PREPARATIONS[2], PREPARATIONS[5]])
@pytest.mark.parametrize("form", FORMS)
def test_a_cut_row_keeps_its_number_through_the_preparation(form, preparation):
    rows = rows_in(form, swap={17: FORMS[form]("Go on.", FILLER * 40)})
    assert verdict(judged(chatty(), rows, **preparation | {"max_length": 64}), "truncated") == ("warning", [17], 1, 24)


@kit.needs("transformers", (5, 0), "MistralCommonBackend")
def test_the_rows_of_a_tokenizer_that_renders_without_a_template_are_checked(tmp_path):
    data = Path(importlib.util.find_spec("mistral_common").origin).parent / "data"
    shutil.copy(data / "tekken_240911.json", tmp_path / "tekken.json")
    tok = transformers.MistralCommonBackend.from_pretrained(str(tmp_path), mode="finetuning")
    report = judged(tok, rows_in("messages", swap={4: FORMS["messages"]("Go on.", FILLER * 40)}), max_length=64)
    assert kit.alarms(report) == {"truncated"}
    assert "does not list its added tokens" in dict(report.skipped)["token-flags"]


def test_rows_that_skip_preparation_are_judged_as_they_are():
    tok = small()
    rows = dataset(tokenized(tok), swap={6: tokenized(tok, end="")(6)})
    report = judged(tok, rows, dataset_kwargs={"skip_prepare_dataset": True})
    assert verdict(report, "stop-not-trained") == ("warning", [6], 1, 24)


@drops_rows
def test_rows_keep_their_numbers_after_an_earlier_one_is_dropped():
    swap = {2: {"prompt": FILLER * 20, "completion": " Ok."}, 9: {"prompt": "Go on.", "completion": FILLER * 20}}
    report = judged(small(), dataset(pair_row, swap=swap), max_length=30)
    assert [kit.finding(report, rule).rows for rule in ("rows-dropped", "truncated")] == [(2,), (9,)]


STEPS = st.one_of(
    st.integers(0, 9).map(lambda seed: lambda rows: rows.shuffle(seed=seed)),
    st.integers(2, 4).map(lambda step: lambda rows: rows.filter(lambda _, i: i % step != 1, with_indices=True)),
    st.just(lambda rows: rows.select(range(len(rows) - 1, 0, -1))),
    st.just(lambda rows: rows.select([*range(len(rows)), 0, 1])),
    st.just(lambda rows: concatenate_datasets([rows.select(range(2)), rows])),
    st.just(lambda rows: rows.flatten_indices()),
)


@settings(max_examples=12)
@given(steps=st.lists(STEPS, min_size=1, max_size=3), packing=st.booleans())
def test_row_numbers_are_positions_in_the_dataset_as_it_was_passed(steps, packing):
    blank, long = {"text": " "}, {"text": FILLER * 30}
    rows = dataset(text_row, 40, swap={0: blank, 11: blank, 12: long, 30: blank, 39: long})
    for step in steps:
        rows = step(rows)
    found = {entry.rule: list(entry.rows) for entry in judged(small(), rows, max_length=40, packing=packing).findings}
    for rule, row in (("empty-content", blank), ("truncated", long)):
        assert found.get(rule, []) == [i for i, other in enumerate(rows) if other == row]


def test_one_fault_deep_in_many_batches_is_found():
    tok = small()
    ids = [[60 + i % 97, 60 + i // 97 % 97, 60 + i // 9409, 2] for i in range(30_000)]
    ids[27_345] = [60, 61, 62]
    report = judged(tok, Dataset.from_dict({"input_ids": ids}))
    assert verdict(report, "stop-not-trained") == ("note", [27_345], 1, 30_000)


def test_a_sound_run_prints_what_it_trains_on_in_two_lines(capsys):
    trainer(chatty(MASKING), dataset(chat_row), assistant_only_loss=True)
    lines = capsys.readouterr().err.splitlines()
    verdict_line, summary = lines[next(i for i, line in enumerate(lines) if line.startswith("tokguard")) :]
    assert verdict_line.startswith("tokguard: no problems in all 24 rows (")
    assert "% trained on" in summary
    assert summary.endswith("100% end in a trained <|im_end|>")


class TestPreview:
    @pytest.fixture
    def run(self):
        swap = {3: {"messages": dialogue("Is <b> [bold]\ta tag?", "Yes.\x1b[2J")}, 8: {"messages": dialogue("?", "!")}}
        return trainer(chatty(MASKING), dataset(chat_row, swap=swap), assistant_only_loss=True)

    def test_trained_masked_special_and_space_are_told_apart_without_colour(self, run, capsys):
        capsys.readouterr()
        run.preview(rows=0)
        title, masked, *rest = capsys.readouterr().out.splitlines()
        assert title.startswith("row 0: ")
        assert masked.startswith("  masked  | [<|im_start|>] user ↵ Which ·number")
        assert "  trained | After ·it ·comes ·1 . [<|im_end|>]" in rest

    def test_a_rows_text_stays_text(self, run):
        preview = run.preview(rows=[3])
        assert "\x1b" not in str(preview)
        assert "→" in str(preview)
        assert "&lt;" in preview._repr_html_()
        assert 'class="t trained special"' in preview._repr_html_()

    def test_by_default_it_shows_the_shortest_and_the_longest_row(self, run):
        assert [row.title.partition(":")[0] for row in run.preview().rows][:2] == ["row 8", "row 3"]

    def test_a_row_that_does_not_exist_is_named(self, run):
        with pytest.raises(IndexError, match="no row 24 among the 24"):
            run.preview(rows=24)
