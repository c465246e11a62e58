"""Tokens as a person reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tokguard.evidence.sequences.measure import IGNORED
from tokguard.evidence.sequences.special_ids import SpecialIds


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
