"""A tiny model with the embedding size and the stop ids that the real one's files give."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

from tokguard.evidence import Unavailable
from tokguard.evidence.checkpoint.folder import Checkpoint, Embeddings, StopIds
from tokguard.evidence.folder.files import MODEL
from tokguard.evidence.model.demands import positions_in
from tokguard.preflight.plan import CannotRun

_SHAPE = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
_MOST_ROWS = 2**22
_OTHER_TASKS = ("ForMaskedLM", "Classification", "ForQuestionAnswering")


def tiny_model(checkpoint: Checkpoint, tokenizer: Any) -> tuple[Any, bool]:
    """The model, and whether any file describes the real one."""
    _require_causal(checkpoint)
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

    class Settings(LlamaConfig):
        def to_json_file(self, path: str | Path, *args: Any, **kwargs: Any) -> None:
            """The trial save needs the real file, which decides the class that the tokenizer reloads with."""
            if MODEL in files.names:
                Path(path).write_bytes(files.read(MODEL))

    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=rows or len(tokenizer), **_SHAPE))
    model.config.__class__ = Settings
    settings = files.json(MODEL) or (checkpoint.base_files.json(MODEL) if checkpoint.base_files else {})
    model.config.max_position_embeddings = positions_in(settings.get("text_config") or settings) or 0
    if _has_a_table_of_positions(settings):
        model.position_embeddings = nn.Embedding(1, 1)
    model.name_or_path = str((checkpoint.base_files or files).path)
    model.generation_config.eos_token_id = tokenizer.eos_token_id if stops is None else stops
    if rows is None:
        model.get_input_embeddings().num_embeddings = 0  # The guard then lists the bounds as unknown.
    return model, rows is not None or stops is not None


def _has_a_table_of_positions(settings: dict[str, Any]) -> bool:
    """Without the weights, only the keys of its config tell."""
    return "n_positions" in settings or "word_embed_proj_dim" in settings


def _require_causal(checkpoint: Checkpoint) -> None:
    settings = checkpoint.files.json(MODEL)
    kinds = settings.get("architectures") or ()
    if settings.get("is_encoder_decoder") or (kinds and all(kind.endswith(_OTHER_TASKS) for kind in kinds)):
        raise CannotRun(
            f"{checkpoint.name} is not a causal language model, which is what SFTTrainer tunes; "
            "`tokguard check` without --data checks its tokenizer"
        )
