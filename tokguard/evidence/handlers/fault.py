"""What went wrong with a handler, in the terms that the rules judge."""

from __future__ import annotations

import linecache
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tokguard.isolation.code import code_of, innermost, is_library

Kind = Literal[
    # a row handler on batches
    "fails-on-batches",
    "one-value-for-batch",
    "list-in-text",
    "column-in-turn",
    "letters-as-rows",
    "cell-added-as-row",
    "columns-stacked",
    "batch-cut",
    # a batch handler on rows
    "fails-on-rows",
    "letters-as-batch",
    # its output
    "returns-nothing",
    "wrong-type",
    "not-a-column",
    "uneven-columns",
    "unstorable",
    # the rest
    "raises",
    "empty-batch",
    "ignored",
    "not-prepared",
]
_EXCERPT_LENGTH = 160


@dataclass(frozen=True)
class HandlerFault:
    kind: Kind
    handler: Any
    rows: Sequence[int] = ()
    column: str = ""
    found: str = ""
    """What came back, by type or length. Never the text of a row."""
    sample: object = None
    """A piece of the output, which may hold the text of a row."""
    error: BaseException | None = None
    certain: bool = True
    """False where a sound handler could mean to do the same."""
    formatter: bool = False
    total: int | None = None

    @property
    def name(self) -> str:
        function = innermost(self.handler)
        return getattr(function, "__name__", type(function).__name__)

    @property
    def line(self) -> str | None:
        """Where the user's code raised, or else where the handler is defined."""
        code = code_of(self.handler)
        trace = traceback.walk_tb(self.error.__traceback__) if self.error else ()
        raised = [(frame.f_code.co_filename, number) for frame, number in trace]
        defined = [(code.co_filename, code.co_firstlineno)] if code else []
        # Compiled extensions report frames in .pyx and .pxi files, by relative paths.
        own = [place for place in raised if not is_library(place[0]) and not place[0].endswith((".pyx", ".pxi"))]
        own = [place for place in own if place[0] != "<template>"]
        for file, number in (own or [place for place in raised if code and place[0] == code.co_filename] or defined)[
            -1:
        ]:
            return f"{file}:{number}  {linecache.getline(file, number).strip()}".rstrip()
        return None

    @property
    def excerpts(self) -> list[tuple[str, str]]:
        shown = [("raised", f"{type(self.error).__name__}: {self.error}")] if self.error else []
        shown += [("returned", repr(self.sample))] if self.sample is not None else []
        return [
            (label, text if len(text) <= _EXCERPT_LENGTH else f"{text[:_EXCERPT_LENGTH]}...") for label, text in shown
        ]


class RowOutputError(TypeError):
    """The handler inside `per_row` returned no dict for the row at `index` of the batch."""

    def __init__(self, index: int, found: str) -> None:
        super().__init__(index, found)
        self.index, self.found = index, found

    def __str__(self) -> str:
        return f"the handler inside per_row returned {self.found}, not a dict, for row {self.index} of a batch"


def raised_in(handler: Any, error: BaseException) -> bool:
    code = code_of(handler)
    return any(frame.f_code is code for frame, _ in traceback.walk_tb(error.__traceback__))


def type_name(value: object) -> str:
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"
