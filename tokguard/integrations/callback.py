"""The guard as a callback, for any Trainer."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from tokguard.config import GuardConfig, as_config
from tokguard.evidence.model import task_of
from tokguard.evidence.rows import RowScan
from tokguard.evidence.sequences import SequenceScan
from tokguard.guard.judge import rules_on, shielded, skip
from tokguard.guard.loader import Adjust, split_of
from tokguard.guard.run import Guard, out_of_sight
from tokguard.guard.splits import Split
from tokguard.guard.taps import untapped
from tokguard.guard.verification import SAVE_RULES
from tokguard.report import Report
from tokguard.upstream import loaders, sft, storage

_EVALUATION = "the evaluation set"


class TokGuardCallback(TrainerCallback):
    """Checks the tokenizer, the prepared rows, the model and each checkpoint.

    Given the tokenizer, it repairs its flags at once, which is before the trainer tokenizes.
    """

    def __init__(self, tokenizer: Any = None, config: GuardConfig | Mapping[str, Any] | None = None) -> None:
        self._guard = Guard(as_config(config), reaches_every_save=False)
        self._checked_at_start = False
        self._adjust: Adjust | None = None
        self._evaluated: set[object] = set()
        if tokenizer is not None:
            self._guard.adopt(tokenizer)
            if not self._guard.has_tokenizer:
                raise TypeError(f"TokGuardCallback takes a tokenizer or a processor, not a {type(tokenizer).__name__}")
            with self._guard.hook("token-flags"):
                self._guard.repair_flags()

    @property
    def report(self) -> Report:
        return self._guard.report

    def on_train_begin(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        guard, loader = self._guard, run.get("train_dataloader")
        guard.ledger.started = False
        with guard.hook():
            if not self._checked_at_start:
                self._check(run.get("model"), run.get("processing_class"), loader, args)
        self.__dict__.pop("on_step_begin", None)
        with guard.hook():
            # A step on rows that were checked ahead calls nothing of ours before it.
            if guard.begin_training(loader, args):
                self.on_step_begin = self._begin_watched_step

    def on_prediction_step(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        with self._guard.hook(*rules_on(SequenceScan)):
            self._guard.watching.step()

    def on_evaluate(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        self.on_step_end(args, state, control)
        guard = self._guard
        with guard.hook(*rules_on(SequenceScan)):
            guard.watching.end_pass(training=False)
            if not guard.reaches_every_save and guard.train and guard.train.sequences:
                self._check_evaluated(run.get("model"), run.get("eval_dataloader"), args)

    def on_step_end(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        if control.should_save:
            with self._guard.hook(*SAVE_RULES):
                self._guard.before_save()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        self.on_step_end(args, state, control)
        with self._guard.hook(*rules_on(RowScan, SequenceScan)):
            self._guard.end_epoch()

    def on_save(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        with self._guard.hook(*SAVE_RULES):
            if args.should_save and not self._guard.reaches_every_save:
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

    def _check(self, model: Any, processing_class: Any, loader: Any, args: Any) -> None:
        guard, collator = self._guard, untapped(getattr(loaders.inner_loader(loader), "collate_fn", None))
        # Without a processing class, the Trainer saves the collator's tokenizer.
        fallback = None if guard.has_tokenizer else getattr(sft.bare_collator(collator), "tokenizer", None)
        guard.adopt(fallback if processing_class is None else processing_class)
        task, split, trouble = task_of(model, args), Split(None), Report()
        if not task and guard.has_tokenizer:
            with shielded(trouble, *rules_on(SequenceScan)):
                split = split_of(None, loader, args, guard.watching, self._adjust)
        unseen = [out_of_sight()] if not task and not guard.reaches_every_save else []
        guard.after_data([split], model, saves=args.should_save, not_causal=task, also=[trouble, *unseen])

    def _check_evaluated(self, model: Any, loader: Any, args: Any) -> None:
        """A callback meets an evaluation set only after it has passed, so one that must be watched is left out."""
        guard, dataset = self._guard, getattr(loaders.inner_loader(loader), "dataset", None)
        identity = storage.fingerprint(dataset) if storage.is_arrow(dataset) else (type(dataset), id(dataset))
        if identity in self._evaluated:
            return
        self._evaluated.add(identity)
        split = split_of(_EVALUATION, loader, args, guard.watching, self._adjust)
        if split.watched_because:
            guard.ledger.note(skip(f"in {_EVALUATION}, {split.watched_because}", SequenceScan))
        else:
            guard.after_data([split], model, saves=False)
