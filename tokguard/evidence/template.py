"""What a chat template writes, found by rendering it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Message = dict[str, Any]

_QUESTION, _ANSWER, _FOLLOW_UP = "Probequestion", "Probeanswer", "Probefollowup"
_MARKER = re.compile(r"<[^<>\s]{1,40}>|\[[/A-Z_|]{3,40}\]")


@dataclass(frozen=True)
class Terminator:
    """The marker that ends an answer. It is sound if it has one id."""

    text: str
    ids: tuple[int, ...]


class Template:
    """A tokenizer's chat template, or the `source` that a trainer uses in its place."""

    def __init__(self, tokenizer: Any, source: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.source = source

    @property
    def exists(self) -> bool:
        return bool(self.source or getattr(self.tokenizer, "chat_template", None))

    def render(self, messages: list[Message], **options: Any) -> str:
        """Raises whatever the template raises."""
        options = {"chat_template": self.source} | options
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def render_turns(self, *contents: str, **options: Any) -> str | None:
        """Alternating user and assistant turns, in a form that the template keeps. None if it keeps neither."""
        for as_parts in (False, True) if self.exists else ():
            messages = [
                {"role": ("user", "assistant")[i % 2], "content": [{"type": "text", "text": t}] if as_parts else t}
                for i, t in enumerate(contents)
            ]
            try:
                text = self.render(messages, **options)
            except Exception:  # A template may raise anything.
                continue
            if all(content in text for content in contents):
                return text
        return None

    @cached_property
    def exchange(self) -> str | None:
        """Two rounds of a conversation, as the template writes them."""
        return self.render_turns(_QUESTION, _ANSWER, _FOLLOW_UP, _ANSWER)

    @cached_property
    def prompt(self) -> str | None:
        """One question, as a server would send it."""
        return self.render_turns(_QUESTION, add_generation_prompt=True)

    @cached_property
    def terminator(self) -> Terminator | None:
        """The first marker after the last answer. None if the template writes none."""
        text = self.render_turns(_QUESTION, _ANSWER)
        tail = text.rpartition(_ANSWER)[2] if text else ""
        known = {token.content for token in self.tokenizer.added_tokens_decoder.values()} | {self.tokenizer.eos_token}
        found = [
            (tail.index(token), -len(token), token) for token in known if token and token.strip() and token in tail
        ]
        # A marker that the vocabulary lacks counts only where no real token follows to end the turn.
        if not found and (lookalike := _MARKER.search(tail)):
            found = [(0, 0, lookalike.group())]
        if not found:
            return None
        marker = min(found)[2]
        if marker in known and (index := self.tokenizer.convert_tokens_to_ids(marker)) is not None:
            if self.tokenizer.convert_ids_to_tokens(index) == marker:
                return Terminator(marker, (index,))
        return Terminator(marker, tuple(self.tokenizer.encode(marker, add_special_tokens=False)))
