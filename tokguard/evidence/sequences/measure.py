"""The vectorized pass over tokenized rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokguard.evidence.rows.fast_scan import lengths_of
from tokguard.evidence.rows.row_set import RowsByKey
from tokguard.evidence.rows.table import Positions
from tokguard.evidence.sequences.spans import Ints, Mask, Spans
from tokguard.evidence.sequences.special_ids import ABSENT, SpecialIds
from tokguard.upstream.sft import MASKS

IGNORED = -100
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "seq_lengths", "position_ids", *MASKS)
_MOST_TRAILING = 8


@dataclass(frozen=True)
class Cut:
    """The truncation that is yet to be applied to the rows."""

    limit: int | None = None
    keep_end: bool = False

    def applied_to(self, values: Any) -> Any:
        return values[-self.limit :] if self.limit and self.keep_end else values[: self.limit]


@dataclass
class Measures:
    """What the pass found. A sequence is a row, or a part of a packed row."""

    marks: RowsByKey[str] = field(default_factory=RowsByKey)
    sums: Counter[str] = field(default_factory=Counter)
    stops: Counter[int] = field(default_factory=Counter)
    """How many sequences end in each trained stop token."""
    parts: list[Ints] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)
    """The added and special tokens that occur."""
    targets: set[int] = field(default_factory=set)
    lowest: int = 0
    highest: int = 0

    @classmethod
    def merged(cls, parts: Sequence[Measures]) -> Measures:
        whole = cls(RowsByKey(part.marks for part in parts))
        whole.lowest, whole.highest = min(part.lowest for part in parts), max(part.highest for part in parts)
        for part in parts:
            whole.sums.update(part.sums)
            whole.stops.update(part.stops)
            whole.parts += part.parts
            whole.seen |= part.seen
            whole.targets |= part.targets
        whole.parts = [np.concatenate([np.zeros((5, 0), dtype=np.int64), *whole.parts], axis=1)]
        return whole

    def per_sequence(self, fact: str) -> Ints:
        return self.parts[0][("row", "length", "first", "last", "digest").index(fact)]


def measure(
    batches: Iterable[tuple[Any, Positions]], special_ids: SpecialIds, cut: Cut, masks: Sequence[str]
) -> Measures:
    """`masks` are the columns that are meant to keep tokens out of the loss."""
    measures = Measures()
    for batch, positions in batches:
        _Batch(batch, positions, cut, masks, special_ids.pad).add_to(measures, special_ids)
    return measures


def values_of(column: Any) -> Ints:
    if not column.null_count and hasattr(column, "offsets") and len(column):  # flatten() is slower to start.
        offsets = column.offsets.to_numpy()
        values = column.values.slice(offsets[0], offsets[-1] - offsets[0])
    else:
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
        if self.labels is not None and self.ids.dtype == np.int32:
            self.labels = self.labels.astype(np.int32, copy=False)  # Comparing two types is several times slower.
        starts, ends, self.rows = self._sequences()
        self.outer = self._window(starts, ends, cut)
        attention = self._aligned("attention_mask")
        self.unattended = None if attention is None or attention.all() else attention == 0
        if self.unattended is not None:
            attended = Spans(~self.unattended)
            first, after = attended.first_from(starts), attended.last_before(ends) + 1
            starts, ends = (np.where(after > first, edge, starts) for edge in (first, after))
        elif self.labels is not None and len(self.ids):
            ends = self._before_masked_padding(starts, ends, self.labels, pad)
        self.lengths = ends - starts
        self.starts = np.minimum(np.maximum(starts, self.outer[0]), self.outer[1])
        self.ends = np.minimum(np.maximum(ends, self.starts), self.outer[1])
        self.cut_start, self.lost = self.starts > starts, ends - self.ends
        self.cut_end = self.lost > 0

    def add_to(self, measures: Measures, special_ids: SpecialIds) -> None:
        def mark(name: str, flags: Mask) -> None:
            if flags.any():
                measures.marks.add(name, self.rows[flags])

        measures.sums["sequences"] += len(self.rows)
        if not len(self.ids):
            mark("no-targets", self.lengths == 0)
            return
        ids, starts, ends = self.ids, self.starts, self.ends
        trained, misaligned = self._trained(measures)
        if trained.all():
            counts, last = np.maximum(ends - starts - 1, 0), ends - 1
        else:
            targets = Spans(trained)
            counts, last = targets.count(starts + 1, ends), targets.last_before(ends)  # Nothing predicts the first.
        self._note_ids(measures, trained, special_ids)
        size = ends - starts
        stop = self._stop(last, counts > 0, trained, special_ids)
        padded = self._padding_trained(trained, special_ids) & ~misaligned
        first, second, final = self._at(starts), self._at(starts + 1), self._at(ends - 1)
        mark("no-targets", counts == 0)
        mark("masked", counts < size - 1)
        mark("cut", self.cut_start | self._loses_content(stop, special_ids))
        mark("padding-trained", padded)
        mark("no-stop", (counts > 0) & (stop == ABSENT) & ~padded & ~misaligned)
        mark("double-bos", (size > 2) & (first == special_ids.bos) & (second == special_ids.bos) & ~padded)
        two_eos = (size > 2) & (final == special_ids.eos) & (self._at(ends - 2) == special_ids.eos)
        mark("double-eos", two_eos & (last == ends - 1) & ~padded)
        mark("no-bos", (size > 0) & ~self.cut_start & _lacks_bos(first, special_ids))
        measures.sums.update(tokens=int(size.sum()), trained=int(counts.sum()))
        measures.stops += Counter({index: int(np.count_nonzero(stop == index)) for index in special_ids.stops})
        digest = size
        for part in (*(self._at(starts + size * step // 4) for step in (1, 2, 3)), self._sums(ids, starts, ends)):
            digest = digest * 1_000_003 + part
        measures.parts.append(np.stack([self.rows, self.lengths, first, final, digest]))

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
            # axolotl numbers the padding that ends a packed row like one more sequence.
            last = self.ids[self.row_ends[np.searchsorted(self.row_ends, restarts, side="right")] - 1]
            starts = np.union1d(starts, restarts[(self.ids[restarts] != last) | (self.ids[restarts + 1] != last)])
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
        return np.maximum(Spans((self.ids != pad) | (labels != IGNORED)).last_before(ends) + 1, starts)

    def _loses_content(self, stop: Ints, special_ids: SpecialIds) -> Mask:
        """A cut that takes only the newline after a trained stop token loses nothing."""
        harmless = self.cut_end & (stop != ABSENT) & (self.lost <= _MOST_TRAILING)
        for step in range(_MOST_TRAILING) if harmless.any() else ():
            harmless &= (self.lost <= step) | _among(self._at(self.ends + step), list(special_ids.trailing))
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
                uneven = lengths_of(self.batch.column("labels")) != self.row_lengths
                measures.marks.add("labels-uneven", self.positions[uneven])
                misaligned[:] = True  # No label of this batch can be matched with its token.
            return np.ones(len(self.ids), dtype=bool) if allowed is None else allowed, misaligned
        trained = labels != IGNORED
        if allowed is not None:
            measures.marks.add("mask-ignored", self.rows[self._count(trained & ~allowed, self.starts + 1) > 0])
        differing = labels != self.ids
        differing &= trained
        if differing.any():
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

    def _note_ids(self, measures: Measures, trained: Mask, special_ids: SpecialIds) -> None:
        ids, (low, high) = self.ids, special_ids.ordinary
        highest = int(ids.max())
        places = np.flatnonzero(ids < low if highest < high else (ids < low) | (ids >= high))
        measures.highest = max(measures.highest, highest)
        measures.lowest = min(measures.lowest, int(ids[places].min(initial=0)))
        if self.lengths.sum() < len(ids) or self.cut_start.any() or self.cut_end.any():
            owners = np.searchsorted(self.starts, places, side="right") - 1
            places = places[(owners >= 0) & (places < self.ends[owners])]
        found = ids[places]
        special = (found >= 0) & (found <= special_ids.last_special)
        measures.seen.update(distinct := _distinct(found[special]))
        if not measures.targets.issuperset(distinct):
            measures.targets.update(_distinct(found[special & trained[places]]))

    def _stop(self, last: Ints, open_rows: Mask, trained: Mask, special_ids: SpecialIds) -> Ints:
        """The trained stop token that ends each sequence, allowing for what a template writes after it."""
        found = np.full(len(last), ABSENT)
        stops, trailing = list(special_ids.stops), list(special_ids.trailing)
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

    def _padding_trained(self, trained: Mask, special_ids: SpecialIds) -> Mask:
        starts, ends = self.outer
        padded = np.zeros(len(starts), dtype=bool)
        if self.unattended is not None:
            padded |= self._count(trained & self.unattended, starts, ends) > 0
        # Without an attention mask, only a run at either end tells padding from a token with the same id.
        run = 3 if special_ids.pad in special_ids.stops or special_ids.pad == special_ids.bos else 2
        # Text can start with unknown tokens, but then the rows are not all of one length.
        on_the_left = special_ids.pad != special_ids.unk or (len(starts) > 2 and np.ptp(ends - starts) == 0)
        for edge in (starts, ends - run) if on_the_left else (ends - run,):
            found = (ends - starts > run) & (self._at(edge) == special_ids.pad)
            for step in range(run) if found.any() else ():
                found &= (self._at(edge + step) == special_ids.pad) & trained.take(edge + step, mode="clip")
            padded |= found
        return padded

    def _at(self, indices: Ints) -> Ints:
        return self.ids.take(indices, mode="clip")

    def _count(self, flags: Mask, starts: Ints, ends: Ints | None = None) -> Ints:
        return Spans(flags).count(starts, self.ends if ends is None else ends)

    @staticmethod
    def _sums(values: Ints, starts: Ints, ends: Ints) -> Ints:
        """The last value of each window is added by itself, since reduceat takes no index past the end."""
        edges = np.stack([starts, np.maximum(ends - 1, starts)], axis=1).ravel().clip(0, len(values) - 1)
        return np.add.reduceat(values, edges, dtype=values.dtype)[::2] + values.take(ends - 1, mode="clip")


def _lacks_bos(first: Ints, special_ids: SpecialIds) -> Mask:
    opening = special_ids.opening
    if special_ids.adds_bos:
        return ~_among(first, [special_ids.bos, special_ids.pad, *opening[:1]])
    if len(opening) == 2 and opening[0] == special_ids.bos and opening[1] in special_ids.chat:
        return first == opening[1]
    return np.zeros(len(first), dtype=bool)


def _distinct(ids: Ints) -> list[int]:
    """Faster than np.unique where the ids lie close together."""
    lowest = ids.min() if len(ids) else 0
    return (np.flatnonzero(np.bincount(ids - lowest)) + lowest).tolist()


def _among(values: Ints, few: Sequence[int]) -> Mask:
    return (values == np.array(few, dtype=np.int64)[:, None]).any(axis=0)
