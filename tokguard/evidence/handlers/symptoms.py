"""The marks that a handler in the wrong form leaves in its output, when it raises nothing."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import permutations
from typing import Any, NamedTuple

from tokguard.evidence.handlers.calls import Cells
from tokguard.evidence.handlers.fault import Kind

_TELLING_LENGTH = 12
_TURNS_READ = 8
_BATCH_NAMES = ("b", "batch", "batched", "examples", "samples", "rows")
_ROW_NAMES = ("row", "example", "sample", "record", "item")
_SPECIAL_TOKEN = re.compile(r"</s>|<\W?\w{3,}[^>]*>|\[[A-Z/]{3,}\]")


class Symptom(NamedTuple):
    kind: Kind
    column: str
    sample: object = None
    found: str = ""
    certain: bool = True
    proof: Callable[[Mapping[str, Any]], bool] | None = None
    """Given what the handler returns for the first row in the other form, whether the mark holds."""


def batch_symptoms(given: Cells, returned: Cells) -> Iterator[Symptom]:
    """Signs that a batch was taken for one row."""
    for name, cells in returned.items():
        if cells and not same(cells, given.get(name)):
            yield from _list_in_text(given, cells)
            yield from _column_in_turn(given, cells)
            yield from _added_to_batch(given, name, cells)
            yield from _stacked_or_cut(given, name, cells)


def row_symptoms(row: Mapping[str, Any], returned: Mapping[str, Any], parameter: str) -> Iterator[Symptom]:
    """Signs that the letters of a text were taken for a batch.

    Code that means to work on characters can look the same, so a list as long as the text is not enough.
    What the handler calls its `parameter` settles the doubtful cases.
    """
    texts = {name: text for name, text in row.items() if isinstance(text, str) and len(text) > 1}
    for name, value in returned.items():
        if isinstance(value, str) and value != texts.get(name):
            if any(_joins_letters(text, value) for text in texts.values()):
                yield Symptom("letters-as-batch", name, value)
        elif isinstance(value, list) and len(value) > 1 and not same(value, row.get(name)):
            spread = [letters for text in texts.values() if (letters := _letters(text, len(value)))]
            if spread and (mark := _letters_as_batch(name, value, spread, texts, parameter.rpartition("_")[2])):
                yield mark


def strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings(list(value.values()))
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        for item in value:
            yield from strings(item)


def _list_in_text(given: Cells, cells: list[Any]) -> Iterator[Symptom]:
    text = "\0".join(strings(cells))
    if "[" not in text and "dtype: " not in text:
        return
    for name, column in given.items():
        for needle in _printed(name, column):
            # Rows may hold such a list themselves, as text or as a cell.
            if needle in text and not any(needle in str(cell) for other in given.values() for cell in other):
                sample = next(piece for piece in strings(cells) if needle in piece)
                telling = len(column) > 1 and len(needle) >= _TELLING_LENGTH
                yield Symptom("list-in-text", name, sample, proof=None if telling else _holds(column[0], needle))
                return


def _printed(name: str, column: list[Any]) -> list[str]:
    """How the column starts when it is printed as a list, a NumPy array or a pandas series."""
    if len(column) < 2 or isinstance(column[0], int | float | None):
        return [str(column)]
    first, second = map(repr, column[:2])
    return [*(f"[{first}{gap}{second}" for gap in (", ", " ", "\n ")), f"\nName: {name}, "]


def _holds(cell: object, needle: str) -> Callable[[Mapping[str, Any]], bool]:
    return lambda row: any(str(cell) in text and needle not in text for text in strings(dict(row)))


def _added_to_batch(given: Cells, name: str, cells: list[Any]) -> Iterator[Symptom]:
    for column in given.values():
        size = len(column)
        if not 0 < size < len(cells):
            continue
        for kept, added in ((cells[:size], cells[size:]), (cells[-size:], cells[:-size])):
            if not same(kept, column):
                continue
            if all(map(_is_letter, added)) and not all(map(_is_letter, column)):
                proof = None if len(added) > 1 else lambda row: isinstance(row.get(name), str)
                yield Symptom("letters-as-rows", name, added, proof=proof)
            elif isinstance(column[0], list) and not any(isinstance(cell, list | None) for cell in added):
                yield Symptom("cell-added-as-row", name, added)
    # Ids with an EOS appended, say, where the ids came from a tokenizer and not from a column.
    kinds = set(map(type, cells))
    if list in kinds and kinds & {int, dict} and len(cells) != len(next(iter(given.values()), ())):
        stray = next(cell for cell in cells if isinstance(cell, int | dict))
        yield Symptom("cell-added-as-row", name, stray, proof=lambda row: _is_flat(row.get(name), type(stray)))


def _is_flat(value: object, kind: type) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {kind}


def _column_in_turn(given: Cells, cells: list[Any]) -> Iterator[Symptom]:
    turns = cells[0] if isinstance(cells[0], list) else cells
    for turn in turns[:_TURNS_READ]:
        if isinstance(turn, dict) and turn.keys() & {"role", "from"}:
            content = turn.get("content", turn.get("value"))
            for name, column in given.items():
                if isinstance(column[0], str) and same(content, column):
                    yield Symptom("column-in-turn", name, turn)


def _stacked_or_cut(given: Cells, name: str, cells: list[Any]) -> Iterator[Symptom]:
    sequences = {key: column for key, column in given.items() if column and isinstance(column[0], str | list)}
    for key, column in sequences.items():
        if len(cells) < len(column) - 1 and len(cells) > 1 and same(cells, column[: len(cells)]) and all(column):
            proof = _equals(name, column[0][: len(cells)])
            yield Symptom("batch-cut", key, certain=False, proof=proof)
    for (first, above), (second, below) in permutations(sequences.items(), 2):
        if len(cells) == 2 * len(above) and type(above[0]) is type(below[0]) and same(cells, above + below):
            proof = _equals(name, above[0] + below[0])
            yield Symptom("columns-stacked", name, found=f"{first!r} and {second!r}", certain=False, proof=proof)


def _equals(name: str, expected: object) -> Callable[[Mapping[str, Any]], bool]:
    return lambda row: same(row.get(name), expected)


def _letters(text: str, count: int) -> str:
    """The `count` letters that a loop over `text` could have made rows of: all of them, or those not blank."""
    return text if len(text) == count else bare if len(bare := "".join(text.split())) == count else ""


def _letters_as_batch(
    name: str, value: list[Any], spread: list[str], texts: Mapping[str, str], parameter: str
) -> Symptom | None:
    def one_such_value_for_the_row(batch: Mapping[str, Any]) -> bool:
        cells = batch.get(name)
        if not isinstance(cells, list) or len(cells) != 1 or type(cells[0]) is not type(value[0]):
            return False
        return not same(cells * len(value), value)  # a mask is the same in either form

    mark = Symptom("letters-as-batch", name, value[:8], proof=one_such_value_for_the_row)
    pieces = ["".join(strings(item)).lower() for item in value]
    for letters in spread:
        if same(value, list(letters)):
            return None
        if all(letter.strip().lower() in piece for letter, piece in zip(letters, pieces, strict=True)):
            if _is_template(value, slots=2 * len(texts)):
                return mark._replace(proof=None)
            if name in texts:
                return mark._replace(certain=parameter not in _ROW_NAMES)
    if parameter in _BATCH_NAMES:
        return mark
    if parameter not in _ROW_NAMES and all(type(item) is int and item == 1 for item in value):
        return mark._replace(certain=False, proof=lambda batch: any(same(batch.get(name), [len(t)]) for t in spread))
    return None


def _is_template(value: list[Any], slots: int) -> bool:
    """Each letter sits in the same prompt, in a turn or before a special token, where nobody wants one letter."""
    if isinstance(value[0], list):
        return bool(value[0]) and all(isinstance(turn, dict) and "role" in turn for turn in value[0])
    if len(value) < 4 or not all(isinstance(piece, str) for piece in value):
        return False
    width = max(map(len, value))
    places = zip(*(piece for piece in value if len(piece) == width), strict=True)
    frame = "".join(place[0] for place in places if len(set(place)) == 1)
    if not 0 < width - len(frame) <= slots or width - min(map(len, value)) > slots:
        return False
    return "\n" in frame or (" " in frame and len(frame) > 2) or bool(_SPECIAL_TOKEN.search(frame))


def _joins_letters(text: str, value: str) -> bool:
    width, rest = divmod(len(value) - len(text), len(text) - 1)
    if rest or width < 2 or len(text) < 4:
        return False
    gap = value[1 : 1 + width]
    return value == gap.join(text) and ("\n" in gap or bool(_SPECIAL_TOKEN.search(gap)))


def _is_letter(cell: object) -> bool:
    return isinstance(cell, str) and len(cell) == 1


def same(first: object, second: object) -> bool:
    """Equality that is False, not an error, for cells that hold arrays."""
    try:
        return bool(first == second)
    except (ValueError, RuntimeError, TypeError):
        return False
