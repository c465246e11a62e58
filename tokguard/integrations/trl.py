"""The guard inside TRL's SFTTrainer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from transformers import Trainer, TrainingArguments
from trl import SFTTrainer

from tokguard.config import GuardConfig, as_config
from tokguard.guard.intake import Intake
from tokguard.guard.run import Guard
from tokguard.integrations.callback import TokGuardCallback
from tokguard.integrations.saves import verified_push, verified_save
from tokguard.render.preview import Preview, preview_rows
from tokguard.report import GuardError, Report
from tokguard.upstream import sft

if TYPE_CHECKING:
    _Trainer: TypeAlias = SFTTrainer
else:
    _Trainer = object


class GuardMixin(_Trainer):
    """Guards a subclass of SFTTrainer: `class Guarded(GuardMixin, MyTrainer)`. It adds the argument `guard`."""

    def __init__(self, *args: Any, guard: GuardConfig | Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._guard = self._new_guard(as_config(guard))
        self._guard_intake = intake = Intake(self._guard)
        self._guard_built = False
        args, kwargs = intake.receive(args, kwargs)
        try:
            super().__init__(*args, **kwargs)
        except GuardError:
            raise
        except Exception as error:
            # TRL reads the first row before it prepares anything.
            given = [*args, *kwargs.values()]
            for candidate in (*given, sft.loaded_tokenizer(self)):
                if not self._guard.has_tokenizer:
                    self._guard.adopt(candidate)
            settings = next((value for value in given if isinstance(value, TrainingArguments)), None)
            intake.check_raw(settings, kwargs.get("formatting_func"), None, crash=error)
            raise
        self._guard_built = True
        self._guard_callback = TokGuardCallback()
        self._guard_callback._guard = self._guard
        self.add_callback(self._guard_callback)
        self._guard.adopt(self.processing_class)
        intake.check_raw(self.args, kwargs.get("formatting_func"), sft.training_template(self))
        self._guard_checked = None
        # A trainer that builds its own dataloader may collate in its own way, so it is judged once that exists.
        if type(self).get_train_dataloader is Trainer.get_train_dataloader and intake.can_check(self.train_dataset):
            self._guard_checked = self._guarded_parts()
            self._check_prepared(self.train_dataset, self.eval_dataset)

    @property
    def guard_report(self) -> Report:
        return self._guard.report

    def preview(self, rows: int | Iterable[int] | None = None) -> Preview:
        """Show rows as they reach the loss, by their numbers in your dataset. By default, the telling ones."""
        train = self._guard.train
        if train is None or train.sequences is None:
            raise ValueError("there is nothing to preview: the guard has not seen tokenized rows; see guard_report")
        return preview_rows(train.sequences, rows).show()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        now, then = self._guarded_parts(), self._guard_checked
        self._guard_callback._checked_at_start = then is not None and all(map(lambda a, b: a is b, now, then))
        if not self._guard_callback._checked_at_start:  # The first verdict is about to be replaced.
            self._guard_checked = None
        return super().train(*args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if self._guard_intake.is_new(eval_dataset):
            self._check_prepared(None, eval_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        with verified_save(self, self._guard, output_dir):
            super().save_model(output_dir, *args, **kwargs)

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with verified_push(self, self._guard):
            super()._push_from_checkpoint(*args, **kwargs)

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, formatting_func: Any, dataset_name: str
    ) -> Any:
        prepare = super()._prepare_dataset
        self._guard.adopt(processing_class)
        final = self._guard_intake.prepare(
            dataset,
            lambda rows, settings, packs, formatter: prepare(
                rows, processing_class, settings, packs, formatter, dataset_name
            ),
            args,
            packing,
            formatting_func,
            name=dataset_name,
            template_source=sft.training_template(self),
            repeatable=sft.is_trls_own(prepare),
        )
        if self._guard_built and self._guard_intake.is_new(final):
            self._check_prepared(None, final)
        return final

    def _new_guard(self, config: GuardConfig) -> Guard:
        return Guard(config)

    def _guarded_parts(self) -> tuple[Any, ...]:
        """If one of these is replaced between construction and training, the run is checked again."""
        return self.train_dataset, self.data_collator, self.processing_class, self.model

    def _check_prepared(self, train: Any, evaluation: Any) -> None:
        splits, report = self._guard_intake.splits(train, evaluation, self.args, sft.real_collator(self))
        template = sft.training_template(self)
        self._guard.after_data(splits, self.model, saves=self.args.should_save, template_source=template, also=[report])


class GuardedSFTTrainer(GuardMixin, SFTTrainer):
    """SFTTrainer with the guard. It takes SFTTrainer's arguments, and `guard=GuardConfig(...)`."""
