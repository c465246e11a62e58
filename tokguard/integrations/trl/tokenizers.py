"""Which tokenizer a trainer's rows were made with."""

from __future__ import annotations

import inspect
from typing import Any

from transformers import PreTrainedTokenizerBase


def tokenizer_of(trainer: Any) -> Any:
    """Without a processing class, the Trainer saves the collator's tokenizer."""
    if trainer.processing_class is not None:
        return trainer.processing_class
    return getattr(trainer.data_collator, "tokenizer", None)


def tokenizer_of_the_script(model: Any) -> Any:
    """The only one among the callers' variables, if it was loaded from where the model was."""
    found, frame = {}, inspect.currentframe()
    while frame := frame and frame.f_back:
        for value in (*frame.f_locals.values(), *frame.f_globals.values()):
            if issubclass(type(value), PreTrainedTokenizerBase):
                found[id(value)] = value
    source = getattr(model, "name_or_path", None)
    return next((each for each in found.values() if len(found) == 1 and source and each.name_or_path == source), None)
