"""The vectorized pass over tokenized rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokguard.evidence.hits import Marks
from tokguard.evidence.markers import ABSENT, Markers
from tokguard.evidence.sieve import lengths_of
from tokguard.evidence.table import Positions
from tokguard.upstream.sft import MASKS

IGNORED = -100
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "seq_lengths", "position_ids", *MASKS)
_MOST_TRAILING = 8
_LARGEST_ID = 1 << 22
Ints = NDArray[Any]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Cut:
    """The truncation that is yet to be applied to the rows."""

    limit: int | None = None
    keep_end: bool = False


@dataclass
class Measures:
    """What the pass found. A sequence is a row, or a part of a packed row."""

    marks: Marks[str] = field(default_factory=Marks)
    sums: Counter[str] = field(default_factory=Counter)
    stops: Counter[int] = field(default_factory=Counter)
    """How many sequences end in each trained stop token."""
    parts: list[Ints] = field(default_factory=list)
    seen: Mask = field(default_factory=lambda: np.zeros(0, dtype=bool))
    targets: Mask = field(default_factory=lambda: np.zeros(0, dtype=bool))
    lowest: int = 0
    highest: int = 0

    @classmethod
    def merged(cls, parts: Sequence[Measures]) -> Measures:
        whole = cls(Marks(part.marks for part in parts))
        whole.lowest, whole.highest = min(part.lowest for part in parts), max(part.highest for part in parts)
        whole.make_room()
        for part in parts:
            whole.sums.update(part.sums)
            whole.stops.update(part.stops)
            whole.parts += part.parts
            whole.seen[: len(part.seen)] |= part.seen | part.targets
            whole.targets[: len(part.targets)] |= part.targets
        whole.parts = [np.concatenate([np.zeros((5, 0), dtype=np.int64), *whole.parts], axis=1)]
        return whole

    def make_room(self) -> None:
        missing = min(self.highest, _LARGEST_ID) + 1 - len(self.seen)
        if missing > 0:
            self.seen, self.targets = (np.pad(table, (0, missing)) for table in (self.seen, self.targets))

    def per_sequence(self, fact: str) -> Ints:
        return self.parts[0][("row", "length", "first", "last", "digest").index(fact)]


def measure(batches: Iterable[tuple[Any, Positions]], markers: Markers, cut: Cut, masks: Sequence[str]) -> Measures:
    """`masks` are the columns that are meant to keep tokens out of the loss."""
    measures = Measures()
    for batch, positions in batches:
        _Batch(batch, positions, cut, masks, markers.pad).add_to(measures, markers)
    return measures


def values_of(column: Any) -> Ints:
    values = column.flatten()
    return (values.fill_null(0) if values.null_count else values).to_numpy(zero_copy_only=False)


class _Batch:
    """Sequences as windows `[start, end)` on one flat array of ids."""

    def __init__(self, batch: Any, positions: Positions, cut: Cut, masks: Sequence[str], pad: int) -> None:
        self.batch, self.positions, self.masks = batch, positions, masks
        self.row_lengths = lengths_of(batch.column("input_ids"))
        self.row_ends = np.cumsum(self.row_lengths)
        self.ids = values_of(batch.column("input_ids"))
        self.labels = self._aligned("labels")
        starts, ends, self.rows = self._sequences()
        self.outer = self._window(starts, ends, cut)
        attention = self._aligned("attention_mask")
        self.unattended = None if attention is None or attention.all() else attention == 0
        if self.unattended is not None:
            attended = np.flatnonzero(~self.unattended)
            first, last = np.searchsorted(attended, (starts, ends))
            attended = np.append(attended, 0)
            starts, ends = (np.where(last > first, edge, starts) for edge in (attended[first], attended[last - 1] + 1))
        elif self.labels is not None and len(self.ids):
            ends = self._before_masked_padding(starts, ends, self.labels, pad)
        self.lengths = ends - starts
        self.starts = np.clip(starts, *self.outer)
        self.ends = np.clip(ends, self.starts, self.outer[1])
        self.cut_start, self.lost = self.starts > starts, ends - self.ends
        self.cut_end = self.lost > 0

    def add_to(self, measures: Measures, markers: Markers) -> None:
        def mark(name: str, flags: Mask) -> None:
            measures.marks.add(name, self.rows[flags])

        measures.sums["sequences"] += len(self.rows)
        if not len(self.ids):
            mark("no-targets", self.lengths == 0)
            return
        ids, starts, ends = self.ids, self.starts, self.ends
        trained, misaligned = self._trained(measures)
        everything = bool(trained.all())
        # No token predicts the first one, so it is never a target.
        if everything:
            counts, last = np.maximum(ends - starts - 1, 0), ends - 1
        else:
            where = np.flatnonzero(trained)
            first, after = np.searchsorted(where, (np.minimum(starts + 1, ends), ends))
            counts, last = after - first, where[after - 1] if len(where) else ends - 1
        self._note_ids(measures, None if everything else where)
        size = ends - starts
        stop = self._stop(last, counts > 0, trained, markers)
        padded = self._padding_trained(trained, markers) & ~misaligned
        at = self._at
        mark("no-targets", counts == 0)
        mark("masked", counts < size - 1)
        mark("cut", self.cut_start | self._loses_content(stop, markers))
        mark("padding-trained", padded)
        mark("no-stop", (counts > 0) & (stop == ABSENT) & ~padded & ~misaligned)
        mark("double-bos", (size > 2) & (at(starts) == markers.bos) & (at(starts + 1) == markers.bos) & ~padded)
        two_eos = (size > 2) & (at(ends - 1) == markers.eos) & (at(ends - 2) == markers.eos)
        mark("double-eos", two_eos & (last == ends - 1) & ~padded)
        mark("no-bos", (size > 0) & ~self.cut_start & self._lacks_bos(markers))
        measures.sums.update(tokens=int(size.sum()), trained=int(counts.sum()))
        measures.stops.update(dict(zip(*map(np.ndarray.tolist, np.unique(stop, return_counts=True)), strict=True)))
        digest = size.copy()
        for step in range(1, 4):
            digest = digest * 1_000_003 + at(starts + size * step // 4)
        digest = digest * 1_000_003 + self._sums(ids, starts, ends)
        measures.parts.append(np.stack([self.rows, self.lengths, at(starts), at(ends - 1), digest]))

    def _sequences(self) -> tuple[Ints, Ints, Positions]:
        starts = self.row_ends - self.row_lengths
        if "seq_lengths" in self.batch.schema.names:
            column = self.batch.column("seq_lengths")
            lengths = values_of(column).astype(np.int64)
            if lengths.sum() == len(self.ids):
                ends = np.cumsum(lengths)
                return ends - lengths, ends, np.repeat(self.positions, lengths_of(column))
        position_ids = self._aligned("position_ids")
        if position_ids is not None and len(restarts := np.flatnonzero(position_ids[1:] == 1)) > len(starts):
            starts = np.union1d(starts, restarts)
            owners = np.searchsorted(self.row_ends, starts, side="right")
            return starts, np.append(starts[1:], len(self.ids)), self.positions[owners]
        return starts, self.row_ends, self.positions

    @staticmethod
    def _window(starts: Ints, ends: Ints, cut: Cut) -> tuple[Ints, Ints]:
        if cut.limit is None:
            return starts, ends
        if cut.keep_end:
            return np.maximum(starts, ends - cut.limit), ends
        return starts, np.minimum(ends, starts + cut.limit)

    def _before_masked_padding(self, starts: Ints, ends: Ints, labels: Ints, pad: int) -> Ints:
        """Rows that were padded in advance need not come with an attention mask."""
        if not ((self._at(ends - 1) == pad) & (labels.take(ends - 1, mode="clip") == IGNORED)).any():
            return ends
        real = np.append(-1, np.flatnonzero((self.ids != pad) | (labels != IGNORED)))
        return np.maximum(real[np.searchsorted(real, ends) - 1] + 1, starts)

    def _loses_content(self, stop: Ints, markers: Markers) -> Mask:
        """A cut that takes only the newline after a trained stop token loses nothing."""
        harmless = self.cut_end & (stop != ABSENT) & (self.lost <= _MOST_TRAILING)
        for step in range(_MOST_TRAILING) if harmless.any() else ():
            harmless &= (self.lost <= step) | _among(self._at(self.ends + step), list(markers.trailing))
        return self.cut_end & ~harmless

    def _aligned(self, name: str) -> Ints | None:
        if name not in self.batch.schema.names:
            return None
        column = self.batch.column(name)
        return values_of(column) if np.array_equal(lengths_of(column), self.row_lengths) else None

    def _trained(self, measures: Measures) -> tuple[Mask, Mask]:
        """The tokens that are targets, and the sequences whose labels do not belong to their ids."""
        allowed, labels = None, self.labels
        misaligned = np.zeros(len(self.rows), dtype=bool)
        for name in self.masks:
            if (mask := self._aligned(name)) is not None:
                allowed = mask != 0 if allowed is None else allowed & (mask != 0)
        if labels is None:
            if "labels" in self.batch.schema.names:
                uneven = self.positions[lengths_of(self.batch.column("labels")) != self.row_lengths]
                measures.marks.add("labels-uneven", uneven)
                misaligned = np.isin(self.rows, uneven)
            return np.ones(len(self.ids), dtype=bool) if allowed is None else allowed, misaligned
        trained = labels != IGNORED
        if allowed is not None:
            measures.marks.add("mask-ignored", self.rows[self._count(trained & ~allowed, self.starts + 1) > 0])
        if (differing := (labels != self.ids) & trained).any():
            # Noise on a few inputs is a known technique; a shift changes most of a row.
            shifted = self._count(differing, self.starts) * 2 > self._count(trained, self.starts)
            opening = labels.take(self.starts + np.arange(4)[:, None], mode="clip")
            filled = (opening == opening[0]).all(axis=0) & (self._count(differing, self.starts, self.starts + 4) > 2)
            filled &= self.ends - self.starts > 4
            filled |= self._count(differing & (labels < 0), *self.outer) > 0
            measures.marks.add("labels-differ", self.rows[shifted])
            measures.marks.add("labels-filled", self.rows[filled])
            misaligned = shifted | filled
        return trained, misaligned

    def _note_ids(self, measures: Measures, targets: Ints | None) -> None:
        ids = self.ids
        inside: Mask | None
        if (self.cut_start | self.cut_end).any():
            edges = np.zeros(len(ids) + 1, dtype=np.int8)
            kept = self.ends > self.starts
            edges[self.starts[kept]] += 1
            edges[self.ends[kept]] -= 1
            inside = np.cumsum(edges[:-1], dtype=np.int8).view(bool)
        else:
            inside = None if self.unattended is None else ~self.unattended
        target_ids = None if targets is None else ids[targets if inside is None else targets[inside[targets]]]
        if inside is not None:
            ids = ids[inside]
        lowest, highest = int(ids.min(initial=0)), int(ids.max(initial=0))
        measures.lowest, measures.highest = min(measures.lowest, lowest), max(measures.highest, highest)
        measures.make_room()
        if lowest < 0 or highest > _LARGEST_ID:
            return
        if target_ids is None:
            measures.targets[ids] = True
        else:
            measures.seen[ids] = measures.targets[target_ids] = True

    def _stop(self, last: Ints, open_rows: Mask, trained: Mask, markers: Markers) -> Ints:
        """The trained stop token that ends each sequence, allowing for what a template writes after it."""
        found = np.full(len(last), ABSENT)
        stops, trailing = list(markers.stops), list(markers.trailing)
        waiting = np.flatnonzero(open_rows)
        for back in range(_MOST_TRAILING):
            waiting = waiting[last[waiting] - back > self.starts[waiting]]
            at = last[waiting] - back
            tokens = self.ids[at]
            stopped = _among(tokens, stops) & trained[at]
            found[waiting[stopped]] = tokens[stopped]
            waiting = waiting[~stopped][_among(tokens[~stopped], trailing)]
            if not len(waiting):
                break
        return found

    def _padding_trained(self, trained: Mask, markers: Markers) -> Mask:
        starts, ends = self.outer
        padded = np.zeros(len(starts), dtype=bool)
        if self.unattended is not None:
            padded |= self._count(trained & self.unattended, starts, ends) > 0
        # Without an attention mask, only a run at either end tells padding from a token with the same id.
        run = 3 if markers.pad in markers.stops or markers.pad == markers.bos else 2
        # Text can start with unknown tokens, but then the rows are not all of one length.
        on_the_left = markers.pad != markers.unk or (len(starts) > 2 and np.ptp(ends - starts) == 0)
        for edge in (starts, ends - run) if on_the_left else (ends - run,):
            found = ends - starts > run
            for step in range(run):
                found &= (self._at(edge + step) == markers.pad) & trained.take(edge + step, mode="clip")
            padded |= found
        return padded

    def _lacks_bos(self, markers: Markers) -> Mask:
        first, opening = self._at(self.starts), markers.opening
        if markers.adds_bos:
            return ~_among(first, [markers.bos, markers.pad, *opening[:1]])
        if len(opening) == 2 and opening[0] == markers.bos and opening[1] in markers.chat:
            return first == opening[1]
        return np.zeros(len(first), dtype=bool)

    def _at(self, indices: Ints) -> Ints:
        return self.ids.take(indices, mode="clip")

    def _count(self, flags: Mask, starts: Ints, ends: Ints | None = None) -> Ints:
        first, after = np.searchsorted(np.flatnonzero(flags), (starts, self.ends if ends is None else ends))
        return np.maximum(after - first, 0)

    @staticmethod
    def _sums(values: Ints, starts: Ints, ends: Ints) -> Ints:
        """The last value of each window is added by itself, since reduceat takes no index past the end."""
        edges = np.stack([starts, np.maximum(ends - 1, starts)], axis=1).ravel().clip(0, len(values) - 1)
        return np.add.reduceat(values, edges, dtype=values.dtype)[::2] + values.take(ends - 1, mode="clip")


def _among(values: Ints, few: Sequence[int]) -> Mask:
    return (values[:, None] == np.array(few, dtype=np.int64)).any(axis=1)
