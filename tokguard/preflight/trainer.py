"""Building the guarded trainer, which is when TRL prepares the rows and the guard judges them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trl import SFTConfig

from tokguard.guard.run import Guard
from tokguard.integrations.trl.trainer import GuardedSFTTrainer
from tokguard.preflight.plan import CannotRun
from tokguard.upstream import sft_script

_LONGEST = 2**31 - 1
_ON_ANY_MACHINE = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


def arguments(settings: Mapping[str, Any], scratch: Path) -> Any:
    if (settings.get("max_length") or 0) > _LONGEST:
        raise CannotRun(f"max_length is above {_LONGEST:,}; for no limit, pass --max-length 0")
    try:
        return SFTConfig(str(scratch / "run"), **_ON_ANY_MACHINE, **settings)
    except (TypeError, ValueError) as error:
        raise CannotRun(f"{sft_script.version()} refuses the settings: {error}") from error


def build(guard: Guard, *, lora: bool, **parts: Any) -> None:
    """`parts` are SFTTrainer's arguments. What was found is in `guard`, also if this raises."""
    if lora:  # An adapter's save holds other files than a full model's.
        from peft import LoraConfig

        parts["peft_config"] = LoraConfig(task_type="CAUSAL_LM")
    GuardedSFTTrainer(**parts, guard=guard)
