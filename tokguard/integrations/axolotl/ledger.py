"""Where a run under axolotl prints."""

from __future__ import annotations

import io
import os
from contextlib import AbstractContextManager, redirect_stderr

from tokguard.guard.ledger import Ledger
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
    # The data is prepared before the ranks have met, when each takes itself for the first.
    return redirect_stderr(axolotl.terminal() if os.environ.get("RANK", "0") == "0" else io.StringIO())
