"""The guard's callback and its watch on saves, on a trainer that axolotl has built."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokguard.guard.run import Guard
from tokguard.guard.verification import SAVE_RULES
from tokguard.integrations.callback import TokGuardCallback
from tokguard.integrations.saves import verified_push, verified_save


class AxolotlCallback(TokGuardCallback):
    """Unless `checked`, it checks the rows from the dataloader, as streams need. `pieces` is for documents."""

    def __init__(self, guard: Guard, on_start: Callable[[], None], *, checked: bool, pieces: bool) -> None:
        super().__init__()
        self._guard, self._checked_at_start = guard, checked
        self._on_start = on_start
        self._adjust = lambda preparation: replace(preparation, pieces=pieces, numbered=False)

    def on_train_begin(self, args: Any, state: Any, control: Any, **run: Any) -> None:
        super().on_train_begin(args, state, control, **run)
        with self._guard.hook(*SAVE_RULES):
            self._on_start()


def verify_saves(trainer: Any, guard: Guard) -> None:
    """What `GuardMixin` does by inheritance. Another plugin may have chosen the trainer's class."""
    save_model, push = trainer.save_model, trainer._push_from_checkpoint

    def save_and_verify(output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        with verified_save(trainer, guard, output_dir):
            save_model(output_dir, *args, **kwargs)

    def verify_and_push(*args: Any, **kwargs: Any) -> None:
        with verified_push(trainer, guard):
            push(*args, **kwargs)

    trainer.save_model, trainer._push_from_checkpoint = save_and_verify, verify_and_push
