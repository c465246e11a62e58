"""Whichever subclass of Trainer is called, a guarded one is built.

That also reaches classes which were imported earlier, or which a library has put in the place of TRL's.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tokguard.launch import trail

_announced: list[Callable[[type], type]] = []


def build_next_trainer_as(choose: Callable[[type], type] | None) -> None:
    """For a host whose guard has begun before its trainer. `choose` is given the class that is called."""
    _announced[:] = [choose] if choose else []


def guard_every_trainer(module: ModuleType) -> None:
    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(_class_to_build(cls))

    vars(__new__)["__wrapped__"] = module.Trainer.__init__  # What `inspect.signature(Trainer)` finds.
    module.Trainer.__new__ = staticmethod(__new__)


def _class_to_build(called: type) -> type:
    try:
        from tokguard.integrations.trl.classes import unnoticed
        from tokguard.integrations.trl.mixin import GuardMixin

        if issubclass(called, GuardMixin):
            return called
        return (_announced.pop() if _announced else unnoticed)(called)
    except Exception as error:  # A class may refuse to have subclasses.
        if os.environ.get("TOKGUARD_DEBUG") == "1":
            raise
        trail.leave("failed", reason := f"{called.__name__} cannot be guarded ({type(error).__name__}: {error})")
        print(f"tokguard: {reason}", file=sys.stderr)
        return called
