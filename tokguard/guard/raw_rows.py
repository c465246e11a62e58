"""The judgement of one dataset's rows as the user passed them, with its formatter."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tokguard.evidence import Unavailable, stages
from tokguard.evidence.rows.formatting import Formatting
from tokguard.evidence.rows.images import Images, scan_images
from tokguard.evidence.rows.inspection import Inspector
from tokguard.evidence.rows.ranks import ALONE, Ranks
from tokguard.evidence.rows.scan import scan_rows, without_an_assistant
from tokguard.evidence.rows.table import Rows, StoredRows
from tokguard.evidence.sequences.measure import TOKEN_COLUMNS
from tokguard.evidence.tokenizer.template import Template
from tokguard.guard.formatter import find_formatter_failure, try_formatter
from tokguard.guard.judge import Judge, rules_on, shielded
from tokguard.guard.splits import Split
from tokguard.report import Report, merged
from tokguard.tasks.task import Task
from tokguard.upstream import sft, vision

_FORMATTED_SAMPLE = 8


@dataclass(frozen=True)
class RawSetting:
    """How the trainer will read raw rows."""

    judge: Judge
    task: Task
    args: Any
    formatter: Formatting | None
    template: Template | None

    @property
    def tokenizer(self) -> Any:
        return self.template.tokenizer if self.template else None


def judge_raw(split: Split, rows: Rows, setting: RawSetting, ranks: Ranks = ALONE, *, enough: int = 0) -> Report:
    """Collective. Leaves the scan in `split.raw`."""
    report, inspector = Report(), None
    formatter = None if sft.skips_preparation(setting.args) or setting.task.raw_in_loader else setting.formatter
    with shielded(report, *rules_on(*stages.RAW_ROWS)):
        inspector = _inspector(rows, setting, formatted=formatter is not None)
    if inspector is None:
        ranks.stand_by()
        return report
    with shielded(report, *rules_on(*stages.RAW_ROWS)):
        split.raw = raw = scan_rows(rows, inspector, formatter, ranks)
        coverage = [] if raw.columns.kind == "images" else [split.described(rows.coverage())]
        report = merged([Report(checked=coverage), setting.judge(*raw.sides, where=split.name, enough=enough)])
    return merged([_judge_formatter(split, rows, setting), _judge_images(split, setting, ranks), report])


def judge_formatted(split: Split, setting: RawSetting, whole: Rows) -> Report:
    """Once TRL has called a watched formatter on stored rows, its texts are among the prepared ones."""
    assert setting.formatter is not None
    report, formatter = Report(), replace(setting.formatter, outputs=whole)
    with shielded(report, *rules_on(*stages.RAW_ROWS, *stages.HANDLERS)):
        positions, columns = whole.spread(_FORMATTED_SAMPLE), [c for c in whole.columns if c not in TOKEN_COLUMNS]
        report = _tried(split, {at: whole.row(at, columns) for at in positions}, setting, formatter)
        if split.raw:
            split.raw = scan_rows(split.raw.rows, split.raw.inspector, formatter)
            report = merged([report, setting.judge(split.raw, where=split.name)])
    return report


def behind_crash(split: Split, setting: RawSetting, crash: BaseException) -> tuple[Report, BaseException | None]:
    """Look at every row the slow way. Also gives the formatter's own exception, if that is to blame."""
    report, raw = Report(), split.raw
    with shielded(report, "handler-error", "bad-row"):
        if raw and setting.formatter:
            rows = (raw.rows.item(at) for at in range(raw.rows.total))
            return find_formatter_failure(setting.formatter, rows, crash, setting.judge, where=split.name)
        if raw and raw.columns.kind == "conversation":
            if getattr(setting.args, "assistant_only_loss", False):
                report = setting.judge(without_an_assistant(raw), where=split.name)
            if report.ok:
                rendered = scan_rows(raw.rows, raw.inspector, render_every_row=True)
                report = setting.judge(*rendered.sides, where=split.name)
    return report, None


def _inspector(rows: Rows, setting: RawSetting, *, formatted: bool) -> Inspector:
    task, template = setting.task, setting.template
    if task.columns is None:
        raise Unavailable(f"this is {task.name}")
    # Without preparation, rows that are not tokens mean whatever the user's collator makes of them.
    unprepared = sft.skips_preparation(setting.args) and not task.raw_in_loader
    if unprepared and rows.total and "input_ids" not in rows.columns:
        raise Unavailable("skip_prepare_dataset leaves the rows to the collator")
    columns = task.columns(rows, setting.args, formatted, template is None or template.exists)
    return Inspector(columns, template, nulls_stay=not sft.drops_nulls(stored=isinstance(rows, StoredRows)))


def _judge_images(split: Split, setting: RawSetting, ranks: Ranks) -> Report:
    """The first rank reads the files for all."""
    report, raw = Report(), split.raw
    if raw is None or ranks.rank or not (setting.template and vision.takes_images(setting.template.owner)):
        return report
    with shielded(report, *rules_on(Images)):
        images = scan_images(raw.rows, raw.inspector, ranks, every_file=setting.judge.host.on_request)
        split.raw = replace(raw, images=images)
        report = merged(
            [Report(checked=list(map(split.described, images.coverage))), setting.judge(images, where=split.name)]
        )
    return report


def _judge_formatter(split: Split, rows: Rows, setting: RawSetting) -> Report:
    report = Report()
    with shielded(report, *rules_on(*stages.HANDLERS)):
        if setting.formatter and rows.total:
            return _tried(
                split, {at: rows.item(at) for at in rows.spread(_FORMATTED_SAMPLE)}, setting, setting.formatter
            )
    return report


def _tried(split: Split, rows: dict[int, Any], setting: RawSetting, formatter: Formatting) -> Report:
    return try_formatter(
        formatter,
        list(rows.values()),
        setting.judge,
        text_field=sft.text_field_of(setting.args),
        where=split.name,
        positions=list(rows),
        skips_preparation=sft.skips_preparation(setting.args),
        tokenizer=setting.tokenizer,
    )
