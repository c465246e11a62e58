"""Column names that mean something to the trainer."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tokguard.datafiles.source import Source

_TEXT = ("text", "prompt", "completion", "chosen", "rejected")
_WHOLE_ROW = ("text", "messages", "conversations", "input_ids", "completion", "chosen")
_KNOWN = (
    *_TEXT,
    *("messages", "conversations", "tools", "chat_template_kwargs", "image", "images", "label"),
    *("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks", "seq_lengths"),
)


class Names:
    """TRL's column names, and those that the user passed."""

    def __init__(self, wanted: Sequence[str], texts: Collection[str] = ()) -> None:
        """`texts` keep their spelling, and hold text even where every cell is a number."""
        self._wanted, self._texts = set(wanted), texts
        self._by_spelling = {name.strip().casefold(): name for name in (*_KNOWN, *wanted)}

    def meant(self, header: str) -> str | None:
        return header if header in self._wanted else self._by_spelling.get(header.strip().casefold())

    def holds_text(self, header: str) -> bool:
        return self.meant(header) in (*_TEXT, *self._wanted) or header.strip().casefold() in self._texts

    def suffice(self, headers: Collection[str]) -> bool:
        """Whether rows with these columns can be trained on without a formatter, which might read any column."""
        return any(self.meant(header) in (*_WHOLE_ROW, *self._wanted) for header in headers)

    def renames(self, source: Source) -> dict[str, str]:
        found: dict[str, str] = {}
        for header in source.types:
            name = self.meant(header)
            if name is None or name in source.types:
                continue
            if name in found:
                raise source.error(f"both {found[name]!r} and {header!r} could be the column {name!r}; rename one")
            found[name] = header
        return {header: name for name, header in found.items()}
