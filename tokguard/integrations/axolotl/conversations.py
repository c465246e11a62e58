"""Rows of `type: chat_template`, as axolotl hands them to the template."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tokguard.evidence import Unavailable
from tokguard.evidence.rows.columns import Columns
from tokguard.evidence.rows.fault import Fault
from tokguard.evidence.rows.inspection import Inspector
from tokguard.evidence.rows.shapes import CALL_KEYS, REASONING_KEYS, Shape
from tokguard.evidence.rows.table import HeldRows, Row, Rows, StoredRows, is_list, is_text
from tokguard.evidence.tokenizer.template import Message, Template
from tokguard.upstream import axolotl


def reading_of_conversations(cfg: Any, entry: Any, rows: Rows, tokenizer: Any) -> tuple[Rows, Inspector]:
    try:
        strategy = axolotl.chat_strategy(cfg, entry, tokenizer)
    except ValueError as error:  # axolotl is about to raise it too.
        raise Unavailable("axolotl refuses the settings of the chat template") from error
    prompter = strategy.prompter
    column = prompter.field_messages
    template = None if cfg.tokenizer_use_mistral_common else Template(tokenizer, prompter.chat_template)
    if column not in rows.columns:
        return rows, Inspector(Columns("unusable", flaw="absent", about=(column,)), template)
    columns = Columns("conversation", (column,))
    if isinstance(rows, StoredRows) and _passes_unchanged(rows, strategy):
        return StoredRows(rows.dataset.select_columns(column)), Inspector(columns, template)
    return _Converted(rows, strategy), _Inspector(columns, template)


def _passes_unchanged(rows: StoredRows, strategy: Any) -> bool:
    """Such rows can be scanned as Arrow holds them, which is many times faster."""
    prompter = strategy.prompter
    column = rows.dataset.data.column(prompter.field_messages)
    if not is_list(column.type) or not pa.types.is_struct(column.type.value_type):
        return False
    fields = {field.name: is_text(field.type) for field in column.type.value_type}
    if fields != {"role": True, "content": True} or any(prompter.message_property_mappings.get(f) != f for f in fields):
        return False
    if strategy.split_thinking or prompter.drop_system_message or prompter.chat_template_kwargs:
        return False
    roles = {role for chunk in column.chunks for role in pc.unique(chunk.flatten().field("role")).to_pylist()}
    unread = {prompter.field_system, prompter.field_tools}.isdisjoint(rows.columns)
    return unread and all(prompter.roles.get(role, role) == role for role in roles)


class _Converted(HeldRows):
    """Converts each row when it is read."""

    def __init__(self, source: Rows, strategy: Any) -> None:
        self._source, self._strategy, self._prompter = source, strategy, strategy.prompter
        self.total = source.total
        wanted = (self._prompter.field_messages, self._prompter.field_system, self._prompter.field_tools)
        self._read = [name for name in wanted if name in source.columns]
        self.columns = [wanted[0]]
        if wanted[2] in self._read:
            self.columns.append("tools")
        if self._prompter.chat_template_kwargs:
            self.columns.append("chat_template_kwargs")

    def has(self, position: int) -> bool:
        return self._source.has(position)

    def spread(self, count: int) -> list[int]:
        return self._source.spread(count)

    def row(self, position: int, columns: Sequence[str]) -> Row:
        return self._converted(self._source.row(position, self._read))

    def each(self, columns: Sequence[str], only: Iterable[int] | None = None) -> Iterator[tuple[int, Row]]:
        positions: Any = only
        return ((position, self._converted(row)) for position, row in self._source.each(self._read, positions))

    def _converted(self, row: Row) -> Row:
        prompter, given = self._prompter, row[self._prompter.field_messages]
        row = axolotl.without_nulls(row)
        try:
            turns = given and self._strategy.get_conversation_thread(row)
        except KeyError:
            what = "a message has no role, or other keys than `message_property_mappings:` names"
            turns = _Faulty(Fault("bad", what), given)
        except Exception as error:  # Whatever it is, it would end axolotl's preparation.
            turns = _Faulty(Fault("bad", f"axolotl raises {type(error).__name__} on the conversation"), given)
        else:
            turns = (turns and self._loss(given, turns)) or turns
        options = {"tools": row.get(prompter.field_tools), "chat_template_kwargs": dict(prompter.chat_template_kwargs)}
        return {prompter.field_messages: turns} | {name: options[name] for name in self.columns[1:]}

    def _loss(self, given: Any, turns: list[Message]) -> _Faulty | None:
        """axolotl passes on only those keys of a message that it finds in the template's source."""
        messages = json.loads(given) if isinstance(given, str) else given
        thinking = (*REASONING_KEYS, self._prompter.field_thinking, self._prompter.template_thinking_key)
        for what, keys, part in (("tool calls", CALL_KEYS, slice(None)), ("reasoning", thinking, slice(-1, None))):
            held = [key for message in messages[part] for key in keys if message.get(key)]
            if held and not any(turn.get(key) for turn in turns[part] for key in keys):
                fix = f"use a chat template that writes `message.{held[0]}`"
                return _Faulty(Fault("dropped", f"axolotl hands the chat template no {what}", fix), given)
        return None


@dataclass(frozen=True)
class _Faulty:
    """Stands in for the turns of a conversation that axolotl cannot convert, or converts with a loss."""

    fault: Fault
    given: Any

    def __repr__(self) -> str:
        return repr(self.given)


class _Inspector(Inspector):
    def inspect(self, row: Row) -> tuple[set[Fault], Shape | None]:
        turns = row[self.columns.names[0]]
        return ({turns.fault}, None) if isinstance(turns, _Faulty) else super().inspect(row)
