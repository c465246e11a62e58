"""The guard as a callback, for any Trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset
from transformers import TrainerCallback

from tokguard.config import GuardConfig, as_config
from tokguard.evidence.head import Head
from tokguard.evidence.model import task_of
from tokguard.evidence.preparation import inferred
from tokguard.evidence.sequences import SequenceScan
from tokguard.evidence.table import rows_of
from tokguard.guard.judge import rules_on, shielded
from tokguard.guard.passing import Passing
from tokguard.guard.run import Guard, Split, out_of_sight
from tokguard.report import Report
from tokguard.upstream import sft, storage


class TokGuardCallback(TrainerCallback):
    """Checks the tokenizer, the prepared rows, the model and each checkpoint.

    Given the tokenizer, it repairs its flags at once, which is before the trainer tokenizes.
    """

    def __init__(self, tokenizer: Any = None, config: GuardConfig | Mapping[str, Any] | None = None) -> None:
        self._guard = Guard(as_config(config), reaches_every_save=False)
        self._checked_at_start = False
        self._evaluated: set[str] = set()
        if tokenizer is not None:
            self._guard.adopt(tokenizer)
            if not self._guard.has_tokenizer:
                raise TypeError(f"TokGuardCallback takes a tokenizer or a processor, not a {type(tokenizer).__name__}")
            self._guard.repair_flags()

    @property
    def report(self) -> Report:
        return self._guard.report

    def on_train_begin(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        guard, model, loader = self._guard, run["model"], run["train_dataloader"]
        guard.ledger.started = False
        if not self._checked_at_start:
            collator = getattr(loader, "collate_fn", None)
            # Without a processing class, the Trainer saves the collator's tokenizer.
            fallback = getattr(sft.bare_collator(collator), "tokenizer", None)
            guard.adopt(run.get("processing_class") or (None if guard.has_tokenizer else fallback))
            task = task_of(model, args)
            split, report = (Split(None), Report()) if task else self._split(None, loader, args)
            unseen = [out_of_sight()] * (not task and not guard.reaches_every_save)
            guard.after_data([split], model, saves=args.should_save, not_causal=task, also=[report, *unseen])
        guard.ledger.started = True

    def on_evaluate(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        self.on_step_end(args, state, control)
        guard, loader = self._guard, run.get("eval_dataloader")
        dataset = getattr(loader, "dataset", None)
        if guard.reaches_every_save or guard.train is None or guard.train.sequences is None:
            return
        if not hasattr(dataset, "data") or storage.is_stream(dataset):
            return
        if (identity := storage.fingerprint(dataset)) not in self._evaluated:
            self._evaluated.add(identity)
            split, report = self._split("the evaluation set", loader, args)
            guard.after_data([split], run["model"], saves=False, also=[report])

    def on_step_end(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        if control.should_save:
            self._guard.before_save()

    on_epoch_end = on_step_end

    def on_save(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        if args.should_save and not self._guard.reaches_every_save:
            output, name = Path(args.output_dir), f"checkpoint-{state.global_step}"
            # A hyperparameter search gives each trial a folder of its own.
            folders = output.glob(f"*/{name}" if state.is_hyper_param_search else name)
            if folder := max(folders, key=lambda path: path.stat().st_mtime, default=None):
                self._guard.after_save(folder, run["model"])

    def on_train_end(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        self._guard.finish()

    def _split(self, name: str | None, loader: Any, args: Any) -> tuple[Split, Report]:
        split, report = Split(name), Report()
        # accelerate wraps a stream in one that keeps this rank's rows.
        holder = loader.dataset if type(loader.dataset).__name__ == "IterableDatasetShard" else None
        dataset, collator = (loader if holder is None else holder).dataset, loader.collate_fn
        packing = sft.packs(args, training=name is None)
        if not storage.is_stream(dataset):
            with shielded(report, *rules_on(SequenceScan)):
                split.preparation = inferred(rows_of(dataset), args, packing, collator)
            return split, report
        head = Head(dataset)
        if head.one_shot and holder is not None:
            holder.dataset = _Replayed(head)
        elif head.one_shot:
            sft.set_on_loader(loader, dataset=_Replayed(head))
        split.passing = Passing(self._guard.ledger, head, name)
        split.preparation = inferred(head.rows, args, packing, collator)
        split.stream_preparation = replace(split.preparation, numbered=False) if holder is not None else None
        sft.set_on_loader(loader, collate_fn=_Watching(collator, split.passing))
        return split, report


class _Replayed(IterableDataset):
    def __init__(self, head: Head) -> None:
        self.head = head

    def __iter__(self) -> Iterator[Any]:
        return self.head.replay()


class _Watching:
    """A collator that shows each row to the guard first."""

    def __init__(self, collator: Callable[[list[Any]], Any], passing: Passing) -> None:
        self.collator, self.passing = collator, passing

    def __call__(self, rows: list[Any]) -> Any:
        for row in rows:
            self.passing.see_prepared(row)
        return self.collator(rows)
