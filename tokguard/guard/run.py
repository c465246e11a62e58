"""The stages of a training run: before the data is prepared, after it, and around each save."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokguard.config import GuardConfig
from tokguard.evidence.handler_fault import HandlerFault
from tokguard.evidence.handler_state import Snapshot
from tokguard.evidence.layout import Layout
from tokguard.evidence.markers import Markers
from tokguard.evidence.model import Bounds, ModelFacts, RowsAndBounds, live_stop_ids
from tokguard.evidence.preparation import Preparation
from tokguard.evidence.rows import RowScan
from tokguard.evidence.sequences import OUT_OF_SIGHT, SequenceScan
from tokguard.evidence.share import Share
from tokguard.evidence.summary import summarize
from tokguard.evidence.table import Rows
from tokguard.evidence.template import Template
from tokguard.guard.formatter import find_formatter_failure, try_formatter
from tokguard.guard.judge import judge, rules_on, shielded, skip
from tokguard.guard.ledger import Ledger
from tokguard.guard.passing import Passing
from tokguard.guard.ranks import current_share
from tokguard.guard.tokenizer_guard import TokenizerGuard
from tokguard.report import Report, merged
from tokguard.upstream import sft

DATA_EVIDENCE = (RowScan, SequenceScan, RowsAndBounds, ModelFacts)
_FORMATTED_SAMPLE = 8


@dataclass(eq=False)
class Split:
    """One dataset of the run. The guard fills in what it learns."""

    name: str | None
    """None for the training set."""
    rows: Rows | None = None
    """As the user passed them, where the guard sees those."""
    passing: Passing | None = None
    raw: RowScan | None = None
    raw_report: Report = field(default_factory=Report)
    preparation: Preparation | None = None
    stream_preparation: Preparation | None = None
    """For the rows of a stream after its first ones, if they differ."""
    sequences: SequenceScan | None = None


class Guard:
    """Every stage that takes splits is collective: all ranks must call it, with as many splits."""

    def __init__(self, config: GuardConfig, *, reaches_every_save: bool = True) -> None:
        self.config, self.reaches_every_save = config, reaches_every_save
        self.ledger = Ledger(config)
        self.train: Split | None = None
        self.streams: list[Passing] = []
        self.no_weights: str | None = None
        """Why the model is only a stand-in."""
        self.knows_model_config = True
        self._tokenizer: TokenizerGuard | None = None
        self._processing_class: Any = None
        self._tokenizer_checked = False

    @property
    def report(self) -> Report:
        return self.ledger.report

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

    def before_data(
        self,
        splits: Sequence[Split],
        args: Any,
        formatter: Any = None,
        template_source: str | None = None,
        crash: BaseException | None = None,
    ) -> None:
        """Judge the raw rows, and get the tokenizer right before it tokenizes them."""
        template = Template(self._processing_class, template_source) if self._tokenizer else None
        with self.ledger.timed(), Snapshot(template and template.tokenizer).kept():
            for split in splits:
                split.raw_report = self._judge_raw(split, args, formatter, template)
        parts = [split.raw_report for split in splits]
        with self.ledger.timed():
            raw = next((split.raw for split in splits if split.name is None), None)
            if self._tokenizer and template and raw and raw.layout.kind != "tokens" and not self._tokenizer_checked:
                self._tokenizer_checked = True
                parts.insert(0, self._tokenizer.repair_flags())
                rendered = raw.layout.kind == "conversation"
                with shielded(parts[0], "token-split"), Snapshot(template.tokenizer).kept():
                    rendered = rendered or bool(template.terminator and raw.mentions(template.terminator.text))
                parts.insert(1, self._tokenizer.check(causal=True, template=template if rendered else None))
        self.ledger.conclude(merged(parts), crash=crash)

    def explain_crash(self, split: Split, formatter: Any, crash: BaseException | None) -> None:
        """After TRL's preparation failed on some rank: look at every row the slow way."""
        found, cause = Report(), None
        if crash and split.rows and split.raw:
            with shielded(found, "handler-error", "bad-row"):
                if formatter:
                    rows = (split.rows.item(at) for at in range(split.rows.total))
                    found, cause = find_formatter_failure(formatter, rows, self.config, where=split.name)
                elif split.raw.layout.kind == "conversation":
                    split.raw.render_every_row()
                    found = judge(self.config, split.raw, where=split.name)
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
        """Judge what reaches the loss, the model against it, and a trial save. `saves` is true on the saving rank."""
        parts = list(also)
        train = next((split for split in splits if split.name is None), None)
        if self._tokenizer is None:
            self.ledger.skip_everything("the trainer has no tokenizer; pass it to TokGuardCallback")
            return
        if train:
            self.ledger.begin_training_set()
        template = Template(self._processing_class, template_source)
        with self.ledger.timed():
            if not_causal:
                parts.append(skip(f"this is {not_causal}", *DATA_EVIDENCE))
            else:
                bounds = Bounds(model, known=self.knows_model_config)
                parts += [self._judge_prepared(split, model, bounds, template) for split in splits]
            if train:
                self.train = train
                parts.insert(0, self._judge_tokenizer(train, template, causal=not not_causal))
                if saves:
                    parts.append(self._tokenizer.trial_save(model))
                if not any(part.checked for part in (self.report, *parts)):
                    parts.append(Report(checked=["the tokenizer and a trial save"]))
        self.ledger.conclude(merged(parts), verdict=train is not None)

    def before_save(self) -> None:
        if self._tokenizer:
            self.ledger.note(self._tokenizer.before_save(), quietly=current_share().rank != 0)

    def after_save(self, folder: str | Path, model: Any) -> None:
        """Call it on the saving rank only."""
        if self._tokenizer and Path(folder, "tokenizer_config.json").exists():
            self.ledger.note(self._tokenizer.after_save(Path(folder), model))

    def finish(self) -> None:
        for stream in self.streams:
            stream.flush()
        self.before_save()
        self.ledger.repeat_late()

    def _judge_raw(self, split: Split, args: Any, formatter: Any, template: Template | None) -> Report:
        assert split.rows is not None
        rows, text_field = split.rows, getattr(args, "dataset_text_field", "text")
        coverage = rows.coverage + (f" of {split.name}" if split.name else "")
        report = Report(checked=[coverage])
        skips = sft.skips_preparation(args)
        # Without preparation, rows that are not tokens mean whatever the user's collator makes of them.
        free_form = skips and rows.total > 0 and "input_ids" not in rows.columns
        layout = Layout("text") if free_form else None
        raw = RowScan(rows, template, text_field=text_field, formatter=None if skips else formatter, layout=layout)
        with shielded(report, *rules_on(RowScan)):
            raw.run(current_share())
            if free_form:
                return merged([report, skip("skip_prepare_dataset leaves the rows to the collator", RowScan)])
            split.raw = raw
            if split.passing:
                split.passing.raw = raw
            report = merged([report, judge(self.config, raw, where=split.name)])
        if formatter and rows.total:
            with shielded(report, *rules_on(HandlerFault)):
                positions = rows.spread(_FORMATTED_SAMPLE)
                tried = try_formatter(
                    formatter,
                    [rows.item(position) for position in positions],
                    self.config,
                    text_field=text_field,
                    where=split.name,
                    positions=positions,
                    skips_preparation=skips,
                    tokenizer=template and template.tokenizer,
                )
                report = merged([tried, report])
        return report

    def _judge_prepared(self, split: Split, model: Any, bounds: Bounds, template: Template) -> Report:
        report, share = Report(), current_share()
        preparation = split.preparation
        kinds = (SequenceScan, RowsAndBounds, *[ModelFacts] * (split.name is None))
        if preparation is None:
            share.divide(None, lambda part: None)  # Another rank may have rows to scan.
            return skip("the rows hold images" if split.raw else "the prepared rows cannot be read", *kinds)
        with shielded(report, *rules_on(*kinds)):
            scan = SequenceScan(preparation, Markers(template, live_stop_ids(model)), split.raw)
            scan.run(share)
            if split.rows is None:
                report = merged([report, self._judge_unseen(preparation, split.name)])
            if not scan.total:
                failed = judge(self.config, scan, where=split.name).findings if scan.collation.failure else []
                skipped = skip("no row holds tokens", *kinds).skipped
                unjudged = [entry for entry in skipped if entry.rule not in {found.rule for found in failed}]
                return merged([report, Report(failed, unjudged)])
            evidence: list[object] = [scan, RowsAndBounds(scan, bounds)]
            split.sequences = scan
            if split.name is None:
                evidence.append(ModelFacts(model, scan, bounds, self.no_weights))
                with shielded(Report()):
                    report.summary.append(summarize(scan))
            if split.passing:
                split.passing.expect(scan, split.stream_preparation or preparation, bounds)
                self.streams.append(split.passing)
            report = merged([report, judge(self.config, *evidence, where=split.name)])
        return report

    def _judge_unseen(self, preparation: Preparation, name: str | None) -> Report:
        """Where the raw rows were out of sight, the prepared ones can still hold nulls."""
        rows = preparation.rows
        coverage = rows.coverage.replace(" rows", " packed rows") if preparation.packed else rows.coverage
        report = Report(checked=[coverage + (f" of {name}" if name else "")])
        scan = RowScan(rows, None, layout=None if "input_ids" in rows.columns else Layout("text"))
        with shielded(report, "bad-row"):
            scan.run(Share())
            report.findings += judge(self.config, scan, where=name).findings
        return report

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
        with shielded(report, "token-split"), Snapshot(template.tokenizer).kept():
            rendered = bool(scan and template.terminator and scan.spell(template.terminator.text))
        return merged([flags, self._tokenizer.check(causal=causal, template=template if rendered else None), report])


def out_of_sight() -> Report:
    """The rules that a callback cannot run."""
    return skip(OUT_OF_SIGHT, RowScan, HandlerFault)
