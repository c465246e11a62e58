import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tokguard.cli import app
from tokguard.render.rule_docs import markdown
from tokguard.rules import RULES

import folders
import kit


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def with_a_warning():
    folders.edit(folder := folders.saved(), "generation_config.json", eos_token_id=0)
    return folder


def test_exit_codes_follow_the_findings():
    folder = with_a_warning()
    assert run("check", folder).exit_code == 0
    assert run("check", folder, "--strict").exit_code == 1
    assert run("check", folder, "--strict", "--ignore", "stop-not-configured").exit_code == 0
    (folder / "tokenizer.json").write_text("{")
    assert run("check", folder).exit_code == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", "./gone"], "./gone does not exist"),
        (["check", "model/tokenizer.json"], "is a file"),
        (["check", "model", "--base", "./gone"], "./gone does not exist"),
        (["check", "model", "--ignore", "token-flag"], "did you mean 'token-flags'"),
        (["fix", "gone"], "gone does not exist"),
        (["diff", "model", "./gone"], "./gone does not exist"),
        (["explain", "roundtrip"], "did you mean 'round-trip'"),
    ],
)
def test_a_command_that_cannot_run_says_why_in_one_line(arguments, cause):
    folders.saved()
    result = run(*arguments)
    assert result.exit_code == 2
    (line,) = result.output.splitlines()
    assert cause in line


def test_a_hub_name_is_checked():
    result = run("check", kit.CHAT, "--json")
    assert result.exit_code == 0
    assert "id-out-of-range" not in [entry["rule"] for entry in json.loads(result.stdout)["skipped"]]


def test_fix_shows_each_change_and_a_dry_run_makes_none():
    before = folders.contents(folder := with_a_warning())
    assert "would change generation_config.json: eos_token_id: 0 -> [0, 2]" in run("fix", folder, "--dry-run").stdout
    assert folders.contents(folder) == before
    assert "fixed[stop-not-configured]" in run("fix", folder).stdout
    assert run("check", folder, "--strict").exit_code == 0


def test_diff_shows_tokens_flags_template_and_ids():
    a, b = folders.small(), kit.set_flags(folders.small(chat_template="[red]other"), "<|done|>", rstrip=True)
    a.add_tokens(["<gone>", "<moved>"])
    b.add_tokens(["<moved>", "<new>"])
    paths = folders.saved("a", a), folders.saved("b", b)
    shown = run("diff", *paths).stdout
    parts = ["1 token added", "<new>", "1 token removed", "<gone>", "1 token moved", "none -> rstrip", "+[red]other"]
    assert all(part in shown for part in (*parts, "ids differ"))
    assert run("diff", *paths, "--strict").exit_code == 1
    assert "no differences" in run("diff", "a", "a", "--strict").stdout


def test_explain_and_the_manual_cover_every_rule():
    listing, page = run("explain").stdout, markdown()
    assert all(name in listing and f"### {name}" in page for name in RULES)
    assert "eats the whitespace" in " ".join(run("explain", "token-flags").stdout.split())


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "fix"])
def test_the_process_prints_only_json_and_never_imports_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "tokguard", command, with_a_warning(), "--json"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["findings"][0]["rule"] == "stop-not-configured"
    assert all(line.startswith("import time:") for line in result.stderr.splitlines())
    assert "torch._C" not in result.stderr
