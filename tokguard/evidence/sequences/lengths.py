"""How long the rows are before any limit, and what a limit would cut."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tokguard.evidence.rows.row_set import NO_ROWS, RowSet
from tokguard.evidence.sequences.scan import SequenceScan

_MOST_BINS = 64
_LIMITS_SHOWN = 7


class Bin(NamedTuple):
    shortest: int
    longest: int
    rows: int
    over: int
    """How many of the rows are longer than `max_length`."""


class Loss(NamedTuple):
    limit: int
    rows: int
    tokens: int


class Lengths:
    def __init__(self, sequences: SequenceScan) -> None:
        self._sorted = np.sort(sequences.measures.per_sequence("length"))
        self.max_length = sequences.preparation.max_length
        self._cut_at, self._cut = sequences.preparation.cut.limit, len(sequences.measures.marks["cut"])
        self.rows, self.tokens = len(self._sorted), int(self._sorted.sum())
        self.shortest, self.median, self.longest = (self._share(share) for share in (0, 0.5, 1))

    @property
    def barely_over(self) -> int:
        """Rows over `max_length` that `truncated` excuses, since they lose only what follows their stop token."""
        return self.loss(self._cut_at).rows - self._cut if self._cut_at else 0

    def bins(self) -> list[Bin]:
        """Of one width, except that the last takes in the outliers, which would squeeze the others into a corner."""
        reach = min(self.longest, 2 * self._share(0.99))
        if self.max_length and self.max_length <= 4 * reach:
            reach = max(reach, self.max_length + 1)
        width = _power_of_two(-(-reach // _MOST_BINS))
        edges = list(range(0, max(reach, 1) + width, width))
        if self.longest > edges[-1]:
            edges.append(self.longest)
        upto = [0, *np.searchsorted(self._sorted, edges[1:], side="right").tolist()]
        fitting = self.rows - self.loss(self.max_length).rows if self.max_length else self.rows
        return [
            Bin(edges[i] + 1, edges[i + 1], upto[i + 1] - upto[i], max(upto[i + 1] - max(upto[i], fitting), 0))
            for i in range(len(edges) - 1)
        ]

    def losses(self) -> list[Loss]:
        """At `max_length`, and at powers of two from about the median up to the first that cuts nothing."""
        first, last = _power_of_two(self.median).bit_length() - 2, _power_of_two(self.longest).bit_length() - 1
        powers = [2**power for power in range(max(first, 0), last + 1)]
        limits = {*powers[: _LIMITS_SHOWN - 1], *powers[-1:], *filter(None, [self.max_length])}
        return [self.loss(limit) for limit in sorted(limits)]

    def loss(self, limit: int) -> Loss:
        longer = self._sorted[np.searchsorted(self._sorted, limit, side="right") :]
        return Loss(limit, len(longer), int(longer.sum()) - limit * len(longer))

    def _share(self, share: float) -> int:
        return int(self._sorted[round(share * (self.rows - 1))])


def longer_than(sequences: SequenceScan, limit: int, *, with_padding: bool) -> RowSet:
    """The rows whose positions go beyond `limit` as they reach the model."""
    preparation, collated = sequences.preparation, sequences.collated
    if preparation.packed and not {"seq_lengths", "position_ids"} & {*preparation.collation.rows.columns}:
        # The positions run on through all of a packed row.
        over = [row.position for row in collated if len(row.ids) > limit]
        return RowSet(np.array(over, dtype=np.int64), None, numbered=False, counted=False)
    rows, lengths = map(sequences.measures.per_sequence, ("row", "length"))
    most = preparation.max_length if preparation.packed else preparation.cut.limit
    suspects = np.setdiff1d(rows[np.minimum(lengths, most or lengths) > limit], preparation.dropped)
    whole = not preparation.packed and "position_ids" not in sequences.rows.columns
    sizes = {row.position: len(row.ids if with_padding else row.visible()[0]) for row in collated if whole}
    if len(suspects) and (tried := sizes.keys() & set(suspects.tolist())) and max(sizes[at] for at in tried) <= limit:
        return sequences.row_set(NO_ROWS)  # The collator cuts them.
    if not len(suspects) and sizes and min(sizes.values()) > limit:
        suspects = np.unique(rows)  # They are padded to one length.
    return sequences.row_set(suspects)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
