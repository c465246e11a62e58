"""The guard as a callback, for any Trainer."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from tokguard.config import GuardConfig, configured
from tokguard.evidence import stages
from tokguard.guard.judge import Judge, rules_on, shielded
from tokguard.guard.run import Guard
from tokguard.guard.taps import untapped
from tokguard.guard.verification import SAVE_RULES
from tokguard.host import Host
from tokguard.report import Report, level_of
from tokguard.tasks import helpers_of, task_of
from tokguard.upstream import loaders, sft, storage, trackers

_ALONE = Host(sees_every_save=False)
_ROW_RULES = rules_on(*stages.RAW_ROWS, *stages.LOSS)
_COUNTED = {"error": "errors", "warning": "warnings", "note": "notes", "fixed": "repaired"}


class TokGuardCallback(TrainerCallback):
    """Checks the tokenizer, the prepared rows, the model and each checkpoint.

    Given the tokenizer, it repairs its flags at once, which is before the trainer tokenizes.
    """

    def __init__(self, tokenizer: Any = None, config: GuardConfig | Mapping[str, Any] | None = None) -> None:
        self._guard = Guard(Judge(configured(config), _ALONE))
        self._evaluated: set[object] = set()
        if tokenizer is not None:
            self._guard.adopt(tokenizer)
            if not self._guard.has_tokenizer:
                raise TypeError(f"TokGuardCallback takes a tokenizer or a processor, not a {type(tokenizer).__name__}")
            with self._guard.hook("token-flags"):
                self._guard.repair_flags()

    @classmethod
    def _of(cls, guard: Guard) -> TokGuardCallback:
        """For a host that has a guard already."""
        callback = cls()
        callback._guard = guard
        return callback

    def _hand_over_to(self, guard: Guard) -> None:
        """That of a guarded trainer, which does this callback's work and more."""
        if guard is not self._guard:
            if not guard.has_tokenizer:
                guard.take_over(self._guard.tokenizer)
            guard.recall(Report(self._guard.report.findings))
            self._guard = guard

    @property
    def report(self) -> Report:
        return self._guard.report

    def on_train_begin(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        guard, model, loader = self._guard, run.get("model"), run.get("train_dataloader")
        guard.begin_run()
        with shielded(Report()):
            guard.keep_report_in(args.output_dir)
            if (trainer := trackers.trainer_calling(state)) and trackers.reports_to_a_tracker(trainer):
                trackers.add_to_next_log(trainer, self._counts)
        with guard.hook():
            if guard.needs_loader:
                self._adopt(run.get("processing_class"), loader)
                trainer = trackers.trainer_calling(state)
                helpers = helpers_of(trainer) if trainer else ()
                guard.after_loader(task_of(model, args, trainer), loader, args, model, helpers)
        self.__dict__.pop("on_step_begin", None)
        with guard.hook():
            # A step on rows that were checked ahead calls nothing of ours before it.
            if guard.begin_training(loader, args):
                self.on_step_begin = self._begin_watched_step

    def on_prediction_step(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        with self._guard.hook(*_ROW_RULES):
            self._guard.watching.step()

    def on_evaluate(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        self.on_step_end(args, state, control)
        guard, loader = self._guard, run.get("eval_dataloader")
        with guard.hook(*_ROW_RULES):
            guard.watching.end_evaluation()
            if not guard.judge.host.sees_every_save and guard.sequences and self._is_new(loader):
                guard.after_evaluation_loader(loader, args, run.get("model"))

    def on_step_end(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        if control.should_save:
            with self._guard.hook(*SAVE_RULES):
                self._guard.before_save()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        self.on_step_end(args, state, control)
        with self._guard.hook(*_ROW_RULES):
            self._guard.end_epoch()

    def on_save(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        with self._guard.hook(*SAVE_RULES):
            if args.should_save and not self._guard.judge.host.sees_every_save:
                output, name = Path(args.output_dir), f"checkpoint-{state.global_step}"
                # A hyperparameter search gives each trial a folder of its own.
                folders = output.glob(f"*/{name}" if state.is_hyper_param_search else name)
                if folder := max(folders, key=lambda path: path.stat().st_mtime, default=None):
                    self._guard.after_save(folder, run["model"])

    def on_train_end(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        with self._guard.hook():
            self._guard.finish(run.get("model"))

    def _begin_watched_step(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        with self._guard.hook():
            self._guard.begin_step(run.get("model"))

    def _counts(self) -> dict[str, int]:
        levels = list(map(level_of, self.report.findings))
        return {f"tokguard/{name}": levels.count(level) for level, name in _COUNTED.items()}

    def _adopt(self, processing_class: Any, loader: Any) -> None:
        """Without a processing class, the Trainer saves the collator's tokenizer."""
        if processing_class is None and not self._guard.has_tokenizer:
            collator = untapped(getattr(loaders.inner_loader(loader), "collate_fn", None))
            processing_class = getattr(sft.bare_collator(collator), "tokenizer", None)
        self._guard.adopt(processing_class)

    def _is_new(self, loader: Any) -> bool:
        dataset = getattr(loaders.inner_loader(loader), "dataset", None)
        identity = storage.fingerprint(dataset) if storage.is_arrow(dataset) else (type(dataset), id(dataset))
        new = identity not in self._evaluated
        self._evaluated.add(identity)
        return new
