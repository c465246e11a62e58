"""Short runs of ids: what several have in common, and where one stands in a long array."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from itertools import takewhile

import numpy as np

from tokguard.evidence.turns.spans import Ints, Mask

Run = tuple[int, ...]


def shared_start(runs: Iterable[Sequence[int]]) -> Run:
    return tuple(ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, zip(*runs, strict=False)))


def shared_run(runs: Sequence[Run], blanks: Container[int]) -> Run:
    """Of those that all of them hold, the one with the most ids that are not `blanks`, and then the longest."""
    first, texts = min(runs, key=len), ["".join(map(chr, run)) for run in runs]
    found: list[Run] = [()]
    for start in range(len(first)):
        end = max(start, start + len(found[-1]) - 1)
        while end < len(first) and all("".join(map(chr, first[start : end + 1])) in text for text in texts):
            end += 1
        found.append(first[start:end])
    return max(found, key=lambda run: (sum(index not in blanks for index in run), len(run)))


def index_of(part: Run, whole: Run) -> int | None:
    """Of its last occurrence."""
    places = range(len(whole) - len(part), -1, -1) if part else ()
    return next((at for at in places if whole[at : at + len(part)] == part), None)


def matched(ids: Ints, starts: Ints, ends: Ints, run: Run) -> Ints:
    """How many ids of `run` stand at each of `starts`, before `ends`."""
    if not run or not len(starts):
        return np.zeros(len(starts), dtype=np.int64)
    alike, count = np.ones(len(starts), dtype=bool), np.zeros(len(starts), dtype=np.int64)
    for step, index in enumerate(run):
        alike &= ids.take(starts + step, mode="clip") == index
        count += alike
    return np.maximum(np.minimum(ends - starts, count), 0)


def holding(ids: Ints, starts: Ints, run: Run) -> Ints:
    """Those of `starts` at which all of `run` stands."""
    starts = starts[(starts >= 0) & (starts <= len(ids) - len(run))]
    for step, index in enumerate(run) if len(starts) else ():
        if not (alike := ids[step:].take(starts) == index).all():
            starts = starts[alike]
    return starts


def among(values: Ints, few: Iterable[int]) -> Mask:
    """Faster than np.isin for a few ids."""
    found = np.zeros(values.shape, dtype=bool)
    for index in few:
        found |= values == index
    return found
