"""What the real collator makes of rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokguard.evidence import Unavailable
from tokguard.evidence.handler_state import Snapshot
from tokguard.evidence.measure import IGNORED
from tokguard.evidence.table import Rows, plain
from tokguard.upstream import sft


@dataclass(frozen=True)
class Collated:
    """One row as it reaches the loss, with the padding of its batch."""

    position: int
    ids: list[int]
    labels: list[int]
    attention: list[int]
    unchanged: bool
    """The collator passed on the row's own ids and labels, and masked its padding."""
    unmasked: bool
    """It trains on tokens that the row masks."""

    def visible(self) -> tuple[list[int], list[int]]:
        """The ids and labels, without the padding that is rightly masked."""
        kept = [i for i, label in enumerate(self.labels[: len(self.ids)]) if self.attention[i] or label != IGNORED]
        return [self.ids[i] for i in kept], [self.labels[i] for i in kept]

    def as_row(self) -> dict[str, list[int]]:
        return {"input_ids": self.ids, "labels": self.labels, "attention_mask": self.attention}


@dataclass
class Collation:
    """Runs the collator on chosen rows, and keeps the results."""

    collator: Callable[[list[Any]], Any]
    rows: Rows
    batch_size: int
    masks: Sequence[str] = ()
    results: dict[int, Collated] = field(default_factory=dict)
    failure: tuple[list[int], Exception] | None = None

    @property
    def name(self) -> str:
        inner = sft.bare_collator(self.collator)
        return getattr(inner, "__name__", type(inner).__name__)

    @property
    def is_trls_own(self) -> bool:
        return sft.is_trls_own(type(sft.bare_collator(self.collator)))

    @property
    def needs_removed_columns(self) -> bool:
        """Whether the batch that failed would work with all of its columns."""
        inner = sft.bare_collator(self.collator)
        if inner is self.collator or self.failure is None:
            return False
        try:
            with Snapshot(self.collator).kept():
                inner([dict(self.rows.item(position)) for position in self.failure[0]])
        except Exception:
            return False
        return True

    def run(self, positions: Sequence[int]) -> list[Collated]:
        """Neighbours in `positions` share a batch, unless the run has one row in each."""
        wanted = [int(position) for position in dict.fromkeys(positions) if position not in self.results]
        size = min(self.batch_size, 2)
        with Snapshot(self.collator).kept():
            for start in range(0, len(wanted), size):
                self._collate(wanted[start : start + size])
        return [self.results[position] for position in dict.fromkeys(positions) if position in self.results]

    def _collate(self, positions: list[int]) -> None:
        items = [self.rows.item(position) for position in positions]
        given = [_ids_and_labels(item, self.masks) for item in items]
        try:
            batch = self.collator([dict(item) if isinstance(item, Mapping) else item for item in items])
        except Exception as error:
            self.failure = self.failure or (positions, error)
            return
        if not isinstance(batch, Mapping) or "input_ids" not in batch or batch.get("labels") is None:
            raise Unavailable("the collator's batches have no input_ids with labels")
        ids, labels, attention = (plain(batch.get(key)) for key in ("input_ids", "labels", "attention_mask"))
        if not all(isinstance(line, list) and not isinstance(line[0] if line else 0, list) for line in (*ids, *labels)):
            raise Unavailable("the collator's batches are not rows of tokens")
        if len(ids) == len(positions):
            usable = attention is not None and np.shape(attention) == np.shape(ids)
            for i, position in enumerate(positions):
                mask = attention[i] if usable else None
                self.results[position] = _compare(position, given[i], ids[i], labels[i], mask)
        elif len(positions) > 1:  # A padding-free batch is one long row.
            for position in positions:
                self._collate([position])
        else:
            raise Unavailable("the collator makes several rows out of one")


def _ids_and_labels(item: Any, masks: Sequence[str]) -> tuple[list[int], list[int], set[int]]:
    """The row's ids, the labels that it asks for, and where its sequences start."""
    if not isinstance(item, Mapping) or not isinstance(ids := plain(item.get("input_ids")), list):
        return [], [], set()
    labels = plain(item.get("labels"))
    if not isinstance(labels, list):
        labels = list(ids)
        for mask in (plain(item[name]) for name in masks if item.get(name) is not None):
            labels = [label if keep else IGNORED for label, keep in zip(labels, mask, strict=False)]
    restarts = [i for i, position in enumerate(plain(item.get("position_ids")) or ()) if position == 0]
    return list(ids), list(labels), {0, *restarts, *np.cumsum(plain(item.get("seq_lengths")) or []).tolist()}


def _compare(
    position: int,
    given: tuple[list[int], list[int], set[int]],
    ids: list[int],
    labels: list[int],
    attention: list[int] | None,
) -> Collated:
    own_ids, own_labels, starts = given
    size, spare = len(own_ids), len(ids) - len(own_ids)
    offset = next((at for at in (0, spare) if size and spare >= 0 and ids[at : at + size] == own_ids), None)
    if offset is None or len(labels) != len(ids) or len(own_labels) != size:
        return Collated(position, ids, labels, attention or [1] * len(ids), unchanged=False, unmasked=False)
    pairs = [pair for i, pair in enumerate(zip(own_labels, labels[offset:], strict=False)) if i not in starts]
    padding_masked = all(label == IGNORED for label in labels[:offset] + labels[offset + size :])
    if attention is None:
        # One more token may be a stop token that the collator appends; more are padding.
        attention = (
            [1] * len(ids) if spare == 1 and not padding_masked else [0] * offset + [1] * size + [0] * (spare - offset)
        )
    return Collated(
        position,
        ids,
        labels,
        attention,
        unchanged=padding_masked and all(own == label for own, label in pairs),
        unmasked=any(own == IGNORED != label for own, label in pairs),
    )
