"""The rows of a dataloader, for a host that shows nothing earlier."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tokguard.evidence import Unchecked
from tokguard.evidence.collation import Collator
from tokguard.evidence.head import MustBeWatched, read_ahead
from tokguard.evidence.preparation import Preparation, inferred
from tokguard.guard.splits import Split
from tokguard.guard.taps import untapped
from tokguard.guard.watching import Watching
from tokguard.upstream import loaders, sft, storage

Adjust = Callable[[Preparation], Preparation]
OPAQUE = Unchecked(
    "the trainer's batches do not come from a torch DataLoader that the guard can reach",
    "return a DataLoader from get_train_dataloader, or an object that holds one in an attribute",
)


def split_of(name: str | None, loader: Any, args: Any, watching: Watching, adjust: Adjust | None = None) -> Split:
    """`adjust` is a host's say in how the rows were prepared."""
    split = Split(name)
    if (inner := loaders.inner_loader(loader)) is None:
        split.unread = OPAQUE
        return split
    (dataset, _), collator = loaders.dataset_of(inner), Collator(untapped(inner.collate_fn))
    if not loaders.collates_rows(inner):
        split.unread = Unchecked("the dataset makes its own batches", "let the DataLoader batch them with a collate_fn")
        return split
    try:
        preparation = inferred(read_ahead(dataset), args, sft.packs(args, training=name is None), collator)
        split.preparation = adjust(preparation) if adjust else preparation
    except MustBeWatched as state:
        split.wait_for_batches("the dataset", str(state))
    split.collated_by(collator)
    if split.watched_because or storage.is_stream(dataset):
        split.watch = watching.watch_of(name)
        split.watch.adjust = adjust
    return split
