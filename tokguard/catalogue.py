"""How a rule is declared, and the list of all rules."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from importlib import import_module
from typing import Any, TypeVar

from tokguard.report import Severity

# A fault in one subject causes faults in the later ones, so findings of equal severity come in this order.
SUBJECTS = ("run", "tokenizer", "handlers", "rows", "labels", "model", "checkpoint")


class Scale(Enum):
    """How bad a rule's problems are. The value is the wording in the docs."""

    ERROR = "an error"
    WARNING = "a warning"
    SHARE = "by the share of rows: a note under 1%, a warning from 1%, an error from 50%"
    SHARE_WARNING = "a warning from one row, an error from 50% of the rows"

    def severity(self, share: float) -> Severity:
        if self is Scale.WARNING:
            return Severity.WARNING
        if self is Scale.ERROR or share >= 0.5:
            return Severity.ERROR
        return Severity.NOTE if self is Scale.SHARE and share < 0.01 else Severity.WARNING


@dataclass(frozen=True)
class Problem:
    """What a check yields. The judge turns it into a `Finding`, whose fields these are."""

    message: str
    help: str
    rows: Sequence[int] = ()
    count: int | None = None
    total: int | None = None
    cause: str | None = None
    details: Sequence[tuple[str, str]] = ()
    excerpts: Sequence[tuple[str, str]] = ()
    at_most: Severity = Severity.ERROR
    """Softens the severity that the rule's scale gives."""
    few_rows_prove: bool | None = None
    """Whether it stands on the first few rows of a run. By default it does, unless the rule goes by a share of rows."""


@dataclass(frozen=True)
class Rule:
    name: str
    subject: str
    scale: Scale
    doc: str


@dataclass(frozen=True)
class Check:
    rule: str
    evidence: str
    """The name of the class that the function takes."""
    run: Callable[[Any], Iterable[Problem]]


_Function = TypeVar("_Function", bound=Callable[[Any], Iterable[Problem]])
_RULES: dict[str, Rule] = {}
_CHECKS: list[Check] = []


def rule(name: str, scale: Scale = Scale.ERROR) -> Callable[[_Function], _Function]:
    """Declare a rule. The function takes one piece of evidence, and its docstring is the rule's documentation."""

    def declare(function: _Function) -> _Function:
        subject = function.__module__.split(".")[2]
        _RULES[name] = Rule(name, subject, scale, inspect.getdoc(function) or name)
        return also(name)(function)

    return declare


def also(name: str) -> Callable[[_Function], _Function]:
    """Let the rule `name` judge one more kind of evidence."""

    def attach(function: _Function) -> _Function:
        (parameter,) = inspect.signature(function).parameters.values()
        _CHECKS.append(Check(name, parameter.annotation, function))
        return function

    return attach


def rules() -> dict[str, Rule]:
    """Every rule by name, causes before their effects."""
    import_module("tokguard.rules")  # They declare themselves.
    return dict(sorted(_RULES.items(), key=lambda item: SUBJECTS.index(item[1].subject)))


def checks(*evidence: type) -> list[Check]:
    """The checks that take any of these classes, in the order of their rules."""
    names, order = {kind.__name__ for kind in evidence}, list(rules())
    return sorted((check for check in _CHECKS if check.evidence in names), key=lambda check: order.index(check.rule))


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a mistyped name."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
    return f"unknown {kind} {name!r}; {hint}"
