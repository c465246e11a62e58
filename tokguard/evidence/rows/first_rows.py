"""The rows that can be had before the host reads any."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from tokguard.evidence.rows.table import HeldRows, Rows, StoredRows, image_column, spread
from tokguard.isolation.deadline import TooSlow, at_most
from tokguard.isolation.reach import Reach
from tokguard.report import GuardError
from tokguard.upstream import sft, storage

HEAD_ROWS = 1000
HEAD_IMAGES = 64
"""Rows with decoded images are large."""
MOST_SECONDS = 10
"""A stream may follow a file that never ends, or keep one row in a million."""


class MustBeWatched(Exception):
    """The rows cannot be read without changing the run. The text says why."""


def read_ahead(dataset: Any, *, on_request: bool = False, count: int = HEAD_ROWS) -> Rows:
    """All stored rows, the first of a stream, or a sample of those that are computed on access, which may be costly.

    `on_request` is for a user who has asked to see rows, whatever their code then does.
    """
    if storage.is_arrow(dataset):
        transform = storage.transform(dataset)
        if transform is None or sft.is_trls_own(transform):
            return StoredRows(dataset)
    if type(dataset) in (list, tuple):
        return HeldRows(dict(enumerate(dataset)), f"all {len(dataset):,} {{rows}}")
    reach = Reach(dataset)
    if reach.state and not on_request:
        raise MustBeWatched(reach.state)
    try:
        with reach.run_ahead(), nullcontext() if on_request else at_most(MOST_SECONDS):
            return _first_rows(dataset, count) if storage.is_stream(dataset) else _sample(dataset, count)
    except TooSlow:
        raise MustBeWatched(f"reading ahead takes more than {MOST_SECONDS} s") from None
    except GuardError:  # A guarded handler inside it has found a fault.
        raise
    except Exception as error:
        if on_request:
            raise
        # The run may never reach that row, or may first set up what is missing.
        raise MustBeWatched(f"reading ahead raises {type(error).__name__}") from error


def _first_rows(stream: Iterable[Any], count: int) -> HeldRows:
    rows: dict[int, Any] = {}
    for position, row in enumerate(stream):
        rows[position], count = _own(row), _limit(row, count)
        if len(rows) == count:
            break
    whole = len(rows) < count
    return HeldRows(
        rows, f"all {len(rows):,} {{rows}} of a stream" if whole else f"the first {len(rows):,} {{rows}} of a stream"
    )


def _sample(dataset: Any, count: int) -> HeldRows:
    total = len(dataset)
    positions = spread(total, count)
    coverage = f"{len(positions):,} of {total:,} {{rows}} that are computed on access"
    return HeldRows(
        {at: dataset[at] for at in positions}, coverage if len(positions) < total else f"all {total:,} {{rows}}"
    )


def _limit(row: Any, count: int) -> int:
    return min(count, HEAD_IMAGES) if isinstance(row, dict) and image_column(row) else count


def _own(row: Any) -> Any:
    """A generator may fill one dict again and again."""
    return dict(row) if type(row) is dict else row
