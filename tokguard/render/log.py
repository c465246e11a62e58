"""Findings for the logger `tokguard`, without the text of rows."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Iterator

from tokguard.report import Finding, Severity
from tokguard.text import printable

LOGGER = logging.getLogger("tokguard")
LOGGER.setLevel(LOGGER.level or logging.INFO)
_LEVELS = {Severity.ERROR: logging.ERROR, Severity.WARNING: logging.WARNING, Severity.NOTE: logging.INFO}


def log_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        log(str(finding), logging.INFO if finding.fixed else _LEVELS[finding.severity])


def log(text: str, level: int = logging.INFO) -> None:
    """As `LOGGER.log`, but around the handlers that write to the terminal, where the text is printed already."""
    if not LOGGER.isEnabledFor(level):
        return
    message = "\n".join(map(printable, text.split("\n")))
    record = LOGGER.makeRecord(LOGGER.name, level, __file__, 0, message, (), None)
    for handler in _handlers(LOGGER) if LOGGER.filter(record) else ():
        if level >= handler.level and not _writes_to_the_terminal(handler):
            handler.handle(record)


def _handlers(logger: logging.Logger) -> Iterator[logging.Handler]:
    yield from logger.handlers
    if logger.propagate and logger.parent:
        yield from _handlers(logger.parent)


def _writes_to_the_terminal(handler: logging.Handler) -> bool:
    """rich's handler has a console in place of a stream."""
    stream = getattr(handler, "stream", None) or getattr(getattr(handler, "console", None), "file", None)
    return stream is not None and stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
