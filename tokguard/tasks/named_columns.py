"""Columns that a trainer reads by name, and that must all be strings or all be conversations."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tokguard.evidence.rows.columns import Columns
from tokguard.evidence.rows.table import Rows, image_column

_LIKE_A_PROMPT = re.compile(r"(?i)(\w+_)?(prompt|question|instruction|query|problem|input)s?(_text)?")


def named_columns(rows: Rows, names: Sequence[str], *, template: bool, **more: Any) -> Columns:
    """`more` are further fields of the result."""
    forms = {name: _form(usable_cells(rows, name)) for name in names}
    if odd := [name for name, form in forms.items() if form == "other"]:
        return Columns("unusable", flaw="not-messages", about=(odd[0],))
    chats, strings = ([name for name in names if forms[name] == form] for form in ("chat", "text"))
    if chats and strings:
        return Columns("unusable", flaw="unlike", about=(chats[0], strings[0]))
    if chats and not template:
        return Columns("unusable", flaw="no-template")
    return Columns("conversation" if chats else "text", tuple(names), images=image_column(rows.columns), **more)


def like_a_prompt(rows: Rows) -> list[str]:
    """The columns that are named for one, and hold words or messages."""
    named = (name for name in rows.columns if _LIKE_A_PROMPT.fullmatch(name.strip()) and "system" not in name.lower())
    return [name for name in named if any(map(_says_something, usable_cells(rows, name)))]


def usable_cells(rows: Rows, name: str) -> list[Any]:
    """A few, from all over the dataset."""
    return [cell for at in rows.spread(16) if (cell := rows.row(at, [name])[name]) not in (None, [], [None])]


def _form(cells: list[Any]) -> str | None:
    """That of most. The scan names the rows that differ."""
    forms = ["text" if isinstance(cell, str) else "chat" if _is_chat(cell) else "other" for cell in cells]
    return max(forms, key=forms.count, default=None)


def _is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and isinstance(cell[0], dict) and "role" in cell[0]


def _says_something(cell: Any) -> bool:
    return _is_chat(cell) or (isinstance(cell, str) and len(cell.strip()) > 3)
