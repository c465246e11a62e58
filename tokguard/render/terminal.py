"""Reports in the terminal."""

from __future__ import annotations

import io
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from tokguard.report import Finding, Report, problems
from tokguard.text import counted

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan", "fixed": "bold green"}
_LABEL_WIDTH = 13
_DIRECTION_MARKS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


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


def printable(text: str) -> str:
    """`text` on one line, with the characters that a terminal would act on spelled out."""
    return "".join(
        char.encode("unicode_escape").decode()
        if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or char in _DIRECTION_MARKS
        else char
        for char in text
    )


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
    for reason, names in skipped_by_reason(report).items():
        listed = ", ".join(names) if len(names) <= 4 else f"{len(names)} rules"
        out.print(Text(printable(f"  skipped {listed}: {reason}"), style="dim"))


def verdict(report: Report, seconds: float | None = None) -> str:
    if not report.complete and not report.checked:
        return "incomplete: nothing was checked"
    counts = Counter(str(finding.severity) for finding in problems(report))
    found = " and ".join(counted(count, level) for level, count in counts.items())
    found = (found or "no problems") if report.complete else f"incomplete: {found or 'nothing found'}"
    repaired = sum(finding.fixed for finding in report.findings)
    aside = [f"{repaired} repaired"] if repaired else []
    if seconds is not None:
        aside.append(f"{seconds:.1f} s")
    return f"{found} in {', '.join(report.checked)}" + (f" ({', '.join(aside)})" if aside else "")


def skipped_by_reason(report: Report) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, reason in report.skipped:
        groups[reason].append(name)
    return groups


def _finding(finding: Finding) -> Text:
    level = "fixed" if finding.fixed else str(finding.severity)
    text = Text.assemble((f"{level}[{finding.rule}]", _STYLES[level]), " ", (printable(finding.headline), "bold"))
    for label, line in finding.lines(excerpts=True):
        text.append(f"\n  {printable(label):<{_LABEL_WIDTH}} ", style="dim").append(printable(line))
    return text
