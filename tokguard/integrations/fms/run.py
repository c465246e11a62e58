"""One guard for the two halves of an fms-hf-tuning run: its data handlers, then its trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, partialmethod
from typing import Any

from tokguard.config import GuardConfig
from tokguard.guard.judge import Judge
from tokguard.guard.ranks import current_ranks
from tokguard.guard.run import Guard
from tokguard.integrations.fms.handlers import guarded_filter_step, guarded_map_step
from tokguard.integrations.fms.host import FMS
from tokguard.integrations.trl.mixin import GuardMixin
from tokguard.report import GuardError
from tokguard.upstream import fms, sft
from tokguard.upstream.patching import replaced


@contextmanager
def guarding(config: GuardConfig) -> Iterator[None]:
    """Inside the block, one call of fms's `train` is guarded."""
    guard = Guard(Judge(config, FMS))
    with ExitStack() as patches:
        patches.enter_context(replaced(*fms.data_step(), partial(_after_repair, guard)))
        patches.enter_context(replaced(*fms.map_step(), partial(guarded_map_step, guard.judge)))
        patches.enter_context(replaced(*fms.filter_step(), partial(guarded_filter_step, guard.judge)))
        for place in fms.trainer_classes():
            patches.enter_context(replaced(*place, partial(_guarded_trainer, guard)))
        yield


def _after_repair(guard: Guard, process: Callable[..., Any]) -> Callable[..., Any]:
    def repair_and_process(data_args: Any, tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        with guard.hook("token-flags"):
            guard.keep_report_in(fms.output_folder(args, kwargs))
            guard.adopt(kwargs.get("processor") or tokenizer)
            guard.repair_flags()
        try:
            # The ranks take turns, and each must get its own to meet the same fault.
            with sft.barriers_kept_on_error() if current_ranks().size > 1 else nullcontext():
                return process(data_args, tokenizer, *args, **kwargs)
        except GuardError as error:
            guard.stopped_by(error)
            raise
        except ValueError as error:
            if (hidden := _guard_error_behind(error)) is None:
                raise
        guard.stopped_by(hidden)
        raise hidden

    return repair_and_process


def _guard_error_behind(error: BaseException) -> GuardError | None:
    """fms reads a stream's first rows to learn its columns, and reports any failure as one to align datasets."""
    cause = error.__cause__
    if cause is None:
        return None
    return cause if isinstance(cause, GuardError) else _guard_error_behind(cause)


def _guarded_trainer(guard: Guard, trainer: type) -> type:
    return type(
        f"Guarded{trainer.__name__}",
        (GuardMixin, trainer),
        {"__init__": partialmethod(GuardMixin.__init__, guard=guard)},
    )
