"""The rows of a stream, checked as they pass."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tokguard import catalogue
from tokguard.evidence.head import Head
from tokguard.evidence.model import Bounds, RowsAndBounds
from tokguard.evidence.preparation import Preparation
from tokguard.evidence.rows import RowScan
from tokguard.evidence.sequences import SequenceScan
from tokguard.evidence.share import Share
from tokguard.evidence.table import HeldRows, Row
from tokguard.guard.formatter import check_formatted_row
from tokguard.guard.judge import judge, rules_on, shielded
from tokguard.guard.ledger import Ledger
from tokguard.report import ROWS_NAMED, Finding, GuardError, Report, Severity, merged

CHUNK = 1000


class Passing:
    """Scans one stream in chunks, and adds up the findings. A row that would crash the run is named at once."""

    def __init__(self, ledger: Ledger, head: Head, where: str | None) -> None:
        self.ledger, self.head, self.where = ledger, head, where
        self.raw: RowScan | None = None
        self.position = -1
        """Of the row on its way through the pipeline."""
        self._prepared: tuple[SequenceScan, Preparation, Bounds, float] | None = None
        self._chunks: dict[str, dict[int, Any]] = {"raw": {}, "prepared": {}}
        self._seen = {"raw": 0, "prepared": 0}
        self._furthest = {"raw": -1, "prepared": -1}
        self._found: dict[tuple[str, str], tuple[str, Finding]] = {}
        self._shapes: set[Hashable] = set()

    def expect(self, head: SequenceScan, preparation: Preparation, bounds: Bounds) -> None:
        """From now on prepared rows are judged too."""
        size = float("inf")
        with shielded(Report()):
            size = bounds.size
        self._prepared = head, preparation, bounds, size

    def see_raw(self, row: Row, index: int) -> bool:
        """A filter that keeps every row."""
        self.position = self.head.position if self.head.one_shot else index
        if self.raw is None or not self.raw.layout.columns:
            return True
        with shielded(self.ledger.report, *rules_on(RowScan)):
            held = HeldRows({self.position: dict(row)})
            faults, shape = self.raw.inspector.inspect(held.row(self.position, self.raw.columns))
            if shape not in self._shapes or any(fault.kind == "bad" for fault in faults):
                self._stop_for("bad-row", judge(self.ledger.config, self.raw.on(held), where=self.where))
                self._shapes.add(shape)
            self._hold("raw", self.position, held.row(self.position, self.raw.columns))
        return True

    def see_prepared(self, row: Any) -> bool:
        """A filter that keeps every row."""
        if self._prepared is None or not isinstance(row, Mapping):
            return True
        _, preparation, _, size = self._prepared
        with shielded(self.ledger.report, *rules_on(SequenceScan)):
            follows_raw = self.raw is not None and preparation.numbered
            position = self.position if follows_raw else self._furthest["prepared"] + 1
            ids = np.asarray(row.get("input_ids", ()))
            if ids.size and ids.dtype.kind == "i" and (ids.max() >= size or ids.min() < 0):
                self._stop_for("id-out-of-range", self._judge_prepared({position: dict(row)}, with_gaps=False))
            self._hold("prepared", position, dict(row))
        return True

    def formatter(self, function: Callable[[Row], Any]) -> Callable[[Row], Any]:
        def guarded(row: Row) -> Any:
            try:
                if isinstance(text := function(row), str):
                    return text
            except Exception:  # It is called again below, and raises again if the rules let it pass.
                pass
            report, cause = check_formatted_row(function, row, self.position, self.ledger.config, where=self.where)
            self._stop_for(None, report, cause)
            return function(row)

        return guarded

    def flush(self) -> None:
        for kind in self._chunks:
            self._scan(kind)
        if (seen := max(self._seen.values())) > self.head.rows.total:
            self.ledger.note(Report(checked=[f"{seen:,} rows of {self.where or 'the stream'} as they passed"]))

    def _hold(self, kind: str, position: int, row: Row) -> None:
        if position > self._furthest[kind]:  # Otherwise this is another epoch.
            self._chunks[kind][position] = row
            self._furthest[kind] = position
            if len(self._chunks[kind]) >= CHUNK:
                self._scan(kind)

    def _scan(self, kind: str) -> None:
        rows, self._chunks[kind] = self._chunks[kind], {}
        if not rows:
            return
        self._seen[kind] += len(rows)
        report = Report()
        with shielded(self.ledger.report, *rules_on(RowScan if kind == "raw" else SequenceScan)):
            if kind == "prepared":
                report = self._judge_prepared(rows, with_gaps=True)
            elif self.raw:
                report = judge(self.ledger.config, self.raw.on(HeldRows(rows)), where=self.where)
        for finding in report.findings:
            _, earlier = self._found.get((finding.rule, finding.message), (kind, None))
            self._found[finding.rule, finding.message] = kind, _added(earlier, finding)
        if self._seen[kind] > self.head.rows.total:
            totals = [self._so_far(finding, self._seen[of]) for of, finding in self._found.values() if of == kind]
            self.ledger.supersede(merged([Report(totals)]))

    def _judge_prepared(self, rows: dict[int, Any], *, with_gaps: bool) -> Report:
        assert self._prepared is not None
        head, preparation, bounds, _ = self._prepared
        # A row that went into TRL's preparation and did not come out was dropped.
        gaps = np.setdiff1d(np.arange(min(rows), max(rows) if with_gaps else 0), list(rows))
        scan = SequenceScan(preparation.on(HeldRows(rows), dropped=gaps, sees_dropped=True), head.markers)
        scan.run(Share())
        return judge(self.ledger.config, scan, RowsAndBounds(scan, bounds), where=self.where)

    def _so_far(self, finding: Finding, seen: int) -> Finding:
        if finding.count is None or any(label == "measured on" for label, _ in finding.details):
            return finding
        total = max(seen, finding.count)
        by_share = catalogue.rules()[finding.rule].scale.severity(finding.count / total)
        softer = max(finding.severity, by_share, key=lambda level: level.rank)
        return replace(finding, total=total, severity=Severity(self.ledger.config.severity.get(finding.rule, softer)))

    def _stop_for(self, rule: str | None, report: Report, cause: BaseException | None = None) -> None:
        fatal = Report([replace(f, count=None, total=None) for f in report.findings if rule in (None, f.rule)])
        if not fatal.ok:
            self.ledger.note(fatal)
            if self.ledger.config.on_error == "raise":
                raise GuardError(fatal) from cause


def _added(earlier: Finding | None, later: Finding) -> Finding:
    if earlier is None or earlier.count is None or later.count is None:
        return earlier or later
    return replace(
        earlier,
        rows=(*earlier.rows, *later.rows)[:ROWS_NAMED],
        count=earlier.count + later.count,
        total=(earlier.total or 0) + (later.total or 0),
        severity=min(earlier.severity, later.severity, key=lambda level: level.rank),
    )
