"""One scan, divided among the ranks of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from tokguard.evidence import Unavailable

_Result = TypeVar("_Result")
Part = tuple[int, int]


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    """Returns every rank's value. All ranks must call it the same number of times."""
    track: Callable[[Iterator[Any], int], Iterator[Any]] = lambda batches, total: batches
    """Passes batches through, and shows progress."""

    def divide(self, identity: str | None, scan: Callable[[Part], _Result]) -> list[_Result]:
        """The results of `scan` on every part of the data. Ranks whose data differs each scan all of their own.

        This gathers exactly twice, whatever `scan` does, so that no rank is left waiting.
        """
        identities = self.gather(identity)
        together = self.size > 1 and identity is not None and len(set(identities)) == 1
        try:
            result = scan((self.rank, self.size) if together else (0, 1))
        except Exception:
            self.gather(None)
            raise
        results = self.gather(result if together else None)
        if together and any(part is None for part in results):
            raise Unavailable("the scan failed on another rank")
        return results if together else [result]

    def stand_by(self) -> None:
        """In place of `divide`, on a rank that has nothing to scan."""
        self.divide(None, lambda part: None)


ALONE = Ranks()
