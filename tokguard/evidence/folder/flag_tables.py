"""The flags of added tokens, as a tokenizer has them and as its files store them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from tokguard.evidence.folder.files import SETTINGS, TOKEN_MAP, Files
from tokguard.upstream.tokenizer import FLAGS

FlagTable = dict[str, frozenset[str]]
"""The flags that are on, by the token's text."""

STRIPS = frozenset({"lstrip", "rstrip"})


def live_flags(tokenizer: Any) -> FlagTable:
    return flags_of(tokenizer.added_tokens_decoder.values())


def flags_of(tokens: Iterable[Any]) -> FlagTable:
    return {token.content: frozenset(flag for flag in FLAGS if getattr(token, flag)) for token in tokens}


def stored_flags(files: Files) -> FlagTable:
    """The flags that any of the folder's files has on. Which file counts depends on the library that reads them."""
    added = files.pipeline["added_tokens"].value if "added_tokens" in files.pipeline else []
    entries = token_entries([added, files.json(SETTINGS), files.json(TOKEN_MAP)])
    return union(*({entry["content"]: frozenset(f for f in FLAGS if entry.get(f) is True)} for entry in entries))


def token_entries(node: Any) -> Iterator[dict[str, Any]]:
    """Every serialized added token inside parsed JSON."""
    if isinstance(node, dict) and isinstance(node.get("content"), str) and node.keys() & set(FLAGS):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from token_entries(child)


def union(*tables: FlagTable) -> FlagTable:
    joined: FlagTable = {}
    for table in tables:
        for token, flags in table.items():
            joined[token] = joined.get(token, frozenset()) | flags
    return joined


def gained(now: FlagTable, reference: FlagTable) -> FlagTable:
    """The flags that are off in `reference`. On a token that it lacks, only the strip flags count."""
    extra = {token: on - reference[token] if token in reference else on & STRIPS for token, on in now.items()}
    return {token: on for token, on in extra.items() if on}
