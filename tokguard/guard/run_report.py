"""The report of one run: ranks agree on it, it is printed once, and it decides whether the run goes on."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tokguard.guard.judge import Judge
from tokguard.guard.ranks import current_ranks
from tokguard.render.terminal import print_findings, print_verdict
from tokguard.report import Finding, GuardError, Report, merged, problems


class RunReport:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self.report = Report()
        self._started = False
        """Step 1 has begun, so no finding may end the run."""
        self.seconds = 0.0
        self._printed: set[object] = set()
        self._late: list[Finding] = []
        self._before_training_set: Report | None = None

    def before_step_1(self) -> None:
        self._started = False

    def past_step_1(self) -> None:
        self._started = True

    @contextmanager
    def timed(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start

    def conclude(self, stage: Report, *, verdict: bool = False, crash: BaseException | None = None) -> None:
        """End a stage on all ranks at once. `crash` is an exception that the findings explain."""
        ranks = current_ranks()
        parts = ranks.gather(stage)
        stage = replace(merged(parts), summary=max((part.summary for part in parts), key=len))
        stops = not stage.ok and self._judge.stops and (not self._started or crash is not None)
        self.note(stage, quietly=ranks.rank != 0)
        console = self._judge.host.console
        if console and ranks.rank == 0 and (verdict or (stops and self.report.checked)):
            print_verdict(self.report, self.seconds, console())
        if stops:
            raise GuardError(self.report) from crash

    def note(self, part: Report, *, quietly: bool = False) -> None:
        """Record what this rank found by itself. What repeats, as it may at each checkpoint, is printed once."""
        self.report = merged([self.report, part])
        fresh = {_gist(finding): finding for finding in part.findings if _gist(finding) not in self._printed}
        self._printed |= fresh.keys()
        if not quietly and (console := self._judge.host.console):
            print_findings(fresh.values(), console())
        if self._started:
            self._late += [finding for finding in problems(part) if finding not in self._late]

    def begin_training_set(self) -> None:
        """A run may be checked again, as when a notebook calls `train` after a fix. The earlier verdict then goes."""
        if self._before_training_set is None:
            self._before_training_set = self.report
            return
        kept = [finding for finding in self.report.findings if finding.fixed or finding.where]
        self.report = merged([self._before_training_set, Report(kept)])
        self._printed = set(map(_gist, self.report.findings))

    def supersede(self, part: Report) -> None:
        """Record the faults in rows that have passed. Of two counts of a fault, the one among more rows stays."""
        known = {fault_of(old): old.total or 0 for old in self.report.findings}
        newer = [new for new in part.findings if (new.total or 0) > known.get(fault_of(new), -1)]
        replaced = set(map(fault_of, newer))
        for findings in (self.report.findings, self._late):
            findings[:] = [old for old in findings if fault_of(old) not in replaced]
        self.note(replace(part, findings=newer), quietly=current_ranks().rank != 0)

    def repeat_late(self) -> None:
        """What was found during training has long scrolled away."""
        late, self._late = list({_gist(finding): finding for finding in self._late}.values()), []
        if late and current_ranks().rank == 0 and (console := self._judge.host.console):
            out = console()
            out.print("tokguard: found during training")
            print_findings(late, out)


def fault_of(finding: Finding) -> tuple[str, str, str | None]:
    """What findings share that count the same fault in different rows."""
    return finding.rule, finding.message, finding.where


def _gist(finding: Finding) -> object:
    return replace(finding, where=None) if finding.total is None else fault_of(finding)
