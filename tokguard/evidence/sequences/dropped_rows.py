"""The rows that a host tokenized and then removed."""

from __future__ import annotations

from dataclasses import dataclass

from tokguard.evidence.rows.row_set import RowSet


@dataclass(frozen=True)
class DroppedRows:
    too_long: RowSet
    without_targets: RowSet
    limit: int
    longest: int
