"""Calling `load_dataset` quietly, and the `Json` feature, which older versions of datasets lack."""

from __future__ import annotations

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import datasets

from tokguard.upstream.patching import replaced
from tokguard.upstream.storage import without_progress_bars

_MAJOR = int(datasets.__version__.partition(".")[0])
JSON = datasets.Json()() if hasattr(datasets, "Json") else None
"""The Arrow type of a column whose values differ in shape."""
FIRST_CHUNK = 10 * 2**20
"""The JSON loader fixes the columns and their types from this many bytes."""


def json_cells(values: list[Any], *, exact: bool) -> list[str | None]:
    """Values as a `Json` column stores them. Its encoder takes the text "7" for the number, and rounds to 10 places."""
    encode = json.dumps if exact else datasets.Json().encode_example
    return [None if v is None else json.dumps(v) if isinstance(v, str) else encode(v) for v in values]


def never_returns(types: dict[str, Any], slashed: bool = False) -> bool:
    """Whether the JSON loader may loop for ever, as datasets 4 does on mixed types under a key with a slash."""
    if _MAJOR >= 5:
        return False
    for key, kind in types.items():
        below = slashed or "/" in key
        fields = {kind.field(i).name: kind.field(i).type for i in range(kind.num_fields)}
        if (below and kind == JSON) or never_returns(fields, below):
            return True
    return False


def wide_tables() -> AbstractContextManager[None]:
    """datasets 4 looks at every column each time that it sets one, so each copy of a wide table takes seconds."""
    from datasets.features.features import require_decoding

    def set_column(features: Any, name: str, feature: Any) -> None:
        dict.__setitem__(features, name, feature)
        if hasattr(features, "_column_requires_decoding"):
            features._column_requires_decoding[name] = require_decoding(feature)

    return replaced(datasets.Features, "__setitem__", lambda _: set_column) if _MAJOR < 5 else nullcontext()


@contextmanager
def quietly() -> Iterator[None]:
    """No progress bars, no logs (they can quote rows), and no request to count the use of a built-in loader."""
    level = datasets.logging.get_verbosity()
    counts = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    with warnings.catch_warnings(), without_progress_bars(), wide_tables():
        warnings.simplefilter("ignore")
        datasets.logging.set_verbosity(logging.CRITICAL)
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
        try:
            yield
        finally:
            datasets.logging.set_verbosity(level)
            datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts
