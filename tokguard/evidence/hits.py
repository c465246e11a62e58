"""The rows that a fact holds for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from tokguard.catalogue import Problem
from tokguard.evidence.table import Positions
from tokguard.report import ROWS_NAMED

_Key = TypeVar("_Key", bound=Hashable)
_PLAIN_NAME = re.compile(r"[A-Za-z_]{1,40}[0-9]{0,4}|Unnamed: [0-9]+|__index_level_[0-9]__")
NO_ROWS: Positions = np.zeros(0, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Hits:
    positions: Positions
    total: int
    excerpts: tuple[tuple[str, str], ...] = ()
    numbered: bool = True
    """False for packed rows, whose positions would mean nothing to the user."""
    details: tuple[tuple[str, str], ...] = ()

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def are_all(self) -> bool:
        """All of several rows."""
        return len(self) >= max(self.total, 2)

    def problem(self, message: str, *, help: str, **more: Any) -> Problem:
        rows = self.positions[:ROWS_NAMED].tolist() if self.numbered else []
        return Problem(message, help, rows, len(self), self.total, details=self.details, excerpts=self.excerpts, **more)


class Marks(Generic[_Key]):
    """Row numbers by what is true of them, collected batch by batch and rank by rank."""

    def __init__(self, parts: Iterable[Marks[_Key]] = ()) -> None:
        self._arrays: dict[_Key, list[Positions]] = defaultdict(list)
        self._singles: dict[_Key, list[int]] = defaultdict(list)
        self._sorted: dict[_Key, Positions] = {}
        for part in parts:
            for key in part.kinds():
                self._arrays[key] += part._unsorted(key)

    def add(self, key: _Key, positions: Positions | int) -> None:
        self._sorted.pop(key, None)
        if isinstance(positions, int):
            self._singles[key].append(positions)
        elif len(positions):
            self._arrays[key].append(positions)

    def kinds(self) -> list[_Key]:
        return sorted({*self._arrays, *self._singles}, key=repr)

    def __getitem__(self, key: _Key) -> Positions:
        """Sorted. A packed row stands once for each of its sequences."""
        if key not in self._sorted:
            self._sorted[key] = np.sort(np.concatenate(self._unsorted(key)))
        return self._sorted[key]

    def _unsorted(self, key: _Key) -> list[Positions]:
        return [np.array(self._singles.get(key, ()), dtype=np.int64), *self._arrays.get(key, ())]


def clipped(value: object, width: int = 100) -> str:
    text = value if isinstance(value, str) else repr(value)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def is_plain_name(column: object) -> bool:
    """Whether a column's name may go into a message. In a CSV file without a header, it is the text of a row."""
    return isinstance(column, str) and _PLAIN_NAME.fullmatch(column) is not None


def column_named(name: str) -> str:
    return repr(name) if is_plain_name(name) else "another column"
