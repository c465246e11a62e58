"""What transformers does on top of plain decoding, which a stream has to repeat piece by piece."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

# `clean_up_tokenization` makes these replacements, in this order.
CLEAN_UP = (
    (" .", "."),
    (" ?", "?"),
    (" !", "!"),
    (" ,", ","),
    (" ' ", "'"),
    (" n't", "n't"),
    (" 'm", "'m"),
    (" 's", "'s"),
    (" 've", "'ve"),
    (" 're", "'re"),
)
at_risk = re.compile(r" (?:[.?!,']|n[ ']|n?\Z)").search  # of losing a space to the clean-up
_FORCE_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_LEAF = "[LEAF]"


def cleans_up(tokenizer: Any) -> bool:
    """Whether `decode` removes spaces before punctuation. transformers 5 ignores the setting for a Rust BPE model."""
    if not getattr(tokenizer, "clean_up_tokenization_spaces", False):
        return False
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    return type(model).__name__ != "BPE" or bool(getattr(tokenizer, _FORCE_CLEAN_UP, True))


class CleanUp:
    """`clean_up_tokenization_spaces` for text that comes in chunks. It holds back what could begin a replacement."""

    def __init__(self) -> None:
        self.held: dict[str, str] = {}

    def feed(self, text: str, final: bool = False) -> str:
        held = self.held
        for old, new in CLEAN_UP:
            text = held.pop(old, "") + text
            if " " not in text:
                if not held:
                    break
                continue
            *before, rest = text.split(old)
            start = rest.rfind(" ")
            if not final and start >= 0 and old.startswith(rest[start:]):
                rest, held[old] = rest[:start], rest[start:]
            text = new.join([*before, rest])
        return text


def plain_backend(tokenizer: Any) -> Any:
    """The Rust tokenizer, unless there is none or the model's class decodes in a way of its own."""
    owners = [kind for kind in type(tokenizer).__mro__ if {"decode", "_decode"} & vars(kind).keys()]
    stock = all(kind.__module__.startswith("transformers.tokenization_") for kind in owners)
    return getattr(tokenizer, "backend_tokenizer", None) if stock else None


def decodes_byte_level(backend: Any) -> bool:
    """Whether a Rust tokenizer only joins its tokens' bytes. CLIP's class replaces `decode` on the instance."""
    return type(getattr(backend, "decoder", None)).__name__ == "ByteLevel" and "decode" not in vars(backend)


def rewrites_bytes(tokenizer: Any) -> bool:
    """Whether decoding replaces runs of bytes by others, as MyT5 does."""
    return hasattr(tokenizer, "merge_rewriter") and hasattr(tokenizer, "decompose_rewriter")


def rewritten_for_good(tokenizer: Any, tokens: Sequence[str]) -> int:
    """How many of the first `tokens` decode the same whatever follows them."""
    unmerged: list[str] = []
    tokens_behind = {0: 0}
    for end, replacement in _matches(tokenizer.merge_rewriter.reverse_hash_tree, tokens):
        unmerged += replacement
        tokens_behind[len(unmerged)] = end
    ends = [end for end, _ in _matches(tokenizer.decompose_rewriter.reverse_hash_tree, unmerged)]
    return max((tokens_behind.get(end, 0) for end in ends), default=0)


def _matches(tree: dict[str, Any], tokens: Sequence[str]) -> list[tuple[int, list[str]]]:
    """The end and the replacement of each longest match, up to the first that more tokens could lengthen."""
    matches, start = [], 0
    while start < len(tokens):
        node, match = tree, (start + 1, [tokens[start]])
        for position in range(start, len(tokens)):
            if tokens[position] not in node:
                break
            node = node[tokens[position]]
            if _LEAF in node:
                match = (position + 1, node[_LEAF])
        else:
            if node.keys() != {_LEAF}:
                break
        matches.append(match)
        start = match[0]
    return matches
