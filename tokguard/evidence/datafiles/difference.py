"""Where the rows that `load_dataset` gave differ from the rows in the file."""

from __future__ import annotations

import math
from collections.abc import Iterator
from datetime import date
from typing import Any

import pyarrow as pa

from tokguard.evidence.datafiles.store import BATCH_ROWS

MISSING = "text such as NA or null becomes a missing value"
NUMBER = "text such as 007 or true becomes a number, a boolean or JSON"
TIMESTAMP = "text that looks like a date becomes a timestamp"
KEYS = "objects get the keys of other objects, set to null"
CHANGED = "values change"


def differences(ours: Any, theirs: Any, name: str, their_name: str) -> Iterator[tuple[int, str]]:
    """Each row of one column that differs, and how. Both datasets have the same number of rows."""
    mine, other = ours.select_columns([name]), theirs.select_columns([their_name])
    raw_mine, raw_other = mine.with_format("arrow"), other.with_format("arrow")
    for start in range(0, len(mine), BATCH_ROWS):
        part = slice(start, start + BATCH_ROWS)
        if not _same(raw_mine[part].column(0), raw_other[part].column(0)):
            for row, pair in enumerate(zip(mine[part][name], other[part][their_name], strict=True), start):
                if how := _differs(*pair):
                    yield row, how


def _same(mine: Any, other: Any) -> bool:
    if pa.types.is_string(mine.type) and pa.types.is_large_string(other.type):
        mine = mine.cast(other.type)
    return bool(mine.equals(other))


def _differs(mine: Any, other: Any) -> str | None:
    if mine == other:
        return None
    if isinstance(mine, dict) and isinstance(other, dict):
        if mine.keys() != other.keys():
            return KEYS
        return next(filter(None, (_differs(value, other[key]) for key, value in mine.items())), None)
    if isinstance(mine, list) and isinstance(other, list) and len(mine) == len(other):
        return next(filter(None, map(_differs, mine, other)), None)
    if isinstance(mine, str):
        if isinstance(other, date) or (isinstance(other, str) and other.startswith(f"{mine[:10]} ")):
            return TIMESTAMP
        return MISSING if other is None else CHANGED if isinstance(other, str) else NUMBER
    if isinstance(mine, int | float) and isinstance(other, int | float):
        # The parsers that datasets uses keep about ten decimals.
        rounded = isinstance(mine, float) and math.isclose(mine, other, rel_tol=1e-9, abs_tol=1e-9)
        return None if rounded or (mine != mine and other != other) else CHANGED
    return None if mine is None and other != other else CHANGED
