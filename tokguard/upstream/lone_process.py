"""A trainer on one CPU process, inside a program that trains in another way before or after it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

from tokguard.upstream.patching import replaced

_OF_A_LAUNCHER = re.compile(
    r"(ACCELERATE|FSDP|PARALLELISM_CONFIG|OMPI_COMM_WORLD|MV2_COMM_WORLD|PMI|MPI_LOCAL).*|(LOCAL_)?(RANK|WORLD_SIZE)"
)


@contextmanager
def as_a_lone_process() -> Iterator[None]:
    """Building a Trainer sets accelerate's shared state, environment variables and every device's seed."""
    from accelerate.state import AcceleratorState, GradientState, PartialState
    from transformers import trainer
    from transformers.integrations import deepspeed

    with ExitStack() as restore:
        for state in (AcceleratorState, GradientState, PartialState):
            restore.callback(_put_back, state._shared_state, dict(state._shared_state))
            state._shared_state.clear()
        restore.callback(_put_back, os.environ, dict(os.environ))
        for name in list(filter(_OF_A_LAUNCHER.fullmatch, os.environ)):
            del os.environ[name]
        restore.enter_context(replaced(trainer, "set_seed", lambda _: lambda *args, **kwargs: None))
        restore.enter_context(replaced(deepspeed, "_hf_deepspeed_config_weak_ref", lambda _: None))
        yield


def _put_back(values: MutableMapping[str, Any], before: dict[str, Any]) -> None:
    for name in values.keys() - before.keys():
        del values[name]
    values.update(before)
