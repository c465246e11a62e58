"""From a plan to its report."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokguard.config import GuardConfig
from tokguard.evidence import stages
from tokguard.evidence.checkpoint.comparison import BaseComparison
from tokguard.evidence.checkpoint.damage import Damage
from tokguard.evidence.checkpoint.folder import Checkpoint
from tokguard.evidence.folder.files import Files
from tokguard.evidence.folder.origin import locate
from tokguard.evidence.sequences.scan import SequenceScan
from tokguard.guard.checkpoint import code_not_run, open_base
from tokguard.guard.judge import Judge, skip
from tokguard.guard.run import Guard
from tokguard.preflight.formatter import imported
from tokguard.preflight.host import command_line, unrepaired
from tokguard.preflight.plan import CannotRun, Plan
from tokguard.preflight.rows import PlannedRows
from tokguard.preflight.template import template_path
from tokguard.report import Report, merged
from tokguard.upstream import loading, sft_script
from tokguard.upstream.tokenizer import undisturbed

_AFTER_PREPARATION = (*stages.LOSS, *stages.MODEL, *stages.SAVE)


@dataclass(frozen=True)
class Rehearsal:
    report: Report
    rows: PlannedRows
    sequences: SequenceScan | None = None
    """The tokenized training rows, if the run got that far."""


@contextmanager
def rehearse(plan: Plan, config: GuardConfig) -> Iterator[Rehearsal]:
    """The rows lie in a temporary folder, which goes at the end of the block."""
    with tempfile.TemporaryDirectory(prefix="tokguard-", ignore_cleanup_errors=True) as scratch:
        # What a formatter prints must not get into --json.
        with redirect_stdout(sys.stderr), imported(plan.formatter) as formatter, loading.wide_tables():
            rehearsal = _rehearse(plan, config, formatter, Path(scratch))
        yield rehearsal


def _rehearse(plan: Plan, config: GuardConfig, formatter: Any, scratch: Path) -> Rehearsal:
    judge, folder = Judge(config), locate(plan.model, plan.revision)
    splits = [PlannedRows(inputs, plan, scratch) for inputs in (plan.train, plan.evaluation) if inputs]
    if {"image", "images"} & {*splits[0].dataset.column_names}:
        raise CannotRun(f"{splits[0].name}: rows with images are not checked here; use GuardedSFTTrainer")
    files = [judge(file, where=file.name) for rows in splits for file in rows.files]
    with undisturbed():
        base = open_base(config.base, plan.trust_remote_code) if config.base else None
        checkpoint = Checkpoint(Files(folder), plan.model, trust_remote_code=plan.trust_remote_code, base=base)
        damage = merged([judge(_without_weights(checkpoint)), code_not_run(checkpoint)])
        if checkpoint.tokenizer is None:
            if damage.ok:
                raise checkpoint.damage.serious[0]
            unchecked = skip("the tokenizer does not load", *stages.DATA)
            return Rehearsal(
                merged([damage, *files, unchecked, Report(checked=[plan.model], complete=False)]), splits[0]
            )
        drift = judge(BaseComparison(checkpoint, base)) if base and not checkpoint.seal else Report()
        settings = dict(plan.settings)
        if template := settings.get("chat_template_path"):
            settings["chat_template_path"] = template_path(template)
    found, sequences = _through_the_trainer(plan, settings, config, checkpoint, splits, formatter, scratch)
    return Rehearsal(merged([damage, *files, found, drift, _remarks(plan, splits)]), splits[0], sequences)


def _through_the_trainer(
    plan: Plan,
    settings: dict[str, Any],
    config: GuardConfig,
    checkpoint: Checkpoint,
    splits: Sequence[PlannedRows],
    formatter: Any,
    scratch: Path,
) -> tuple[Report, SequenceScan | None]:
    with sft_script.overheard(progress=sys.stderr.isatty()) as said:
        # These take seconds to import, so every quick refusal comes first.
        from tokguard.preflight import trainer
        from tokguard.preflight.tiny_model import tiny_model

        args = trainer.arguments(settings, scratch)
        model, described = tiny_model(checkpoint)
        guard = Guard(Judge(config, command_line(splits, describes_model=described)))
        try:
            trainer.build(
                guard,
                lora=plan.lora,
                model=model,
                args=args,
                processing_class=checkpoint.tokenizer,
                train_dataset=splits[0].dataset,
                eval_dataset=splits[1].dataset if len(splits) > 1 else None,
                formatting_func=formatter,
            )
        except (Exception, SystemExit) as error:  # A formatter that exits must not decide our exit code.
            stop = f"TRL stops with {type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")
            if guard.report.ok:
                raise CannotRun(_abridged(stop), _retold(guard.report, splits).findings) from error
            return merged(
                [_retold(guard.report, splits), Report(complete=False), skip(_abridged(stop, 200), *_AFTER_PREPARATION)]
            ), None
    # Its warnings about attention kernels concern the stand-in.
    warned = [f"TRL warns: {_abridged(text)}" for text in said if "attention" not in text.lower()]
    sequences = guard.sequences
    lines = [_preparation(plan, args), *warned]
    return merged([_retold(guard.report, splits), Report(summary=lines)]), sequences


def _retold(report: Report, splits: Sequence[PlannedRows]) -> Report:
    findings = list(map(unrepaired, report.findings))
    return replace(report, findings=findings, checked=[" and ".join(rows.coverage for rows in splits)])


def _without_weights(checkpoint: Checkpoint) -> Damage:
    """A laptop may hold only pointers to the weights."""
    damage = checkpoint.damage
    return Damage([error for error in damage.serious if error not in checkpoint.weights.damage], damage.minor)


def _preparation(plan: Plan, args: Any) -> str:
    others = [f"{key}={value}" for key, value in plan.settings.items() if key != "max_length"]
    length = f"max_length={args.max_length}" + ("" if "max_length" in plan.settings else " (its default)")
    return f"prepared by {sft_script.version()} with {', '.join([length, *others])}"


def _abridged(text: str, width: int = 400) -> str:
    """Its first sentences."""
    if len(text) <= width:
        return text
    return (
        text[: end + 1]
        if (end := max(text.rfind(mark, 0, width) for mark in (". ", "! "))) > 0
        else f"{text[:width]}..."
    )


def _remarks(plan: Plan, splits: Sequence[PlannedRows]) -> Report:
    lines = [f"to train on these columns, call dataset{''.join(rows.steps)}" for rows in splits if rows.steps]
    if any(rows.partial for rows in splits):
        lines.append(f"partial: rows after the first {plan.limit:,} were not read")
    return Report(summary=[*lines, *plan.remarks])
