"""What a `formatting_func` makes of raw rows, without calling one that has state."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tokguard.evidence.rows.table import Positions, Row, Rows, StoredRows
from tokguard.isolation.code import code_of, outcome, read_bytecode
from tokguard.isolation.reach import Reach

_SAMPLE = 16


@dataclass(frozen=True)
class Formatting:
    """A formatter's text for a row: from a call if it is free of state, or else from what the host's own calls gave."""

    function: Callable[[Any], Any]
    reach: Reach
    outputs: Rows | None = None
    """With the column `text`."""

    @classmethod
    def of(cls, function: Callable[[Any], Any] | None) -> Formatting | None:
        return None if function is None else cls(function, Reach(function))

    @property
    def watched(self) -> bool:
        return self.reach.state is not None

    def seen(self, positions: Positions) -> dict[int, str]:
        if self.outputs is None:
            return {}
        known = positions[[self.outputs.has(position) for position in positions.tolist()]]
        return {position: row["text"] or "" for position, row in self.outputs.each(["text"], known)}

    def first_texts(self, rows: Rows) -> list[str]:
        few = np.array(rows.spread(4), dtype=np.int64)
        if self.watched:
            return list(self.seen(few).values())
        with self.reach.run_ahead():
            return [self._text_of(copy.deepcopy(row)) for _, row in rows.each(rows.columns, few)]

    def text_for(self, row: Row) -> str:
        """Only of a formatter that is not watched."""
        with self.reach.run_ahead():
            return self._text_of(copy.deepcopy(row))

    def columns_passed_over(self, rows: Rows) -> list[str]:
        """Columns of text that it reads, and whose words make no difference to what it returns."""
        few = [rows.row(position, rows.columns) for position in rows.spread(4)]
        read = [name for name in self._columns_asked_for(rows) if all(isinstance(row[name], str) for row in few)]
        texts = list(map(self.text_for, few))
        same = [name for name in read if [self.text_for(row | {name: f"Zq {row[name][::-1]}"}) for row in few] == texts]
        return [name for name in same if name in self._constants and all(texts) and len({row[name] for row in few}) > 2]

    def columns_read(self, rows: Rows) -> list[str]:
        """Or all of them, if that cannot be told."""
        return self._columns_asked_for(rows) or rows.columns

    def _columns_asked_for(self, rows: Rows) -> list[str]:
        read = set(self._constants) if self.watched else set()

        class Noting(dict[str, Any]):
            def __getitem__(self, key: str) -> Any:
                read.add(key)
                return super().__getitem__(key)

            def get(self, key: str, default: Any = None) -> Any:
                read.add(key)
                return super().get(key, default)

        with self.reach.run_ahead():
            for position in () if self.watched else rows.spread(4):
                self._text_of(Noting(copy.deepcopy(rows.row(position, rows.columns))))
        return [name for name in rows.columns if name in read]

    def printed_nulls(self, rows: Rows, columns: list[str]) -> Iterator[tuple[str, Positions]]:
        """For each column, the rows whose null it turns into the word None, as an f-string does without complaint."""
        printing_none = self._seen_printing_none if self.watched else self._printing_none
        for column in columns:
            nulls = _nulls(rows, column)
            if len(nulls) and printing_none(rows, column, nulls[:: len(nulls) // _SAMPLE + 1]):
                yield column, np.array(printing_none(rows, column, nulls), dtype=np.int64)

    @cached_property
    def _constants(self) -> set[str]:
        """The strings in its code."""
        code = code_of(self.function)
        return read_bytecode(code).texts if code else set()

    def _text_of(self, row: Row) -> str:
        """Empty where it fails, which the handler rules report."""
        text, _ = outcome(self.function, row)
        return text if isinstance(text, str) else ""

    def _printing_none(self, rows: Rows, column: str, positions: Positions) -> list[int]:
        found = []
        with self.reach.run_ahead():
            for position, row in rows.each(rows.columns, positions):
                without, text = (self._text_of(copy.deepcopy(given)) for given in (row | {column: ""}, row))
                if without and text.count("None") > without.count("None"):
                    found.append(position)
        return found

    def _seen_printing_none(self, rows: Rows, column: str, positions: Positions) -> list[int]:
        """The word is in the text more often than the row, the code and the formatter's other texts explain."""
        if any("None" in constant for constant in self._constants):
            return []
        others = self.seen(np.array(rows.spread(_SAMPLE), dtype=np.int64))
        usual = min((text.count("None") for text in others.values()), default=0)
        texts, found = self.seen(positions), []
        for position, row in rows.each(rows.columns, positions):
            said = repr([value for value in row.values() if value is not None])
            if texts.get(position, "").count("None") > usual + said.count("None"):
                found.append(position)
        return found


def _nulls(rows: Rows, column: str) -> Positions:
    if not isinstance(rows, StoredRows):
        return np.array([at for at, row in rows.each([column]) if row[column] is None], dtype=np.int64)
    if not rows.dataset.data.column(column).null_count:
        return np.zeros(0, dtype=np.int64)
    return np.concatenate([at[np.array(batch.column(0).is_null())] for batch, at in rows.batches([column])])
