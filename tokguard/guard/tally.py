"""The findings on one lot of rows after another, added up."""

from __future__ import annotations

from dataclasses import replace

from tokguard import catalogue
from tokguard.catalogue import Scale
from tokguard.config import GuardConfig
from tokguard.guard.ledger import fault_of
from tokguard.report import ROWS_NAMED, Finding, Severity

_PLACE = "counted in"


class Tally:
    def __init__(self) -> None:
        self.rows = 0
        self.found: dict[object, Finding] = {}

    def add(self, findings: list[Finding], rows: int, *, place: str | None = None, again: bool = False) -> None:
        """`place` is the share of the data in which the rows are numbered. Rows that come `again` are not counted."""
        self.rows += 0 if again else rows
        for finding in findings:
            if place and finding.rows:
                finding = replace(finding, details=((_PLACE, place), *finding.details))
            if (earlier := self.found.get(fault_of(finding))) is None:
                self.found[fault_of(finding)] = finding
            elif not again:
                self.found[fault_of(finding)] = _added(earlier, finding)

    def findings(self, config: GuardConfig) -> list[Finding]:
        """Graded by their share of all rows so far."""
        return [self._graded(finding, config) for finding in self.found.values()]

    def _graded(self, finding: Finding, config: GuardConfig) -> Finding:
        if finding.count is None:
            return finding
        sampled = any(label == "measured on" for label, _ in finding.details)
        total = (finding.total or 0) if sampled else max(self.rows, finding.total or 0)
        scale = catalogue.rules()[finding.rule].scale
        # Where only a share tells, it is too late to stop the run, and the rest of the data may still differ.
        worst = Severity.WARNING if scale in (Scale.SHARE, Scale.SHARE_WARNING) else finding.severity
        severity = max(scale.severity(finding.count / total), worst, key=lambda level: level.rank)
        return replace(finding, total=total, severity=Severity(config.severity.get(finding.rule, severity)))


def _added(earlier: Finding, later: Finding) -> Finding:
    if earlier.count is None or later.count is None:
        return earlier
    numbered_alike = dict(earlier.details).get(_PLACE) == dict(later.details).get(_PLACE)
    return replace(
        earlier,
        rows=tuple(sorted({*earlier.rows, *later.rows}))[:ROWS_NAMED] if numbered_alike else earlier.rows,
        count=earlier.count + later.count,
        total=(earlier.total or 0) + (later.total or 0),
        severity=min(earlier.severity, later.severity, key=lambda level: level.rank),
    )
