"""The watches of a run, from its first step to its end or its crash."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from tokguard.guard.judge import Judge
from tokguard.guard.prepared_rows import LossSetting
from tokguard.guard.ranks import current_ranks
from tokguard.guard.run_report import RunReport, fault_of
from tokguard.guard.splits import Split
from tokguard.guard.watch import Watch
from tokguard.report import GuardError, Report, merged
from tokguard.tasks.task import Task
from tokguard.upstream import loaders, storage


class Watching:
    def __init__(self, judge: Judge, run_report: RunReport) -> None:
        self._judge, self._run_report = judge, run_report
        self.training = Watch(judge, None, self.explain)
        self._evaluations: dict[Split, Watch] = {}
        self._setting: LossSetting | None = None
        self._traps = ExitStack()
        self._trapped = False

    def of(self, split: Split) -> Watch:
        if split.name is not None and split not in self._evaluations:
            self._evaluations[split] = Watch(self._judge, split.name, self.explain)
        return self.training if split.name is None else self._evaluations[split]

    def hold_against(self, setting: LossSetting) -> None:
        self._setting = replace(setting, frozen=())
        for watch in self._attached():
            watch.hold_against(self._setting)

    def attach(self, split: Split, loader: Any, args: Any, task: Task) -> bool:
        """If its rows have not all been judged ahead, and can be seen. Returns whether that is so."""
        if (inner := loaders.inner_loader(loader)) is None or not loaders.collates_rows(inner):
            return False
        if not split.watched_because and not storage.is_stream(loaders.dataset_of(inner)[0]):
            return False
        self.of(split).attach(split, inner, args, task)
        self.of(split).hold_against(self._setting)
        return True

    def step(self) -> None:
        """Between two batches."""
        for watch in self._attached():
            watch.collect()
            if watch.saw_id_out_of_range and not self._trapped:
                self._name_the_crash(watch)
            if found := watch.judge_lots():
                self._run_report.supersede(found)

    def end_epoch(self) -> None:
        if found := self.training.end_pass():
            self._run_report.supersede(found)

    def end_evaluation(self) -> None:
        """An evaluation set is the same each time, so its watch ends here."""
        for watch in (watch for watch in self._evaluations.values() if watch.attached):
            if found := watch.end_pass():
                self._run_report.supersede(found)
            self._run_report.note(Report(checked=watch.coverage()))
            watch.detach()

    def finish(self) -> None:
        """Collective. Each rank has seen other rows."""
        own = Report()
        try:
            self.end_epoch()
            own = merged(replace(watch.so_far(), checked=watch.coverage()) for watch in self._attached())
        finally:
            self.stop()
            everyones = current_ranks().gather(own)
        known = set(map(fault_of, own.findings))
        others = {fault_of(f): f for part in reversed(everyones) for f in part.findings if fault_of(f) not in known}
        self._run_report.supersede(Report([*others.values()], checked=everyones[0].checked))

    def stop(self) -> None:
        self._traps.close()
        self._trapped = False
        for watch in self._attached():
            watch.detach()

    def note_failures(self) -> Report:
        """Those of the user's code that a tap has named."""
        found = merged(watch.failures() for watch in self._attached())
        if found.findings:
            self._run_report.note(found)
        return found

    def explain(self, crash: Exception) -> None:
        """Raises a `GuardError` if a row that was just read is behind the crash."""
        found = self.note_failures()
        if isinstance(crash, GuardError):
            if crash.report.findings or found.ok:  # A worker's error arrives as text alone.
                return
        elif loaders.failed_in_stream(crash):
            found = merged(watch.errors_in_last_rows() for watch in (self.training, *self._evaluations.values()))
            self._run_report.note(found)
        if not found.ok and self._judge.stops:
            raise GuardError(found) from crash

    def _attached(self) -> list[Watch]:
        return [watch for watch in (self.training, *self._evaluations.values()) if watch.attached]

    def _name_the_crash(self, watch: Watch) -> None:
        """Loaders read ahead, and the run may end before that row. So it is stopped only when the model gets it."""
        findings = [found for found in watch.judge_waiting_rows().findings if found.rule == "id-out-of-range"]
        fatal = Report([replace(finding, count=None, total=None) for finding in findings])
        self._run_report.note(fatal)
        self._trapped, setting = True, self._setting
        if fatal.ok or not self._judge.stops or setting is None:
            return

        def refuse(layer: Any, inputs: tuple[Any, ...]) -> None:
            if inputs and inputs[0].numel() and (inputs[0].max() >= setting.embedding.size or inputs[0].min() < 0):
                raise GuardError(fatal)

        self._traps.callback(setting.embedding.model.get_input_embeddings().register_forward_pre_hook(refuse).remove)
