"""The guard inside a trainer, TRL's or any other."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from transformers import Trainer, TrainingArguments

from tokguard.config import GuardConfig, configured
from tokguard.evidence.sequences.collation import Collator
from tokguard.evidence.sequences.scan import SequenceScan
from tokguard.guard.judge import Judge, rules_on
from tokguard.guard.run import Guard, Stage
from tokguard.integrations.callback import TokGuardCallback
from tokguard.integrations.own_saves import follow_saves, has_its_own_save
from tokguard.integrations.saves import verified_push, verified_save
from tokguard.integrations.trl.preparation import TrlPreparation
from tokguard.integrations.trl.rewards import Rewards
from tokguard.integrations.trl.signature import constructor_like
from tokguard.integrations.trl.tokenizers import tokenizer_of, tokenizer_of_the_script
from tokguard.isolation.code import is_own
from tokguard.launch import trail
from tokguard.launch.settings import Settings
from tokguard.render.preview import Preview, preview_rows
from tokguard.report import GuardError, Report
from tokguard.tasks import NO_TEXT, before_the_trainer, helpers_of, task_of
from tokguard.upstream import families, pairs, sft, storage

if TYPE_CHECKING:
    _Trainer: TypeAlias = Trainer
else:
    _Trainer = object


class GuardMixin(_Trainer):
    """Guards a subclass of Trainer: `class Guarded(GuardMixin, MyTrainer)`. It adds the argument `guard`."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Code that inspects a trainer's constructor finds the parameters that it has without the guard."""
        super().__init_subclass__(**options)
        if cls.__init__ is GuardMixin.__init__:
            cls.__init__ = constructor_like(GuardMixin.__init__, super().__init__)  # type: ignore[method-assign]

    def __init__(self, *args: Any, guard: GuardConfig | Mapping[str, Any] | Guard | None = None, **kwargs: Any) -> None:
        self._construct_guarded(args, kwargs, guard, verdict_at_train=families.is_stand_in(type(self)))

    def _construct_guarded(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        guard: GuardConfig | Mapping[str, Any] | Guard | None,
        *,
        verdict_at_train: bool,
    ) -> None:
        # Our own hosts pass the guard that they have started.
        self._guard = guard if isinstance(guard, Guard) else _new_guard(guard, [*args, *kwargs.values()])
        settings = _settings_among([*args, *kwargs.values()])
        self._guard_family = family = families.family_of(type(self)) or families.family_of(type(settings))
        self._guard_preparation = preparation = TrlPreparation(self._guard, family, families.is_stand_in(type(self)))
        self._guard_rewards, self._guard_built = Rewards(self._guard), False
        self._guard_task = NO_TEXT
        if self._guard.judge.host.console:
            trail.leave("guarded")
        with self._guard.hook():
            self._guard.keep_report_in(getattr(settings, "output_dir", None))
            if family:
                self._guard_task = before_the_trainer(family)
            if self._guard_task.columns:
                args, kwargs = preparation.receive(args, kwargs)
            if family in families.PAIRED and not sft.is_trls_own(getattr(super(), "_prepare_dataset", None)):
                self._guard_task = replace(self._guard_task, columns=None)
        formatter = kwargs.get("formatting_func")
        try:
            super().__init__(*args, **kwargs)
        except GuardError:
            raise
        except Exception as error:
            with self._guard.hook():
                self._explain_failed_start([*args, *kwargs.values()], formatter, error)
            raise
        with self._guard.hook():
            self._guard_built, self._guard_checked = True, self._guarded_parts()
            callbacks = self.callback_handler.callbacks
            callbacks[:] = [each for each in callbacks if not isinstance(each, TokGuardCallback)]
            super().add_callback(TokGuardCallback._of(self._guard))
            self._guard.keep_report_in(self.args.output_dir)
            self._guard.adopt(tokenizer_of(self))
            if verdict_at_train:
                self._guard.hold_verdict()
                if not self._guard.has_tokenizer:
                    self._guard.adopt(tokenizer_of_the_script(self.model))
            if self._guard.judge.host.console and (
                verdict_at_train or Settings.inherited() or has_its_own_save(self.processing_class)
            ):
                follow_saves(self._guard, self.model)
            if any(map(is_own, sft.loss_functions(self))):
                self._guard.expect_own_loss()
            if family not in families.PAIRED:
                self._guard_task = task_of(self.model, self.args, self)
            template = sft.training_template(self)
            preparation.check_raw(preparation.raw_setting(self._guard_task, self.args, formatter, template))
            self._check_training_rows()

    @property
    def guard_report(self) -> Report:
        return self._guard.report

    def preview(self, rows: int | Iterable[int] | None = None) -> Preview:
        """Show rows as they reach the loss, by their numbers in your dataset. By default, the telling ones.

        It calls your dataset and collator even where they have state, which can change the run.
        """
        collator = Collator(sft.real_collator(self), on_request=True)
        return preview_rows(
            self._guard.rows_on_request(self._guard_task, self.train_dataset, collator, self.args, self.model), rows
        ).show()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._guard.hook():
            self._judge_what_stands()
        with self._explaining_crashes():
            return super().train(*args, **kwargs)

    def add_callback(self, callback: Any) -> None:
        """A trainer is guarded once."""
        if isinstance(callback, TokGuardCallback):
            callback._hand_over_to(self._guard)
        elif callback is not TokGuardCallback:
            super().add_callback(callback)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._guard.hook():
            if self._guard.holds_verdict:
                self._judge_what_stands()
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
                self._guard.watching.attach(split, loader, self.args, self._guard_task)
        return loader

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        with verified_save(self, self._guard, output_dir):
            super().save_model(output_dir, *args, **kwargs)

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with verified_push(self, self._guard):
            super()._push_from_checkpoint(*args, **kwargs)

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        prepare = super()._prepare_dataset
        final = (self._prepare_for_sft if self._guard_family == "sft" else self._prepare_pairs)(prepare, args, kwargs)
        with self._guard.hook(*rules_on(SequenceScan)):
            if self._guard_built and self._guard_preparation.is_new(final):
                self._check_prepared(None, final)
        return final

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        calculate = super()._calculate_rewards
        if self._guard_family not in families.ONLINE:
            return calculate(*args, **kwargs)
        return self._guard_rewards.score(self, calculate, args, kwargs)

    def _prepare_pairs(self, prepare: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = pairs.preparation_call(prepare, args, kwargs)
        if given is None or self._guard_family not in families.PAIRED:
            return prepare(*args, **kwargs)
        with self._guard.hook():
            self._guard.keep_report_in(getattr(given["args"], "output_dir", None))
            self._guard.adopt(given["processing_class"])
            if not self._guard_task.columns and not self._guard_built:
                self._guard.repair_flags()
        setting = self._guard.raw_setting(self._guard_task, given["args"], None, None)
        call = partial(prepare, *args, **kwargs)
        return self._guard_preparation.prepare_pairs(given["dataset"], call, setting, name=given["dataset_name"])

    def _prepare_for_sft(self, prepare: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (call := sft.preparation_call(prepare, args, kwargs)) is None:
            return prepare(*args, **kwargs)  # Its result is still judged, without the raw rows behind it.
        given = dict(call.arguments)

        def prepare_with(rows: Any, settings: Any, packs: bool, formatter: Any) -> Any:
            call.arguments.update(dataset=rows, args=settings, packing=packs, formatting_func=formatter)
            return prepare(*call.args, **call.kwargs)

        with self._guard.hook():
            self._guard.keep_report_in(getattr(given["args"], "output_dir", None))
            self._guard.adopt(given["processing_class"])
        return self._guard_preparation.prepare(
            given["dataset"],
            prepare_with,
            given["args"],
            given["packing"],
            given["formatting_func"],
            name=given["dataset_name"],
            template_source=sft.training_template(self),
            repeatable=sft.is_trls_own(prepare),
        )

    def _explain_failed_start(self, given: list[Any], formatter: Any, error: Exception) -> None:
        """TRL reads the first row before it prepares anything."""
        for candidate in (*given, sft.loaded_tokenizer(self)):
            if not self._guard.has_tokenizer:
                self._guard.adopt(candidate)
        setting = self._guard_preparation.raw_setting(self._guard_task, _settings_among(given), formatter, None)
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

    def _judge_what_stands(self) -> None:
        if list(map(id, self._guarded_parts())) != list(map(id, self._guard_checked)):
            self._guard.forget_rows()
            if self._guard.holds_verdict:
                self._guard_checked = self._guarded_parts()
                self._guard.adopt(tokenizer_of(self))
                self._guard_preparation.check_again()
                self._check_training_rows()
        self._guard.give_verdict()

    def _check_training_rows(self) -> None:
        # A trainer that builds its own dataloader may collate in its own way, so it is judged once that exists.
        loader, online = type(self).get_train_dataloader, self._guard_family in families.ONLINE
        usual = loader is Trainer.get_train_dataloader or (online and sft.is_trls_own(loader))
        if usual and self.train_dataset is not None and self._guard_preparation.can_check(self.train_dataset):
            self._check_prepared(self.train_dataset, self.eval_dataset)

    def _check_prepared(self, train: Any, evaluation: Any) -> None:
        own_batches = is_own(sft.sampler_method(self))
        collator = Collator(
            sft.real_collator(self),
            on_request=self._guard.judge.host.on_request,
            callbacks=self.callback_handler.callbacks,
            own_batches=own_batches,
        )
        task, template = self._guard_task, sft.training_template(self)
        splits, report = self._guard_preparation.splits(task, train, evaluation, self.args, collator)
        stage = Stage(splits, task, self.args.should_save, template, [report], helpers_of(self))
        self._guard.after_data(stage, self.model)


def _new_guard(config: GuardConfig | Mapping[str, Any] | None, arguments: list[Any]) -> Guard:
    """It goes on from a TokGuardCallback among the trainer's arguments."""
    listed = (item for value in arguments if isinstance(value, list) for item in value[:100])
    callback = next((item for item in listed if isinstance(item, TokGuardCallback)), None)
    guard = Guard(Judge(configured(callback._guard.judge.config if callback and config is None else config)))
    if callback:
        callback._hand_over_to(guard)
    return guard


def _settings_among(arguments: list[Any]) -> Any:
    return next((value for value in arguments if isinstance(value, TrainingArguments)), None)
