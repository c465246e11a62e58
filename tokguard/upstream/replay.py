"""Preparing some of the rows that were prepared a moment ago, from the results of that time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from datasets.fingerprint import generate_random_fingerprint
from datasets.table import InMemoryTable
from numpy.typing import NDArray

from tokguard.upstream import storage
from tokguard.upstream.patching import replaced

Numbers = NDArray[np.int64]


class Replay:
    """For a preparation whose maps and filters each look at one row at a time.

    A step is taken from the earlier run only while the steps so far are the same, and none has moved a row.
    """

    def __init__(self) -> None:
        self._numbers: Numbers = np.zeros(0, dtype=np.int64)
        self._steps: list[tuple[object, Any]] = []
        """What tells each step from others, and the dataset that a map gave or the rows that a filter kept."""

    def covers(self, numbers: Numbers) -> bool:
        return bool(self._steps) and bool(np.isin(numbers, self._numbers).all())

    @contextmanager
    def of(self, numbers: Numbers) -> Iterator[None]:
        """Around the preparation of the rows with these numbers, in their order."""
        if not self.covers(numbers):
            self._numbers, self._steps = numbers, []
        run = _Run(self._steps, np.searchsorted(self._numbers, numbers), records=not self._steps)
        with ExitStack() as patches:
            for name in ("map", "filter", "shuffle", "sort"):
                patches.enter_context(replaced(Dataset, name, partial(run.stand_in, name)))
            yield


class _Run:
    def __init__(self, steps: list[tuple[object, Any]], places: Numbers, *, records: bool) -> None:
        self._steps, self._earlier, self._places, self._records = steps, iter(steps), places, records
        self._in_step = True

    def stand_in(self, name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        def step(rows: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._in_step or len(rows) != len(self._places):
                return real(rows, *args, **kwargs)
            self._in_step = False  # A filter calls `map` itself.
            if name not in ("map", "filter"):
                return real(rows, *args, **kwargs)
            function = args[0] if args else kwargs.get("function")
            identity = name, getattr(function, "__code__", None), kwargs.get("desc"), sorted(rows.column_names)
            if self._records:
                return self._recorded(identity, rows, real(rows, *args, **kwargs))
            known, outcome = next(self._earlier, (None, None))
            return self._replayed(rows, outcome) if known == identity else real(rows, *args, **kwargs)

        return step

    def _recorded(self, identity: tuple[Any, ...], rows: Any, result: Any) -> Any:
        self._in_step = len(result) == len(rows)
        if identity[0] == "filter":
            self._steps.append((identity, np.isin(storage.positions(rows), storage.positions(result))))
        elif self._in_step and storage.stored_positions(result) is None:
            self._steps.append((identity, result))
        else:
            self._in_step = False
        return result

    def _replayed(self, rows: Any, outcome: Any) -> Any:
        if not isinstance(outcome, Dataset):
            self._in_step = bool((kept := outcome[self._places]).all())
            return rows if self._in_step else rows.select(np.flatnonzero(kept), keep_in_memory=True)
        self._in_step = True
        # Slices copy nothing, and leave a dataset without indices, as a map does.
        runs = np.split(self._places, np.flatnonzero(np.diff(self._places) != 1) + 1)
        table = pa.concat_tables([outcome.data.fast_slice(int(run[0]), len(run)) for run in runs])
        return Dataset(InMemoryTable(table), outcome.info.copy(), fingerprint=generate_random_fingerprint())
