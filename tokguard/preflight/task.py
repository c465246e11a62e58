"""Which trainer a plan is for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from tokguard.evidence.rows.table import Rows, StoredRows
from tokguard.preflight.plan import Plan, TaskName
from tokguard.tasks.sft_columns import find_columns
from tokguard.upstream import families

_OF_SFT_ALONE = {"packing", "assistant_only_loss", "completion_only_loss", "dataset_text_field"}
_LIKE_AN_ANSWER = re.compile(r"(?i)respons|output|complet|repl[iy]|target|assistant|chosen|reject")
_FOR_A_REWARD = re.compile(r"(?i)solution|truth|gold|reward|test")


class Choice(NamedTuple):
    task: TaskName
    why: str

    @property
    def name(self) -> str:
        return "seq2seq" if self.task == "seq2seq" else families.NAMES[self.task]


def choose(plan: Plan, dataset: Any, model: Mapping[str, Any]) -> Choice:
    """`model` is the model's config."""
    if len(plan.tasks) == 1:
        return Choice(plan.tasks[0], plan.task_from)
    if model.get("is_encoder_decoder") and not plan.tasks:
        return Choice("seq2seq", "the model")
    if plan.formatter or plan.settings.keys() & _OF_SFT_ALONE or plan.columns.keys() & {"text", "messages"}:
        return Choice("sft", "the settings")
    scores = any("SequenceClassification" in kind for kind in model.get("architectures") or ())
    fitting = [task for task in _by_columns(StoredRows(dataset), scores=scores) if task in (plan.tasks or [task])]
    return Choice(fitting[0], "the columns") if fitting else Choice(plan.tasks[0], plan.task_from)


def _by_columns(rows: Rows, *, scores: bool) -> list[TaskName]:
    """The likeliest first."""
    columns = set(rows.columns)
    if {"prompt", "completion", "label"} <= columns and _has_verdicts(rows):
        return ["kto", "sft"]
    if not find_columns(rows, SimpleNamespace()).flaw and "images" not in columns and "image" not in columns:
        return ["sft"]
    if {"chosen", "rejected"} <= columns:
        return ["reward", "dpo", "kto"] if scores else ["dpo", "kto", "reward"]
    return ["grpo", "rloo", "sft"] if _are_prompts(rows) else ["sft"]


def _has_verdicts(rows: Rows) -> bool:
    """As opposed to the number of a class whose name is the completion."""
    sample = [rows.row(at, ["completion", "label"]) for at in rows.spread(64)]
    labels = [row["label"] for row in sample if row["label"] is not None]
    if not labels or any(str(label).lower() not in ("true", "false", "0", "1", "-1", "0.0", "1.0") for label in labels):
        return False
    return isinstance(labels[0], bool) or len({str(row["completion"]) for row in sample}) > len(set(labels))


def _are_prompts(rows: Rows) -> bool:
    """No other column could be the answer that SFT would teach."""
    if "prompt" not in rows.columns or not rows.total:
        return False
    others = [name for name in rows.columns if name not in ("prompt", "image", "images")]
    first = rows.row(rows.spread(1)[0], ["prompt", *others])
    if any(_LIKE_AN_ANSWER.search(name) or _is_a_chat(first[name]) for name in others):
        return False
    if _is_a_chat(first["prompt"]) or any(map(_FOR_A_REWARD.search, others)):
        return True
    return not any(isinstance(first[name], str) for name in others)


def _is_a_chat(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict) and "role" in cell[0]
