"""What stands in a run's data pipeline to see it work. Taps travel into dataloader workers, so they hold no model."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tokguard.evidence.rows.table import Row, copied, plain
from tokguard.evidence.sequences.batches import BATCH_COLUMNS
from tokguard.evidence.sequences.collation import Collator, CollatorFailure
from tokguard.evidence.sequences.measure import TOKEN_COLUMNS
from tokguard.guard.formatter import judge_formatted_row
from tokguard.guard.judge import Judge, debugging, shielded
from tokguard.isolation.mailbox import Mailbox
from tokguard.isolation.reach import Ours
from tokguard.report import GuardError, Report
from tokguard.upstream import loaders

_SMALL = (str, int, float, bool, list, type(None))
_MOST_PENDING = 10_000


@dataclass(frozen=True)
class RawRow:
    position: int
    row: Row


@dataclass(frozen=True)
class Formatted:
    position: int
    text: str


@dataclass(frozen=True)
class Dropped:
    positions: range


@dataclass(frozen=True)
class Collating:
    positions: list[int] | None
    """Among the raw rows of a stream, or in a map-style dataset."""
    rows: list[Row]
    batch: dict[str, Any] | None
    """Only of a collator that has state."""


@dataclass(frozen=True)
class Broken:
    """A tap failed. This is the kind of its error."""

    error: str


Event = RawRow | Formatted | Dropped | Collating | Broken | Report


class Taps(Ours):
    """Of one dataset. They record and do not judge, apart from naming a failure of the user's code as it happens."""

    def __init__(self, judge: Judge, where: str | None, on_failure: Callable[[Exception], None]) -> None:
        self.judge, self.where = judge, where
        self.mailbox: Mailbox | None = None
        """Nothing is recorded without one."""
        self.on_failure: Callable[[Exception], None] | None = on_failure
        self.last: RawRow | None = None
        self.one_shot = False
        """The stream goes on where the last pass left it, so the count of its rows does too."""
        self.shuffled = False
        """TRL shuffles the stream, which reads its shards side by side and numbers the rows of each."""
        self.in_order = False
        """Prepared rows come in the order of the raw ones, each from one of them."""
        self.drops_rows = False
        """Then each is made from the raw row that was read last. Otherwise they may be read in batches."""
        self._owner, self._first_row, self._skipped, self._prepared_to = os.getpid(), "", 0, -1
        self._pending: deque[tuple[int, Any]] = deque(maxlen=_MOST_PENDING)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"on_failure": None, "last": self.last and RawRow(self.last.position, {})}

    def on_raw(self, stream: Any, *, one_shot: bool) -> Any:
        self.one_shot = one_shot
        return stream.filter(self.see_raw, with_indices=True)

    def on_prepared(self, stream: Any, *, row_for_row: bool, shuffled: bool) -> Any:
        batches, self.drops_rows = loaders.steps_after(stream, self.see_raw)
        self.shuffled, self.in_order = shuffled, row_for_row and not shuffled and not (batches and self.drops_rows)
        return loaders.explaining(stream.filter(self.see_prepared), self.explain)

    def see_raw(self, row: Row, index: int) -> bool:
        """A filter that keeps every row."""
        with self._recording():
            if self.shuffled:
                index = self.last.position + 1 if self.last else 0
            elif index == 0:
                self._begin_pass(row)
            kept = {name: copied(value) if _is_read(name, value) else ... for name, value in row.items()}
            self.last = RawRow(self._skipped + index, kept)
            self.send(self.last, given_up=True)
        return True

    def see_prepared(self, row: Any) -> bool:
        """A filter that keeps every row. It tells the collator's tap which raw rows it is given."""
        with self._recording():
            if self.mailbox and self.in_order and self.last:
                position = self.last.position if self.drops_rows else self._prepared_to + 1
                if position > self._prepared_to + 1:
                    self.send(Dropped(range(self._prepared_to + 1, position)))
                self._prepared_to = position
                self._pending.append((position, plain(row.get("input_ids"))))
        return True

    def see_collating(self, rows: Any, indices: list[int] | None) -> Collating | None:
        """Before the collator, which may change the rows."""
        with self._recording():
            if self.mailbox and isinstance(rows, list):
                tokens = [_tokens(row) for row in rows]
                return Collating(indices or self._raw_positions(tokens), tokens, None)
        return None

    def explain(self, error: Exception) -> None:
        if self.on_failure and os.getpid() == self._owner:
            self.on_failure(error)

    def send(self, event: Event, *, given_up: bool = False) -> None:
        if self.mailbox:
            self.mailbox.send((loaders.worker_number() or 0, event), given_up=given_up)

    def stop_for(self, found: Report) -> GuardError | None:
        """For a failure that is about to end the run."""
        with self._recording():
            self.send(found)
        self.explain(stop := GuardError(found))
        return stop if not found.ok and self.judge.stops else None

    def _begin_pass(self, row: Row) -> None:
        if self.one_shot:
            same_start = self._first_row == (first := repr(row))
            self._first_row = self._first_row or first
            self._skipped = 0 if same_start or self.last is None else self.last.position + 1
        self._prepared_to = self._skipped - 1
        self._pending.clear()

    def _raw_positions(self, rows: list[Row]) -> list[int] | None:
        """Other ranks' rows may lie between ours."""
        pending, positions = iter(list(self._pending)), []
        self._pending.clear()
        for row in rows:
            if (position := next((at for at, ids in pending if ids == row.get("input_ids")), None)) is None:
                return None
            positions.append(position)
        return positions

    @contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            yield
        except OSError:  # The run is over and a worker reads on, or the disk is full. The verdict counts what came.
            self.mailbox = None
        except Exception as error:
            if debugging():
                raise
            with shielded(Report()):
                self.send(Broken(type(error).__name__))
            self.mailbox = None


class FormatterTap(Ours):
    def __init__(self, function: Callable[[Row], Any], taps: Taps, *, records: bool) -> None:
        self._function, self._taps, self._records = function, taps, records

    def wrapped(self) -> Iterable[object]:
        return [self._function]

    def __call__(self, row: Row) -> Any:
        taps = self._taps
        position = taps.last.position if taps.last else 0
        try:
            text = self._function(row)
        except Exception as error:
            self._stop(row, position, None, error)
            raise
        if not isinstance(text, str):
            self._stop(row, position, text, None)
        elif self._records:
            with taps._recording():
                taps.send(Formatted(position, text))
        return text

    def _stop(self, row: Row, position: int, text: Any, error: Exception | None) -> None:
        taps = self._taps
        found = judge_formatted_row(self._function, row, position, (text, error), taps.judge, where=taps.where)
        if stop := taps.stop_for(found):
            raise stop from error


class CollatorTap(Ours):
    """Stands in for a loader's `collate_fn`, whose attributes a callback may read and set through it."""

    _function: Any
    _taps: Taps
    _name: str
    _records: bool
    _numbered: bool

    def __init__(self, collator: Collator, taps: Taps, *, numbered: bool) -> None:
        own = {"_name": collator.name, "_records": collator.state is not None, "_numbered": numbered}
        vars(self).update(own, _function=collator.function, _taps=taps)

    def wrapped(self) -> Iterable[object]:
        return [self._function]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (CollatorTap,), vars(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_function" not in vars(self):  # As while it is unpickled.
            raise AttributeError(name)
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._function, name, value)

    def __call__(self, rows: Any) -> Any:
        taps = self._taps
        seen = taps.see_collating(rows, loaders.fetched_indices(sys._getframe(1)))
        try:
            batch = self._function(rows)
        except Exception as error:
            named = seen.positions if seen and seen.positions and self._numbered else []
            found = taps.judge(CollatorFailure(self._name, named, error), where=taps.where)
            if (stop := taps.stop_for(found)) is None:
                raise
            if loaders.worker_number() is None:
                raise stop from error
            return loaders.raised_whole(stop)
        with taps._recording():
            if seen:
                taps.send(
                    Collating(seen.positions, seen.rows, _columns(batch) if self._records else None),
                    given_up=not self._records,
                )
        return batch


def untapped(collator: Any) -> Any:
    """A loader of the user's own may be used for a second run."""
    return collator._function if isinstance(collator, CollatorTap) else collator


def _is_read(name: str, value: Any) -> bool:
    """Pictures and sound are left behind."""
    return type(value) in _SMALL or name in (*TOKEN_COLUMNS, "chat_template_kwargs")


def _tokens(row: Any) -> Row:
    if not isinstance(row, Mapping):
        return {}
    if "input_ids" not in row:  # It is the collator that tokenizes.
        return {name: copied(value) for name, value in row.items() if type(value) in _SMALL}
    return {name: copied(plain(row[name])) for name in TOKEN_COLUMNS if name in row}


def _columns(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        return {}
    values = {name: batch[name] for name in (*BATCH_COLUMNS, "completion_mask") if name in batch}
    # A mask of four dimensions is large, and says nothing that we read.
    return {name: plain(value) for name, value in values.items() if getattr(value, "ndim", 2) <= 3}
