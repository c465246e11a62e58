"""Many row numbers in little space: as runs in memory, and as text in a report.

The text is such as "3,100-159". In place of thousands of runs stands one piece that starts with "z": the differences
between the runs' starts and stops, as little-endian 64-bit integers, through zlib and Base64.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

_MOST_SPELLED_OUT = 5000


class RowNumbers(Sequence[int]):
    """In order, and each once. It equals any sequence of the same numbers."""

    def __init__(self, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> None:
        """The runs may overlap, and come in any order."""
        order = np.argsort(starts, kind="stable")
        starts, stops = starts[order], np.maximum.accumulate(stops[order])
        apart = starts[1:] > stops[:-1]
        starts, stops = np.append(starts[:1], starts[1:][apart]), np.append(stops[:-1][apart], stops[-1:])
        smallest = np.int32 if stops.max(initial=0) < 2**31 else np.int64
        self._starts: NDArray[Any] = starts.astype(smallest)
        self._before = np.append(0, np.cumsum(stops - starts)).astype(smallest)
        """How many rows come before each run, and how many there are in all."""

    @classmethod
    def of(cls, positions: ArrayLike) -> RowNumbers:
        starts = np.asarray(positions, dtype=np.int64)
        return cls(starts, starts + 1)

    @classmethod
    def from_text(cls, text: str) -> RowNumbers:
        spelled, packed = [], []
        for piece in filter(None, text.split(",")):
            if piece.startswith("z"):
                packed.append(np.cumsum(np.frombuffer(zlib.decompress(base64.b64decode(piece[1:])), "<i8")))
            else:
                first, _, last = piece.partition("-")
                spelled += [int(first), int(last or first) + 1]
        runs = np.concatenate([np.array(spelled, dtype=np.int64), *packed]).reshape(-1, 2)
        if (runs[:, 1] <= runs[:, 0]).any():
            raise ValueError("a run ends before its start")
        return cls(runs[:, 0], runs[:, 1])

    def text(self) -> str:
        runs = np.column_stack([self._starts, self._starts + np.diff(self._before)])
        if len(runs) > _MOST_SPELLED_OUT:
            steps = np.diff(runs.ravel(), prepend=0).astype("<i8")
            return f"z{base64.b64encode(zlib.compress(steps.tobytes())).decode()}"
        return ",".join(str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in runs.tolist())

    def __len__(self) -> int:
        return int(self._before[-1])

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[int, ...]: ...
    def __getitem__(self, index: int | slice) -> int | tuple[int, ...]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return tuple(self._at(np.arange(chosen.start, chosen.stop, chosen.step)).tolist())
        return int(self._at(np.array(chosen)))

    def __iter__(self) -> Iterator[int]:
        runs = zip(map(int, self._starts), map(int, np.diff(self._before)), strict=True)
        return chain.from_iterable(range(start, start + count) for start, count in runs)

    def __contains__(self, row: object) -> bool:
        if not isinstance(row, int | np.integer) or not 0 <= row <= np.iinfo(self._starts.dtype).max:
            return False
        run = np.searchsorted(self._starts, self._starts.dtype.type(row), side="right") - 1
        return bool(run >= 0 and row - self._starts[run] < self._before[run + 1] - self._before[run])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[np.int64]:
        return self._at(np.arange(len(self))).astype(dtype or np.int64)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(other) == len(self) and np.array_equal(self, other)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowNumbers.from_text, (self.text(),)

    def __repr__(self) -> str:
        more = f", ... {len(self) - 20:,} more" if len(self) > 20 else ""
        return f"[{', '.join(map(str, islice(self, 20)))}{more}]"

    def _at(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        run = np.searchsorted(self._before, indices.astype(self._before.dtype), side="right") - 1
        return self._starts[run] + indices - self._before[run]


def joined(one: str, other: str) -> str:
    """The text of both. A long one is put in order only when it has doubled, so that adding to it stays cheap."""
    text = f"{one},{other}"
    if len(text) > _MOST_SPELLED_OUT and len(text).bit_length() == len(one).bit_length():
        return text
    return RowNumbers.from_text(text).text()
