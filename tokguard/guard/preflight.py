"""The guard of a run that will not start."""

from __future__ import annotations

from tokguard.config import GuardConfig
from tokguard.guard.ledger import Ledger
from tokguard.guard.run import Guard
from tokguard.report import Report


class PreflightGuard(Guard):
    """It prints nothing and never stops the trainer, so that one report holds the findings of every stage."""

    def __init__(self, config: GuardConfig, *, knows_model_config: bool) -> None:
        super().__init__(config)
        self.ledger = _SilentLedger(config)
        self.no_weights = "it needs the weights, which only a guarded run loads"
        self.knows_model_config = knows_model_config


class _SilentLedger(Ledger):
    def conclude(self, stage: Report, *, verdict: bool = False, crash: BaseException | None = None) -> None:
        self.note(stage)

    def note(self, part: Report, *, quietly: bool = False) -> None:
        super().note(part, quietly=True)
