"""A forward pass that the run does not notice."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from tokguard.isolation.code import is_own, package_of
from tokguard.isolation.traces import without_trace
from tokguard.upstream import sharding, weights


def obstacle_to_calling(model: Any) -> str | None:
    """Why a forward pass might change the model or the user's own state."""
    if reason := sharding.changed_by_a_call(model):
        return reason
    for function in {function for part in model.modules() for function in _called_with(part)}:
        # A model's remote code is as much a library as transformers' own.
        if is_own(function) and package_of(function) != "transformers_modules":
            return f"it would call your own `{function.__qualname__}`"
    return None


def forward(model: Any, **inputs: Any) -> Any:
    """In evaluation mode. The flags are set directly, since `eval()` may swap kernels that `train()` has to restore."""
    import torch

    base = weights.base_model(model)
    modes = {part: part.training for part in base.modules()}
    device = base.get_input_embeddings().weight.device
    try:
        for part in modes:
            part.training = False
        with without_trace(), torch.no_grad():
            return base(**{name: torch.tensor(value, device=device) for name, value in inputs.items()}, use_cache=False)
    finally:
        for part, training in modes.items():
            part.training = training


def _called_with(part: Any) -> Iterator[Any]:
    for step in (part.forward, *part._forward_pre_hooks.values(), *part._forward_hooks.values()):
        inner = inspect.unwrap(getattr(step, "func", step))
        function = inspect.unwrap(getattr(inner, "__func__", inner))
        if inspect.isfunction(function) or inspect.isfunction(function := type(function).__call__):
            yield function
