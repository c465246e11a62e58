"""`tokguard clean`: the files that it reads and writes."""

import datetime
import json
import os
import re
import shlex
from pathlib import Path

import pytest
from command_line import drop_the_template
from datasets import Dataset, load_dataset

from tokguard import Report
from tokguard.cleaning import writing

import folders
import kit
from cleaning.exports import CALLS, SPOILERS, answered, function_call, needs_json, sharegpt


def lines(name):
    return [json.loads(line) for line in Path(name).read_text(encoding="utf-8").split("\n") if line]


def loaded(name):
    kind = "parquet" if name.endswith("parquet") else "json"
    return list(load_dataset(kind, data_files=name, split="train", cache_dir="cache"))


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])
def test_kept_and_rejected_rows_add_up_and_the_result_passes(cli, model, jsonl, out):
    swap = {2: answered(2, None) | {"id": 2}, 5: SPOILERS["long"](5) | {"id": 5}}
    data, options = jsonl(lambda i: sharegpt(i) | {"id": i}, swap=swap), ("--max-length", 128)
    Path(data).write_text("\n" + Path(data).read_text())
    before = Path(data).read_bytes()
    result = cli("clean", model, "--data", data, "--out", out, "--rejects", "rejects.jsonl", *options)
    assert result.exit_code == 0, result.output
    assert "10 of 12 rows are kept: 10 mended, 2 dropped" in result.output
    assert loaded(out) == [kit.chat_row(i) | {"id": i} for i in range(12) if i not in swap]
    rejects = lines("rejects.jsonl")
    assert [(r["source"], r["line"], r["row"], r["rule"]) for r in rejects] == [
        (data, 4, 2, "bad-row"),
        (data, 7, 5, "truncated"),
    ]
    assert all(swap[entry["row"]].items() <= entry["data"].items() for entry in rejects)
    assert Path(data).read_bytes() == before
    assert cli("check", model, "--data", out, "--strict", *options).exit_code == 0
    assert cli("clean", model, "--data", out, "--out", f"again-{out}", *options).exit_code == 0
    assert loaded(f"again-{out}") == loaded(out)


@needs_json
def test_no_digit_and_no_letter_is_lost(cli, model, jsonl):
    (model / "chat_template.jinja").write_text(CALLS)
    other = {"meta": {"p": 0.12345678901234566}, "note": "é\u2028😀"}
    data = jsonl(lambda i: function_call(i, 1e-12) | other, size=2, swap={1: kit.chat_row(1) | {"meta": "7"}})
    assert cli("clean", model, "--data", data, "--out", "out.jsonl").exit_code == 0
    first, second = lines("out.jsonl")
    assert other.items() <= first.items()
    assert first["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"n": 1e-12}
    assert second["meta"] == "7"


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: re.sub(r'"(conversations|from|value|human|gpt)"', lambda word: word[0].title(), text).encode(),
    ],
)
def test_a_file_saved_in_another_way_cleans_to_the_same_rows(cli, model, jsonl, saved):
    Path("other.jsonl").write_bytes(saved(Path(jsonl(sharegpt)).read_text()))
    assert cli("clean", model, "--data", "other.jsonl", "--out", "out.jsonl").exit_code == 0
    assert lines("out.jsonl") == list(map(kit.chat_row, range(12)))


def test_a_line_of_spaces_does_not_hide_alpacas_header(cli, model):
    rows = [f"{kit.ask(i)},{kit.reply(i)}" for i in range(4)]
    Path("rows.csv").write_text("\n".join(["instruction,output", rows[0], "   ", *rows[1:]]))
    assert cli("clean", model, "--data", "rows.csv", "--out", "out.jsonl").exit_code == 0
    assert lines("out.jsonl") == [kit.chat_row(i) for i in range(4)]


def test_nothing_is_written_from_an_assumed_encoding_until_it_is_named(cli, model):
    Path("in.csv").write_bytes("instruction;output\nСколько?;42\nА ещё?;7\n".encode("cp1251"))
    command = ("clean", model, "--data", "in.csv", "--out", "out.jsonl")
    assert "--encoding" in cli.refusal(*command)
    assert "not in utf-8" in cli.refusal(*command, "--encoding", "utf-8")
    assert "no encoding 'rot13'" in cli.refusal(*command, "--encoding", "rot13")
    assert not Path("out.jsonl").exists()
    assert cli(*command, "--encoding", "cp1251").exit_code == 0
    assert lines("out.jsonl")[0] == {"messages": kit.dialogue("Сколько?", "42")}


def test_named_columns_get_trls_names_and_their_rivals_are_kept(cli, model, jsonl):
    drop_the_template(model)
    data = jsonl(lambda i: {"prompt": kit.ask(i), "reply": f" {kit.reply(i)}", "text": "old"})
    result = cli("clean", model, "--data", data, "--completion-column", "reply", "--out", "out.jsonl")
    assert "the column `reply` is now `completion`" in result.output
    assert lines("out.jsonl")[0] == kit.pair_row(0) | {"other_text": "old"}
    assert cli("check", model, "--data", "out.jsonl", "--strict").exit_code == 0


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["--out", "data/train.jsonl"], "never overwritten"),
        (["--out", "link.jsonl"], "never overwritten"),
        (["--out", "out.jsonl", "--rejects", "./data/../data/train.jsonl"], "never overwritten"),
        (["--out", "model/config.json"], "never overwritten"),
        (["--out", "out.jsonl", "--rejects", "out.jsonl"], "the same file"),
        (["--out", "out.csv"], ".jsonl or .parquet"),
        (["--out", "absent/out.jsonl"], "cannot be written"),
    ],
)
def test_an_output_that_would_do_harm_is_refused(cli, model, jsonl, names, words):
    os.link(jsonl(sharegpt, "data/train.jsonl"), "link.jsonl")
    before = folders.contents(".")
    assert words in cli.refusal("clean", model, "--data", "data/*.jsonl", *names)
    assert folders.contents(".") == before


def test_a_refusal_names_the_fault_and_keeps_the_earlier_output(cli, model, jsonl):
    Path("out.jsonl").write_text("earlier")
    result = cli("clean", model, "--data", jsonl(sharegpt), "--out", "out.jsonl", "--max-length", 24, "--json")
    report = Report.from_json(result.stdout)
    assert (result.exit_code, kit.alarms(report)) == (1, {"truncated"})
    assert report.summary[0].startswith("nothing was written: most rows would be dropped")
    assert Path("out.jsonl").read_text() == "earlier"


def test_a_write_that_fails_leaves_no_part_of_either_file(cli, model, jsonl, monkeypatch):
    def full(cleaned, path):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writing, "_write_rejects", full)
    data = jsonl(sharegpt)
    assert "No space left" in cli.refusal("clean", model, "--data", data, "--out", "o.jsonl", "--rejects", "r.jsonl")
    assert sorted(os.listdir()) == ["model", data]


def test_values_that_json_lacks_go_to_parquet_only(cli, model):
    rows = kit.dataset(lambda i: sharegpt(i) | {"day": datetime.date(2026, 1, i + 1), "raw": b"\xff"})
    rows.to_parquet("in.parquet")
    assert "ends in .parquet" in cli.refusal("clean", model, "--data", "in.parquet", "--out", "out.jsonl")
    assert cli("clean", model, "--data", "in.parquet", "--out", "out.parquet").exit_code == 0
    assert (
        Dataset.from_list(loaded("out.parquet")).remove_columns("messages")[:]
        == rows.remove_columns("conversations")[:]
    )


def test_json_lines_that_load_dataset_would_misread_are_not_written(cli, model, jsonl):
    drop_the_template(model)
    data = jsonl(lambda i: {"prompt": f"Day {i} is\n", "completion": f"2026-01-{i + 10}"})
    result = cli("clean", model, "--data", data, "--out", "out.jsonl")
    assert (result.exit_code, Path("out.jsonl").exists()) == (1, False)
    assert "ends in .parquet" in result.output
    assert cli("clean", model, "--data", data, "--out", "out.parquet").exit_code == 0


def test_the_help_of_a_check_is_a_command_that_clears_it(cli, model, jsonl):
    data = jsonl(kit.chat_row, "my {rows}.jsonl", swap={5: SPOILERS["long"](5)})
    advice = kit.finding(cli.report(model, "--data", data, "--max-length", 128), "truncated").help
    _, *command = shlex.split(re.search("`(.*)`", advice)[1])
    assert cli(*command).exit_code == 0
    assert cli.report(model, "--data", command[-1], "--max-length", 128).findings == []


def test_evaluation_rows_are_checked_and_left_alone(cli, model, jsonl):
    held_out = jsonl(lambda i: kit.chat_row(i + 11), "eval.jsonl", size=3)
    command = ("clean", model, "--data", jsonl(sharegpt), "--eval-data", held_out, "--out", "out.jsonl")
    result = cli(*command, "--html", "page.html")
    assert (result.exit_code, len(lines("out.jsonl"))) == (0, 12)
    assert "warning[eval-leak]" in result.output
    assert "fixed[unknown-role]" in Path("page.html").read_text()
