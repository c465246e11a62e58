"""What the guard uses of axolotl beyond its plugin hooks."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

Place = tuple[Any, str]

_SFT, _SHARED = "axolotl.utils.data.sft", "axolotl.utils.data.shared"
ALREADY_TOKENIZED = {"input_ids", "attention_mask", "labels"}


def preparation_step() -> Place:
    """`(cfg, tokenizer, ...)`: gives the training and the evaluation rows first."""
    return import_module("axolotl.common.datasets"), "prepare_datasets"


def tokenizing_step() -> Place:
    """`(dataset_config=..., dataset=..., ...)`: gives one dataset's tokenized rows first, all and in their order."""
    return import_module(_SFT), "get_dataset_wrapper"


def cache_write() -> Place:
    """`(cfg, dataset, key, split)`, once the datasets of a split are merged, shuffled and filtered."""
    return import_module(_SFT), "save_preprocessed_dataset"


def cache_read() -> Place:
    """`(cfg, key)`: gives None for a miss."""
    return import_module(_SFT), "load_preprocessed_dataset"


def cache_folder(cfg: Any, key: str) -> Path:
    return import_module(_SHARED).get_prepared_dataset_path(cfg, key)


def load_tokenizer(cfg: Any) -> Any:
    """With `special_tokens`, `tokens` and `added_tokens_overrides` applied."""
    with _unlogged():
        return import_module("axolotl.loaders").load_tokenizer(cfg)


def tokenizer_folder(cfg: Any) -> Path:
    """Where `tokenizer_config` is on disk, once it has been loaded."""
    from transformers.utils import cached_file

    if Path(cfg.tokenizer_config).is_dir():
        return Path(cfg.tokenizer_config)
    options = {"revision": cfg.revision_of_model, "local_files_only": True}
    return Path(cached_file(cfg.tokenizer_config, "tokenizer_config.json", **options)).parent


def load_rows(cfg: Any, entry: Any, split: str) -> Any:
    """One entry of `datasets` or `test_datasets`, before it is sharded or tokenized."""
    with _unlogged():
        rows = import_module(_SHARED).load_dataset_with_config(entry, cfg.hf_use_auth_token, bool(cfg.streaming))
    return rows[entry.split if entry.split in rows else split] if isinstance(rows, dict) else rows


def chat_strategy(cfg: Any, entry: Any, tokenizer: Any) -> Any:
    """Its `get_conversation_thread(row)` gives the turns that the template sees, and its `prompter` the settings."""
    with _unlogged():
        return import_module("axolotl.prompt_strategies").load("chat_template", tokenizer, cfg, entry)


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    return import_module("axolotl.utils.dict").remove_none_values(row)


def padding_collator(tokenizer: Any) -> Any:
    return import_module("axolotl.utils.collators").DataCollatorForSeq2Seq(tokenizer)


def collators(trainer: Any) -> list[Any]:
    """For training and for evaluation, behind the step that drops the columns which the model does not take."""
    own = trainer.data_collator, getattr(trainer, "eval_data_collator", None) or trainer.data_collator
    return [trainer._get_collator_with_removed_columns(collator) for collator in own]


def terminal() -> Any:
    """stderr, without the tee that copies it into `debug.log` in the output folder."""
    tee = import_module("axolotl.utils.tee")
    return tee._orig_stderr or sys.stderr


@contextmanager
def _unlogged() -> Iterator[None]:
    """axolotl takes these steps again, and logs them then."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)
