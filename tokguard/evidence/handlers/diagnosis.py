"""From one call of a handler to what is wrong with it, trying the other form where that decides."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from tokguard.evidence.handlers.calls import Call, ExtraCalls, Rows, as_cells
from tokguard.evidence.handlers.fault import HandlerFault, Kind, RowOutputError, type_name
from tokguard.evidence.handlers.symptoms import Symptom, batch_symptoms, row_symptoms, same
from tokguard.isolation.code import innermost
from tokguard.report import ROWS_NAMED
from tokguard.text import column_named, is_plain_name
from tokguard.upstream.mapping import is_column, is_lazy, is_table, tokenizer_got_nothing

SAMPLE_ROWS = 8
CALLS_PROBED = 4
_NEIGHBOURS = 4


class _Disguised(list[Any]):
    """A column that prints as something else, to show whether the output depends on how it prints."""

    printed = False

    def __repr__(self) -> str:
        self.printed = True
        return "(column)"


@dataclass
class Diagnosis:
    call: Call
    probing: bool = True
    """Whether a call that did not fail may be followed by more calls."""
    extra: ExtraCalls | None = None
    """By default, they start from the handler's present state."""
    failed: bool = False
    """`map` has raised, so there is no run left to harm."""

    def fault(self) -> HandlerFault | None:
        call = self.call
        if call.error:
            return self._raised(call.error)
        if call.output is None:
            return self._fault("returns-nothing")
        if not isinstance(call.output, Mapping) and not is_table(call.output):
            return self._fault("wrong-type", found=type_name(call.output), sample=call.output)
        if not call.batched:
            return self.marked() if self.probing else None
        if column := _not_a_column(call):
            kind: Kind = "one-value-for-batch" if self._may_call and self._works_on_rows() else "not-a-column"
            return self._fault(
                kind, column=column, found=type_name(call.returned[column]), sample=call.returned[column]
            )
        marked, lengths = self.marked(), call.lengths
        if len(set(lengths.values())) > 1 and not (marked and marked.certain):
            found = ", ".join(f"{length:,} for {column_named(name)}" for name, length in lengths.items())
            return (self.printed_column() if self.probing else None) or self._fault("uneven-columns", found=found)
        return marked

    def printed_column(self) -> HandlerFault | None:
        """The output depends on a column's printed form, even if it was tokenized or changed afterwards."""
        rows = self.call.rows[:SAMPLE_ROWS]
        if not self.call.batched or not self._extra.harmless:
            return None
        given = rows.given(batched=True)
        if not isinstance(given, MutableMapping):
            return None
        names = [name for name, cells in rows.cells.items() if cells and isinstance(cells[0], str | list | dict)]
        disguised = {name: _Disguised(given[name]) for name in names if isinstance(given[name], list)}
        given.update(disguised)
        other = self._extra.call(rows, True, given)
        printed = [name for name, column in disguised.items() if column.printed]
        if not printed or other.error:
            return None
        # Printing a batch for a log changes nothing, and neither time nor a UUID is the column's doing.
        once, twice = (as_cells(self._probe(rows, batched=True).returned) for _ in range(2))
        changed = as_cells(other.returned)
        if any(same(cells, twice.get(name)) and not same(cells, changed.get(name)) for name, cells in once.items()):
            return self._fault("list-in-text", column=printed[0])
        return None

    def _raised(self, error: BaseException) -> HandlerFault:
        call = self.call
        if tokenizer_got_nothing(error):
            return self._fault("empty-batch", error=error)
        if isinstance(error, RowOutputError):
            position = call.rows.positions[error.index]
            return HandlerFault("wrong-type", call.handler.function, [position], found=error.found, error=error)
        # A handler in the wrong form fails on its first call. Later, the rows are to blame.
        if call.rows.positions[0] == 0:
            if call.batched and self._works_on_rows():
                return self._fault("fails-on-batches", error=error)
            if not call.batched and "NoneType" not in str(error) and self._works_on_batches():
                return self._fault("fails-on-rows", error=error)
        culprits = list(islice(self._culprits(call.rows, type(error)), ROWS_NAMED))
        nulls = [name for name, cells in culprits[0].cells.items() if cells[0] is None] if culprits else []
        positions = [rows.positions[0] for rows in culprits] or call.rows.positions
        column = nulls[0] if len(nulls) == 1 and "None" in str(error) and is_plain_name(nulls[0]) else ""
        return HandlerFault("raises", call.handler.function, positions, column=column, error=error)

    def _culprits(self, rows: Rows, kind: type[BaseException]) -> Iterator[Rows]:
        """The single rows that fail, by halving a batch that does."""
        size = len(rows.positions)
        if size == 1:
            yield rows
            return
        for half in (rows[: size // 2], rows[size // 2 :]):
            error = self._probe(half, batched=True).error
            if isinstance(error, kind) and not tokenizer_got_nothing(error):
                yield from self._culprits(half, kind)

    def marked(self) -> HandlerFault | None:
        """The output shows that the handler took its input for the other form."""
        for mark in self._marks(self.call):
            if mark.proof:
                if not self.probing or not self._extra.harmless:
                    continue
                other = self._probe(self.call.rows[:1], batched=not self.call.batched)
                if other.error or not mark.proof(other.returned):
                    continue
            return self._fault(
                mark.kind, column=mark.column, found=mark.found, sample=mark.sample, certain=mark.certain
            )
        return None

    def _marks(self, call: Call) -> Iterator[Symptom]:
        if call.batched:
            return batch_symptoms(call.rows.cells, as_cells(call.returned))
        row = {name: cells[0] for name, cells in call.rows.cells.items()}
        return row_symptoms(row, call.returned, _first_parameter(call.handler.function))

    def _works_on_rows(self) -> bool:
        """None of the first rows works as a batch of one, and some work as rows without being taken apart."""
        singles = _singles(self.call.rows)
        if is_table(self.call.given) or any(_gives_columns(self._probe(row, batched=True)) for row in singles):
            return False
        calls = (self._probe(row, batched=False) for row in singles)
        return any(isinstance(call.output, Mapping) and not _has_a_value_per_letter(call) for call in calls)

    def _works_on_batches(self) -> bool:
        rows = self.call.rows.widened(_NEIGHBOURS)
        calls = (self._probe(row, batched=False) for row in _singles(rows)[1:])
        if not all(call.error or _has_a_value_per_letter(call) for call in calls):
            return False
        batch = self._probe(rows, batched=True)
        return _gives_columns(batch) and bool(batch.returned) and not any(self._marks(batch))

    def _probe(self, rows: Rows, *, batched: bool) -> Call:
        return self._extra.call(rows, batched)

    @property
    def _may_call(self) -> bool:
        return self.failed or self._extra.harmless

    @cached_property
    def _extra(self) -> ExtraCalls:
        return self.extra or ExtraCalls(self.call.handler)

    def _fault(self, kind: Kind, **facts: Any) -> HandlerFault:
        return HandlerFault(kind, self.call.handler.function, self.call.rows.positions, **facts)


class ColumnKinds:
    """The columns and kinds of value that the calls so far have returned, to find the first that differs."""

    def __init__(self) -> None:
        self._names: set[str] | None = None
        self._kinds: dict[str, str] = {}

    def odd(self, call: Call, error: BaseException) -> HandlerFault | None:
        function, positions = call.handler.function, call.rows.positions
        names = {*call.returned, *(call.given if is_lazy(call.given) else call.rows.names)}
        if self._names is not None and (differing := sorted(map(str, names ^ self._names))):
            found = f"only some calls return the column {differing[0]!r}"
            return HandlerFault("unstorable", function, positions, found=found, error=error)
        self._names = names
        for name, value in call.returned.items():
            cells = as_cells({name: value}).get(name, []) if call.batched else [value]
            for index, cell in enumerate(cells):
                if cell is not None and self._kinds.setdefault(name, _kind(cell)) != _kind(cell):
                    rows = [positions[index]] if len(cells) == len(positions) else positions
                    found = f"{name!r} holds {_kind(cell)} here and {self._kinds[name]} before"
                    return HandlerFault("unstorable", function, rows, found=found, error=error)
        return None


def _kind(cell: object) -> str:
    return "a number" if isinstance(cell, int | float) and not isinstance(cell, bool) else type_name(cell)


def _singles(rows: Rows) -> list[Rows]:
    return [rows[index : index + 1] for index in range(min(len(rows.positions), _NEIGHBOURS))]


def _not_a_column(call: Call) -> str | None:
    stream = call.handler.stream
    return next((name for name, value in call.returned.items() if not is_column(value, stream=stream)), None)


def _gives_columns(call: Call) -> bool:
    return isinstance(call.output, Mapping) and _not_a_column(call) is None


def _has_a_value_per_letter(call: Call) -> bool:
    """Every list that was made is as long as a text. One that holds the text's ids would hardly be."""
    sizes = {len(cells[0]) for cells in call.rows.cells.values() if isinstance(cells[0], str)}
    made = [value for name, value in call.returned.items() if not same([value], call.rows.cells.get(name))]
    return bool(made) and all(isinstance(value, list) and len(value) in sizes for value in made)


def _first_parameter(function: Any) -> str:
    try:
        return next(iter(inspect.signature(innermost(function)).parameters), "")
    except (TypeError, ValueError):
        return ""
