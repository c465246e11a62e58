"""Which columns SFTTrainer trains on, as it decides from the first row."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from tokguard.evidence.rows.columns import Columns
from tokguard.evidence.rows.table import Row, Rows, StoredRows, is_list
from tokguard.upstream.sft import CONVERSATION_KEYS, MASKS, text_field_of

TELLING_COLUMNS = (*CONVERSATION_KEYS, "conversations")


def find_columns(rows: Rows, args: Any = None, formatted: bool = False, template: bool = True) -> Columns:
    telling = [name for name in TELLING_COLUMNS if name in rows.columns]
    sample: Row = {}
    for position in rows.spread(64) if telling else ():
        sample = {name: value for name, value in rows.row(position, telling).items() if _is_usable(value)} | sample
        if len(sample) == len(telling):
            break
    found = _from_sample(rows.columns, sample, text_field=text_field_of(args), formatted=formatted, template=template)
    if found.names == ("prompt", "completion") and _has_rows_of_messages(rows):
        return Columns("unusable", flaw="two-forms")
    if found.flaw in ("missing", "keys") and rows.total:
        return _misnamed(rows.row(rows.spread(1)[0], _list_columns(rows))) or found
    return found


def _has_rows_of_messages(rows: Rows) -> bool:
    sample = (rows.row(at, ["prompt", "messages"]) for at in rows.spread(64))
    return "messages" in rows.columns and any(row["prompt"] is None and row["messages"] for row in sample)


def _is_usable(value: Any) -> bool:
    return (value[0] if isinstance(value, list) and value else value) not in (None, [])


def _list_columns(rows: Rows) -> list[str]:
    """Others are not decoded, since they may hold audio."""
    if not isinstance(rows, StoredRows):
        return rows.columns
    return [field.name for field in rows.dataset.data.schema if is_list(field.type)]


def _from_sample(columns: Sequence[str], sample: Row, *, text_field: str, formatted: bool, template: bool) -> Columns:
    """`sample` holds a usable value for each of TELLING_COLUMNS that has one."""
    if "image" in columns or "images" in columns:
        return Columns("images")
    if "input_ids" in columns:
        return Columns("tokens", tuple(c for c in ("input_ids", "labels", "attention_mask", *MASKS) if c in columns))
    if formatted:
        return Columns("formatted")
    chats = [name for name in CONVERSATION_KEYS if _has_keys(sample.get(name), "role")]
    others = [name for name in CONVERSATION_KEYS if name in sample and name not in chats]
    if "prompt" in columns and "completion" not in columns:
        return Columns("unusable", flaw="no-completion", about=tuple(chats))
    if chats and others:
        return Columns("unusable", flaw="mixed", about=(chats[0], others[0]))
    if "prompt" in columns:
        found = Columns("conversation" if chats else "text", ("prompt", "completion"))
    elif _has_keys(sample.get("conversations"), "from", "value"):
        found = Columns("conversation", ("conversations",))
    elif "messages" in chats or ("messages" in columns and "messages" not in sample and text_field not in columns):
        found = Columns("conversation", ("messages",))
    elif text_field in columns:
        found = Columns("text", (text_field,))
    else:
        return _nearest_miss(sample, text_field)
    return Columns("unusable", flaw="no-template") if found.kind == "conversation" and not template else found


def _misnamed(row: Row) -> Columns | None:
    """For a dataset without a usable column: whether it holds messages under another name."""
    name = next((name for name, value in row.items() if value and _has_keys(value, "role", "content")), None)
    return Columns("unusable", flaw="misnamed", about=(name,)) if name and "messages" not in row else None


def _nearest_miss(sample: Row, text_field: str) -> Columns:
    for name in ("messages", "conversations"):
        if name in sample:
            return Columns("unusable", flaw="json-text" if _is_json_list(sample[name]) else "keys", about=(name,))
    return Columns("unusable", flaw="missing", about=(text_field,))


def _has_keys(value: Any, *keys: str) -> bool:
    return isinstance(value, list) and isinstance(value[0], dict) and all(key in value[0] for key in keys)


def _is_json_list(value: Any) -> bool:
    try:
        return isinstance(json.loads(value), list)
    except (TypeError, ValueError, RecursionError):
        return False
