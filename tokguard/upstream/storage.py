"""How `datasets` stores rows, and how a stream is built."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray


def stored_positions(dataset: Any) -> NDArray[np.int64] | None:
    """Where each row lies in `dataset.data` after a shuffle, select or filter. None if the two agree."""
    if dataset._indices is None:
        return None
    return dataset._indices.column(0).to_numpy().astype(np.int64)


def as_stored(dataset: Any) -> Any:
    """The dataset before any shuffle or filter since its last `map`."""
    whole = copy.copy(dataset)
    whole._indices = None
    whole._fingerprint += "-stored"
    return whole


def fingerprint(dataset: Any) -> str:
    return dataset._fingerprint


def is_stream(dataset: Any) -> bool:
    return not hasattr(dataset, "__len__") or any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)


def transform(dataset: Any) -> Callable[..., Any] | None:
    """The function given to `with_transform`."""
    return dataset._format_kwargs.get("transform") if dataset.format["type"] == "custom" else None


def stream_of(rows: Callable[[], Iterator[Any]], like: Any = None) -> Any:
    """An IterableDataset that calls `rows` for each pass. `from_generator` would pickle the function to hash it."""
    from datasets import IterableDataset
    from datasets.iterable_dataset import ExamplesIterable

    return IterableDataset(ExamplesIterable(lambda: enumerate(rows()), {}), info=like.info if like else None)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    import datasets

    shown = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            datasets.enable_progress_bars()
