"""The stages of a training run: before the data is prepared, after it, and around each save."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokguard import catalogue
from tokguard.config import GuardConfig
from tokguard.evidence import Unchecked
from tokguard.evidence.collation import Collator
from tokguard.evidence.flags import Flags
from tokguard.evidence.formatter import Formatting
from tokguard.evidence.handler_fault import HandlerFault
from tokguard.evidence.head import read_ahead
from tokguard.evidence.markers import Markers
from tokguard.evidence.model import Bounds, ModelFacts, RowsAndBounds, live_stop_ids
from tokguard.evidence.preparation import inferred
from tokguard.evidence.rows import RowScan
from tokguard.evidence.sequences import OUT_OF_SIGHT, SequenceScan
from tokguard.evidence.share import Share
from tokguard.evidence.template import Template
from tokguard.evidence.tokenizer import SpecialTokens
from tokguard.evidence.untrained import FrozenLayer, frozen_layers
from tokguard.guard.formatter import find_formatter_failure
from tokguard.guard.judge import judge, rules_on, shielded, skip, unchecked
from tokguard.guard.ledger import Ledger
from tokguard.guard.loader import OPAQUE
from tokguard.guard.ranks import current_share
from tokguard.guard.splits import LossSetting, RawSetting, Split, judge_prepared, judge_raw
from tokguard.guard.tokenizer_guard import TokenizerGuard
from tokguard.guard.watching import Watching
from tokguard.isolation.traces import without_trace
from tokguard.report import GuardError, Report, Skipped, merged
from tokguard.upstream import sft

DATA_EVIDENCE = (RowScan, SequenceScan, RowsAndBounds, ModelFacts)
_NO_TOKENIZER = Unchecked(
    "the trainer has no tokenizer", "pass it: TokGuardCallback(tokenizer), or Trainer(processing_class=tokenizer)"
)


@dataclass(frozen=True)
class _Stage:
    """The arguments of `after_data`, kept where the training rows have yet to be seen."""

    splits: Sequence[Split]
    saves: bool
    template_source: str | None
    not_causal: str | None
    also: Sequence[Report]

    @property
    def train(self) -> Split | None:
        return next((split for split in self.splits if split.name is None), None)


class Guard:
    """Every stage that takes splits is collective: all ranks must call it, with as many splits."""

    def __init__(self, config: GuardConfig, *, reaches_every_save: bool = True) -> None:
        self.config, self.reaches_every_save = config, reaches_every_save
        self.ledger = Ledger(config)
        self.train: Split | None = None
        self.watching = Watching(self.ledger)
        self.no_weights: str | None = None
        """Why the model is only a stand-in."""
        self.knows_model_config = True
        self._tokenizer: TokenizerGuard | None = None
        self._processing_class: Any = None
        self._tokenizer_checked = False
        self._rows_judged = False
        self._waiting: _Stage | None = None

    @property
    def report(self) -> Report:
        with shielded(Report()):
            self.watching.note_failures()
        return self.ledger.report if self._rows_judged else replace(self.ledger.report, complete=False)

    @contextmanager
    def hook(self, *rules: str) -> Iterator[None]:
        """Around all that a host's event sets off, so that only a `GuardError` leaves it. By default, of the rows."""
        trouble = Report()
        with shielded(trouble, *(rules or rules_on(*DATA_EVIDENCE))):
            yield
        with shielded(Report()):
            if trouble.skipped and not rules and not self._rows_judged:
                trouble = merged([trouble, unchecked(self.config, Unchecked(trouble.skipped[0].reason))])
            if trouble.skipped:
                self.ledger.note(trouble, quietly=current_share().rank != 0)

    def adopt(self, processing_class: Any) -> None:
        """Name the run's tokenizer or processor. Anything else, such as an image processor, is left alone."""
        tokenizer = Template(processing_class).tokenizer
        if processing_class is not self._processing_class and hasattr(tokenizer, "added_tokens_decoder"):
            self._processing_class = processing_class
            if (
                self._tokenizer is None
                or self._tokenizer.tokenizer is not tokenizer
                or tokenizer is not processing_class
            ):
                self._tokenizer = TokenizerGuard(
                    processing_class, self.config, reaches_every_save=self.reaches_every_save
                )

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    def repair_flags(self) -> None:
        """For a host that tokenizes by itself, before it does. Not collective."""
        if self._tokenizer:
            with self.ledger.timed():
                self.ledger.note(self._tokenizer.repair_flags(), quietly=current_share().rank != 0)

    def raw_setting(self, args: Any, formatter: Formatting | None, template_source: str | None) -> RawSetting:
        template = Template(self._processing_class, template_source) if self._tokenizer else None
        return RawSetting(self.config, args, formatter, template)

    def before_data(self, splits: Sequence[Split], setting: RawSetting, crash: BaseException | None = None) -> None:
        """Judge the raw rows that can be read ahead, and get the tokenizer right before it tokenizes them."""
        template, parts = setting.template, []
        with self.ledger.timed(), without_trace(template and template.tokenizer):
            for split in splits:
                if split.rows is None:
                    current_share().divide(None, lambda part: None)  # Another rank may have rows to scan.
                else:
                    split.raw_report = judge_raw(split, split.rows, setting, current_share())
                parts.append(split.raw_report)
        train = next((split for split in splits if split.name is None), None)
        with self.ledger.timed():
            if train and self._tokenizer and template and not self._tokenizer_checked:
                parts[:0] = self._prepare_tokenizer(self._tokenizer, train, template)
        self.ledger.conclude(merged(parts), crash=crash)

    def explain_crash(self, split: Split, formatter: Formatting | None, crash: BaseException | None) -> None:
        """After TRL's preparation failed on some rank: look at every row the slow way."""
        found, cause = Report(), None
        if crash and split.rows and split.raw:
            with shielded(found, "handler-error", "bad-row"):
                if formatter:
                    rows = (split.rows.item(at) for at in range(split.rows.total))
                    found, cause = find_formatter_failure(formatter, rows, crash, self.config, where=split.name)
                elif split.raw.layout.kind == "conversation":
                    split.raw.render_every_row()
                    found = judge(self.config, split.raw, where=split.name)
        elif crash and split.watch:
            found = split.watch.errors_in_last_rows()
        cause = cause or crash or RuntimeError("preparation failed on another rank")
        self.ledger.conclude(merged([found, split.raw_report]), crash=cause)

    def after_data(
        self,
        splits: Sequence[Split],
        model: Any,
        *,
        saves: bool,
        template_source: str | None = None,
        not_causal: str | None = None,
        also: Iterable[Report] = (),
    ) -> None:
        """Judge what reaches the loss, the model against it, and a trial save. `saves` is true on the saving rank.

        Where the training rows can only be watched, their part waits for `begin_step`.
        """
        stage = _Stage(splits, saves, template_source, not_causal, list(also))
        if train := stage.train:
            self.train, self._waiting, self._rows_judged = train, None, False
            self.ledger.begin_training_set()
            if any(current_share().gather(bool(train.watched_because))) and self._tokenizer and not not_causal:
                self._waiting = replace(stage, splits=[train])
                stage = replace(stage, splits=[split for split in splits if split is not train], also=[])
        self._judge_stage(stage, model)

    def begin_training(self, loader: Any, args: Any) -> bool:
        """Returns whether `begin_step` is needed."""
        watched = bool(self.train and self.train.watch and self._tokenizer)
        self.ledger.started = self._waiting is None
        if self.train and watched:
            self.watching.attach(self.train, loader, args)
        return watched or self._waiting is not None

    def begin_step(self, model: Any) -> None:
        """The step's batches have been read, and the model has not seen them. Collective the first time."""
        if stage := self._waiting:
            self._judge_first_batches(stage, model)
            self.ledger.started = True
        self.watching.step()

    def rows_on_request(self, dataset: Any, collator: Collator, args: Any, model: Any) -> SequenceScan:
        """The training rows for a preview, which may call any code."""
        train, preparation = self.train, self.train and self.train.preparation
        if train and train.sequences and not train.watched_because:
            return train.sequences
        if self._tokenizer is None or (train and train.unread):
            raise ValueError("there is nothing to preview: the guard has not seen tokenized rows; see guard_report")
        if train and preparation and not train.few:
            preparation = replace(
                preparation, collation=preparation.collation.on(preparation.collation.rows, collator=collator)
            )
        else:
            preparation = inferred(read_ahead(dataset, on_request=True), args, sft.packs(args, training=True), collator)
        scan = SequenceScan(preparation, Markers(Template(self._processing_class), live_stop_ids(model)))
        scan.run(Share())
        return scan

    def end_epoch(self) -> None:
        if self._waiting is None:
            self.watching.end_pass(training=True)

    def before_save(self) -> None:
        if self._tokenizer:
            self.ledger.note(self._tokenizer.before_save(), quietly=current_share().rank != 0)

    def after_save(self, folder: str | Path, model: Any) -> None:
        """Call it on the saving rank only."""
        if self._tokenizer and Path(folder, "tokenizer_config.json").exists():
            self.ledger.note(self._tokenizer.after_save(Path(folder), model))

    def finish(self, model: Any) -> None:
        self.ledger.started = True
        if self._waiting:
            self._judge_first_batches(self._waiting, model)
        self.watching.finish()
        self.before_save()
        self.ledger.repeat_late()

    def _prepare_tokenizer(self, tokenizer: TokenizerGuard, train: Split, template: Template) -> list[Report]:
        raw = train.raw
        if train.rows is None:  # What a watched stream holds is not known yet, so the rest waits for its rows.
            return [tokenizer.repair_flags()]
        if raw is None or raw.layout.kind == "tokens":
            return []
        self._tokenizer_checked, flags = True, tokenizer.repair_flags()
        rendered = raw.layout.kind == "conversation"
        with shielded(flags, "token-split"), without_trace(template.tokenizer):
            rendered = rendered or bool(template.terminator and raw.mentions(template.terminator.text))
        return [flags, tokenizer.check(causal=True, template=template if rendered else None)]

    def _judge_first_batches(self, stage: _Stage, model: Any) -> None:
        (train,), seen = stage.splits, Report()
        # A run that is stopped here may be started again, and is then judged afresh.
        self.ledger.begin_training_set()
        self.train = shown = replace(train)
        with self.ledger.timed(), shielded(seen, *rules_on(*DATA_EVIDENCE)):
            if train.watch and train.watch.attached:
                seen = train.watch.show_first_batches(shown)
        if not any(current_share().gather(shown.preparation is not None)):
            no_rows = Unchecked("no row reached the collator", "check that the dataset gives rows")
            shown.unread = no_rows if train.watch and train.watch.attached else OPAQUE
        seen.summary.append(f"the rest is checked as it passes: {train.watched_because or 'another rank watches it'}")
        self._waiting = None
        try:
            self._judge_stage(replace(stage, splits=[shown], also=[*stage.also, seen]), model)
        except GuardError:
            self.train, self._waiting = train, stage
            raise

    def _judge_stage(self, stage: _Stage, model: Any) -> None:
        train, parts = stage.train, list(stage.also)
        if self._tokenizer is None:
            nothing = Report(skipped=[Skipped(name, _NO_TOKENIZER.reason) for name in catalogue.rules()])
            nothing.skipped.remove(Skipped("unchecked", _NO_TOKENIZER.reason))
            warning = unchecked(self.config, _NO_TOKENIZER) if train and not stage.not_causal else Report()
            self.ledger.conclude(merged([warning, replace(nothing, complete=False)]), verdict=train is not None)
            return
        template, rows = Template(self._processing_class, stage.template_source), Report()
        with self.ledger.timed():
            if stage.not_causal:
                rows = replace(skip(f"this is {stage.not_causal}", *DATA_EVIDENCE), complete=False)
            else:
                rows = self._judge_rows(stage, model, template)
            if train:
                with shielded(rows, *rules_on(Flags, SpecialTokens)):
                    parts.insert(0, self._judge_tokenizer(train, template, causal=not stage.not_causal))
            parts.insert(1 if train else 0, rows)
            if train and stage.saves:
                parts.append(self._tokenizer.trial_save(model))
            if train and not any(part.checked for part in (self.ledger.report, *parts)) and not rows.complete:
                parts.append(Report(checked=["the tokenizer and a trial save"]))
        self.ledger.conclude(merged(parts), verdict=train is not None)

    def _judge_rows(self, stage: _Stage, model: Any, template: Template) -> Report:
        report, setting, share, train = Report(), None, current_share(), stage.train
        frozen = self._frozen_layers(model, report) if train else ()
        with shielded(report, *rules_on(SequenceScan, RowsAndBounds, ModelFacts)):
            bounds = Bounds(model, known=self.knows_model_config)
            setting = LossSetting(self.config, Markers(template, live_stop_ids(model)), bounds, frozen)
            self.watching.hold_against(setting)
        parts = [judge_prepared(split, setting, share) for split in stage.splits]
        report = merged([report, *parts])
        if train is None:
            return report
        # With `dispatch_batches`, only the first rank reads rows.
        self._rows_judged = any(share.gather(train.sequences is not None))
        if self._rows_judged or not report.ok or (train.raw and train.raw.layout.kind == "images"):
            return report if self._rows_judged else replace(report, complete=False)
        reason = dict(merged([*stage.also, report]).skipped).get("no-targets", "no row was read")
        return merged([report, unchecked(self.config, train.unread or Unchecked(reason))])

    def _frozen_layers(self, model: Any, report: Report) -> Sequence[FrozenLayer] | str:
        """Or why they were not read."""
        if self.no_weights or "token-untrained" in self.config.ignore:
            return self.no_weights or ()
        with shielded(report, "token-untrained"):
            return frozen_layers(model)
        return ()

    def _judge_tokenizer(self, train: Split, template: Template, *, causal: bool) -> Report:
        """What could not be done before the data, because the rows were tokenized already."""
        assert self._tokenizer is not None
        if self._tokenizer_checked:
            return Report()
        scan, report = train.sequences, Report()
        flags = self._tokenizer.judge_flags_after_data(
            lambda: (ids for _, ids in scan.each()) if scan else (), template
        )
        rendered = False
        with shielded(report, "token-split"), without_trace(template.tokenizer):
            rendered = bool(scan and template.terminator and scan.spell(template.terminator.text))
        return merged([flags, self._tokenizer.check(causal=causal, template=template if rendered else None), report])


def out_of_sight() -> Report:
    """The rules that a callback cannot run."""
    return skip(OUT_OF_SIGHT, RowScan, HandlerFault)
