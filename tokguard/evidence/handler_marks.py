"""The marks that a handler in the wrong form leaves in its output, when it raises nothing."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import permutations
from typing import Any, NamedTuple

from tokguard.evidence.handler_calls import Cells
from tokguard.evidence.handler_fault import Kind

_TELLING_LENGTH = 12
_SPECIAL_TOKEN = re.compile(r"</s>|<\W?\w{3,}[^>]*>|\[[A-Z/]{3,}\]")


class Mark(NamedTuple):
    kind: Kind
    column: str
    sample: object = None
    found: str = ""
    certain: bool = True
    proof: Callable[[Mapping[str, Any]], bool] | None = None
    """Given what the handler returns for the first row in the other form, whether the mark holds."""


def batch_marks(given: Cells, returned: Cells) -> Iterator[Mark]:
    """Signs that a batch was taken for one row."""
    for name, cells in returned.items():
        if cells and not same(cells, given.get(name)):
            yield from _list_in_text(given, cells)
            yield from _added_to_batch(given, name, cells)
            yield from _stacked_or_cut(given, name, cells)


def row_marks(row: Mapping[str, Any], returned: Mapping[str, Any], *, named_batch: bool) -> Iterator[Mark]:
    """Signs that the letters of a text were taken for a batch.

    Code that means to work on characters can look the same, so a list as long as the text is not enough.
    `named_batch` says that the handler's parameter is called `batch` or the like, which settles the doubtful cases.
    """
    texts = {name: text for name, text in row.items() if isinstance(text, str) and len(text) > 1}
    for name, value in returned.items():
        if isinstance(value, str) and value != texts.get(name):
            if any(_joins_letters(text, value) for text in texts.values()):
                yield Mark("letters-as-batch", name, value)
        elif isinstance(value, list) and len(value) > 1 and not same(value, row.get(name)):
            spread = [letters for text in texts.values() if (letters := _letters(text, len(value)))]
            if spread and (mark := _letters_as_batch(name, value, spread, texts, named_batch)):
                yield mark


def strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings(list(value.values()))
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        for item in value:
            yield from strings(item)


def _list_in_text(given: Cells, cells: list[Any]) -> Iterator[Mark]:
    text = "\0".join(strings(cells))
    if "[" not in text and "dtype: " not in text:
        return
    for name, column in given.items():
        for needle in _printed(name, column):
            # Rows may hold such a list themselves, as text or as a cell.
            if needle in text and not any(needle in str(cell) for other in given.values() for cell in other):
                sample = next(piece for piece in strings(cells) if needle in piece)
                telling = len(column) > 1 and len(needle) >= _TELLING_LENGTH
                yield Mark("list-in-text", name, sample, proof=None if telling else _holds(column[0], needle))
                return


def _printed(name: str, column: list[Any]) -> list[str]:
    """How the column starts when it is printed as a list, a NumPy array or a pandas series."""
    if len(column) < 2 or isinstance(column[0], int | float | None):
        return [str(column)]
    first, second = map(repr, column[:2])
    return [*(f"[{first}{gap}{second}" for gap in (", ", " ", "\n ")), f"\nName: {name}, "]


def _holds(cell: object, needle: str) -> Callable[[Mapping[str, Any]], bool]:
    return lambda row: any(str(cell) in text and needle not in text for text in strings(dict(row)))


def _added_to_batch(given: Cells, name: str, cells: list[Any]) -> Iterator[Mark]:
    for column in given.values():
        size = len(column)
        if not 0 < size < len(cells):
            continue
        for kept, added in ((cells[:size], cells[size:]), (cells[-size:], cells[:-size])):
            if not same(kept, column):
                continue
            if all(map(_is_letter, added)) and not all(map(_is_letter, column)):
                proof = None if len(added) > 1 else lambda row: isinstance(row.get(name), str)
                yield Mark("letters-as-rows", name, added, proof=proof)
            elif isinstance(column[0], list) and not any(isinstance(cell, list | None) for cell in added):
                yield Mark("cell-added-as-row", name, added)
    # Something was added at both ends.
    middle, inputs = cells[len(cells) // 2], (cell for column in given.values() for cell in column)
    if isinstance(middle, list) and isinstance(cells[0], int | dict) and any(same(middle, cell) for cell in inputs):
        yield Mark("cell-added-as-row", name, cells[0])


def _stacked_or_cut(given: Cells, name: str, cells: list[Any]) -> Iterator[Mark]:
    sequences = {key: column for key, column in given.items() if column and isinstance(column[0], str | list)}
    for key, column in sequences.items():
        if len(cells) < len(column) - 1 and len(cells) > 1 and same(cells, column[: len(cells)]) and all(column):
            proof = _equals(name, column[0][: len(cells)])
            yield Mark("batch-cut", key, certain=False, proof=proof)
    for (first, above), (second, below) in permutations(sequences.items(), 2):
        if len(cells) == 2 * len(above) and type(above[0]) is type(below[0]) and same(cells, above + below):
            proof = _equals(name, above[0] + below[0])
            yield Mark("columns-stacked", name, found=f"{first!r} and {second!r}", certain=False, proof=proof)


def _equals(name: str, expected: object) -> Callable[[Mapping[str, Any]], bool]:
    return lambda row: same(row.get(name), expected)


def _letters(text: str, count: int) -> str:
    """The `count` letters that a loop over `text` could have made rows of: all of them, or those not blank."""
    return text if len(text) == count else bare if len(bare := "".join(text.split())) == count else ""


def _letters_as_batch(
    name: str, value: list[Any], spread: list[str], texts: Mapping[str, str], named_batch: bool
) -> Mark | None:
    def one_value_for_the_row(batch: Mapping[str, Any]) -> bool:
        return isinstance(batch.get(name), list) and len(batch[name]) == 1

    mark = Mark("letters-as-batch", name, value[:8], proof=one_value_for_the_row)
    for letters in spread:
        if same(value, list(letters)):
            return None
        pieces = [list(strings(item)) for item in value]
        if all(any(c.strip().lower() in p.lower() for p in parts) for c, parts in zip(letters, pieces, strict=True)):
            if min(map(len, map("".join, pieces))) > 1 and _is_template(value, len(letters)):
                return mark._replace(proof=None)
            if name in texts or named_batch:
                return mark
    if named_batch:
        return mark
    if all(type(item) is int and item == 1 for item in value):
        return mark._replace(certain=False, proof=lambda batch: any(same(batch.get(name), [len(t)]) for t in spread))
    return None


def _is_template(value: list[Any], count: int) -> bool:
    """Each piece is a prompt, a turn or ends in a special token, which nobody wants around a single letter."""
    if isinstance(value[0], list):
        return all(isinstance(turn, dict) and "role" in turn for turn in value[0])
    if not all(isinstance(piece, str) for piece in value):
        return False
    spaced = count > 3 and all(len(piece) > 2 and re.search(r"\s", piece) for piece in value)
    return spaced or all(_SPECIAL_TOKEN.search(piece) for piece in value)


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
