"""The places inside fms-hf-tuning that the guard stands in for. It has no hook before the data or around a save."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from typing import Any

Place = tuple[Any, str]

_SCRIPT, _PROCESSORS = "tuning.sft_trainer", "tuning.data.data_processors"


def data_step() -> Place:
    """`(data_args, tokenizer, train_args, handlers, processor=...)`: runs every handler, with the final tokenizer."""
    return _place(import_module(_SCRIPT), "process_dataargs")


def trainer_classes() -> list[Place]:
    return [_place(import_module(_SCRIPT), name) for name in ("SFTTrainer", "SumLossSFTTrainer")]


def map_step() -> Place:
    """`(self, splits, handler, dataset_name, **map_kwargs)`: reads `column_names` and calls `map` of each split."""
    return _place(import_module(_PROCESSORS).DataPreProcessor, "_DataPreProcessor__execute_map_data_handler")


def filter_step() -> Place:
    """`(self, splits, handler, **filter_kwargs)`."""
    return _place(import_module(_PROCESSORS).DataPreProcessor, "_DataPreProcessor__execute_filter_data_handler")


def template_formatter(handler: Any, options: dict[str, Any]) -> Callable[[dict[str, Any]], Any] | None:
    """A row's text, if this is the handler behind `dataset_text_field`, `data_formatter_template` and custom Jinja."""
    if handler is not import_module("tuning.data.data_handlers").apply_custom_jinja_template:
        return None
    return lambda row: next(iter(handler(dict(row), **options["fn_kwargs"]).values()))


def _place(owner: Any, name: str) -> Place:
    if not hasattr(owner, name):
        raise RuntimeError(f"tokguard cannot guard fms-hf-tuning {version('fms-hf-tuning')}, which has no {name}")
    return owner, name


def output_folder(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """From the arguments that the data step takes after its tokenizer."""
    return getattr(args[0] if args else kwargs.get("train_args"), "output_dir", None)
