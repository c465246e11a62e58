"""A constructor that shows the parameters of the one that it guards."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


def constructor_like(ours: Callable[..., None], theirs: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        ours(self, *args, **kwargs)

    signature = inspect.signature(theirs)
    guard = inspect.Parameter("guard", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = [*(each for each in signature.parameters.values() if each.name != "guard"), guard]
    vars(__init__)["__signature__"] = signature.replace(parameters=sorted(parameters, key=lambda each: each.kind))
    __init__.__doc__ = theirs.__doc__
    return __init__
