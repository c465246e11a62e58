"""Tokens as a person reads them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from tokguard.evidence.sequences.measure import Example
from tokguard.evidence.sequences.windows import IGNORED
from tokguard.evidence.tokenizer.special_ids import SpecialIds

_VISIBLE = str.maketrans({" ": "·", "\n": "↵", "\t": "→"})


class Token(NamedTuple):
    id: int
    text: str
    trained: bool
    special: bool


def read_tokens(special_ids: SpecialIds, ids: Sequence[int], labels: Sequence[int] | None = None) -> list[Token]:
    texts = {index: _text(special_ids, index) for index in set(ids)}
    trained = [label != IGNORED for label in labels] if labels and len(labels) == len(ids) else [True] * len(ids)
    return [
        Token(index, texts[index], flag, index in special_ids.added and bool(texts[index].strip()))
        for index, flag in zip(ids, trained, strict=True)
    ]


def spelled(tokens: Sequence[Token]) -> str:
    """A short run of tokens for a finding, with the special ones in brackets."""
    return "".join(
        f"[{token.text}{'' if token.trained else ' masked'}]" if token.special else token.text for token in tokens
    )


def _text(special_ids: SpecialIds, index: int) -> str:
    name, tokenizer = special_ids.name(index), special_ids.tokenizer
    if index in special_ids.added or name == f"id {index}":
        return name
    text = tokenizer.decode([index], clean_up_tokenization_spaces=False)
    if not text or "\ufffd" in text:  # A part of a character, or a lone space marker.
        return " " if name == "▁" else name
    return f" {text.lstrip(' ')}" if name.startswith("▁") and text.strip() else text


def visible(text: str) -> str:
    return text.translate(_VISIBLE)


def both_sides(special_ids: SpecialIds, example: Example) -> list[tuple[str, str]]:
    """A row and a server's prompt, from a little before the first token that differs."""
    start = max(example.at - 3, 0)
    before, lead = example.ids[start : example.at], "" if example.starts_the_row and not start else "... "
    trained, served = example.ids[start:], [*before, *example.served[:6]]
    return [
        ("trained", lead + _one_by_one(special_ids, trained) + ("" if example.ends_the_row else " ...")),
        ("served", lead + _one_by_one(special_ids, served) + (" ..." if len(example.served) > 6 else "")),
    ]


def around(special_ids: SpecialIds, example: Example) -> str:
    """The tokens on both sides of a place. Where some are masked, each stretch says which it is."""
    stretches = [
        (trained, _one_by_one(special_ids, [index for index, _ in group]))
        for trained, group in groupby(zip(example.ids, example.trained, strict=True), key=lambda pair: pair[1])
    ]
    named = [f"{'trained' if trained else 'masked'}: {text}" for trained, text in stretches]
    text = " | ".join(named) if len(stretches) > 1 else stretches[0][1]
    return ("" if example.starts_the_row else "... ") + text + ("" if example.ends_the_row else " ...")


def _one_by_one(special_ids: SpecialIds, ids: Sequence[int]) -> str:
    tokens = read_tokens(special_ids, ids)
    return " ".join(f"[{visible(token.text)}]" if token.special else visible(token.text) for token in tokens)
