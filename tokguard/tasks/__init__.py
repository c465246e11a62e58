"""The kinds of training, and which of them a run is."""

from __future__ import annotations

from typing import Any

from tokguard.tasks.sft import SFT
from tokguard.tasks.task import Task
from tokguard.upstream import sft as trl_sft
from tokguard.upstream import weights

PREFERENCE = Task("a preference or reward run")
SEQ2SEQ = Task("a seq2seq run")
MASKED_LM = Task("a masked LM run")
CLASSIFICATION = Task("a classification run")
NO_TEXT = Task("a run on a model that generates no text")


def task_of(model: Any, args: Any) -> Task:
    if trl_sft.is_other_trl_trainer(args):
        return PREFERENCE
    base = weights.base_model(model)
    if getattr(getattr(base, "config", None), "is_encoder_decoder", False):
        return SEQ2SEQ
    names = " ".join(kind.__name__ for kind in type(base).__mro__)
    if "ForMaskedLM" in names:
        return MASKED_LM
    if "Classification" in names:
        return CLASSIFICATION
    return SFT if trl_sft.is_sft(args) or "ForCausalLM" in names or "GenerationMixin" in names else NO_TEXT
