"""`guarded`, and the classes that it and `install` make."""

from __future__ import annotations

import functools
import pkgutil
from typing import Any

from transformers import Trainer

from tokguard.integrations.trl.mixin import GuardMixin
from tokguard.upstream import families


@functools.cache
def guarded(trainer_class: type) -> type[Any]:
    """A subclass of this trainer that checks its tokenizer, its rows and its saves.

    It takes the same arguments and `guard=GuardConfig(...)`, and has `guard_report` and `preview()`.
    """
    if not isinstance(trainer_class, type) or not issubclass(trainer_class, Trainer):
        given = getattr(trainer_class, "__name__", f"an instance of {type(trainer_class).__name__}")
        raise TypeError(f"guarded takes a subclass of transformers.Trainer, such as DPOTrainer, not {given}")
    if issubclass(trainer_class, GuardMixin):
        return trainer_class
    if families.family_of(trainer_class) == "sft":
        from tokguard.integrations.trl.trainer import GuardedSFTTrainer

        if trainer_class in GuardedSFTTrainer.__bases__:
            return GuardedSFTTrainer
    return type(f"Guarded{trainer_class.__name__}", (GuardMixin, trainer_class), _identity("guarded", trainer_class))


@functools.cache
def unnoticed(trainer_class: type[Any]) -> type[Any]:
    """The same for code that knows nothing of the guard: the name, the arguments and the methods stay its own."""

    @functools.wraps(trainer_class.__init__)
    def __init__(self: GuardMixin, *args: Any, **kwargs: Any) -> None:
        self._construct_guarded(args, kwargs, None, verdict_at_train=True)

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        if "_guard" not in state:  # A copy of a trainer that was built before `install`.
            self.__class__ = trainer_class
        if hasattr(trainer_class, "__setstate__"):
            trainer_class.__setstate__(self, state)
        else:
            object.__getattribute__(self, "__dict__").update(state)

    own = {name: getattr(trainer_class, name) for name in ("preview", "guard_report") if hasattr(trainer_class, name)}
    members = _identity("unnoticed", trainer_class) | own | {"__init__": __init__, "__setstate__": __setstate__}
    return type(trainer_class.__name__, (GuardMixin, trainer_class), members)


def _identity(maker: str, trainer_class: type) -> dict[str, Any]:
    """By this name, `pickle` finds the class again in any process. It must hold no dot."""
    place = f"{trainer_class.__module__}:{trainer_class.__qualname__}".replace(".", "/")
    return {"__module__": __name__, "__qualname__": f"{maker}({place})", "__doc__": trainer_class.__doc__}


def __getattr__(name: str) -> type:
    maker, _, place = name.removesuffix(")").partition("(")
    if maker not in ("guarded", "unnoticed"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[maker](pkgutil.resolve_name(place.replace("/", ".")))
