"""The processes of a run."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tokguard.evidence.rows.ranks import Ranks
from tokguard.render.progress import track

_ALONE = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """For a check that one process makes by itself, whether or not the others make it too."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def launched_first() -> bool:
    """For before the ranks have met, when `current_ranks` takes each for the only one."""
    return os.environ.get("RANK", "0") == "0"


def current_ranks() -> Ranks:
    distributed = sys.modules.get("torch.distributed")
    if _ALONE.get() or distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return Ranks(track=track)
    rank, size = distributed.get_rank(), distributed.get_world_size()

    def gather(value: Any) -> list[Any]:
        values = [None] * size
        distributed.all_gather_object(values, value)
        return values

    return Ranks(rank, size, gather, track) if rank == 0 else Ranks(rank, size, gather)
