"""The piece of a tokenized row that a finding shows."""

from __future__ import annotations

from tokguard.evidence.batches import Collated
from tokguard.evidence.markers import Markers
from tokguard.evidence.measure import IGNORED
from tokguard.evidence.preparation import Preparation
from tokguard.evidence.tokens import read_tokens, spelled

_SHOWN = ("input_ids", "labels", "attention_mask")


def unpadded(preparation: Preparation, markers: Markers, position: int) -> tuple[list[int], list[int]]:
    """The ids and labels of one row as they reach the loss, without masked padding."""
    rows = preparation.rows
    collated = None if preparation.packed and preparation.numbered else preparation.collation.results.get(position)
    if collated and not collated.unchanged:
        ids, labels = collated.visible()
    elif not rows.has(position):  # A stream has dropped it.
        return [], []
    else:
        row = rows.row(position, [name for name in _SHOWN if name in rows.columns])
        ids, labels, attention = (preparation.cut.applied_to(row.get(name) or []) for name in _SHOWN)
        if len(ids) == len(labels) == len(attention):
            ids, labels = Collated(position, ids, labels, attention, unchanged=True, unmasked=False).visible()
    if len(labels) != len(ids):
        return ids, []
    end = len(ids)
    while end and (ids[end - 1], labels[end - 1]) == (markers.pad, IGNORED):
        end -= 1
    end += markers.pad in markers.stops  # The first of them may be meant as the stop token.
    return ids[:end], labels[:end]


def excerpt(preparation: Preparation, markers: Markers, position: int, show: str) -> tuple[str, str]:
    """`show` is how the row "starts" or "ends", or where it "holds" the unknown token."""
    ids, labels = unpadded(preparation, markers, position)
    if not ids:
        return f"row {position}", "is empty" if preparation.rows.has(position) else "is gone"
    unknown = ids.index(markers.unk) if show == "holds" and markers.unk in ids else 0
    start = max(len(ids) - 10 if show == "ends" else unknown - 6, 0)
    part = slice(start, start + 12)
    text = spelled(read_tokens(markers, ids[part], labels[part]))
    label = f"row {position} {show}" if preparation.numbered else f"one {show}"
    return label, "... " * (start > 0) + text + " ..." * (part.stop < len(ids))
