"""Rows that have passed a tap, gathered until there are enough to judge."""

from __future__ import annotations

from dataclasses import dataclass, field

from tokguard.evidence.rows.table import HeldRows, Row
from tokguard.evidence.sequences.collation import SeenBatch


@dataclass
class RawLot:
    rows: dict[int, Row] = field(default_factory=dict)
    texts: dict[int, Row] = field(default_factory=dict)
    """What a watched formatter made of them."""
    at_fault: list[int] = field(default_factory=list)
    """Known once the lot is judged."""

    def __len__(self) -> int:
        return len(self.rows)


@dataclass
class BatchLot:
    rows: dict[int, Row] = field(default_factory=dict)
    batches: list[SeenBatch] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)
    at_fault: list[int] = field(default_factory=list)
    """Those whose raw row has been named."""
    numbered: bool = True
    """The positions are those of the user's own rows."""

    def __len__(self) -> int:
        return len(self.rows)


@dataclass
class Reader:
    """The training process, or one dataloader worker."""

    raw: RawLot = field(default_factory=RawLot)
    prepared: BatchLot = field(default_factory=BatchLot)
    collated: int = 0
    """How many rows it has collated in this pass."""


def first_of(rows: dict[int, Row]) -> HeldRows:
    count = "row" if len(rows) == 1 else f"{len(rows):,} {{rows}}"
    return HeldRows(dict(sorted(rows.items())), f"the first {count} that the run read")
