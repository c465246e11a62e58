"""One `axolotl preprocess` or `axolotl train`, from the raw rows to the final save."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from datasets import Dataset
from torch import nn

from tokguard import catalogue
from tokguard.evidence import Unchecked
from tokguard.evidence.collation import Collator
from tokguard.evidence.model import task_of
from tokguard.evidence.rows import RowScan
from tokguard.guard.judge import skip, unchecked
from tokguard.guard.run import Guard
from tokguard.guard.verification import SAVE_RULES
from tokguard.integrations.axolotl.callback import AxolotlCallback, verify_saves
from tokguard.integrations.axolotl.ledger import TerminalLedger
from tokguard.integrations.axolotl.prepared import Prepared
from tokguard.integrations.axolotl.raw import check_raw, entries
from tokguard.integrations.axolotl.tokenizer_copy import repair_flags
from tokguard.integrations.axolotl.tracing import Tracing
from tokguard.integrations.axolotl.wording import AxolotlConfig, PreparedConfig
from tokguard.report import Report, Skipped, merged
from tokguard.upstream import axolotl, storage
from tokguard.upstream.patching import replaced

_NEED_NO_TOKENIZER = {"dataset-empty", "bad-columns", "bad-row", "empty-content"}
_MISTRAL_COMMON = "mistral-common's tokenizers have no added tokens or chat template to look at"
_WITHOUT_MISTRAL_COMMON = "set `tokenizer_use_mistral_common: false`, if the model comes with a tokenizer.json"


class Run:
    def __init__(self, cfg: Any) -> None:
        self._cfg, self._settings = cfg, dict(cfg.tokguard or {})
        self._config = PreparedConfig.model_validate(self._settings)
        self.guard = Guard(self._config)
        self.guard.ledger = TerminalLedger(self._config)
        self.has_trainer = False
        self._out_of_reach = bool(cfg.tokenizer_use_mistral_common)
        self._tracing: Tracing | None = None
        self._patches = ExitStack()
        self._model: Any = None
        """Set on the rank that saves."""
        self._late_writer: type | None = None
        """The tokenizer's class, on the other ranks."""

    def before_data(self, *, preprocess: bool) -> None:
        cfg, ledger = self._cfg, self.guard.ledger
        with ledger.timed():
            tokenizer, config = axolotl.load_tokenizer(cfg), AxolotlConfig.model_validate(self._settings)
            flags = Report() if self._out_of_reach else repair_flags(cfg, tokenizer, config)
            raw = check_raw(cfg, tokenizer, config)
        parts = [flags, raw.report]
        if cfg.pretraining_dataset:
            parts.append(skip("`pretraining_dataset` is not read before it is tokenized", RowScan))
        if self._out_of_reach:
            others = catalogue.rules().keys() - _NEED_NO_TOKENIZER - {"unchecked"}
            parts.append(Report(skipped=[Skipped(rule, _MISTRAL_COMMON) for rule in sorted(others)]))
            parts[-1].checked += ["the configuration"] * (not raw.report.checked)
            parts.append(unchecked(config, Unchecked(_MISTRAL_COMMON, _WITHOUT_MISTRAL_COMMON)))
        traceable = not (cfg.rl or cfg.streaming or cfg.pretraining_dataset or self._out_of_reach)
        last_word = self._out_of_reach or (preprocess and not traceable)
        ledger.conclude(replace(merged(parts), complete=False) if last_word else merged(parts), verdict=last_word)
        if traceable and hasattr(*axolotl.preparation_step()):
            self._tracing = Tracing(ledger, raw.checksums)
            traced = partial(self._traced, self._tracing, preprocess)
            self._patches.enter_context(replaced(*axolotl.preparation_step(), traced))

    def attach(self, trainer: Any) -> None:
        self.close()
        cfg, guard, self.has_trainer = self._cfg, self.guard, True
        if self._out_of_reach:
            return
        if trainer.args.should_save:
            self._model = trainer.model
        elif trainer.processing_class is not None:
            self._late_writer = type(trainer.processing_class)
        if self._tracing is None and not guard.report.checked and not guard.report.skipped:
            guard.ledger.note(skip("axolotl's `load_datasets` hook did not fire", RowScan))
        guard.adopt(trainer.processing_class)
        now = False
        with guard.hook():
            collators = list(map(Collator, axolotl.collators(trainer)))
            stored = _holds_tokens(trainer.train_dataset) and not any(collator.state for collator in collators)
            if stored and not task_of(trainer.model, trainer.args):
                datasets, saves = (trainer.train_dataset, trainer.eval_dataset), trainer.args.should_save
                self._check_prepared(*datasets, collators, trainer.processing_class, trainer.model, saves)
                now = True
        pieces = bool(cfg.pretraining_dataset) or any(entry.type == "completion" for _, entry in entries(cfg))
        trainer.add_callback(AxolotlCallback(guard, self.verify_output, checked=now, pieces=pieces))
        verify_saves(trainer, guard)
        with guard.hook(*SAVE_RULES):
            guard.before_save()

    def verify_output(self) -> None:
        """axolotl saves the tokenizer into the output folder by itself, before step 1 and at the end."""
        if self._model is not None:
            self.guard.after_save(self._cfg.output_dir, self._model)

    def after_training(self) -> None:
        """Called before the final save, and again after it."""
        with self.guard.hook(*SAVE_RULES):
            self.verify_output()
        late_writer, self._late_writer = self._late_writer, None
        if late_writer is None:
            self.close()
        else:
            # Every rank saves the tokenizer at the end, and a slow one would overwrite the repaired files.
            self._patches.enter_context(replaced(late_writer, "save_pretrained", lambda save: lambda *_, **__: ()))

    def close(self) -> None:
        self._patches.close()

    def _traced(self, tracing: Tracing, preprocess: bool, step: Callable[..., Any]) -> Callable[..., Any]:
        def prepare(cfg: Any, tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
            self.close()
            with tracing.watching(tokenizer):
                result = step(cfg, tokenizer, *args, **kwargs)
            if preprocess and _holds_tokens(result[0]) and not (cfg.reward_model or cfg.process_reward_model):
                self.guard.adopt(tokenizer)
                self.guard.no_weights, self.guard.knows_model_config = "`axolotl preprocess` loads no model", False
                collators = [Collator(axolotl.padding_collator(tokenizer))] * 2
                with self.guard.hook():
                    self._check_prepared(result[0], result[1], collators, tokenizer, nn.Module(), False)
            return result

        return prepare

    def _check_prepared(
        self, train: Any, evaluation: Any, collators: Sequence[Collator], tokenizer: Any, model: Any, saves: bool
    ) -> None:
        with self.guard.ledger.timed():
            prepared = Prepared(self._cfg, self._config, self._tracing.lineages if self._tracing else {})
            prepared.add(train, evaluation if _holds_tokens(evaluation) else None, collators)
        template = self._template(tokenizer)
        self.guard.after_data(prepared.splits, model, saves=saves, template_source=template, also=[prepared.report])

    def _template(self, tokenizer: Any) -> str | None:
        """A dataset may name another template than the tokenizer's."""
        for entry in (entry for _, entry in entries(self._cfg) if entry.type == "chat_template"):
            with suppress(ValueError):
                return axolotl.chat_strategy(self._cfg, entry, tokenizer).prompter.chat_template
        return None


def _holds_tokens(dataset: Any) -> bool:
    stored = isinstance(dataset, Dataset) and storage.transform(dataset) is None
    return stored and {"input_ids", "labels"} <= set(dataset.column_names)
