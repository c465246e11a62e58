"""`check_data`: the preflight as a function, with every fault in one round."""

import copy
import os
import random
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
import torch
from accelerate import PartialState
from datasets import Dataset, DatasetDict
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq
from trl import DPOConfig

from tokguard import GuardedSFTTrainer, GuardError, Report, check_data

import folders
import kit
from cleaning.exports import MASKED, MENDABLE, SPOILERS, answered, by_rule, settings

PLACES = {"null": [0, 7], "blank": range(10, 40), "unanswered": [41], "long": range(50, 75), "gpt": [80, 99]}
MESSY = {i: (SPOILERS | MENDABLE)[kind](i) for kind, rows in PLACES.items() for i in rows}


def messy():
    return kit.dataset(kit.chat_row, 200, MESSY)


@pytest.mark.parametrize("options", [{}, {"assistant_only_loss": True}, {"packing": True}, {"shuffle_dataset": True}])
def test_one_round_names_every_row_of_every_stage(model, options):
    if options.keys() - settings().to_dict().keys():
        pytest.skip("this TRL lacks the setting")
    (model / "chat_template.jinja").write_text(MASKED)
    report = check_data(model, messy(), settings(**options))
    found = by_rule(report)
    assert found["bad-row"] == {0, 7}
    assert found["truncated"] == set(PLACES["long"])
    assert found["unknown-role"] == {80, 99}
    assert set().union(*found.values()) == set(MESSY)
    assert report.complete
    cut = kit.finding(report, "truncated")
    assert (cut.count, cut.total, cut.rows[0], cut.excerpts[0][0]) == (25, 200, 50, "row 50 ends")


@pytest.mark.parametrize("name", [kit.CHAT, kit.MISTRAL])
def test_plain_text_goes_on_after_a_null(name):
    rows = kit.dataset(kit.text_row, swap={2: {"text": None}, 9: {"text": "Very long. " * 99}})
    tok = kit.tokenizer(name)
    assert by_rule(check_data(kit.model_for(tok), rows, settings(), processing_class=tok)) == {
        "bad-row": {2},
        "truncated": {9},
    }


@pytest.mark.parametrize("held_as", ["list", "frame", "arrays", "path", "text"])
def test_rows_are_taken_as_people_hold_them(model, jsonl, held_as):
    rows = messy().to_list()
    held = {
        "list": rows,
        "frame": pd.DataFrame(rows, index=range(500, 700)),
        "arrays": messy().to_pandas(),
        "path": Path(jsonl(rows.__getitem__, size=200)),
        "text": "train.jsonl",
    }[held_as]
    assert by_rule(check_data(model, held, settings())) == by_rule(check_data(model, messy(), settings()))


def test_a_stream_is_read_in_part_and_the_report_says_so(model):
    stream = kit.dataset(kit.chat_row, 1100, {5: answered(5, "")}).to_iterable_dataset()
    report = check_data(model, stream)
    assert by_rule(report) == {"empty-content": {5}}
    assert "partial: rows after the first 1,000 were not read" in report.summary


def test_a_formatter_that_fails_on_some_rows_hides_no_other_fault(model):
    rows = kit.dataset(lambda i: {"Q": None if i in (3, 13) else kit.ask(i) * (30 if i == 20 else 1)}, 40)
    report = check_data(model, rows, settings(), formatting_func=lambda row: row["Q"] + " Yes.")
    assert by_rule(report) == {"handler-error": {3, 13}, "truncated": {20}}


def test_a_collator_with_state_is_called_and_judged(model):
    tok, calls = folders.small(pad_token="<|done|>"), []
    masking = DataCollatorForLanguageModeling(tok, mlm=False)

    def collate(rows):
        calls.append(random.random())
        return masking([{"input_ids": row["input_ids"]} for row in rows])

    report = check_data(model, kit.dataset(kit.text_row), processing_class=tok, data_collator=collate)
    assert kit.alarms(report) == {"stop-not-trained"}


def test_evaluation_rows_keep_their_own_numbers(model):
    train = kit.dataset(kit.chat_row, swap={1: answered(1, None)})
    held_out = [answered(90, None), kit.chat_row(91), kit.chat_row(5)]
    report = check_data(model, train, eval_dataset={"near": held_out})
    places = {(found.rule, found.where): found.rows for found in report.findings}
    near = "the evaluation set 'near'"
    assert places == {("bad-row", None): (1,), ("bad-row", near): (0,), ("eval-leak", near): (2,)}
    assert ("the first is", "row 5 of the training set") in kit.finding(report, "eval-leak").details


def test_a_loaded_model_gives_its_own_embedding(model):
    tok = folders.small()
    tok.add_tokens(["<tool>"])
    rows = kit.dataset(lambda i: answered(i, f"<tool> {i}"))
    assert kit.alarms(check_data(model, rows, processing_class=tok)) == {"id-out-of-range"}
    assert kit.alarms(check_data(kit.model_for(tok), rows, processing_class=tok)) == set()


def test_it_leaves_the_process_and_the_users_objects_as_they_were(model, monkeypatch):
    tok = kit.set_flags(folders.loaded(), "<|done|>", lstrip=True, rstrip=True)
    args, collator = settings(), DataCollatorForSeq2Seq(tok)
    PartialState()._shared_state["mark"] = 1
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")

    def state():
        generators = random.getstate(), torch.get_rng_state().tolist()
        own = tok.backend_tokenizer.to_str(), tok.pad_token, args.to_json_string()
        return *generators, *own, dict(os.environ), copy.copy(PartialState._shared_state), os.listdir()

    before = state()
    report = check_data(model, kit.dataset(kit.chat_row), args, processing_class=tok, data_collator=collator)
    assert state() == before
    has_labels = kit.release("trl") >= (1, 0)  # An older TRL gives this collator none.
    assert kit.alarms(report) == ({"token-flags"} if has_labels else {"token-flags", "unchecked"})
    del PartialState._shared_state["mark"]


def test_the_class_of_the_config_chooses_the_task(model):
    report = check_data(model, messy(), DPOConfig("run", use_cpu=True, bf16=False))
    assert kit.finding(report, "bad-columns").message == "there is no `chosen` column"


@pytest.mark.parametrize(
    ("rows", "error", "words"),
    [
        (DatasetDict(train=Dataset.from_list([{"text": "a"}])), TypeError, "pass one split"),
        (7, TypeError, "pass a Dataset"),
        ([{"text": "a"}, 7], ValueError, "row 1"),
        ("absent.jsonl", ValueError, "no such file"),
    ],
)
def test_what_holds_no_rows_is_refused_with_the_cause(model, rows, error, words):
    with pytest.raises(error, match=words) as refused:
        check_data(model, rows)
    assert not isinstance(refused.value, GuardError)


@pytest.mark.parametrize(("rows", "rule"), [([], "dataset-empty"), ([{"text": None}] * 3, "bad-row")])
def test_with_no_row_to_prepare_the_rest_is_skipped(model, rows, rule):
    report = check_data(model, rows)
    assert (kit.alarms(report), report.complete) == ({rule}, False)
    assert "truncated" in dict(report.skipped)


def test_a_trainer_that_stops_early_names_the_call_that_shows_the_rest(capsys):
    with pytest.raises(GuardError, match=r"tokguard\.check_data\(model, dataset, args\) shows all faults"):
        GuardedSFTTrainer(**kit.sft(folders.small(), messy()))
    assert "tokguard.check_data(" in capsys.readouterr().err


def test_the_command_shows_rows_under_their_own_numbers(cli, model, jsonl):
    data = jsonl(messy().to_list().__getitem__, size=200)
    report = cli.report(model, "--data", data, "--max-length", 128, "--html", "page.html")
    assert ("first at", "train.jsonl line 51") in kit.finding(report, "truncated").details
    assert "row 50 (train.jsonl line 51): 128 tokens" in Path("page.html").read_text()
    assert "row 8 (train.jsonl line 9)" in cli("preview", model, "--data", data, "--rows", "7,8").stdout


def test_in_a_notebook_a_report_is_html_in_which_a_rows_text_stays_text(model):
    report = check_data(model, kit.dataset(kit.chat_row, swap={3: answered(3, "<script>x</script><|done|>")}))
    tags, words, reader = set(), [], HTMLParser()
    reader.handle_starttag, reader.handle_data = lambda tag, _: tags.add(tag), words.append
    reader.feed(report._repr_html_())
    assert tags == {"div"}
    assert any("<script>x</script>" in line for line in words)
    assert "special-token-in-text" in str(report)
    assert "script" not in str(report)
    assert "nothing was checked" in Report(complete=False)._repr_html_()
