"""The `tokguard:` block, as axolotl validates it."""

from __future__ import annotations

from pydantic import BaseModel

from tokguard.config import GuardConfig


class TokGuardArgs(BaseModel):
    tokguard: GuardConfig | None = None
