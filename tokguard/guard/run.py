"""The stages of a training run: before the data is prepared, after it, at each step and around each save."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokguard.evidence import Unchecked, stages
from tokguard.evidence.model.demands import demands_of
from tokguard.evidence.model.facts import EmbeddingSize, live_stop_ids
from tokguard.evidence.model.helpers import Helper, HelperFacts
from tokguard.evidence.model.untrained import FrozenLayer, frozen_layers
from tokguard.evidence.rewards.generation import RewardFailure
from tokguard.evidence.rows.first_rows import read_ahead
from tokguard.evidence.rows.formatting import Formatting
from tokguard.evidence.sequences.collation import Collator
from tokguard.evidence.sequences.preferences import Preferences
from tokguard.evidence.sequences.scan import OUT_OF_SIGHT, SequenceScan, scan_sequences
from tokguard.evidence.tokenizer.special_ids import SpecialIds
from tokguard.evidence.tokenizer.template import Template
from tokguard.evidence.turns.reader import TurnReader
from tokguard.guard.judge import Judge, rules_on, shielded, skip
from tokguard.guard.loader import OPAQUE, split_of, unseen_steps
from tokguard.guard.prepared_rows import LossSetting, judge_overlap, judge_prepared
from tokguard.guard.ranks import current_ranks
from tokguard.guard.raw_rows import RawSetting, behind_crash, judge_raw
from tokguard.guard.run_report import RunReport
from tokguard.guard.splits import EVALUATION, Split
from tokguard.guard.tokenizer_guard import TokenizerGuard
from tokguard.guard.tokenizer_stages import after_rows, before_rows
from tokguard.guard.watching import Watching
from tokguard.isolation.traces import without_trace
from tokguard.report import GuardError, Report, Skipped, merged
from tokguard.rules import RULES
from tokguard.tasks.task import Task

_NO_TOKENIZER = Unchecked(
    "the trainer has no tokenizer", "pass it: TokGuardCallback(tokenizer), or Trainer(processing_class=tokenizer)"
)
_OF_THE_ROWS = rules_on(*stages.DATA)
_NO_ROWS = Unchecked("no row reached the collator", "check that the dataset gives rows")


@dataclass(frozen=True)
class Stage:
    """The datasets of a run, once they are prepared."""

    splits: Sequence[Split]
    task: Task
    saves: bool
    """True on the rank that saves."""
    template_source: str | None = None
    also: Sequence[Report] = ()
    """What the host has found on the way."""
    helpers: Sequence[Helper] = ()

    @property
    def train(self) -> Split | None:
        return next((split for split in self.splits if split.name is None), None)


class Guard:
    """The only owner of a run's state. Every method that takes splits is collective: all ranks must call it."""

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self._run_report = RunReport(judge)
        self.watching = Watching(judge, self._run_report)
        self._tokenizer: TokenizerGuard | None = None
        self._processing_class: Any = None
        self._tokenizer_checked = False
        self._train: Stage | None = None
        """With the training set alone."""
        self._waiting = False
        """Its verdict waits for the first real batch."""
        self._seen_by_host = False
        self._own_loss = False

    @property
    def report(self) -> Report:
        with shielded(Report()):
            self.watching.note_failures()
        return self._run_report.so_far

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def sequences(self) -> SequenceScan | None:
        """The scan of the training rows."""
        return self._train.splits[0].sequences if self._train else None

    @property
    def needs_loader(self) -> bool:
        """Whether the training rows are yet to be found, in the dataloader."""
        return not self._seen_by_host

    @property
    def tokenizer(self) -> TokenizerGuard | None:
        return self._tokenizer

    @property
    def holds_verdict(self) -> bool:
        return self._run_report.holds_verdict

    def hold_verdict(self) -> None:
        """Until `give_verdict`, for a script that may change its rows between the constructor and `train`."""
        self._run_report.holds_verdict = True

    def give_verdict(self) -> None:
        self._run_report.give_verdict()

    def take_over(self, tokenizer: TokenizerGuard | None) -> None:
        """Go on with what another guard has learned of the tokenizer, and done to it."""
        if tokenizer:
            self._tokenizer, self._processing_class = tokenizer.under(self.judge), tokenizer.processing_class

    @contextmanager
    def hook(self, *rules: str) -> Iterator[None]:
        """Around all that a host's event sets off, so that only a `GuardError` leaves it. By default, of the rows."""
        trouble = Report()
        with shielded(trouble, *(rules or _OF_THE_ROWS)):
            yield
        with shielded(Report()):
            if trouble.skipped and not rules and not self._run_report.rows_judged:
                trouble = merged([trouble, self.judge.unchecked(Unchecked(trouble.skipped[0].reason))])
            if trouble.skipped:
                self.note(trouble)

    def timed(self) -> AbstractContextManager[None]:
        return self._run_report.timed()

    def note(self, report: Report) -> None:
        """Record what each rank finds alike. Not collective."""
        self._run_report.note(report, quietly=current_ranks().rank != 0)

    def conclude(self, report: Report, *, verdict: bool = False) -> None:
        """End a stage that the host has judged by itself."""
        self._run_report.conclude(report, last=verdict)

    def keep_report_in(self, folder: str | Path | None) -> None:
        if folder:
            self._run_report.keep_in(str(folder))

    def recall(self, report: Report) -> None:
        """Record what has been printed elsewhere."""
        self._run_report.note(report, quietly=True)

    def adopt(self, processing_class: Any) -> None:
        """Name the run's tokenizer or processor. Anything else, such as an image processor, is left alone."""
        tokenizer = Template(processing_class).tokenizer
        if processing_class is self._processing_class or not hasattr(tokenizer, "added_tokens_decoder"):
            return
        self._processing_class = processing_class
        if self._tokenizer is None or self._tokenizer.tokenizer is not tokenizer or tokenizer is not processing_class:
            self._tokenizer = TokenizerGuard(processing_class, self.judge)

    def expect_own_loss(self) -> None:
        """The user's code computes the loss."""
        self._own_loss = True

    def repair_flags(self) -> None:
        """For a host that tokenizes by itself, before it does. Not collective."""
        if self._tokenizer:
            with self.timed():
                self.note(self._tokenizer.repair_flags())

    def raw_setting(self, task: Task, args: Any, formatter: Any, template_source: str | None) -> RawSetting:
        template = Template(self._processing_class, template_source) if self._tokenizer else None
        return RawSetting(self.judge, task, args, Formatting.of(formatter), template)

    def before_data(self, splits: Sequence[Split], setting: RawSetting, crash: BaseException | None = None) -> None:
        """Judge the raw rows that can be read ahead, and get the tokenizer right before it tokenizes them."""
        with self.timed(), without_trace(setting.tokenizer):
            for split in splits:
                if split.rows is None:
                    current_ranks().stand_by()
                else:
                    split.raw_report = judge_raw(split, split.rows, setting, current_ranks())
        parts, train = [split.raw_report for split in splits], next((s for s in splits if s.name is None), None)
        if train and self._tokenizer and setting.template and not self._tokenizer_checked:
            with self.timed():
                found, self._tokenizer_checked = before_rows(
                    self._tokenizer, train, setting.template, causal=setting.task.causal
                )
            parts.insert(0, found)
        self._run_report.conclude(merged(parts), crash=crash)

    def explain_crash(self, split: Split, setting: RawSetting, crash: BaseException | None) -> None:
        """After the host's preparation failed on some rank. Raises a `GuardError` if the rows are to blame."""
        found, cause = Report(), None
        if crash and split.raw:
            found, cause = behind_crash(split, setting, crash)
        elif crash:
            found = self.watching.of(split).errors_in_last_rows()
        cause = cause or crash or RuntimeError("preparation failed on another rank")
        self._run_report.conclude(merged([found, split.raw_report]), crash=cause)

    def after_data(self, stage: Stage, model: Any) -> None:
        """Judge what reaches the loss, the model against it, and a trial save.

        Where the training rows can only be watched, their part waits for `begin_step`.
        """
        if train := stage.train:
            self._train, self._waiting, self._run_report.rows_judged = replace(stage, splits=[train]), False, False
            self._run_report.begin_training_set()
            watched = any(current_ranks().gather(bool(train.watched_because)))
            if watched and self._tokenizer and stage.task.preparation:
                self._waiting = True
                stage = replace(stage, splits=[split for split in stage.splits if split is not train], also=())
        self._judge_stage(stage, model)
        self._seen_by_host |= train is not None

    def forget_rows(self) -> None:
        """The dataset, the collator or the model has been replaced since the verdict."""
        self._seen_by_host = False
        if self.holds_verdict:
            self._run_report.drop_verdict()

    def after_loader(self, task: Task, loader: Any, args: Any, model: Any, helpers: Sequence[Helper] = ()) -> None:
        """`after_data` for the rows of the training dataloader. Each run that starts has its own."""
        split, also = Split(None), Report()
        if task.preparation and self._tokenizer:
            with shielded(also, *rules_on(SequenceScan)):
                split = split_of(None, loader, args, task, self.judge.host)
                also = unseen_steps(loader)
        if task.raw_in_loader and self._tokenizer and not self.judge.host.sees_every_save:
            self.before_data([split], self.raw_setting(task, args, None, None))
            unseen = stages.REWARDS if task.rewards else ()
            also = merged([also, skip("only a guarded trainer sees completions and rewards", *unseen)])
        elif task.preparation and not self.judge.host.sees_every_save:
            also = merged([also, skip(OUT_OF_SIGHT, *stages.RAW_ROWS, *stages.HANDLERS)])
        self.after_data(Stage([split], task, args.should_save, also=[also], helpers=helpers), model)
        self.forget_rows()

    def after_evaluation_loader(self, loader: Any, args: Any, model: Any) -> None:
        """Its rows have passed already, so those that must be watched are left out."""
        if self._train and self.sequences:
            split = split_of(EVALUATION, loader, args, self._train.task, self.judge.host)
            if split.watched_because:
                self.note(skip(f"in {EVALUATION}, {split.watched_because}", SequenceScan))
            else:
                self.after_data(Stage([split], self._train.task, saves=False), model)

    def begin_run(self) -> None:
        """Until its first update, an error may end it."""
        self._run_report.before_step_1()

    def begin_training(self, loader: Any, args: Any) -> bool:
        """Returns whether `begin_step` is needed."""
        stage, attached = self._train, False
        if not self._waiting:
            self._run_report.past_step_1()
        if stage and stage.task.preparation and self._tokenizer:
            attached = self.watching.attach(stage.splits[0], loader, args, stage.task)
        return attached or self._waiting

    def begin_step(self, model: Any) -> None:
        """The step's batches have been read, and the model has not seen them. Collective the first time."""
        if self._waiting:
            self._judge_first_batches(model)
            self._run_report.past_step_1()
        self.watching.step()

    def after_first_generation(
        self, build: Callable[[SpecialIds], Sequence[object]], template_source: str | None
    ) -> None:
        """Collective. It comes within the first step, and before the first update."""
        report = Report()
        with self.timed(), shielded(report, *rules_on(*stages.REWARDS)):
            template = Template(self._processing_class, template_source)
            with without_trace(template.tokenizer):
                report = self.judge(*build(SpecialIds(template)))
            report.checked.append("the first completions")
        self._run_report.conclude(report, before_any_update=True)

    def reward_failed(self, failure: RewardFailure, crash: Exception, where: str | None) -> None:
        """Not collective, since the other ranks may not have failed."""
        self._run_report.note(found := self.judge(failure, where=where))
        if not found.ok and self.judge.stops:
            raise GuardError(found) from crash

    def end_epoch(self) -> None:
        if not self._waiting:
            self.watching.end_epoch()

    def before_save(self) -> None:
        if self._tokenizer:
            self.note(self._tokenizer.before_save())

    def after_save(self, folder: str | Path, model: Any) -> None:
        """Call it on the saving rank only."""
        if self._tokenizer and Path(folder, "tokenizer_config.json").exists():
            self._run_report.note(self._tokenizer.after_save(Path(folder), model))

    def finish(self, model: Any) -> None:
        self._run_report.past_step_1()
        if self._waiting:
            self._judge_first_batches(model)
        self.watching.finish()
        self.before_save()
        self._run_report.repeat_late()
        self._run_report.store()

    def rows_on_request(self, task: Task, dataset: Any, collator: Collator, args: Any, model: Any) -> SequenceScan:
        """The training rows for a preview, which may call any code."""
        train = self._train.splits[0] if self._train else Split(None)
        if train.sequences and not train.watched_because:
            return train.sequences
        if self._tokenizer is None or train.unread or task.preparation is None:
            raise ValueError("there is nothing to preview: the guard has not seen tokenized rows; see guard_report")
        if (known := train.preparation) and not train.few:
            preparation = replace(known, collation=known.collation.on(known.collation.rows, collator=collator))
        else:
            preparation = task.preparation(read_ahead(dataset, on_request=True), args, collator, True)
        special_ids = SpecialIds(Template(self._processing_class), live_stop_ids(model))
        return scan_sequences(preparation, TurnReader(special_ids))

    def _judge_first_batches(self, model: Any) -> None:
        assert self._train is not None
        waiting, watch, seen = self._train, self.watching.training, Report()
        self._run_report.begin_training_set()
        shown = replace(waiting.splits[0])
        with self.timed(), shielded(seen, *rules_on(*stages.DATA)):
            if watch.attached:
                seen = watch.show_first_batches(shown)
        if not any(current_ranks().gather(shown.preparation is not None)):
            shown.cannot_be_read(_NO_ROWS if watch.attached else OPAQUE)
        seen.summary.append(f"the rest is checked as it passes: {shown.watched_because or 'another rank watches it'}")
        self._train, self._waiting = replace(waiting, splits=[shown], also=[*waiting.also, seen]), False
        try:
            self._judge_stage(self._train, model)
        except GuardError:  # The run may be started again, and is then judged afresh.
            self._train, self._waiting = waiting, True
            raise

    def _judge_stage(self, stage: Stage, model: Any) -> None:
        train, tokenizer = stage.train, self._tokenizer
        if tokenizer is None:
            skipped = [Skipped(name, _NO_TOKENIZER.reason) for name, rule in RULES.items() if rule.subject != "run"]
            warning = self.judge.unchecked(_NO_TOKENIZER) if train and stage.task.preparation else Report()
            self.conclude(merged([warning, Report(skipped=skipped, complete=False)]), verdict=train is not None)
            return
        template = Template(self._processing_class, stage.template_source)
        with self.timed():
            rows = self._judge_rows(stage, model, template)
            parts = [rows, *stage.also]
            if train:
                parts += [self.judge(HelperFacts(helper, train.sequences)) for helper in stage.helpers]
            if train and not self._tokenizer_checked:
                parts.insert(0, after_rows(tokenizer, train, template, causal=stage.task.causal))
            if train and stage.saves:
                parts.append(tokenizer.trial_save(model))
            if train and not rows.complete and not any(part.checked for part in (self._run_report.report, *parts)):
                parts.append(Report(checked=["the tokenizer and a trial save"]))
        self.conclude(merged(parts), verdict=train is not None)

    def _judge_rows(self, stage: Stage, model: Any, template: Template) -> Report:
        if stage.task.preparation is None:
            return replace(skip(f"this is {stage.task.name}", *stages.DATA, Preferences), complete=False)
        report, setting, ranks, train = Report(), None, current_ranks(), stage.train
        frozen = self._frozen_layers(model, report) if train else ()
        with shielded(report, *rules_on(*stages.LOSS, *stages.MODEL)):
            embedding = EmbeddingSize(model, known=self.judge.host.describes_model)
            reader, demands = (
                TurnReader(SpecialIds(template, live_stop_ids(model))),
                demands_of(model, own_loss=self._own_loss),
            )
            setting = LossSetting(self.judge, reader, embedding, demands, frozen)
            self.watching.hold_against(setting)
        report = merged([report, *(judge_prepared(split, setting, ranks) for split in stage.splits)])
        trained = train or (self._train.splits[0] if self._train else None)
        report = merged([report, *(judge_overlap(trained, split, self.judge) for split in stage.splits if split.name)])
        if train is None:
            return report
        # With `dispatch_batches`, only the first rank reads rows.
        self._run_report.rows_judged = any(ranks.gather(train.sequences is not None and train.sequences.shows_labels))
        if self._run_report.rows_judged:
            return report
        if not report.ok or (train.raw and train.raw.columns.kind == "images"):
            return replace(report, complete=False)
        reason = dict(merged([*stage.also, report]).skipped).get("no-targets", "no row was read")
        return merged([report, self.judge.unchecked(train.unread or Unchecked(reason))])

    def _frozen_layers(self, model: Any, report: Report) -> Sequence[FrozenLayer] | str:
        """Or why they were not read."""
        if self.judge.host.no_weights or "token-untrained" in self.judge.config.ignore:
            return self.judge.host.no_weights or ()
        with shielded(report, "token-untrained"):
            return frozen_layers(model)
        return ()
