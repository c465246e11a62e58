from dataclasses import replace

import pydantic
import pytest

from tokguard import GuardConfig, GuardedSFTTrainer, GuardError
from tokguard.guard import judge
from tokguard.guard.judge import Judge
from tokguard.rules import RULES
from tokguard.rules.declare import Check, Problem

import kit


@pytest.mark.parametrize(
    ("settings", "nearest"),
    [({"ignor": []}, "ignore"), ({"ignore": ["truncate"]}, "truncated"), ({"severity": {"badrow": "note"}}, "bad-row")],
)
def test_a_mistyped_name_suggests_the_nearest(settings, nearest):
    with pytest.raises(ValueError, match=f"did you mean '{nearest}'"):
        GuardConfig(**settings)


def test_a_configuration_is_frozen():
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        GuardConfig().repair = False


class Anything:
    pass


def only_check(monkeypatch, name, run):
    monkeypatch.setattr(judge, "RULES", {name: replace(RULES[name], checks=(Check(name, Anything, run),))})


@pytest.mark.parametrize("name", RULES)
def test_every_rule_can_be_ignored_and_regraded(name, monkeypatch):
    only_check(monkeypatch, name, lambda _: [Problem("wrong", "mend it")])
    ignored = Judge(GuardConfig(ignore=[name]))(Anything())
    assert not ignored.findings
    assert ignored.skipped[0].rule == name
    for level in ("error", "warning", "note"):
        assert Judge(GuardConfig(severity={name: level}))(Anything()).findings[0].severity == level


def test_a_bug_in_a_rule_is_listed_as_skipped(monkeypatch):
    only_check(monkeypatch, "truncated", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Judge()(Anything())
    monkeypatch.delenv("TOKGUARD_DEBUG")
    report = Judge()(Anything())
    assert report.ok
    assert "ZeroDivisionError" in dict(report.skipped)["truncated"]


def blank_run(**guard):
    rows = kit.dataset(lambda i: {"messages": kit.dialogue(kit.ask(i), "")})
    return GuardedSFTTrainer(**kit.sft(kit.tokenizer(), rows), guard=GuardConfig(**guard))


def test_a_run_stops_on_an_error_unless_told_otherwise():
    with pytest.raises(GuardError, match="empty-content"):
        blank_run()
    warned = blank_run(on_error="warn")
    assert warned.train().global_step == 1
    assert not warned.guard_report.ok
    assert kit.finding(blank_run(severity={"empty-content": "note"}).guard_report, "empty-content").severity == "note"
    assert "empty-content" in dict(blank_run(ignore=["empty-content"]).guard_report.skipped)
