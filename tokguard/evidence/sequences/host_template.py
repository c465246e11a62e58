"""Where a host's own way of writing a conversation parts from the saved chat template."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tokguard.evidence.rows.row_set import RowSet


@dataclass(frozen=True)
class DefaultSystem:
    """The rows that have no system prompt, and are given another one than a server gives them."""

    rows: RowSet
    trained: str
    served: str
    chosen: bool
    """By the user, and not by the host."""
    cure: str


@dataclass(frozen=True)
class ToolFormat:
    """The rows with tools, whose schemas, calls or results a server writes in another form."""

    rows: RowSet
    lines: Sequence[tuple[str, str]]
    cure: str


@dataclass(frozen=True)
class ExportedTemplate:
    """A file for a server that holds another template than the trained tokenizer."""

    file: str
    cure: str
