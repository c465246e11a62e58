"""What any probe puts back: the global generators, and what a call leaves in a tokenizer."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from tokguard.upstream.tokenizer import calls_undone, without_threads


@contextmanager
def without_trace(*tokenizers: Any) -> Iterator[None]:
    """Afterwards the run draws the numbers, hits the cache and forks the workers that it would unguarded."""
    with ExitStack() as restore:
        restore.enter_context(without_threads())
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                restore.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
        for tokenizer in tokenizers:
            if tokenizer is not None:
                restore.enter_context(calls_undone(tokenizer))
        yield
