"""The judgement of one dataset: its raw rows, and what reaches the loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tokguard.config import GuardConfig
from tokguard.evidence import Unchecked
from tokguard.evidence.collation import Collator
from tokguard.evidence.formatter import Formatting
from tokguard.evidence.handler_fault import HandlerFault
from tokguard.evidence.layout import Layout
from tokguard.evidence.markers import Markers
from tokguard.evidence.measure import TOKEN_COLUMNS
from tokguard.evidence.model import Bounds, ModelFacts, RowsAndBounds
from tokguard.evidence.preparation import Preparation
from tokguard.evidence.rows import RowScan
from tokguard.evidence.sequences import SequenceScan
from tokguard.evidence.share import Share
from tokguard.evidence.summary import summarize
from tokguard.evidence.table import Rows
from tokguard.evidence.template import Template
from tokguard.evidence.untrained import FrozenLayer
from tokguard.guard.formatter import try_formatter
from tokguard.guard.judge import judge, rules_on, shielded, skip
from tokguard.report import Report, merged
from tokguard.upstream import sft

if TYPE_CHECKING:
    from tokguard.guard.watch import Watch

ENOUGH_ROWS = 100
"""To tell a share by."""
_FORMATTED_SAMPLE = 8


@dataclass(eq=False)
class Split:
    """One dataset of the run. The guard fills in what it learns."""

    name: str | None
    """None for the training set."""
    rows: Rows | None = None
    """As the user passed them, where they can be read ahead."""
    raw: RowScan | None = None
    raw_report: Report = field(default_factory=Report)
    preparation: Preparation | None = None
    sequences: SequenceScan | None = None
    watch: Watch | None = None
    """For rows that are only seen, or only seen to their end, as they pass."""
    watched_because: str | None = None
    """Why the verdict has to wait for the first real batch."""
    unread: Unchecked | None = None
    """Why there is no preparation."""
    few: bool = False
    """Only the first real batches have been seen."""

    def wait_for_batches(self, what: str, state: str | None) -> None:
        if state and not self.watched_because:
            self.watched_because = f"{what} is not called ahead of the run, since {state}"

    def collated_by(self, collator: Collator) -> None:
        self.wait_for_batches("the collator", collator.state)

    def described(self, coverage: str) -> str:
        return f"{coverage} of {self.name}" if self.name else coverage


@dataclass(frozen=True)
class RawSetting:
    """How TRL will read raw rows."""

    config: GuardConfig
    args: Any
    formatter: Formatting | None
    template: Template | None

    @property
    def text_field(self) -> str:
        return getattr(self.args, "dataset_text_field", "text")


def judge_raw(split: Split, rows: Rows, setting: RawSetting, share: Share, *, enough: int = 0) -> Report:
    """Leaves the scan in `split.raw`."""
    skips, report = sft.skips_preparation(setting.args), Report()
    # Without preparation, rows that are not tokens mean whatever the user's collator makes of them.
    free_form = skips and rows.total > 0 and "input_ids" not in rows.columns
    formatter, layout = None if skips else setting.formatter, Layout("text") if free_form else None
    raw = RowScan(rows, setting.template, text_field=setting.text_field, formatter=formatter, layout=layout)
    with shielded(report, *rules_on(RowScan)):
        raw.run(share)
        if free_form:
            return skip("skip_prepare_dataset leaves the rows to the collator", RowScan)
        split.raw = raw
        coverage = [] if raw.layout.kind == "images" else [split.described(rows.coverage)]
        report = merged([Report(checked=coverage), judge(setting.config, raw, where=split.name, enough=enough)])
    return merged([_judge_formatter(split, rows, setting), report])


def _judge_formatter(split: Split, rows: Rows, setting: RawSetting) -> Report:
    report = Report()
    if setting.formatter is None or not rows.total:
        return report
    with shielded(report, *rules_on(HandlerFault)):
        positions = rows.spread(_FORMATTED_SAMPLE)
        return try_formatter(
            setting.formatter,
            [rows.item(position) for position in positions],
            setting.config,
            text_field=setting.text_field,
            where=split.name,
            positions=positions,
            skips_preparation=sft.skips_preparation(setting.args),
            tokenizer=setting.template and setting.template.tokenizer,
        )
    return report


@dataclass(frozen=True)
class LossSetting:
    """What tokenized rows are held against."""

    config: GuardConfig
    markers: Markers
    bounds: Bounds
    frozen: Sequence[FrozenLayer] | str = ()


def judge_prepared(split: Split, setting: LossSetting | None, share: Share) -> Report:
    """Leaves the scan in `split.sequences`, if any row held tokens. Collective."""
    kinds = [SequenceScan, RowsAndBounds, *([] if split.name else [ModelFacts])]
    report, scan = Report(), None
    with shielded(report, *rules_on(*kinds)):
        if setting and split.preparation:
            scan = SequenceScan(split.preparation, setting.markers, split.raw)
    if scan is None or setting is None:
        share.divide(None, lambda part: None)  # Another rank may have rows to scan.
        return merged([report, skip(split.unread.reason, *kinds)]) if split.unread else report
    with shielded(report, *rules_on(*kinds)):
        scan.run(share)
        report = _judge_scan(split, scan, setting, kinds)
    if split.raw or split.rows:
        return report
    nulls = _judge_nulls(scan.rows, setting.config, split.name)
    # Rows that hold something other than ids may well have made the scan fail.
    return merged([nulls, report]) if nulls.ok or report.complete else replace(nulls, complete=False)


def _judge_scan(split: Split, scan: SequenceScan, setting: LossSetting, kinds: list[type]) -> Report:
    config, data = setting.config, RowsAndBounds(scan, setting.bounds)
    if not scan.total:
        failed = judge(config, scan, data, where=split.name).findings if scan.collation.failure else []
        skipped = skip("no row holds tokens", *kinds).skipped
        return Report(failed, [entry for entry in skipped if entry.rule not in {found.rule for found in failed}])
    split.sequences, evidence, report = scan, [scan, data], Report()
    if split.raw is None:
        report.checked.append(split.described(_coverage(scan)))
    if split.name is None:
        evidence.append(ModelFacts(scan, setting.bounds, setting.frozen))
        with shielded(Report()):
            report.summary.append(summarize(scan))
    enough = ENOUGH_ROWS if split.few else min(ENOUGH_ROWS, scan.total) if scan.collation.watched else 0
    return merged([report, judge(config, *evidence, where=split.name, enough=enough)])


def _coverage(scan: SequenceScan) -> str:
    if scan.sampled:
        return f"{len(scan.collation.results):,} of {scan.rows.total:,} rows, through {scan.collation.name}"
    return scan.rows.coverage.replace(" rows", " packed rows") if scan.preparation.packed else scan.rows.coverage


def _judge_nulls(rows: Rows, config: GuardConfig, where: str | None) -> Report:
    """Where the raw rows were out of sight, the prepared ones can still hold nulls."""
    report, scan = Report(), RowScan(rows, None, layout=None if "input_ids" in rows.columns else Layout("text"))
    with shielded(report, "bad-row"):
        scan.run(Share())
        report.findings += judge(config, scan, where=where).findings
    return report


def judge_formatted(split: Split, setting: RawSetting, whole: Rows) -> Report:
    """Once TRL has called a watched formatter on stored rows, its texts are among the prepared ones."""
    assert setting.formatter is not None
    assert split.rows is not None
    report, formatter = Report(), replace(setting.formatter, outputs=whole)
    with shielded(report, *rules_on(RowScan, HandlerFault)):
        split.raw = split.raw and split.raw.on(split.rows, formatter)
        positions = whole.spread(_FORMATTED_SAMPLE)
        columns = [name for name in whole.columns if name not in TOKEN_COLUMNS]
        rows, config = [whole.row(position, columns) for position in positions], setting.config
        options: dict[str, Any] = {
            "text_field": setting.text_field,
            "tokenizer": setting.template and setting.template.tokenizer,
        }
        ignored = try_formatter(formatter, rows, config, where=split.name, positions=positions, **options)
        return merged([ignored, judge(config, *filter(None, [split.raw]), where=split.name)])
    return report
