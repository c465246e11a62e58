"""The first rows of a stream, read without losing any."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from tokguard.evidence.randomness import same_randomness
from tokguard.evidence.table import HeldRows

HEAD_ROWS = 1000
_COMPARED = 3


class Head:
    """If the stream does not start again with the same rows, it is one-shot, and must be read through `replay`."""

    def __init__(self, stream: Iterable[Any]) -> None:
        self._stream = stream
        with same_randomness():
            first = iter(stream)
            rows = list(islice(first, HEAD_ROWS))
        with same_randomness():
            second = iter(stream)
            again = list(islice(second, _COMPARED))
        self.one_shot = repr(again) != repr(rows[:_COMPARED])
        whole = len(rows) < HEAD_ROWS
        coverage = f"all {len(rows):,} rows of a stream" if whole else f"the first {len(rows):,} rows of a stream"
        self.rows = HeldRows(dict(enumerate(rows)), coverage)
        self.position = -1
        """Of the row that `replay` gave last."""
        # Both iterators stay open, since either may have buffered rows.
        self._held = deque([*rows, *again] if self.one_shot else ())
        self._open = deque([first, second] if self.one_shot else ())

    def replay(self) -> Iterator[Any]:
        if not self._held and not self._open:
            self._open.append(iter(self._stream))
            self.position = -1
        while self._held or self._open:
            row = self._held.popleft() if self._held else next(self._open[0], self)
            if row is self:
                self._open.popleft()
                continue
            self.position += 1
            yield dict(row) if isinstance(row, dict) else row
