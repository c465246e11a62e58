"""What to rehearse."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokguard.report import Finding


class CannotRun(Exception):
    """The plan cannot be followed. The text is one line with the cause and the fix."""

    def __init__(self, reason: str, findings: Sequence[Finding] = ()) -> None:
        super().__init__(reason)
        self.findings = findings
        """What was found until then, which may name the rows behind it."""


@dataclass(frozen=True)
class Input:
    """The rows that one call of `load_dataset` would give."""

    sources: Sequence[str]
    split: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """More arguments of `load_dataset`, for a folder or a Hub dataset."""
    columns: Sequence[str] | None = None
    """The only columns to keep."""


@dataclass(frozen=True)
class Plan:
    model: str = ""
    revision: str | None = None
    train: Sequence[Input] = ()
    evaluation: Sequence[Input] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of SFTConfig."""
    lora: bool = False
    columns: Mapping[str, str] = field(default_factory=dict)
    """The user's name for `text`, `messages`, `prompt` or `completion`."""
    formatter: str | None = None
    limit: int | None = None
    trust_remote_code: bool = False
    remarks: Sequence[str] = ()
    """Where the rehearsal departs from the real run."""
