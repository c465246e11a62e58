import os
import subprocess
import sys

import pytest

import kit


def titles(result):
    return [line.partition(":")[0] for line in result.stdout.splitlines() if line.startswith(("row", "packed row"))]


def test_chosen_rows_are_shown_with_their_lines_and_labels(cli, jsonl, model):
    result = cli("preview", model, "--data", jsonl(kit.pair_row), "--rows", "7,0-1")
    assert result.exit_code == 0
    assert titles(result) == [f"row {row} (train.jsonl line {row + 1})" for row in (7, 0, 1)]
    masked, trained = (line.replace(" ", "") for line in result.stdout.splitlines()[1:3])
    assert (masked, trained) == ("masked|Which·number·follows·7?", "trained|·After·it·comes·8.[<|done|>]")


def test_by_default_the_shortest_and_the_longest_come_first(cli, jsonl, model):
    data = jsonl(kit.text_row, swap={4: {"text": "a"}, 8: {"text": "word " * 80}})
    result = cli("preview", model, "--data", data, "--max-length", 40)
    assert titles(result)[:2] == ["row 4 (train.jsonl line 5)", "row 8 (train.jsonl line 9)"]
    assert "40 tokens, 39 trained, truncated" in result.stdout
    assert "1 warning" in result.output


def test_packed_rows_are_counted_as_packed(cli, jsonl, model):
    result = cli("preview", model, "--data", jsonl(kit.text_row), "--packing", "--rows", 0)
    assert titles(result) == ["packed row 0"]
    assert result.stdout.count("[<|done|>]") == 12


def test_a_fault_after_the_chosen_rows_does_not_hide_them(cli, jsonl, model):
    data = jsonl(kit.text_row, swap={9: {"text": None}})
    assert titles(cli("preview", model, "--data", data, "--rows", 2)) == ["row 2 (train.jsonl line 3)"]
    result = cli("preview", model, "--data", data)
    assert (result.exit_code, "error[bad-row]" in result.output) == (1, True)
    assert "row 11 (train.jsonl line 12)" in titles(result)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [("12", "no row 12 among the 12"), ("-1", "such as"), ("5-2", "such as"), ("a", "such as"), ("0-9999999", "1,000")],
)
def test_rows_that_do_not_exist_are_refused(cli, jsonl, model, rows, cause):
    assert cause in cli.refusal("preview", model, "--data", jsonl(kit.text_row), f"--rows={rows}")


@pytest.mark.slow
@pytest.mark.current_stack
def test_a_terminal_that_lacks_a_character_still_gets_the_rows(jsonl, model):
    arguments = [sys.executable, "-m", "tokguard", "preview", model, "--data", jsonl(kit.chat_row)]
    result = subprocess.run(arguments, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert result.returncode == 0, result.stderr
    assert b"[<|done|>] \\u21b5" in result.stdout
