"""How a torch DataLoader, accelerate's wrappers and a `datasets` stream hand rows to a collator."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import datasets

_WRAPPERS_DEEP = 4


def inner_loader(loader: Any) -> Any:
    """The DataLoader itself, inside whatever wraps it. None if the batches come from something else."""
    from torch.utils.data import DataLoader

    level = [loader]
    for _ in range(_WRAPPERS_DEEP):
        # accelerate's wrapper claims to be a DataLoader, so its real type is asked.
        if found := [candidate for candidate in level if issubclass(type(candidate), DataLoader)]:
            return found[0] if len(found) == 1 else None
        attributes = (value for holder in level for value in getattr(holder, "__dict__", {}).values())
        level = [value for value in attributes if hasattr(type(value), "__iter__")]
    return None


def dataset_of(loader: Any) -> tuple[Any, bool]:
    """Its dataset, and whether accelerate passes on only this rank's share of the rows."""
    shares = type(loader.dataset).__name__ == "IterableDatasetShard"
    return (loader.dataset.dataset if shares else loader.dataset), shares


def collates_rows(loader: Any) -> bool:
    """With `batch_size=None`, a loader passes on what the dataset gives."""
    return loader.batch_sampler is not None


def samplers_of(loader: Any) -> list[Any]:
    """What chooses the rows of a batch, from the outside in."""
    found = [loader.batch_sampler]
    for _ in range(_WRAPPERS_DEEP):
        found.append(getattr(found[-1], "batch_sampler", getattr(found[-1], "sampler", None)))
    return [sampler for sampler in found if sampler is not None]


def iterators_around(loader: Any) -> list[type]:
    """The classes whose `__iter__` a batch passes on its way from the collator to the trainer."""
    return [
        kind for holder in (loader, inner_loader(loader)) for kind in type(holder).__mro__ if "__iter__" in vars(kind)
    ]


def fetched_indices(caller: FrameType | None) -> list[int] | None:
    """The rows of a map-style dataset that the loader is collating, given the frame that called the collator."""
    indices = caller.f_locals.get("possibly_batched_index") if caller else None
    if isinstance(indices, list) and all(hasattr(index, "__index__") for index in indices):
        return [int(index) for index in indices]
    return None


def worker_number() -> int | None:
    """None outside of a dataloader's workers."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    return None if worker is None else worker.id


def raised_whole(error: Exception) -> Any:
    """What a collator in a worker returns to have the loader raise `error` as it is, and not rebuilt from its text."""
    from torch._utils import ExceptionWrapper

    carrier = ExceptionWrapper((type(error), error, None))
    vars(carrier)["reraise"] = _Raise(error)
    return carrier


class _Raise:
    def __init__(self, error: Exception) -> None:
        self.error = error

    def __call__(self) -> None:
        raise self.error


def takes_filters(stream: Any) -> bool:
    """Whether a filter that keeps every row leaves the stream as it was. A subclass would lose its own methods."""
    if type(stream) not in (datasets.IterableDataset, _Explained):
        return False
    return stream._formatting is None or not stream._formatting.is_table


def steps_after(stream: Any, tap: Callable[..., Any]) -> tuple[bool, bool]:
    """Whether any step behind the filter `tap` takes rows in batches, and whether any is a filter."""
    step, batches, filters = stream._ex_iterable, False, False
    while step is not None and getattr(step, "mask_function", None) != tap:
        batches |= bool(getattr(step, "batched", False)) or _rebatches(step)
        filters |= hasattr(step, "mask_function")
        step = getattr(step, "ex_iterable", None)
    return batches, filters


def _rebatches(step: Any) -> bool:
    return type(step).__name__ == "RebatchedArrowExamplesIterable" and step.batch_size != 1


def source_of(stream: Any) -> Any:
    """The first step of a stream."""
    step = stream._ex_iterable
    while hasattr(step, "ex_iterable"):
        step = step.ex_iterable
    return step


def failed_in_stream(error: BaseException) -> bool:
    """This holds for a worker's error too, whose traceback arrives as text."""
    return "iterable_dataset.py" in "".join(traceback.format_exception(error))


def explaining(stream: Any, explain: Callable[[Exception], None]) -> Any:
    """Make a stream of our own making call `explain` when reading it fails. That may raise a better error."""
    stream.__class__, stream.explain = _Explained, explain
    return stream


class _Explained(datasets.IterableDataset):
    explain: Callable[[Exception], None]

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from super().__iter__()
        except Exception as error:
            self.explain(error)
            raise
