"""`tokguard-report.json`, which keeps a run's findings after its terminal has gone."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from tokguard.atomic import drafted
from tokguard.evidence import Unwritten
from tokguard.report import Report

NAME = "tokguard-report.json"
_SECONDS_BETWEEN_COUNTS = 30


class ReportFile:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._stored = Report(complete=False)
        self._stored_at = 0.0

    def write(self, report: Report, *, running_counts: bool = False) -> Unwritten | None:
        """Without excerpts, since hosts upload the folder. A stream's `running_counts` change with each lot."""
        report = replace(report, findings=[replace(finding, excerpts=()) for finding in report.findings])
        recent = time.monotonic() - self._stored_at < _SECONDS_BETWEEN_COUNTS
        if report == self._stored or (running_counts and recent and len(report.findings) == len(self._stored.findings)):
            return None
        path = Path(self.folder, NAME)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with drafted(path) as draft:
                draft.write_text(report.to_json(), encoding="utf-8")
        except OSError as error:
            return Unwritten(str(path), error.strerror or type(error).__name__)
        self._stored, self._stored_at = report, time.monotonic()
        return None
