"""An encoder reads one text, and a decoder learns to write another."""

from __future__ import annotations

from functools import partial
from typing import Any

from tokguard.evidence.rows.table import Rows
from tokguard.evidence.sequences.collation import Collation, Collator
from tokguard.evidence.sequences.preparation import Preparation
from tokguard.evidence.sequences.sides import Side
from tokguard.tasks.task import ONLY_READ, Task
from tokguard.upstream import weights

_OF_CHATS_AND_FRAMES = (
    *("labels-misaligned", "mask-ignored", "prompt-mismatch", "mask-misplaced", "stray-token", "empty-content"),
    *("rows-dropped", "truncated", "rows-collapsed", "double-bos", "bos-missing", "tokenizer-mismatch"),
)
_REASON = "this is a seq2seq run"
_SOURCE = Side(
    "source", ("input_ids",), taught=False, unfit=dict.fromkeys((*ONLY_READ, *_OF_CHATS_AND_FRAMES), _REASON)
)


def task(model: Any) -> Task:
    if getattr(model, "main_input_name", None) != "input_ids" or model.get_output_embeddings() is None:
        return Task("a seq2seq run that does not turn text into text")
    rows = {weights.row_count(layer) for layer in (model.get_input_embeddings(), model.get_output_embeddings())}
    if len(rows) > 1:
        return Task("a seq2seq run whose decoder has a vocabulary of its own")
    settings = (getattr(model, name, None) for name in ("config", "generation_config"))
    starts = [getattr(source, "decoder_start_token_id", None) for source in settings]
    start = next((index for index in (*starts, model.config.pad_token_id) if isinstance(index, int)), 0)
    target = Side("target", ("labels",), start=start, unfit=dict.fromkeys(_OF_CHATS_AND_FRAMES, _REASON))
    return Task("a seq2seq run", preparation=partial(_in_a_loader, [target, _SOURCE]))


def _in_a_loader(sides: list[Side], rows: Rows, args: Any, collator: Collator, training: bool) -> Preparation:
    return Preparation(rows, Collation(collator, rows, args.per_device_train_batch_size), sides=sides)
