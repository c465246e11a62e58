"""Running a row handler on batches."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import pyarrow as pa
from datasets.fingerprint import Hasher

from tokguard.evidence.handlers.fault import RowOutputError, type_name
from tokguard.isolation.code import innermost
from tokguard.upstream.mapping import is_column, is_lazy, is_table


def per_row(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Lift a handler of one row so that it gives the same rows with `batched=True`.

    It receives one index, one cell of each of `input_columns`, and the rank and `fn_kwargs` as they are.
    """
    if not callable(handler):
        raise TypeError(f"the handler must be callable, and {type(handler).__name__} is not")
    lifted: Any = functools.partial(_await_rows if inspect.iscoroutinefunction(handler) else _call_rows, handler)
    lifted.__wrapped__ = handler
    # An importable function is pickled by name, so editing it would otherwise bring back the stale cache.
    function = innermost(handler)
    lifted.code_hash = Hasher.hash(getattr(function, "__code__", getattr(type(function).__call__, "__code__", None)))
    return lifted


def _call_rows(handler: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    split = _SplitBatch(arguments)
    return split.joined([handler(*row, **keywords) for row in split.calls])


async def _await_rows(handler: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    split = _SplitBatch(arguments)
    return split.joined(await asyncio.gather(*(handler(*row, **keywords) for row in split.calls)))


class _SplitBatch:
    """The arguments of one batched call, taken apart into those of a call for each row."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._batch = arguments[0]
        self._before = _rows(self._batch)
        first = [dict(row) for row in self._before] if isinstance(self._batch, Mapping) else self._before
        # The rank and the name of the split are the same for every row.
        others = [
            [value] * len(first) if isinstance(value, str | int | None) else _rows(value) for value in arguments[1:]
        ]
        self.calls = list(zip(first, *others, strict=True))

    def joined(self, outputs: list[Any]) -> Any:
        if outputs and all(map(is_table, outputs)):
            if isinstance(outputs[0], pa.Table):
                return pa.concat_tables(outputs)
            import pandas

            return pandas.concat(outputs, ignore_index=True)
        if outputs and all(output is None for output in outputs):
            return None
        for index, output in enumerate(outputs):
            if not isinstance(output, Mapping):
                raise RowOutputError(index, type_name(output))
        if not isinstance(self._batch, MutableMapping):
            return _columns(outputs, [{}] * len(outputs))
        rows = [call[0] for call in self.calls]
        in_place = all(output is row for output, row in zip(outputs, rows, strict=True))
        # `map` tells a returned input from a new dict when it applies remove_columns, so the batch mirrors the rows.
        if in_place or is_lazy(self._batch):
            self._write_back(rows)
        return self._batch if in_place else _columns(outputs, rows)

    def _write_back(self, rows: list[dict[str, Any]]) -> None:
        columns = _columns(rows, rows)
        for name in [name for name in self._batch if name not in columns]:
            del self._batch[name]
        for name, cells in columns.items():
            # A list or a dict may have been changed on the inside.
            pairs = zip(cells, self._before, strict=True)
            if any(name not in old or cell is not old[name] or isinstance(cell, list | dict) for cell, old in pairs):
                self._batch[name] = cells


def _rows(batch: Any) -> list[Any]:
    if is_table(batch):
        return [batch[index : index + 1] for index in range(len(batch))]
    # Reading a lazy batch itself would make `map` encode every column again.
    columns = dict(copy.copy(batch)) if isinstance(batch, Mapping) else {"": batch}
    if not all(is_column(cells, stream=True) for cells in columns.values()):
        raise TypeError("a handler wrapped in per_row needs batched=True")
    if not isinstance(batch, Mapping):
        return list(batch)
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _columns(outputs: list[Any], rows: list[Any]) -> dict[str, list[Any]]:
    """A column that only some outputs have keeps the row's own value in the others."""
    names = dict.fromkeys(name for output in outputs for name in output)
    return {name: [out.get(name, row.get(name)) for out, row in zip(outputs, rows, strict=True)] for name in names}
