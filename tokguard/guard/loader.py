"""The rows of a dataloader, for a host that shows nothing earlier."""

from __future__ import annotations

from typing import Any

from tokguard.evidence import Unchecked
from tokguard.evidence.sequences.collation import Collator
from tokguard.guard.splits import Split
from tokguard.guard.taps import untapped
from tokguard.host import Host
from tokguard.isolation.code import is_own
from tokguard.report import Report
from tokguard.tasks.task import Task
from tokguard.upstream import loaders

OPAQUE = Unchecked(
    "the trainer's batches do not come from a torch DataLoader that the guard can reach",
    "return a DataLoader from get_train_dataloader, or an object that holds one in an attribute",
)
_OWN_BATCHES = Unchecked("the dataset makes its own batches", "let the DataLoader batch them with a collate_fn")


def split_of(name: str | None, loader: Any, args: Any, task: Task, host: Host) -> Split:
    assert task.preparation is not None
    split, inner = Split(name), loaders.inner_loader(loader)
    if inner is None or not loaders.collates_rows(inner):
        split.cannot_be_read(OPAQUE if inner is None else _OWN_BATCHES)
        return split
    own_batches = any(isinstance(each, list | tuple) or is_own(type(each)) for each in loaders.samplers_of(inner))
    (dataset, _), collator = loaders.dataset_of(inner), Collator(untapped(inner.collate_fn), own_batches=own_batches)
    if (rows := split.read_ahead(dataset)) is not None:
        split.rows = rows if task.raw_in_loader else None
        preparation = task.preparation(rows, args, collator, name is None)
        split.prepared(host.prepared(preparation) if host.prepared else preparation)
    split.collated_by(collator)
    return split


def unseen_steps(loader: Any) -> Report:
    """The guard sees a batch as the collator returns it."""
    own = [kind.__name__ for kind in loaders.iterators_around(loader) if is_own(kind)]
    return Report(summary=[f"not seen: what {name}.__iter__ does to a batch after the collator" for name in own[:1]])
