"""Reports in the terminal."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from tokguard.report import Finding, Report, level_of, skipped_lines, verdict
from tokguard.text import printable

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan", "fixed": "bold green"}
_LABEL_WIDTH = 13


def console(*, stderr: bool = True, file: TextIO | None = None) -> Console:
    """A console that reads no markup, so that a user's text stays text."""
    forgiving: Any = Forgiving(file or (sys.stderr if stderr else sys.stdout))
    return Console(file=forgiving, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Forgiving:
    """A log in a legacy code page gets escapes, and one that is closed or full gets nothing. Neither ends a run."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        with suppress(OSError, ValueError):
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            self._stream.flush()


def print_report(report: Report, *, seconds: float | None = None, out: Console | None = None) -> None:
    """Print the findings. If the report says what was checked, close with the verdict, summary and skipped rules."""
    out = out or console()
    print_findings(report.findings, out)
    if report.checked:
        print_verdict(report, seconds, out)


def print_findings(findings: Iterable[Finding], out: Console) -> None:
    for finding in findings:
        out.print(_finding(finding))


def print_verdict(report: Report, seconds: float | None, out: Console) -> None:
    out.print(Text.assemble(("tokguard: ", "bold"), printable(verdict(report, seconds))))
    for line in report.summary:
        out.print(Text(f"  {printable(line)}"))
    for line in skipped_lines(report):
        out.print(Text(f"  {printable(line)}", style="dim"))


def _finding(finding: Finding) -> Text:
    level = level_of(finding)
    text = Text.assemble((f"{level}[{finding.rule}]", _STYLES[level]), " ", (printable(finding.headline), "bold"))
    for label, line in finding.lines(excerpts=True):
        text.append(f"\n  {printable(label):<{_LABEL_WIDTH}} ", style="dim").append(printable(line))
    return text
