"""Rows of JSON Lines and of JSON arrays, read a piece at a time."""

from __future__ import annotations

import json
import re
from itertools import islice
from typing import IO, Any

from tokguard.datafiles.arrow_types import TOO_DEEP
from tokguard.datafiles.names import Names
from tokguard.datafiles.source import MAX_ROW, DataError, Rows, Source

_PIECE = 2**20
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_HALF_CHARACTER = re.compile(r"\\u[dD][89a-fA-F]")
_KINDS = {list: "a list", str: "a string", type(None): "null", bool: "true or false"}
_ONE_OBJECT = 'make each row an object such as {"text": ...} or {"messages": [...]}'


class _RepeatedKey(Exception):
    pass


def json_rows(source: Source, names: Names) -> Rows:
    with source.text() as file:
        scanner = _Scanner(source, file)
        if scanner.peek() == "[":
            yield from _items(source, scanner)
            return
        rows = _objects(source, scanner)
        for first in islice(rows, 1):
            if not scanner.peek():
                _refuse_wrapper(source, first[0], names)
            yield first
        yield from rows


def _objects(source: Source, scanner: _Scanner) -> Rows:
    expected = 1
    while char := scanner.peek():
        line = scanner.line
        if char == "," and expected > 1:
            raise source.error("a comma follows the row; JSON Lines has none between rows, so remove it", line)
        row, size = scanner.value()
        if not isinstance(row, dict):
            raise source.error(f"the row is {_KINDS.get(type(row), 'a number')}; {_ONE_OBJECT}", line)
        if line > expected:
            source.oddities["it has blank lines"] = "remove the blank lines"
        if line < expected or scanner.line > line:
            source.oddities["its rows are not one to a line"] = "write each row on one line"
            source.off_the_fast_path = True
        expected = scanner.line + 1
        yield row, line, size
    if scanner.line > expected:
        source.oddities["it has blank lines"] = "remove the blank lines"


def _items(source: Source, scanner: _Scanner) -> Rows:
    if scanner.line > 1 or scanner.position:
        source.oddities["white space comes before its opening ["] = "remove that white space"
    scanner.position += 1
    strings = scanner.peek() == '"'
    while scanner.peek() != "]":
        line = scanner.line
        row, size = scanner.value()
        if not isinstance(row, str if strings else dict):
            kind = "not a string like the first" if strings else _KINDS.get(type(row), "a number")
            raise source.error(f"the row is {kind}; {_ONE_OBJECT}", line)
        yield row if isinstance(row, dict) else {"text": row}, line, size
        line, char = scanner.line, scanner.peek()
        if char == ",":
            scanner.position += 1
            if scanner.peek() == "]":
                raise source.error("JSON allows no comma after the last row; remove it", line)
        elif char != "]":
            cut = "the file ends before its closing ]; export it again"
            raise source.error("a comma is missing after the row; add it" if char else cut, line)
    scanner.position += 1
    if scanner.peek():
        raise source.error(f"more follows the end of the list; {_ONE_OBJECT}, one on each line", scanner.line)


def _refuse_wrapper(source: Source, only: dict[str, Any], names: Names) -> None:
    """A file of one object is one row, unless that object looks like the container of the rows."""
    for key, value in only.items():
        holds_objects = isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
        if holds_objects and (not names.suffice(only) or (names.suffice(value[0]) and not _turn(value[0]))):
            raise source.error(
                f"the file is one object, and {key!r} in it may hold the rows; save that list alone as the file "
                f"(load_dataset would need field={key!r})"
            )
    if only and all(isinstance(value, dict) and value and all(map(str.isdigit, value)) for value in only.values()):
        raise source.error(
            'the file is one object of columns; write it with to_json(path, orient="records", lines=True)'
        )


def _turn(item: dict[str, Any]) -> bool:
    return "role" in item or "from" in item


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = dict(pairs)
    if len(made) < len(pairs):
        raise _RepeatedKey
    return made


class _Scanner:
    def __init__(self, source: Source, file: IO[str]) -> None:
        self._source, self._file, self._text = source, file, ""
        self._decode = json.JSONDecoder(object_pairs_hook=_object, parse_constant=self._constant).raw_decode
        self.position, self.line = 0, 1

    def peek(self) -> str:
        """Move to the next character that is not white space. It is empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self.position)):
            self._move(len(self._text))
            if not self._read():
                return ""
        self._move(found.start())
        return found.group()

    def value(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = self._decode(self._text, self.position)
                break
            except json.JSONDecodeError as error:
                cut_here = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not (cut_here and self._read()):
                    raise self._broken(error) from None
            except _RepeatedKey:
                raise self._source.error("an object has the same key twice; keep one", self.line) from None
            except RecursionError:
                raise self._source.error(TOO_DEEP, self.line) from None
            except ValueError:
                raise self._source.error("a number has too many digits; put it in quotes", self.line) from None
        if _HALF_CHARACTER.search(self._text, self.position, end):
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                problem = r"a string holds half of an emoji (a lone \ud800 to \udfff), which is not text; remove it"
                raise self._source.error(problem, self.line) from None
        size = end - self.position
        self._move(end)
        return value, size

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self.position, to)
        self.position = to

    def _read(self) -> bool:
        held = len(self._text) - self.position
        if held >= MAX_ROW:
            problem = f"the row is longer than {MAX_ROW:,} characters; write shorter rows, one on each line"
            raise self._source.error(problem, self.line)
        more = self._file.read(min(max(_PIECE, held), MAX_ROW - held))
        if more:
            self._text, self.position = self._text[self.position :] + more, 0
        return bool(more)

    def _constant(self, name: str) -> float | None:
        self._source.oddities.setdefault("it has NaN or Infinity, which JSON does not allow", "write null for them")
        self._source.off_the_fast_path = True
        return None if name == "NaN" else float(name)

    def _broken(self, error: json.JSONDecodeError) -> DataError:
        start = self.line
        line = start + self._text.count("\n", self.position, error.pos)
        if not self._text[error.pos :].strip() or error.msg.startswith("Unterminated"):
            return self._source.error("the file ends in the middle of this row; complete or remove it", start)
        cause = error.msg.removesuffix(" at").partition(" (")[0]
        if self._text[error.pos] == "\n":
            cause = "The line ends inside a string"
        place = f"at its character {error.pos - self.position + 1:,}" if line == start else f"on line {line}"
        problem = f"the row is not valid JSON ({cause[0].lower()}{cause[1:]} {place}); correct or remove it"
        return self._source.error(problem, start)
