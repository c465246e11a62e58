"""Where a run under axolotl prints."""

from __future__ import annotations

import io
from contextlib import AbstractContextManager, redirect_stderr

from tokguard.guard.ledger import Ledger
from tokguard.guard.ranks import launched_first
from tokguard.report import Report
from tokguard.upstream import axolotl


class TerminalLedger(Ledger):
    """Findings quote rows, so they go around the log that axolotl keeps in the output folder."""

    def conclude(self, stage: Report, *, verdict: bool = False, crash: BaseException | None = None) -> None:
        with _terminal():
            super().conclude(stage, verdict=verdict, crash=crash)

    def note(self, part: Report, *, quietly: bool = False) -> None:
        with _terminal():
            super().note(part, quietly=quietly)

    def repeat_late(self) -> None:
        with _terminal():
            super().repeat_late()


def _terminal() -> AbstractContextManager[object]:
    return redirect_stderr(axolotl.terminal() if launched_first() else io.StringIO())
