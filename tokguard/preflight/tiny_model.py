"""A tiny model with the embedding size and the stop ids that the real one's files give."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    LlamaConfig,
    T5Config,
)

from tokguard.evidence import Unavailable
from tokguard.evidence.checkpoint.folder import Checkpoint, Embeddings, StopIds
from tokguard.evidence.folder.files import MODEL
from tokguard.evidence.model.demands import positions_in
from tokguard.preflight.plan import CannotRun, TaskName
from tokguard.upstream.families import NAMES

_SHAPE = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
_MOST_ROWS = 2**22
_OTHER_TASKS = ("ForMaskedLM", "Classification", "ForQuestionAnswering")


def tiny_model(checkpoint: Checkpoint, tokenizer: Any, task: TaskName) -> tuple[Any, bool]:
    """The model, and whether any file describes the real one."""
    _require_fit(checkpoint, task)
    files = checkpoint.files
    try:
        rows = Embeddings(checkpoint).rows
    except Unavailable:
        rows = None
    try:
        stops = StopIds(checkpoint, None).configured
    except Unavailable:
        stops = None
    if rows is not None and not 0 < rows <= _MOST_ROWS:
        raise CannotRun(f"{checkpoint.name}: its embedding has {rows:,} rows, and the limit is {_MOST_ROWS:,}")

    settings = files.json(MODEL) or (checkpoint.base_files.json(MODEL) if checkpoint.base_files else {})
    model = _of_its_kind(task, rows or len(tokenizer), settings)

    class Settings(type(model.config)):  # type: ignore[misc]
        def to_json_file(self, path: str | Path, *args: Any, **kwargs: Any) -> None:
            """The trial save needs the real file, which decides the class that the tokenizer reloads with."""
            if MODEL in files.names:
                Path(path).write_bytes(files.read(MODEL))

    model.config.__class__ = Settings
    model.config.update({key: settings[key] for key in ("image_token_id", "image_token_index") if key in settings})
    model.config.max_position_embeddings = positions_in(settings.get("text_config") or settings) or 0
    if _has_a_table_of_positions(settings, task):
        model.position_embeddings = nn.Embedding(1, 1)
    model.name_or_path = str((checkpoint.base_files or files).path)
    if task != "reward":
        model.generation_config.eos_token_id = tokenizer.eos_token_id if stops is None else stops
    if rows is None:
        model.get_input_embeddings().num_embeddings = 0  # The guard then lists the bounds as unknown.
    return model, rows is not None or stops is not None


def _of_its_kind(task: TaskName, rows: int, settings: dict[str, Any]) -> Any:
    if task == "seq2seq":
        start = settings.get("decoder_start_token_id") or 0
        shape = {"d_model": 4, "d_kv": 4, "d_ff": 4, "num_layers": 1, "num_heads": 1, "decoder_start_token_id": start}
        return AutoModelForSeq2SeqLM.from_config(T5Config(vocab_size=rows, **shape))
    if task == "reward":
        return AutoModelForSequenceClassification.from_config(LlamaConfig(vocab_size=rows, num_labels=1, **_SHAPE))
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=rows, **_SHAPE))


def _has_a_table_of_positions(settings: dict[str, Any], task: TaskName) -> bool:
    """Without the weights, only the keys of its config tell."""
    if task == "seq2seq":
        return "max_position_embeddings" in settings
    return "n_positions" in settings or "word_embed_proj_dim" in settings


def _require_fit(checkpoint: Checkpoint, task: TaskName) -> None:
    settings = checkpoint.files.json(MODEL)
    kinds = settings.get("architectures") or ()
    if task == "seq2seq" and settings and not settings.get("is_encoder_decoder"):
        raise CannotRun(f"{checkpoint.name} has no encoder and decoder, which is what Seq2SeqTrainer tunes")
    if task == "seq2seq" or task == "reward":
        return
    if settings.get("is_encoder_decoder") or (kinds and all(kind.endswith(_OTHER_TASKS) for kind in kinds)):
        raise CannotRun(
            f"{checkpoint.name} is not a causal language model, which is what {NAMES[task]}Trainer tunes; "
            "`tokguard check` without --data checks its tokenizer"
        )
