"""Tokens and markers that belong elsewhere, and rows that end where their answer should start."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from tokguard.evidence.tokenizer.special_ids import ABSENT, SpecialIds
from tokguard.evidence.turns.lexer import Tokens
from tokguard.evidence.turns.runs import among
from tokguard.evidence.turns.sightings import Sighting
from tokguard.evidence.turns.spans import Ints, Mask

END_MARKER = re.compile(
    r"(<[|｜][\w▁]*(?:end|eot|eos|eom|return|stop)[\w▁]*[|｜]>|</s>|<eos>|<eot>|<end_of_(?:turn|text|utterance)>"
    r"|<turn\|>|\[EOS\])\s*$",
    re.IGNORECASE,
)
_OPEN_HEADER = re.compile(
    r"(?:#+ ?(?:response|answer|assistant|reply|output):?|\b(?:response|answer|assistant):|\[/INST\])\s*$", re.I
)
_TAIL, _KEY, _MOST_TAILS = 16, 4, 4096


def stray_bos(tokens: Tokens, special_ids: SpecialIds) -> Iterator[Sighting]:
    if special_ids.bos in (ABSENT, special_ids.pad, special_ids.unk, *special_ids.stops):
        return
    places = tokens.added[tokens.added_ids == special_ids.bos]
    owners = tokens.owners(places)
    stray = places > tokens.starts[owners]
    before = places - 1
    for _ in range(2):
        before = before - among(tokens.at(before), special_ids.spaces)
    opens = among(tokens.at(before), {*special_ids.stops, *special_ids.closing, special_ids.pad, special_ids.bos})
    stray &= ~opens & (before >= tokens.starts[owners])
    yield Sighting("stray-bos", owners[stray], places[stray])


class Tails:
    """The text before each sequence's stop token. Only tails that end like a marker or a header are decoded."""

    def __init__(self, special_ids: SpecialIds) -> None:
        self._special_ids = special_ids
        self._known, self._telling = np.zeros((2, special_ids.size + 1), dtype=bool)
        self._marks: dict[bytes, str | None] = {}

    def sightings(self, tokens: Tokens) -> Iterator[Sighting]:
        special_ids, ends = self._special_ids, tokens.ends
        for _ in range(4):
            closing = among(tokens.at(ends - 1), special_ids.spaces | special_ids.stops) & (ends > tokens.starts)
            if not closing.any():
                break
            ends = ends - closing
        owners = np.flatnonzero(self._could_tell(tokens.at(ends - 1)) & (ends > tokens.starts))
        if not len(owners):
            return
        keys = tokens.at(np.maximum(ends[owners, None] + np.arange(-_KEY, 0), tokens.starts[owners, None]))
        distinct, first, groups = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        for group, (key, owner) in enumerate(zip(distinct, owners[first].tolist(), strict=True)):
            if key.tobytes() not in self._marks and len(self._marks) < _MOST_TAILS:
                tail = tokens.ids[max(ends[owner] - _TAIL, tokens.starts[owner]) : ends[owner]]
                self._marks[key.tobytes()] = self._mark(special_ids.text(tail.tolist()))
            if mark := self._marks.get(key.tobytes()):
                yield Sighting(mark, chosen := owners[groups.ravel() == group], ends[chosen])

    def _could_tell(self, last: Ints) -> Mask:
        """By its own text, or because many rows end in it."""
        name, last = self._special_ids.name, last.clip(0, len(self._known) - 1)
        for index in set(last[~self._known[last]].tolist()):
            self._known[index], self._telling[index] = True, name(index).rstrip("ĊĠ").endswith((">", "]", ":"))
        telling, ordered = self._telling[last], np.sort(last)
        # An id that ends more than a quarter of the rows stands at one of the quartiles.
        for index in set(ordered[np.arange(4) * len(last) // 4].tolist()) if len(last) else ():
            if np.count_nonzero(alike := last == index) * 4 > len(last) and name(index)[-1:].isalpha():
                telling |= alike
        return telling

    def _mark(self, text: str) -> str | None:
        if (found := END_MARKER.search(text)) and found.group(1) not in self._special_ids.template.text:
            known = found.group(1) in self._special_ids.added.values()
            return None if known else f"foreign-end {found.group(1)}"
        return "open-header" if _OPEN_HEADER.search(text) else None
