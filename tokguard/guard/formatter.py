"""The checks on a trainer's `formatting_func`. They neither print nor raise, so that ranks can agree first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tokguard.evidence.handlers.fault import HandlerFault, raised_in
from tokguard.evidence.handlers.formatter import (
    Formatter,
    Row,
    fault_of_call,
    formats_batches,
    formatter_faults,
    overruled,
)
from tokguard.evidence.rows.formatting import Formatting
from tokguard.guard.judge import Judge, rules_on, shielded
from tokguard.isolation.traces import without_trace
from tokguard.report import Report, merged
from tokguard.upstream.formatter import retries_on_batches
from tokguard.upstream.mapping import failed_rows


def try_formatter(
    formatter: Formatting,
    rows: Sequence[Row],
    judge: Judge,
    *,
    text_field: str = "text",
    where: str | None = None,
    positions: Sequence[int] | None = None,
    skips_preparation: bool = False,
    tokenizer: Any = None,
) -> Report:
    """Try the formatter on a few raw rows. Of one that is watched, judge the texts that it has given for them.

    With `tokenizer`, a formatter that only applies the chat template to `messages` is not reported as ignored.
    """
    function, numbers = formatter.function, positions or range(len(rows))
    if skips_preparation:
        return _judged([HandlerFault("not-prepared", function, formatter=True)], judge, where)
    report = Report()
    with shielded(report, *rules_on(HandlerFault)), formatter.reach.run_ahead(), without_trace(tokenizer):
        if formatter.watched:
            texts = formatter.seen(np.array(numbers, dtype=np.int64))
            given = [(row, texts.get(at)) for at, row in zip(numbers, rows, strict=True)]
            return _judged(_overruled_as_seen(function, given, text_field, tokenizer), judge, where)
        ignored = overruled(function, rows, text_field, tokenizer)
        if ignored and ignored.column == "input_ids":
            return _judged([ignored], judge, where)
        faults = formatter_faults(function, zip(numbers, rows, strict=True))
        faults = [replace(fault, total=None, certain=not _retried(fault)) for fault in faults]
        return _judged([ignored, *faults] if ignored else faults, judge, where)
    return report


def find_formatter_failure(
    formatter: Formatting, rows: Iterable[Row], crash: BaseException, judge: Judge, *, where: str | None = None
) -> tuple[Report, BaseException | None]:
    """After TRL's `crash`: the rows on which the formatter raises or returns no string, and its first exception."""
    report, function = Report(), formatter.function
    with shielded(report, *rules_on(HandlerFault)), formatter.reach.run_ahead():
        faults = formatter_faults(function, enumerate(rows))
        if formatter.watched:
            faults = list(_as_it_first_failed(function, faults, crash))
        return _judged(faults, judge, where), next((fault.error for fault in faults if fault.error), None)
    return report, None


def judge_formatted_row(
    function: Formatter,
    row: Row,
    position: int,
    outcome: tuple[Any, Exception | None],
    judge: Judge,
    *,
    where: str | None = None,
) -> Report:
    """For the text or the exception that the host's own call on a row of a stream gave."""
    report = Report()
    with shielded(report, *rules_on(HandlerFault)):
        if fault := fault_of_call(function, *outcome):
            if position == 0 and formats_batches(function, [row]):  # The run has failed, so it may be called.
                fault = replace(fault, kind="fails-on-rows")
            return _judged([replace(fault, rows=[position])], judge, where)
    return report


def _overruled_as_seen(
    function: Formatter, rows: Iterable[tuple[Row, str | None]], text_field: str, tokenizer: Any
) -> list[HandlerFault]:
    for row, text in rows:
        if text is None and "input_ids" not in row:  # TRL does not call it on tokenized rows.
            continue
        if fault := overruled(lambda _, text=text: text, [row], text_field, tokenizer):  # type: ignore[misc]
            # It may have removed the column that would win.
            return [replace(fault, handler=function, certain="input_ids" in row)]
    return []


def _as_it_first_failed(
    function: Formatter, again: Sequence[HandlerFault], crash: BaseException
) -> Iterator[HandlerFault]:
    """Its state has moved on, so an exception of the second round counts only if the first round had it too."""
    first = failed_rows(crash) if raised_in(function, crash) and isinstance(crash, Exception) else None
    if first and not any(fault.kind == "fails-on-rows" for fault in again):
        yield HandlerFault("raises", function, first, error=crash, formatter=True)
    else:
        yield from (fault for fault in again if fault.error is None or isinstance(crash, type(fault.error)))


def _retried(fault: HandlerFault) -> bool:
    return fault.kind == "fails-on-rows" and fault.error is not None and retries_on_batches()


def _judged(faults: Iterable[HandlerFault], judge: Judge, where: str | None) -> Report:
    return merged(judge(fault, where=where) for fault in faults)
