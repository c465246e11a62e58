"""One row, from the columns of another dialect into TRL's. A cell whose words have moved is left null."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tokguard.cleaning import tools
from tokguard.cleaning.habits import Habits
from tokguard.cleaning.mends import Mend
from tokguard.cleaning.turns import mended_turns
from tokguard.evidence.rows.roles import meant_role
from tokguard.evidence.rows.table import Row

_SPELLINGS = {
    "conversations": ("conversations", "conversation"),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "output": ("output", "response"),
    "history": ("history",),
    "system": ("system",),
    "functions": ("functions",),
}
_TRLS = ("messages", "prompt", "completion", "tools", "chat_template_kwargs")


def are_alpacas(columns: Sequence[str]) -> bool:
    return {"instruction", "output"} <= _by_part(columns).keys()


def _by_part(columns: Sequence[str]) -> dict[str, str]:
    folded = {name.strip().casefold(): name for name in reversed(columns)}
    found = {part: [folded[name] for name in known if name in folded] for part, known in _SPELLINGS.items()}
    return {part: names[0] for part, names in found.items() if names}


class Dialects:
    def __init__(self, columns: Sequence[str], habits: Habits, *, for_sft: bool) -> None:
        """Only SFT's rows come in other columns. In those of other tasks, the messages are mended where they are."""
        self._habits = habits
        self._column = _by_part(columns) if for_sft else {}
        self._pairs = not for_sft or {"prompt", "completion"} <= set(columns)
        self._chats = (
            ("prompt", "completion", *(() if for_sft else ("chosen", "rejected"))) if self._pairs else ("messages",)
        )
        self.reads = [name for name in columns if name in (*_TRLS, *self._chats, *self._column.values())]

    def mended(self, given: Row) -> tuple[Row, set[Mend]]:
        row, made = dict(given), set[Mend]()
        if not self._pairs:
            self._find_messages(row, made)
        chats = [name for name in self._chats if name in row]
        for name in chats:
            row[name] = mended_turns(row[name], self._habits, made)
        if not self._pairs and made & {Mend.COLUMN, Mend.KEYS, Mend.ALPACA}:
            self._add_system(row, made)
        if chats and all(isinstance(row[name], list) for name in chats):
            self._mend_options(row, chats, made)
        return (row if made else given), made

    def _find_messages(self, row: Row, made: set[Mend]) -> None:
        if row.get("messages") is None and self._cell(row, "conversations") is not None:
            row["messages"] = self._taken(row, "conversations")
            made.add(Mend.COLUMN)
        elif row.get("messages") is None and "output" in self._column and self._cell(row, "instruction") is not None:
            self._from_alpaca(row)
            made.add(Mend.ALPACA)
        if isinstance(row.get("messages"), str) and isinstance(turns := tools.parsed(row["messages"]), list):
            row["messages"] = turns
            made.add(Mend.JSON_TEXT)

    def _from_alpaca(self, row: Row) -> None:
        parts = [self._taken(row, "instruction"), self._taken(row, "input")]
        parts = [part for part in parts if part is not None and (not isinstance(part, str) or part.strip())]
        # Anything but text makes a null question, which the check then names.
        question = "\n\n".join(parts) if parts and all(isinstance(part, str) for part in parts) else None
        answer = self._taken(row, "output")
        if not self._habits.has_template:
            row.update(prompt=question and f"{question}\n", completion=answer)
            return
        earlier = tools.parsed(self._cell(row, "history"))
        if isinstance(earlier, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
            self._taken(row, "history")
        else:
            earlier = []
        said = [text for pair in (*earlier, (question, answer)) for text in pair]
        row["messages"] = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]

    def _add_system(self, row: Row, made: set[Mend]) -> None:
        """Only in ShareGPT and Alpaca is a column of that name certain to be a prompt."""
        system, turns = self._cell(row, "system"), row.get("messages")
        if not isinstance(system, str) or not isinstance(turns, list) or not turns or not isinstance(turns[0], dict):
            return
        if not system.strip():
            self._taken(row, "system")
        elif meant_role(turns[0].get("role")) != "system":
            row["messages"] = [{"role": "system", "content": self._taken(row, "system")}, *turns]
            made.add(Mend.SYSTEM)

    def _mend_options(self, row: Row, chats: Sequence[str], made: set[Mend]) -> None:
        if isinstance(row.get("tools"), str) and not row["tools"].strip():
            row["tools"] = None
            made.add(Mend.BLANK_TOOLS)
        if not row.get("tools") and (declared := tools.as_tools(self._cell(row, "functions"))):
            self._taken(row, "functions")
            row["tools"] = declared
            made.add(Mend.FUNCTIONS)
        for name in chats if row.get("tools") else ():
            if (own := tools.without_merged_nulls(row["tools"], row[name])) != (row["tools"], row[name]):
                row["tools"], row[name] = own
                made.add(Mend.MERGED_NULLS)
        if row.get("chat_template_kwargs", {}) is None:
            row["chat_template_kwargs"] = {}
            made.add(Mend.NULL_OPTIONS)

    def _cell(self, row: Row, part: str) -> Any:
        return row[self._column[part]] if part in self._column else None

    def _taken(self, row: Row, part: str) -> Any:
        value = self._cell(row, part)
        if part in self._column:
            row[self._column[part]] = None
        return value
