"""The watches of a run, from its first step to its end or its crash."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from tokguard.guard.ledger import Ledger, fault_of
from tokguard.guard.ranks import current_share
from tokguard.guard.splits import LossSetting, Split
from tokguard.guard.watch import Watch
from tokguard.report import GuardError, Report, merged
from tokguard.upstream import loaders


class Watching:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._watches: dict[str | None, Watch] = {}
        self._setting: LossSetting | None = None
        self._traps = ExitStack()
        self._trapped = False

    def new_watch(self, name: str | None) -> Watch:
        watch = self._watches[name] = Watch(self._ledger.config, name)
        watch.taps.on_failure = self.explain
        return watch

    def watch_of(self, name: str | None) -> Watch:
        return self._watches.get(name) or self.new_watch(name)

    def hold_against(self, setting: LossSetting) -> None:
        self._setting = replace(setting, frozen=())
        for watch in self._attached():
            watch.loss_setting = self._setting

    def attach(self, split: Split, loader: Any, args: Any) -> None:
        if split.watch and (inner := loaders.inner_loader(loader)) is not None:
            self._watches[split.name] = split.watch
            split.watch.attach(split, inner, args, training=split.name is None)
            split.watch.loss_setting = self._setting

    def step(self) -> None:
        """Between two batches."""
        for watch in self._attached():
            watch.collect()
            if watch.saw_id_out_of_range and not self._trapped:
                self._name_the_crash(watch)
            if found := watch.judge_lots():
                self._ledger.supersede(found)

    def end_pass(self, *, training: bool) -> None:
        for name, watch in self._watches.items():
            if watch.attached and (name is None) == training:
                if found := watch.end_pass():
                    self._ledger.supersede(found)
                if not training:  # An evaluation set is the same each time.
                    self._ledger.note(Report(checked=watch.coverage()))
                    watch.detach()

    def finish(self) -> None:
        """Collective. Each rank has seen other rows."""
        own = Report()
        try:
            self.end_pass(training=True)
            own = merged(replace(watch.so_far(), checked=watch.coverage()) for watch in self._attached())
        finally:
            self.stop()
            everyones = current_share().gather(own)
        known = set(map(fault_of, own.findings))
        others = {fault_of(f): f for part in reversed(everyones) for f in part.findings if fault_of(f) not in known}
        self._ledger.supersede(Report([*others.values()], checked=everyones[0].checked))

    def stop(self) -> None:
        self._traps.close()
        self._trapped = False
        for watch in self._attached():
            watch.detach()

    def note_failures(self) -> Report:
        """Those of the user's code that a tap has named."""
        found = merged(watch.failures() for watch in self._attached())
        if found.findings:
            self._ledger.note(found)
        return found

    def explain(self, crash: Exception) -> None:
        """Raises a `GuardError` if a row that was just read is behind the crash."""
        found = self.note_failures()
        if isinstance(crash, GuardError):
            if crash.report.findings or found.ok:  # A worker's error arrives as text alone.
                return
        elif loaders.failed_in_stream(crash):
            found = merged(watch.errors_in_last_rows() for watch in self._watches.values())
            self._ledger.note(found)
        if not found.ok and self._ledger.config.on_error == "raise":
            raise GuardError(found) from crash

    def _attached(self) -> list[Watch]:
        return [watch for watch in self._watches.values() if watch.attached]

    def _name_the_crash(self, watch: Watch) -> None:
        """Loaders read ahead, and the run may end before that row. So it is stopped only when the model gets it."""
        findings = [found for found in watch.judge_waiting_rows().findings if found.rule == "id-out-of-range"]
        fatal = Report([replace(finding, count=None, total=None) for finding in findings])
        self._ledger.note(fatal)
        self._trapped, setting = True, self._setting
        if fatal.ok or self._ledger.config.on_error != "raise" or setting is None:
            return

        def refuse(layer: Any, inputs: tuple[Any, ...]) -> None:
            if inputs and inputs[0].numel() and (inputs[0].max() >= setting.bounds.size or inputs[0].min() < 0):
                raise GuardError(fatal)

        self._traps.callback(setting.bounds.model.get_input_embeddings().register_forward_pre_hook(refuse).remove)
