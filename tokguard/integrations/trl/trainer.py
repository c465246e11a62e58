"""The guard inside TRL's SFTTrainer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from transformers import Trainer, TrainingArguments
from trl import SFTTrainer

from tokguard.config import GuardConfig, as_config
from tokguard.evidence.sequences.collation import Collator
from tokguard.evidence.sequences.scan import SequenceScan
from tokguard.guard.judge import Judge, rules_on
from tokguard.guard.run import Guard, Stage
from tokguard.integrations.callback import TokGuardCallback
from tokguard.integrations.saves import verified_push, verified_save
from tokguard.integrations.trl.preparation import TrlPreparation
from tokguard.isolation.code import is_own
from tokguard.render.preview import Preview, preview_rows
from tokguard.report import GuardError, Report
from tokguard.tasks.sft import SFT
from tokguard.upstream import sft, storage

if TYPE_CHECKING:
    _Trainer: TypeAlias = SFTTrainer
else:
    _Trainer = object


class GuardMixin(_Trainer):
    """Guards a subclass of SFTTrainer: `class Guarded(GuardMixin, MyTrainer)`. It adds the argument `guard`."""

    def __init__(self, *args: Any, guard: GuardConfig | Mapping[str, Any] | Guard | None = None, **kwargs: Any) -> None:
        # Our own hosts pass the guard that they have started.
        self._guard = guard if isinstance(guard, Guard) else Guard(Judge(as_config(guard)))
        self._guard_preparation = preparation = TrlPreparation(self._guard)
        self._guard_built = False
        with self._guard.hook():
            self._guard.keep_report_in(getattr(_settings_among([*args, *kwargs.values()]), "output_dir", None))
            args, kwargs = preparation.receive(args, kwargs)
        formatter = kwargs.get("formatting_func")
        try:
            super().__init__(*args, **kwargs)
        except GuardError:
            raise
        except Exception as error:
            with self._guard.hook():
                self._explain_failed_start([*args, *kwargs.values()], formatter, error)
            raise
        self._guard_built, self._guard_checked = True, self._guarded_parts()
        self.add_callback(TokGuardCallback._of(self._guard))
        with self._guard.hook():
            self._guard.keep_report_in(self.args.output_dir)
            self._guard.adopt(self.processing_class)
            if any(map(is_own, sft.loss_functions(self))):
                self._guard.expect_own_loss()
            preparation.check_raw(self._guard.raw_setting(SFT, self.args, formatter, sft.training_template(self)))
            # A trainer that builds its own dataloader may collate in its own way, so it is judged once that exists.
            if type(self).get_train_dataloader is Trainer.get_train_dataloader and preparation.can_check(
                self.train_dataset
            ):
                self._check_prepared(self.train_dataset, self.eval_dataset)

    @property
    def guard_report(self) -> Report:
        return self._guard.report

    def preview(self, rows: int | Iterable[int] | None = None) -> Preview:
        """Show rows as they reach the loss, by their numbers in your dataset. By default, the telling ones.

        It calls your dataset and collator even where they have state, which can change the run.
        """
        collator = Collator(sft.real_collator(self), on_request=True)
        return preview_rows(
            self._guard.rows_on_request(SFT, self.train_dataset, collator, self.args, self.model), rows
        ).show()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._guard.hook():
            if list(map(id, self._guarded_parts())) != list(map(id, self._guard_checked)):
                self._guard.forget_rows()
        with self._explaining_crashes():
            return super().train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._explaining_crashes():
            return super().evaluate(*args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        with self._guard.hook(*rules_on(SequenceScan)):
            if self._guard_preparation.is_new(eval_dataset):
                self._check_prepared(None, eval_dataset)
        loader = super().get_eval_dataloader(eval_dataset)
        with self._guard.hook(*rules_on(SequenceScan)):
            rows = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
            if split := self._guard_preparation.first_evaluation(self.eval_dataset if rows is None else rows):
                self._guard.watching.attach(split, loader, self.args, SFT)
        return loader

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        with verified_save(self, self._guard, output_dir):
            super().save_model(output_dir, *args, **kwargs)

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with verified_push(self, self._guard):
            super()._push_from_checkpoint(*args, **kwargs)

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        prepare = super()._prepare_dataset
        if (call := sft.preparation_call(prepare, args, kwargs)) is None:
            return prepare(*args, **kwargs)  # Its result is still judged, without the raw rows behind it.
        given = dict(call.arguments)

        def prepare_with(rows: Any, settings: Any, packs: bool, formatter: Any) -> Any:
            call.arguments.update(dataset=rows, args=settings, packing=packs, formatting_func=formatter)
            return prepare(*call.args, **call.kwargs)

        with self._guard.hook():
            self._guard.keep_report_in(getattr(given["args"], "output_dir", None))
            self._guard.adopt(given["processing_class"])
        final = self._guard_preparation.prepare(
            given["dataset"],
            prepare_with,
            given["args"],
            given["packing"],
            given["formatting_func"],
            name=given["dataset_name"],
            template_source=sft.training_template(self),
            repeatable=sft.is_trls_own(prepare),
        )
        with self._guard.hook(*rules_on(SequenceScan)):
            if self._guard_built and self._guard_preparation.is_new(final):
                self._check_prepared(None, final)
        return final

    def _explain_failed_start(self, given: list[Any], formatter: Any, error: Exception) -> None:
        """TRL reads the first row before it prepares anything."""
        for candidate in (*given, sft.loaded_tokenizer(self)):
            if not self._guard.has_tokenizer:
                self._guard.adopt(candidate)
        setting = self._guard.raw_setting(SFT, _settings_among(given), formatter, None)
        self._guard_preparation.check_raw(setting, crash=error)

    @contextmanager
    def _explaining_crashes(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with self._guard.hook("bad-row"):
                self._guard.watching.explain(error)
            raise

    def _guarded_parts(self) -> tuple[Any, ...]:
        """If one of these is replaced between construction and training, the run is checked again."""
        transform = storage.transform(self.train_dataset) if storage.is_arrow(self.train_dataset) else None
        settings = getattr(self.data_collator, "__dict__", {}).values()
        return self.train_dataset, transform, self.data_collator, *settings, self.processing_class, self.model

    def _check_prepared(self, train: Any, evaluation: Any) -> None:
        own_batches = is_own(sft.sampler_method(self))
        collator = Collator(
            sft.real_collator(self),
            on_request=self._guard.judge.host.on_request,
            callbacks=self.callback_handler.callbacks,
            own_batches=own_batches,
        )
        splits, report = self._guard_preparation.splits(train, evaluation, self.args, collator)
        template = sft.training_template(self)
        self._guard.after_data(Stage(splits, SFT, self.args.should_save, template, [report]), self.model)


class GuardedSFTTrainer(GuardMixin, SFTTrainer):
    """SFTTrainer with the guard. It takes SFTTrainer's arguments, and `guard=GuardConfig(...)`."""


def _settings_among(arguments: list[Any]) -> Any:
    return next((value for value in arguments if isinstance(value, TrainingArguments)), None)
