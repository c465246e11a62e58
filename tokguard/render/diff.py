"""The differences between two tokenizers, in the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from tokguard.evidence.checkpoint.comparison import TokenizerDiff
from tokguard.text import counted, printable

_LINE_LIMIT = 200


def print_diff(diff: TokenizerDiff, out: Console, *, limit: int | None) -> None:
    """Each section shows at most `limit` entries."""

    def section(title: str, entries: Sequence[Sequence[str]], shown: int | None = limit) -> None:
        if not entries:
            return
        out.print(Text(title, style="bold"))
        for line in (line for entry in entries[:shown] for line in entry):
            cut = limit is not None and len(line) > _LINE_LIMIT
            out.print(Text("  " + printable(f"{line[:_LINE_LIMIT]}..." if cut else line)))
        if shown is not None and len(entries) > shown:
            out.print(Text(f"  and {len(entries) - shown:,} more (--all shows them)", style="dim"))

    section(_count(diff.added, "added"), [[f"{index:>7}  {token!r}"] for index, token in diff.added])
    section(_count(diff.removed, "removed"), [[f"{index:>7}  {token!r}"] for index, token in diff.removed])
    section(_count(diff.moved, "moved"), [[f"{old:>7} -> {new}  {token!r}"] for old, new, token in diff.moved])
    section("special tokens", [[f"{role}: {old or 'unset'} -> {new or 'unset'}"] for role, old, new in diff.roles])
    section("flags", [[f"{token}: {_flags(old)} -> {_flags(new)}"] for token, old, new in diff.flags])
    section("chat template", [[line] for line in diff.template if not line.startswith("@@")])
    section(
        f"ids differ on {len(diff.examples)} of {diff.texts_tried} example texts",
        [[f"{label:<5} {line}" for label, line in example.lines("  A", "  B")] for example in diff.examples],
        limit and 3,
    )
    if diff.same:
        out.print(f"no differences in tokens, flags, chat template, or the ids of {diff.texts_tried} example texts")
    elif not diff.examples:
        out.print(f"the ids of all {diff.texts_tried} example texts are the same")


def _count(tokens: Sequence[object], verb: str) -> str:
    return f"{counted(len(tokens), 'token')} {verb}"


def _flags(flags: frozenset[str]) -> str:
    return ", ".join(sorted(flags)) or "none"
