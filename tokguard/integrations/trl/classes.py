"""`guarded`, and the classes that it makes."""

from __future__ import annotations

import pkgutil
from typing import Any

from transformers import Trainer

from tokguard.integrations.trl.mixin import GuardMixin

_MADE: dict[type, type] = {}


def guarded(trainer_class: type) -> type[Any]:
    """A subclass of this trainer that checks its tokenizer, its rows and its saves.

    It takes the same arguments and `guard=GuardConfig(...)`, and has `guard_report` and `preview()`.
    """
    if not isinstance(trainer_class, type) or not issubclass(trainer_class, Trainer):
        given = getattr(trainer_class, "__name__", f"an instance of {type(trainer_class).__name__}")
        raise TypeError(f"guarded takes a subclass of transformers.Trainer, such as DPOTrainer, not {given}")
    if issubclass(trainer_class, GuardMixin):
        return trainer_class
    if (trainer_class.__module__, trainer_class.__name__) == ("trl.trainer.sft_trainer", "SFTTrainer"):
        from tokguard.integrations.trl.trainer import GuardedSFTTrainer

        if trainer_class in GuardedSFTTrainer.__bases__:
            return GuardedSFTTrainer
    if trainer_class not in _MADE:
        # By this name, `pickle` finds it again in any process. It must hold no dot.
        place = f"{trainer_class.__module__}:{trainer_class.__qualname__}".replace(".", "/")
        members = {"__module__": __name__, "__qualname__": f"guarded({place})", "__doc__": trainer_class.__doc__}
        _MADE[trainer_class] = type(f"Guarded{trainer_class.__name__}", (GuardMixin, trainer_class), members)
    return _MADE[trainer_class]


def __getattr__(name: str) -> type:
    if not name.startswith("guarded("):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return guarded(pkgutil.resolve_name(name.removeprefix("guarded(").removesuffix(")").replace("/", ".")))
