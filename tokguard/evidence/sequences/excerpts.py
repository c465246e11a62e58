"""The piece of a tokenized row that a finding shows."""

from __future__ import annotations

from tokguard.evidence.rows.row_set import Excerpt
from tokguard.evidence.sequences.batches import Collated
from tokguard.evidence.sequences.preparation import Preparation
from tokguard.evidence.sequences.tokens import read_tokens, spelled
from tokguard.evidence.sequences.windows import IGNORED
from tokguard.evidence.tokenizer.special_ids import SpecialIds

_SHOWN = ("input_ids", "labels", "attention_mask")


def unpadded(preparation: Preparation, special_ids: SpecialIds, position: int) -> tuple[list[int], list[int]]:
    """The ids and labels of one row as they reach the loss, without masked padding."""
    rows = preparation.rows
    collated = None if preparation.packed and preparation.numbered else preparation.collation.results.get(position)
    if collated and not collated.unchanged:
        ids, labels = map(preparation.cut_later.applied_to, collated.visible())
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
    while end and (ids[end - 1], labels[end - 1]) == (special_ids.pad, IGNORED):
        end -= 1
    end += special_ids.pad in special_ids.stops  # The first of them may be meant as the stop token.
    return ids[:end], labels[:end]


def excerpt(preparation: Preparation, special_ids: SpecialIds, position: int, show: str) -> Excerpt:
    """`show` is how the row "starts" or "ends", or where it "holds" the unknown token."""
    ids, labels = unpadded(preparation, special_ids, position)
    if not ids:
        return Excerpt(position, "", "is empty" if preparation.rows.has(position) else "is gone")
    unknown = ids.index(special_ids.unk) if show == "holds" and special_ids.unk in ids else 0
    start = max(len(ids) - 10 if show == "ends" else unknown - 6, 0)
    part = slice(start, start + 12)
    text = spelled(read_tokens(special_ids, ids[part], labels[part]))
    before, after = "... " if start else "", " ..." if part.stop < len(ids) else ""
    return Excerpt(position if preparation.numbered else None, show, before + text + after)
