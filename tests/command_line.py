"""Fixtures for the tests that go through the command line."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tokguard import Report
from tokguard.cli import app

import folders
import kit


class CommandLine:
    def __call__(self, *arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    def report(self, *arguments):
        result = self("check", *arguments, "--json")
        assert result.exit_code in (0, 1), result.output
        return Report.from_json(result.stdout[result.stdout.index('{\n  "format"') :])

    def refusal(self, *arguments):
        result = self(*arguments)
        assert result.exit_code == 2, result.output
        (line,) = result.output.splitlines()
        assert "TOKGUARD_DEBUG" not in line
        return line


@pytest.fixture
def cli():
    return CommandLine()


@pytest.fixture
def jsonl():
    def write(make_row, name="train.jsonl", size=12, swap=None):
        rows = [(swap or {}).get(i) or make_row(i) for i in range(size)]
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return name

    return write


@pytest.fixture
def model():
    """A folder with a small chat tokenizer and a model's two config files, without weights."""
    folder = folders.saved()
    kit.model_for(folders.small()).config.to_json_file(folder / "config.json")
    folders.edit(folder, "generation_config.json", eos_token_id=folders.DONE)
    return folder


def drop_the_template(folder):
    """Bare prompts are for a model without one."""
    (folder / "chat_template.jinja").unlink()
