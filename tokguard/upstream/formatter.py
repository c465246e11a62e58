"""What TRL's preparation does with a `formatting_func`. It writes the output to `text`, then picks a column."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


def trained_column(row: Mapping[str, Any], text_field: str) -> str:
    """The column that TRL tokenizes."""
    for name in ("input_ids", "prompt"):
        if name in row:
            return name
    for name, key in (("conversations", "from"), ("messages", "role")):
        turns = row.get(name)
        if isinstance(turns, list) and turns and isinstance(turns[0], dict) and key in turns[0]:
            return name
    return text_field


def retries_on_batches() -> bool:
    """Older releases call a formatter on batches once it has raised on a row."""
    return tuple(map(int, version("trl").split(".")[:2])) < (0, 21)
