"""Rows as they reach the loss, token by token."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby
from numbers import Integral

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tokguard.evidence.sequences.scan import SequenceScan
from tokguard.evidence.sequences.tokens import Token, read_tokens, visible
from tokguard.render.terminal import console
from tokguard.text import printable

LEGEND = "[special]   · space   ↵ newline   → tab   ▶ a server's prompt ends"
STYLE = """
.tokguard-preview { font: 13px/1.9 ui-monospace, Menlo, Consolas, monospace; }
.tokguard-preview h3 { font: 600 14px system-ui, sans-serif; margin: 1.2em 0 .4em; }
.tokguard-preview .t { display: inline-block; line-height: 1.5; margin-right: 2px; padding: 0 2px; border-radius: 3px;
  white-space: pre; unicode-bidi: isolate; }
.tokguard-preview .trained { background: rgba(46, 160, 67, .24); border-bottom: 2px solid #2ea043; }
.tokguard-preview .masked { background: rgba(128, 128, 128, .14); opacity: .75; }
.tokguard-preview .special { font-weight: 700; outline: 1px solid #a371f7; }
"""
PROMPT_END = "▶"
_EDGE = 150
"""A longer run of trained or of masked tokens is shown by this many at each end."""


@dataclass(frozen=True)
class PreviewRow:
    title: str
    tokens: Sequence[Token]
    prompt_ends: Collection[int] = ()
    """The places up to which a server would send the row."""

    def runs(self) -> Iterator[tuple[bool, list[Token | str]]]:
        """Stretches of trained and of masked tokens. A string is a mark, or stands for tokens that are left out."""
        for trained, group in groupby(enumerate(self.tokens, 1), key=lambda entry: entry[1].trained):
            parts: list[list[Token]] = [[]]
            for end, token in group:
                parts[-1].append(token)
                if end in self.prompt_ends:
                    parts.append([])
            yield trained, [shown for part in parts for shown in (PROMPT_END, *_abridged(part))][1:]


@dataclass(frozen=True, repr=False)
class Preview:
    rows: Sequence[PreviewRow]

    def show(self, out: Console | None = None) -> Preview:
        """Print it, unless a notebook is about to display it."""
        out = out or console(stderr=False)
        if not out.is_jupyter:
            out.print(self._text(out.width))
        return self

    def html(self) -> str:
        parts = [f'<div class="tokguard-preview"><div>{_span("trained", "trained")}{_span("masked", "masked")}']
        parts.append(f"{_span('special', 'masked special')} {escape(LEGEND.removeprefix('[special]'))}</div>")
        for row in self.rows:
            parts.append(f"<h3>{escape(row.title)}</h3><div>")
            for trained, run in row.runs():
                kind = "trained" if trained else "masked"
                for token in run:
                    if isinstance(token, str):
                        parts.append(f" {token} ")
                        continue
                    parts.append(
                        _span(_visible(token), f"{kind} special" if token.special else kind, f"id {token.id}, {kind}")
                    )
                    if token.text.endswith("\n"):
                        parts.append("<br>")
            parts.append("</div>")
        return "".join([*parts, "</div>"])

    def _repr_html_(self) -> str:
        return f"<style>{STYLE}</style>{self.html()}"

    def __str__(self) -> str:
        return self._text(100).plain

    def __repr__(self) -> str:
        return f"<Preview of {len(self.rows)} rows>"

    def _text(self, width: int) -> Text:
        lines = []
        for row in self.rows:
            lines.append(Text(row.title, style="bold"))
            for trained, run in row.runs():
                colour = "green" if trained else "dim"
                start = Text(f"  {'trained' if trained else 'masked':<7} |", style=colour)
                line = start.copy()
                for token in run:
                    special = not isinstance(token, str) and token.special
                    word = token if isinstance(token, str) else f"[{_visible(token)}]" if special else _visible(token)
                    if line.cell_len + 1 + cell_len(word) > width and line.cell_len > start.cell_len:
                        lines.append(line)
                        line = start.copy()
                    line.append(" ").append(word, style="bold magenta" if special else "")
                lines.append(line)
        return Text("\n").join([*lines, Text(LEGEND, style="dim")])


def preview_rows(
    sequences: SequenceScan, rows: int | Iterable[int] | None = None, named: Callable[[int], str] | None = None
) -> Preview:
    """With packing, the numbers are those of the packed rows. `named` gives the title of the row at a position."""
    total, collation = sequences.collation.rows.total, sequences.collation
    if rows is None:
        positions = sequences.telling[:4]
    else:
        positions = [int(rows)] if isinstance(rows, Integral) else [int(row) for row in rows]  # type: ignore[union-attr]
    noun = "packed row" if sequences.preparation.packed else "row"
    shown = []
    for position in positions:
        if not collation.rows.has(position):
            raise IndexError(f"there is no {noun} {position} among the {total:,} that were checked")
        name = printable(named(position)) if named and not sequences.preparation.packed else f"{noun} {position}"
        if position in sequences.preparation.dropped:
            shown.append(PreviewRow(f"{name} is dropped, since nothing in it is trained on", ()))
            continue
        if not (collated := collation.run([position])):
            shown.append(PreviewRow(f"{name} makes the collator fail", ()))
            continue
        ids, labels = collated[0].visible()
        tokens = read_tokens(sequences.special_ids, ids, labels)
        tokens[:1] = [token._replace(trained=False) for token in tokens[:1]]  # Nothing predicts the first token.
        title = f"{name}: {len(tokens):,} tokens, {sum(token.trained for token in tokens):,} trained"
        cut = not sequences.preparation.packed and position in sequences.truncated
        shown.append(
            PreviewRow(f"{title}, truncated" if cut else title, tokens, set(sequences.reader.prompt_ends(ids)))
        )
    return Preview(shown)


def _abridged(run: list[Token]) -> list[Token | str]:
    hidden = len(run) - 2 * _EDGE
    return [*run[:_EDGE], f"... {hidden:,} more ...", *run[-_EDGE:]] if hidden > _EDGE else [*run]


def _visible(token: Token) -> str:
    return printable(visible(token.text))


def _span(text: str, classes: str, title: str = "") -> str:
    return f'<span class="t {classes}" title="{title}">{escape(text)}</span>'
