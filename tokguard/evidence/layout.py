"""Which columns a dataset is trained on, as TRL decides it from the first row."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tokguard.evidence.table import Row
from tokguard.upstream.sft import CONVERSATION_KEYS, MASKS

TELLING_COLUMNS = (*CONVERSATION_KEYS, "conversations")


@dataclass(frozen=True)
class Layout:
    kind: Literal["tokens", "formatted", "text", "conversation", "images", "unusable"]
    columns: tuple[str, ...] = ()
    """The last one holds the text that is taught."""
    flaw: Literal["missing", "no-completion", "mixed", "json-text", "keys", "misnamed", "no-template"] | None = None
    about: tuple[str, ...] = ()
    """The columns that the flaw concerns."""


def find_layout(columns: Sequence[str], sample: Row, *, text_field: str, formatted: bool, template: bool) -> Layout:
    """`sample` holds a usable value for each of TELLING_COLUMNS that has one."""
    if "image" in columns or "images" in columns:
        return Layout("images")
    if "input_ids" in columns:
        return Layout("tokens", tuple(c for c in ("input_ids", "labels", "attention_mask", *MASKS) if c in columns))
    if formatted:
        return Layout("formatted")
    chats = [name for name in CONVERSATION_KEYS if _has_keys(sample.get(name), "role")]
    others = [name for name in CONVERSATION_KEYS if name in sample and name not in chats]
    if "prompt" in columns and "completion" not in columns:
        return Layout("unusable", flaw="no-completion", about=tuple(chats))
    if chats and others:
        return Layout("unusable", flaw="mixed", about=(chats[0], others[0]))
    if "prompt" in columns:
        layout = Layout("conversation" if chats else "text", ("prompt", "completion"))
    elif _has_keys(sample.get("conversations"), "from", "value"):
        layout = Layout("conversation", ("conversations",))
    elif "messages" in chats or ("messages" in columns and "messages" not in sample and text_field not in columns):
        layout = Layout("conversation", ("messages",))
    elif text_field in columns:
        layout = Layout("text", (text_field,))
    else:
        return _nearest_miss(sample, text_field)
    return Layout("unusable", flaw="no-template") if layout.kind == "conversation" and not template else layout


def misnamed(row: Row) -> Layout | None:
    """For a dataset without a usable column: whether it holds messages under another name."""
    name = next((name for name, value in row.items() if value and _has_keys(value, "role", "content")), None)
    return Layout("unusable", flaw="misnamed", about=(name,)) if name and "messages" not in row else None


def _nearest_miss(sample: Row, text_field: str) -> Layout:
    for name in ("messages", "conversations"):
        if name in sample:
            return Layout("unusable", flaw="json-text" if _is_json_list(sample[name]) else "keys", about=(name,))
    return Layout("unusable", flaw="missing", about=(text_field,))


def _has_keys(value: Any, *keys: str) -> bool:
    return isinstance(value, list) and isinstance(value[0], dict) and all(key in value[0] for key in keys)


def _is_json_list(value: Any) -> bool:
    try:
        return isinstance(json.loads(value), list)
    except (TypeError, ValueError, RecursionError):
        return False
