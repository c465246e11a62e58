"""What stands between tokenized rows and the loss: truncation, dropping, packing and the collator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tokguard.evidence.collation import Collation
from tokguard.evidence.hits import NO_ROWS
from tokguard.evidence.measure import IGNORED, Cut
from tokguard.evidence.table import Positions, Rows, StoredRows, rows_of
from tokguard.upstream import sft, storage

Collator = Callable[[list[Any]], Any]


@dataclass(frozen=True, eq=False)
class Preparation:
    rows: Rows
    """The rows to scan."""
    collation: Collation
    masks: tuple[str, ...] = ()
    """The mask columns that are meant to apply."""
    masking_asked_by: str | None = None
    masks_lost: bool = False
    max_length: int | None = None
    cut: Cut = field(default_factory=Cut)
    packed: bool = False
    """The collator is given packed rows."""
    pieces: bool = False
    """The scanned rows are known to be pieces of a longer text."""
    numbered: bool = True
    """The positions of the scanned rows are the user's own."""
    dropped: Positions = field(default_factory=lambda: NO_ROWS)
    sees_dropped: bool = False

    def on(self, rows: Rows, **changes: Any) -> Preparation:
        """The same for other rows that go to the collator as they are."""
        collation = replace(self.collation, rows=rows, results={}, failure=None)
        return replace(self, rows=rows, collation=collation, **changes)


def observed(whole: Any, final: Any, args: Any, packing: bool, collator: Collator) -> Preparation:
    """For a dataset that was seen both before and after TRL truncated or packed it."""
    rows = StoredRows(whole)
    start = replace(_unchanged(rows, args, collator), max_length=args.max_length, sees_dropped=True)
    if packing:
        packed = start.on(StoredRows(final)).collation
        labelled = {"labels", *start.masks} & set(final.column_names)
        cut = Cut() if sft.splits_rows(args) else Cut(args.max_length)
        return replace(start, collation=packed, packed=True, cut=cut, masks_lost=not labelled)
    if args.max_length is None:
        return start
    cut = Cut(args.max_length, keep_end=sft.keeps_end(args))
    truncated = start.on(StoredRows(storage.as_stored(final))).collation
    return replace(start, collation=truncated, cut=cut, dropped=_missing(final))


def inferred(rows: Rows, args: Any, packing: bool, collator: Collator) -> Preparation:
    """For rows that are only seen on their way to the collator."""
    start = _unchanged(rows, args, collator)
    if not sft.is_sft(args) or sft.skips_preparation(args):
        packed = "seq_lengths" in rows.columns
        return replace(start, packed=packed, max_length=sft.host_max_length(args))
    start = replace(start, max_length=args.max_length)
    if packing:
        return replace(start, packed=True, numbered=False, pieces=sft.splits_rows(args))
    if not isinstance(rows, StoredRows) or args.max_length is None:
        return replace(start, numbered=isinstance(rows, StoredRows) and not getattr(args, "shuffle_dataset", False))
    # TRL's truncation stores the rows in the user's order. Its filter and its shuffle only hide and reorder them.
    stored, dropped = rows_of(storage.as_stored(rows.dataset)), _missing(rows.dataset)
    labels = (stored.item(at).get("labels", [0]) for at in dropped[:: len(dropped) // 16 + 1])
    if stored.total - len(dropped) == rows.total and all(set(row) <= {IGNORED} for row in labels):
        return start.on(stored, dropped=dropped, sees_dropped=True)
    return start


def _unchanged(rows: Rows, args: Any, collator: Collator) -> Preparation:
    unwanted = "completion_mask" if getattr(args, "completion_only_loss", None) is False else None
    masks = tuple(name for name in sft.MASKS if name in rows.columns and name != unwanted)
    asked = [name for name in ("assistant_only_loss", "completion_only_loss") if getattr(args, name, None)]
    collation = Collation(collator, rows, args.per_device_train_batch_size, masks)
    return Preparation(rows, collation, masks, masking_asked_by=asked[0] if asked else None)


def _missing(dataset: Any) -> Positions:
    stored = storage.stored_positions(dataset)
    if stored is None:
        return NO_ROWS
    hidden = np.ones(dataset.data.num_rows, dtype=bool)
    hidden[stored] = False
    return np.flatnonzero(hidden)
