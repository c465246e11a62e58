"""The rows that a host tokenized and then removed."""

from __future__ import annotations

from dataclasses import dataclass

from tokguard.evidence.hits import Hits


@dataclass(frozen=True)
class LeftOut:
    too_long: Hits
    without_targets: Hits
    limit: int
    longest: int
