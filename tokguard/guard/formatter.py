"""The checks on a trainer's `formatting_func`. They neither print nor raise, so that ranks can agree first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tokguard.config import GuardConfig
from tokguard.evidence.formatter import Formatter, Row, formatter_faults, overruled
from tokguard.evidence.handler_fault import HandlerFault
from tokguard.evidence.handler_state import Snapshot
from tokguard.guard.judge import judge, rules_on, shielded, skip
from tokguard.report import Report, merged
from tokguard.upstream.formatter import retries_on_batches


def try_formatter(
    formatting_func: Formatter,
    rows: Sequence[Row],
    config: GuardConfig,
    *,
    text_field: str = "text",
    where: str | None = None,
    positions: Sequence[int] | None = None,
    skips_preparation: bool = False,
    tokenizer: Any = None,
) -> Report:
    """Try the formatter on a few raw rows, before TRL calls it.

    With `tokenizer`, a formatter that only applies the chat template to `messages` is not reported as ignored.
    """
    if skips_preparation:
        return _judged([HandlerFault("not-prepared", formatting_func, formatter=True)], config, where)
    report = Report()
    with shielded(report, *rules_on(HandlerFault)):
        state = Snapshot(formatting_func, tokenizer)
        if not state.complete:
            # Calling it would use up something that the run needs, so only the columns can tell.
            ignored = overruled(lambda row: None, rows, text_field, tokenizer)
            faults = [replace(ignored, handler=formatting_func, certain=False)] if ignored else []
            reason = "formatting_func holds state that a trial call cannot put back"
            return merged([_judged(faults, config, where), Report() if ignored else skip(reason, HandlerFault)])
        with state.kept():
            ignored = overruled(formatting_func, rows, text_field, tokenizer)
        if ignored and ignored.column == "input_ids":
            return _judged([ignored], config, where)
        with state.kept():
            faults = formatter_faults(formatting_func, zip(positions or range(len(rows)), rows, strict=True))
        faults = [replace(fault, count=None, total=None, certain=not _retried(fault)) for fault in faults]
        return _judged([ignored, *faults] if ignored else faults, config, where)
    return report


def find_formatter_failure(
    formatting_func: Formatter, rows: Iterable[Row], config: GuardConfig, *, where: str | None = None, start: int = 0
) -> tuple[Report, BaseException | None]:
    """Name the rows on which the formatter raises or returns no string, and give its first exception."""
    report = Report()
    with shielded(report, *rules_on(HandlerFault)), Snapshot(formatting_func).kept():
        faults = formatter_faults(formatting_func, enumerate(rows, start))
        if start:
            faults = [replace(fault, count=None, total=None) for fault in faults]
        return _judged(faults, config, where), next((fault.error for fault in faults if fault.error), None)
    return report, None


def check_formatted_row(
    formatting_func: Formatter, row: Row, position: int, config: GuardConfig, *, where: str | None = None
) -> tuple[Report, BaseException | None]:
    """The same for one row of a stream."""
    return find_formatter_failure(formatting_func, [row], config, where=where, start=position)


def _retried(fault: HandlerFault) -> bool:
    return fault.kind == "fails-on-rows" and fault.error is not None and retries_on_batches()


def _judged(faults: Iterable[HandlerFault], config: GuardConfig, where: str | None) -> Report:
    return merged(judge(config, fault, where=where) for fault in faults)
