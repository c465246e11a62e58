"""What the real collator makes of rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any

from tokguard.evidence import Unavailable
from tokguard.evidence.rows.table import Positions, Row, Rows, copied
from tokguard.evidence.sequences.batches import BATCH_COLUMNS, Asked, Batch, Collated
from tokguard.evidence.sequences.sides import Side
from tokguard.evidence.sequences.windows import IGNORED, Cut
from tokguard.isolation.code import assigned_by, outcome
from tokguard.isolation.reach import Reach
from tokguard.upstream import sft


class Collator:
    """A trainer's collator. `on_request` is for a user who has asked to see rows, whatever their code then does."""

    def __init__(
        self,
        function: Callable[[list[Any]], Any],
        *,
        on_request: bool = False,
        watched_because: str | None = None,
        callbacks: Sequence[object] = (),
        own_batches: bool = False,
    ) -> None:
        """With `own_batches`, the user's code chooses which rows meet, and the collator may count on that."""
        self.function, self._bare = function, sft.bare_collator(function)
        self._reach, self.own_batches = Reach(function), own_batches
        changed = sorted(assigned_by(callbacks) & self._reach.names)
        state = watched_because or self._reach.state or (f"a callback sets `{changed[0]}`" if changed else None)
        self.state = None if on_request else state
        """Why only the run itself may call it."""

    @property
    def name(self) -> str:
        return getattr(self._bare, "__name__", type(self._bare).__name__)

    @property
    def is_trls_own(self) -> bool:
        return sft.is_trls_own(type(self._bare))

    def tried_on(self, batches: Sequence[list[Any]]) -> list[tuple[Any, Exception | None]]:
        """Its batch or its exception for each list of rows. It gets copies, since it may write into them."""
        with self._reach.run_ahead():
            return [outcome(self.function, copied(rows)) for rows in batches]

    def needs_removed_columns(self, rows: list[Any]) -> bool:
        """Whether rows that it fails on would work with all of their columns."""
        if self._bare is self.function or self.state:
            return False
        with self._reach.run_ahead():
            return outcome(self._bare, copied(rows))[1] is None


@dataclass(frozen=True)
class CollatorFailure:
    name: str
    rows: Sequence[int]
    error: Exception
    starved: bool = False
    """The trainer removes a column that it reads."""


@dataclass(frozen=True)
class SeenBatch:
    """A call that the run has made."""

    rows: Mapping[int, Row]
    batch: Mapping[str, Any]


@dataclass
class Collation:
    """The collator's results on chosen rows. Of one that has state, only those that the run was seen to get."""

    collator: Collator
    rows: Rows
    batch_size: int
    masks: Sequence[str] = ()
    lost_masks: Callable[[int], Row] = lambda position: {}
    """The mask columns that a row had before they were removed."""
    places: Positions | None = None
    """Where each row of the trainer's dataset lies among `rows`, if not in the same place."""
    seen: Sequence[SeenBatch] = ()
    side: Side | None = None
    """The sequence of each row that the results are about."""
    cut: Cut = field(default_factory=Cut)
    """What the collator is known to do to a side."""
    results: dict[int, Collated] = field(default_factory=dict)
    failure: tuple[list[int], Exception] | None = None
    spare_dimension: bool = False
    """Its batches have the shape (rows, 1, tokens)."""

    @property
    def name(self) -> str:
        return self.collator.name

    @property
    def watched(self) -> bool:
        return self.collator.state is not None

    def on(self, rows: Rows, **changes: Any) -> Collation:
        return replace(self, rows=rows, results={}, failure=None, **changes)

    def run(self, positions: Sequence[int]) -> list[Collated]:
        """Neighbours in `positions` share a batch, unless the run has one row in each."""
        if self.watched:
            for call in () if self.results else self.seen:
                self._note(call.rows, call.batch)
            return list(self.results.values())
        wanted = [int(position) for position in dict.fromkeys(positions) if position not in self.results]
        size = min(self.batch_size, 2)
        self._collate([wanted[start : start + size] for start in range(0, len(wanted), size)])
        return [self.results[position] for position in dict.fromkeys(positions) if position in self.results]

    def masks_at_the_end(self, index: int) -> bool:
        """Whether it masks this id in a made-up row that ends in it. False where it cannot be asked."""
        ids = [index + 1, index + 2, index]
        row = {
            name: [1] * 3 if name == "attention_mask" else ids
            for name in BATCH_COLUMNS[:3]
            if name in self.rows.columns
        }
        if self.watched or self.side or not row:
            return False
        with suppress(Unavailable):
            return Batch(self.collator.tried_on([[row]])[0][0]).lines[0].labels[:3] == [*ids[:2], IGNORED]
        return False

    def _collate(self, groups: list[list[int]]) -> None:
        given = list(filter(None, map(self._readable, groups)))
        outcomes = self.collator.tried_on([list(rows.values()) for rows in given])
        for rows, (batch, error) in zip(given, outcomes, strict=True):
            if error is not None and self._collates_as_the_run_would(rows):
                continue
            if error is not None:
                self.failure = self.failure or (list(rows), error)
            elif missing := self._note(rows, batch):
                if len(rows) == 1:
                    raise Unavailable("the collator makes several rows out of one")
                self._collate([[position] for position in missing])

    def _readable(self, positions: list[int]) -> dict[int, Any]:
        """A row whose image does not decode is named by another rule."""
        rows = {}
        for position in positions:
            with suppress(OSError):
                rows[position] = self.rows.item(position)
        return rows

    def _collates_as_the_run_would(self, rows: Mapping[int, Any]) -> bool:
        """A collator may count on a full batch, or on rows that a sampler has matched. Notes the results if so."""
        groups = [{at: row} for at, row in rows.items()] if self.collator.own_batches else [dict(rows)]
        full = [list(islice(cycle(group.items()), self.batch_size)) for group in groups]
        outcomes = self.collator.tried_on([[row for _, row in batch] for batch in full])
        if any(error is not None for _, error in outcomes):
            return False
        for group, (batch, _) in zip(groups, outcomes, strict=True):
            if self._note(group, batch):
                raise Unavailable("the collator takes only whole batches, and changes their rows")
        return True

    def _note(self, rows: Mapping[int, Any], returned: Any) -> list[int]:
        """Returns the rows that the batch does not show."""
        if self.side:
            returned = self.side.in_batch(returned)
            rows = {at: self.side.in_row(row, self.cut) for at, row in rows.items()}
        batch = Batch(returned)
        self.spare_dimension |= batch.spare_dimension
        whole = {at: {**self.lost_masks(at), **row} if isinstance(row, Mapping) else row for at, row in rows.items()}
        for collated in batch.against({at: Asked.by(row, self.masks) for at, row in whole.items()}):
            self.results[collated.position] = collated
        return [position for position in rows if position not in self.results]
