"""The guard inside fms-hf-tuning."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tokguard.config import GuardConfig, configured
from tokguard.integrations.fms.run import guarding

__all__ = ["train"]


def train(*args: Any, guard: GuardConfig | Mapping[str, Any] | None = None, **kwargs: Any) -> Any:
    """`tuning.sft_trainer.train`, with its arguments and its result, and `guard=GuardConfig(...)`.

    The trainer that it returns has `guard_report`, and goes on verifying its saves.
    """
    from tuning import sft_trainer  # Under `tokguard run`, this package loads while that module does.

    with guarding(configured(guard)):
        return sft_trainer.train(*args, **kwargs)
