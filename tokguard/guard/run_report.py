"""The report of one run: ranks agree on it, it is told once and stored, and it decides whether the run goes on."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tokguard.guard.judge import Judge
from tokguard.guard.ranks import current_ranks, launched_first
from tokguard.guard.report_file import ReportFile
from tokguard.render.log import log, log_findings
from tokguard.render.terminal import print_findings, print_verdict
from tokguard.report import Finding, GuardError, Report, merged, problems, verdict
from tokguard.rules import fixes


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
        self.rows_judged = False
        self._file: ReportFile | None = None
        self.holds_verdict = False
        """The script may yet change what is trained, so the verdict is neither told nor acted on."""
        self._held: Report | None = None

    @property
    def so_far(self) -> Report:
        report = self.report if self._held is None else merged([self.report, self._held])
        return report if self.rows_judged else replace(report, complete=False)

    def keep_in(self, folder: str) -> None:
        if self._judge.host.console and (self._file is None or self._file.folder != folder):
            self._file = ReportFile(folder)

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

    def conclude(
        self, stage: Report, *, last: bool = False, crash: BaseException | None = None, before_any_update: bool = False
    ) -> None:
        """End a stage on all ranks at once. The `last` gives the verdict. The findings explain the `crash`."""
        parts = current_ranks().gather(stage)
        stage = replace(merged(parts), summary=max((part.summary for part in parts), key=len))
        if last and self.holds_verdict:
            self._held = stage
        else:
            self._tell(stage, last=last, crash=crash, before_any_update=before_any_update)

    def give_verdict(self) -> None:
        """It stays held if it stops the run, which may be started again."""
        if self._held is not None:
            self._tell(self._held, last=True)
        self.holds_verdict, self._held = False, None

    def drop_verdict(self) -> None:
        """Repairs that were made on the way to it stand."""
        held, self._held = self._held or Report(), None
        self.report = self._before_training_set or self.report
        self.note(Report([finding for finding in held.findings if finding.fixed]), quietly=current_ranks().rank != 0)

    def _tell(
        self, stage: Report, *, last: bool, crash: BaseException | None = None, before_any_update: bool = False
    ) -> None:
        ranks = current_ranks()
        stops = not stage.ok and self._judge.stops and (not self._started or before_any_update or crash is not None)
        self.note(stage, quietly=ranks.rank != 0)
        console = self._judge.host.console
        if console and ranks.rank == 0 and (last or (stops and self.report.checked)):
            print_verdict(self.report, self.seconds, console())
            log("\n  ".join([verdict(self.report), *self.report.summary]))
        if stops:
            rest: fixes.Help = ["later checks did not run; ", fixes.SHOW_THE_REST, " shows all faults at once"]
            advice = "" if last or self.rows_judged else fixes.worded(rest, self._judge.host.words)
            if advice and console and ranks.rank == 0:
                console().print(f"  {advice}")
            raise GuardError(self.report, advice) from crash

    def note(self, part: Report, *, quietly: bool = False, running_counts: bool = False) -> None:
        """Record what this rank found by itself. What repeats, as it may at each checkpoint, is printed once."""
        self.report = merged([self.report, part])
        fresh = {_gist(finding): finding for finding in part.findings if _gist(finding) not in self._printed}
        self._printed |= fresh.keys()
        if not quietly and (console := self._judge.host.console):
            print_findings(fresh.values(), console())
            log_findings(fresh.values())
        if self._started:
            self._late += [finding for finding in problems(part) if finding not in self._late]
        self.store(running_counts=running_counts)

    def store(self, *, running_counts: bool = False) -> None:
        if self._file is None or current_ranks().rank != 0 or not launched_first():
            return
        if failure := self._file.write(self.so_far, running_counts=running_counts):
            file, self._file = self._file, None
            self.note(self._judge(failure))
            self._file = file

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
        self.note(replace(part, findings=newer), quietly=current_ranks().rank != 0, running_counts=True)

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
