"""The guard around the step in which GRPO and RLOO score their completions."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tokguard.evidence import stages
from tokguard.evidence.rewards.generation import Generation
from tokguard.evidence.rows.table import Row, StoredRows
from tokguard.evidence.tokenizer.special_ids import SpecialIds
from tokguard.guard.judge import rules_on
from tokguard.guard.run import Guard
from tokguard.guard.scoring import RewardCall
from tokguard.guard.splits import evaluation_set
from tokguard.upstream import online, sft, storage

_RULES = rules_on(*stages.REWARDS)


class Rewards:
    def __init__(self, guard: Guard) -> None:
        self._guard, self._judged = guard, False

    def score(self, trainer: Any, calculate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes the trainer's own call, with the same calls of each function."""
        functions, first = trainer.reward_funcs, not self._judged
        calls = {at: RewardCall(each, first) for at, each in enumerate(functions) if not online.is_model(each)}
        # The list is the user's own, so it is put aside and not changed.
        trainer.reward_funcs = [calls[at].stand_in() if at in calls else each for at, each in enumerate(functions)]
        try:
            scores = calculate(*args, **kwargs)
        except Exception as error:
            with self._guard.hook(*_RULES):
                self._explain(trainer, list(calls.values()), online.scored(args, kwargs), error)
            raise
        finally:
            trainer.reward_funcs = functions
        if first and self._guard.has_tokenizer:
            with self._guard.hook(*_RULES):
                batch = online.scored(args, kwargs)
                self._guard.after_first_generation(
                    lambda ids: _evidence(trainer, ids, batch, calls, scores), sft.training_template(trainer)
                )
        self._judged = True
        return scores

    def _explain(self, trainer: Any, calls: list[RewardCall], batch: online.Scored, crash: Exception) -> None:
        def finish(result: Any) -> Any:
            waits = inspect.iscoroutine(result)
            return asyncio.run_coroutine_threadsafe(result, trainer.async_loop).result() if waits else result

        for call in calls:
            if (failure := call.failure()) is None:
                continue
            where = None
            of_a_row = not failure.missing and failure.takes_any_keyword
            if of_a_row and (at := call.failing_completion(finish)) is not None:
                where, rows = _find(trainer, batch.rows[at])
                failure = replace(failure, fault=replace(failure.fault, rows=rows))
            self._guard.reward_failed(failure, call.error or crash, where)


def _evidence(
    trainer: Any, special_ids: SpecialIds, batch: online.Scored, calls: Mapping[int, RewardCall], scores: Any
) -> list[object]:
    settings = online.settings_of(trainer, special_ids.tokenizer)
    rewards = [call.reward(scores[:, at].tolist()) for at, call in calls.items()]
    unscored = bool(scores.isnan().all())
    generation = Generation(special_ids, settings, batch.prompts, batch.completions, batch.ids, rewards, unscored)
    # Older releases spread a list of one reward over all completions.
    return [generation, *filter(None, (call.failure() for call in calls.values()))]


def _find(trainer: Any, row: Row) -> tuple[str | None, list[int]]:
    """The dataset that holds the row, and its number there. A stream's rows have none."""
    evaluation = trainer.eval_dataset if isinstance(trainer.eval_dataset, Mapping) else {None: trainer.eval_dataset}
    named = (
        {None: trainer.train_dataset}
        if trainer.model.training
        else {evaluation_set(k): v for k, v in evaluation.items()}
    )
    for where, dataset in named.items():
        if storage.is_arrow(dataset):
            rows = StoredRows(dataset)
            columns = [name for name in rows.columns if name in row and name not in ("image", "images")]
            wanted = {name: row[name] for name in columns}
            if found := [at for at, cells in rows.each(columns) if cells == wanted]:
                return where, [min(found)]
    return None, []
