"""Progress, for a scan that takes long enough to be noticed."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from tokguard.render.terminal import Forgiving

DELAY = 1.5


def track(batches: Iterator[Any], total: int, doing: str = "checking") -> Iterator[Any]:
    """Each batch is a pair of rows and their positions."""
    from tqdm.auto import tqdm

    with tqdm(
        total=total,
        file=Forgiving(sys.stderr),
        desc=f"tokguard: {doing}",
        unit=" rows",
        delay=DELAY,
        mininterval=DELAY,  # A job's log keeps every update.
        leave=False,
    ) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch[1]))
