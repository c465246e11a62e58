"""The steps inside LLaMA-Factory that the guard looks at. It has no hook before its trainer, and none in `export`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

from tokguard.upstream.patching import replaced

STEPS = ALIGN, MERGE, SPLIT, TOKENIZE = ("align_dataset", "merge_dataset", "split_dataset", "_get_preprocessed_dataset")
MEDIA = ("images", "videos", "audios")


@dataclass(frozen=True)
class Call:
    step: str
    function: Callable[..., Any]
    given: dict[str, Any]
    result: Any


@contextmanager
def recorded() -> Iterator[list[Call]]:
    """The steps of `get_dataset`. Nothing else happens inside them, since the ranks run them in turn."""
    calls: list[Call] = []

    def noting(step: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            kept = tuple(map(dict, result)) if step == SPLIT else result  # Its caller writes into the two dicts.
            calls.append(Call(step, function, arguments(function, args, kwargs), kept))
            return result

        return noted

    with ExitStack() as patches:
        for step in STEPS:
            patches.enter_context(replaced(_loader(), step, partial(noting, step)))
        yield calls


def arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def without_cutoff(call: Call) -> Callable[[dict[str, Any]], dict[str, list[Any]]]:
    """What the tokenizing step would make of one aligned row, if it cut nothing."""
    given = call.given
    data_args = copy.copy(given["data_args"])
    data_args.cutoff_len, data_args.packing = 1 << 30, False
    parts = (given[name] for name in ("stage", "template", "tokenizer", "processor"))
    processor = _loader()._get_dataset_processor(data_args, *parts)
    if given["stage"] != "kto":
        return lambda row: processor.preprocess_dataset({name: [value] for name, value in row.items()})

    def of_a_labelled_row(row: dict[str, Any]) -> dict[str, list[Any]]:
        """A batch with one label draws a warning."""
        turns = (row[name] for name in ("_prompt", "_response", "_response", "_system", "_tools"))
        ids, labels, *_ = processor._encode_data_example(*turns, [], [], [])
        return {"input_ids": [ids], "labels": [labels]}

    return of_a_labelled_row


def text_templates() -> dict[str, Any]:
    """Copies, by name, of those that take no media."""
    known = import_module("llamafactory.data.template").TEMPLATES
    return {name: replace(each) for name, each in known.items() if type(each.mm_plugin).__name__ == "BasePlugin"}


def _loader() -> Any:
    return import_module("llamafactory.data.loader")
