"""The rows that a host has removed."""

from __future__ import annotations

from dataclasses import dataclass

from tokguard.evidence.rows.row_set import RowSet


@dataclass(frozen=True)
class DroppedRows:
    too_long: RowSet
    without_targets: RowSet
    limit: int
    longest: int


@dataclass(frozen=True)
class RefusedRows:
    """Those that a host leaves out before it tokenizes, all for one reason."""

    rows: RowSet
    reason: str
    cure: str
