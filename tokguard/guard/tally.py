"""The findings on one lot of rows after another, added up."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tokguard.config import GuardConfig
from tokguard.guard.run_report import fault_of
from tokguard.report import ROWS_NAMED, Finding, Severity
from tokguard.row_numbers import joined
from tokguard.rules import RULES
from tokguard.rules.declare import Scale


@dataclass(frozen=True)
class _Count:
    finding: Finding
    place: str | None
    """The share of the data in which its rows are numbered."""
    sampled: bool
    """It was looked for in only some of the rows."""


class Tally:
    def __init__(self) -> None:
        self.rows = 0
        self._counts: dict[object, _Count] = {}

    def add(self, findings: list[Finding], rows: int, *, place: str | None = None, again: bool = False) -> None:
        """Rows that come `again` are not counted."""
        self.rows += 0 if again else rows
        for finding in findings:
            count = _Count(finding, place, sampled=(finding.total or rows) < rows)
            if (earlier := self._counts.get(fault_of(finding))) is None:
                self._counts[fault_of(finding)] = count
            elif not again:
                self._counts[fault_of(finding)] = _added(earlier, count)

    def findings(self, config: GuardConfig) -> list[Finding]:
        """Graded by their share of all rows so far."""
        return [self._graded(count, config) for count in self._counts.values()]

    def _graded(self, count: _Count, config: GuardConfig) -> Finding:
        finding = count.finding
        if count.place and finding.rows:
            finding = replace(finding, details=(("counted in", count.place), *finding.details))
        if finding.count is None:
            return finding
        total = (finding.total or 0) if count.sampled else max(self.rows, finding.total or finding.count)
        scale = RULES[finding.rule].scale
        # Where only a share tells, it is too late to stop the run, and the rest of the data may still differ.
        worst = Severity.WARNING if scale in (Scale.SHARE, Scale.SHARE_WARNING) else finding.severity
        severity = max(scale.severity(finding.count / total), worst, key=lambda level: level.rank)
        return replace(finding, total=total, severity=Severity(config.severity.get(finding.rule, severity)))


def _added(earlier: _Count, later: _Count) -> _Count:
    one, other = earlier.finding, later.finding
    if one.count is None or other.count is None:
        return earlier
    finding = replace(
        one,
        count=one.count + other.count,
        total=(one.total or 0) + (other.total or 0),
        severity=min(one.severity, other.severity, key=lambda level: level.rank),
    )
    if earlier.place == later.place:
        rows = tuple(sorted({*one.rows, *other.rows}))[:ROWS_NAMED]
        finding = replace(finding, rows=rows, _all_rows=joined(one._all_rows, other._all_rows))
    return replace(earlier, finding=finding)
