"""`GuardedSFTTrainer`, apart from the mixin so that only its users import TRL."""

from __future__ import annotations

import functools
from typing import Any

import trl
from trl import SFTTrainer

from tokguard.integrations.trl.mixin import GuardMixin


class GuardedSFTTrainer(GuardMixin, SFTTrainer):
    """SFTTrainer with the guard. It takes SFTTrainer's arguments, and `guard=GuardConfig(...)`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Importing Unsloth puts another class in the place of TRL's, and that may have come after this file."""
        if cls is GuardedSFTTrainer and (args or kwargs) and not issubclass(cls, trl.SFTTrainer):
            return _in_its_place(trl.SFTTrainer)(*args, **kwargs)
        return object.__new__(cls)


vars(GuardedSFTTrainer.__new__)["__wrapped__"] = GuardedSFTTrainer.__init__  # What `inspect.signature` finds.


@functools.cache
def _in_its_place(replacement: type) -> type:
    if issubclass(replacement, GuardMixin):
        return replacement
    return type(GuardedSFTTrainer.__name__, (GuardMixin, replacement), {})
