"""A report in a notebook's cell. It takes the cell's colours and font, and needs no style sheet."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from tokguard.text import printable

_COLOURS = {"error": "#e5484d", "warning": "#c98a00", "note": "#3b82f6", "fixed": "#2ea043"}
_GRID = "display: grid; grid-template-columns: 8em 1fr; gap: 0 1em; overflow-wrap: anywhere"


def line(text: str, style: str = "") -> str:
    return f'<div style="white-space: pre-wrap; unicode-bidi: isolate; {style}">{escape(printable(text))}</div>'


def card(level: str, headline: str, lines: Iterable[tuple[str, str]]) -> str:
    cells = "".join(line(label, "opacity: .7") + line(text) for label, text in lines)
    style = f"margin: .6em 0; padding-left: .8em; border-left: 4px solid {_COLOURS[level]}"
    return f'<div style="{style}">{line(headline, "font-weight: 700")}<div style="{_GRID}">{cells}</div></div>'


def cell(parts: Iterable[str]) -> str:
    """The classes keep Jupyter from reading what stands between two dollar signs as a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
