"""`GuardedSFTTrainer`, apart from the mixin so that only its users import TRL."""

from __future__ import annotations

from trl import SFTTrainer

from tokguard.integrations.trl.mixin import GuardMixin


class GuardedSFTTrainer(GuardMixin, SFTTrainer):
    """SFTTrainer with the guard. It takes SFTTrainer's arguments, and `guard=GuardConfig(...)`."""
