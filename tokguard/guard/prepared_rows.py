"""The judgement of what reaches the loss, and of the model against it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tokguard.evidence import stages
from tokguard.evidence.model.facts import EmbeddingSize
from tokguard.evidence.model.untrained import FrozenLayer
from tokguard.evidence.rows.columns import Columns
from tokguard.evidence.rows.inspection import Inspector
from tokguard.evidence.rows.ranks import ALONE, Ranks
from tokguard.evidence.rows.scan import RowScan, scan_rows
from tokguard.evidence.rows.table import Rows
from tokguard.evidence.sequences.demands import Demands
from tokguard.evidence.sequences.overlap import Overlap
from tokguard.evidence.sequences.preparation import Preparation
from tokguard.evidence.sequences.scan import SequenceScan, scan_sequences
from tokguard.evidence.sequences.summary import summarize
from tokguard.evidence.turns.reader import TurnReader
from tokguard.guard.judge import Judge, rules_on, shielded, skip
from tokguard.guard.splits import ENOUGH_ROWS, Split
from tokguard.report import Report, merged
from tokguard.tasks.sft_columns import find_columns


@dataclass(frozen=True)
class LossSetting:
    """What tokenized rows are held against. In place of the `frozen` layers, a text says why they were not read."""

    judge: Judge
    reader: TurnReader
    embedding: EmbeddingSize
    demands: Demands
    frozen: Sequence[FrozenLayer] | str = ()

    def scan(self, preparation: Preparation, raw: RowScan | None = None, ranks: Ranks = ALONE) -> SequenceScan:
        return scan_sequences(replace(preparation, demands=self.demands), self.reader, raw, ranks)


def judge_prepared(split: Split, setting: LossSetting | None, ranks: Ranks) -> Report:
    """Collective. Leaves the scan in `split.sequences`, if any row held tokens."""
    kinds, report = stages.LOSS if split.name else (*stages.LOSS, *stages.MODEL), Report()
    if setting is None or split.preparation is None:
        ranks.stand_by()
        return skip(split.unread.reason, *kinds) if split.unread else report
    with shielded(report, *rules_on(*kinds)):
        scan = setting.scan(split.preparation, split.raw, ranks)
        report = _judge_scan(split, scan, setting) if scan.total else _judge_no_tokens(split, scan, setting, kinds)
    if split.raw or split.rows:
        return report
    nulls = _judge_nulls(split.preparation.rows, setting.judge, split.name)
    # Rows that hold something other than ids may well have made the scan fail.
    return merged([nulls, report]) if nulls.ok or report.complete else replace(nulls, complete=False)


def judge_overlap(train: Split | None, evaluation: Split, judge: Judge) -> Report:
    if train is None or train.sequences is None or train.few or evaluation.sequences is None:
        return skip(f"{evaluation.name} or the training set can only be watched", Overlap)
    return judge(Overlap(train.sequences, evaluation.sequences, partial(judge.number, None)), where=evaluation.name)


def _judge_scan(split: Split, scan: SequenceScan, setting: LossSetting) -> Report:
    split.sequences, evidence, report = scan, stages.at_the_loss(scan, setting.embedding), Report()
    if split.raw is None:
        report.checked.append(split.described(_coverage(scan)))
    if split.name is None:
        evidence += stages.of_the_model(scan, setting.embedding, setting.frozen)
        with shielded(Report()):
            report.summary.append(summarize(scan))
    enough = ENOUGH_ROWS if split.few else min(ENOUGH_ROWS, scan.total) if scan.collation.watched else 0
    return merged([report, setting.judge(*evidence, where=split.name, enough=enough)])


def _judge_no_tokens(split: Split, scan: SequenceScan, setting: LossSetting, kinds: Sequence[type]) -> Report:
    evidence = stages.at_the_loss(scan, setting.embedding) if scan.collation.failure else []
    failed = setting.judge(*evidence, where=split.name).findings
    skipped = skip("no row holds tokens", *kinds).skipped
    return Report(failed, [entry for entry in skipped if entry.rule not in {found.rule for found in failed}])


def _coverage(scan: SequenceScan) -> str:
    if scan.sampled:
        return f"{len(scan.collation.results):,} of {scan.rows.total:,} rows, through {scan.collation.name}"
    return scan.rows.coverage("packed" if scan.preparation.packed else "")


def _judge_nulls(rows: Rows, judge: Judge, where: str | None) -> Report:
    """Where the raw rows were out of sight, the prepared ones can still hold nulls."""
    report = Report()
    with shielded(report, "bad-row"):
        columns = find_columns(rows) if "input_ids" in rows.columns else Columns("text")
        report.findings += judge(scan_rows(rows, Inspector(columns, None)), where=where).findings
    return report
