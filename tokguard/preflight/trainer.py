"""Building the guarded trainer, which is when TRL prepares the rows and the guard judges them."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trl import SFTConfig

from tokguard.config import GuardConfig
from tokguard.evidence.sequences.scan import SequenceScan
from tokguard.evidence.tokenizer.template import Template
from tokguard.guard.judge import Judge
from tokguard.guard.raw_rows import RawSetting
from tokguard.guard.run import Guard
from tokguard.guard.splits import EVALUATION, Split, evaluation_set
from tokguard.integrations.trl.trainer import GuardedSFTTrainer
from tokguard.preflight.host import host_of, unrepaired
from tokguard.preflight.model_files import ModelFiles
from tokguard.preflight.plan import CannotRun, Plan
from tokguard.preflight.selection import Splits
from tokguard.preflight.tiny_model import tiny_model
from tokguard.report import GuardError, Report
from tokguard.upstream import sft_script

_LONGEST = 2**31 - 1
_ON_ANY_MACHINE = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


@dataclass(frozen=True)
class Attempt:
    report: Report
    sequences: SequenceScan | None = None
    crash: BaseException | None = None


class _BeforeTheCrash(Guard):
    """It spares TRL's pass over rows that are known to end it."""

    def before_data(self, splits: Sequence[Split], setting: RawSetting, crash: BaseException | None = None) -> None:
        super().before_data(splits, setting, crash)
        if any(finding._crashes and finding.rows for finding in self.report.findings):
            raise GuardError(self.report) from crash


def arguments(settings: Mapping[str, Any], scratch: Path) -> Any:
    if (settings.get("max_length") or 0) > _LONGEST:
        raise CannotRun(f"max_length is above {_LONGEST:,}; for no limit, pass --max-length 0")
    try:
        return SFTConfig(str(scratch / "run"), **_ON_ANY_MACHINE, **settings)
    except (TypeError, ValueError) as error:
        raise CannotRun(f"{sft_script.version()} refuses the settings: {error}") from error


def attempt(plan: Plan, files: ModelFiles, args: Any, splits: Splits, config: GuardConfig) -> Attempt:
    """TRL and the guard change a tokenizer, so they get a copy."""
    tokenizer = copy.deepcopy(files.tokenizer)
    model, described = tiny_model(files.checkpoint, Template(tokenizer).tokenizer)
    guard = _BeforeTheCrash(Judge(config, host_of(splits, plan.words, describes_model=described)))
    named = {key: splits[name].dataset for key in plan.named_evaluations if (name := evaluation_set(key)) in splits}
    crash: BaseException | None = None
    try:
        GuardedSFTTrainer(
            model=model,
            args=copy.deepcopy(args),
            processing_class=tokenizer,
            train_dataset=splits[None].dataset,
            eval_dataset=splits[EVALUATION].dataset if EVALUATION in splits else named or None,
            formatting_func=plan.formatter,
            data_collator=_collator(plan, tokenizer),
            peft_config=_adapter() if plan.lora else None,
            guard=guard,
        )
    except (Exception, SystemExit) as error:  # A formatter that exits must not decide our exit code.
        crash = error
    report = replace(guard.report, findings=list(map(unrepaired, guard.report.findings)))
    return Attempt(report, None if crash else guard.sequences, crash)


def _collator(plan: Plan, tokenizer: Any) -> Any:
    """In the real run it would share the trainer's tokenizer, to which TRL may give a pad token."""
    if plan.tokenizer is None or getattr(plan.collator, "__dict__", {}).get("tokenizer") is not plan.tokenizer:
        return plan.collator
    collator = copy.copy(plan.collator)
    vars(collator)["tokenizer"] = tokenizer
    return collator


def _adapter() -> Any:
    """Its save holds other files than a full model's."""
    from peft import LoraConfig

    return LoraConfig(task_type="CAUSAL_LM")
