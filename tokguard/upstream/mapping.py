"""What `datasets.map` does around a handler, and what a traceback tells of it."""

from __future__ import annotations

import traceback
from collections.abc import Mapping, Sequence
from typing import Any

_ARRAY_LIBRARIES = ("numpy", "pandas", "polars", "torch", "tensorflow", "jax", "jaxlib")
_CALLERS = ("apply_function", "async_apply_function")
_TOKENIZER_INPUTS = ("text", "text_target", "conversation", "encoded_inputs", "batch_text_or_text_pairs")


def map_input(dataset: Any, table: Any, *, batched: bool, input_columns: Sequence[str] | None) -> Any:
    """The row or batch that `dataset.map` makes of an Arrow table."""
    from datasets.formatting import format_table, get_formatter

    kind, options = dataset._format_type, dict(dataset._format_kwargs)
    if kind is None and not input_columns:
        options["lazy"] = True
    formatter = get_formatter(kind, features=dataset.features, **options)
    return format_table(table, range(len(table)) if batched else 0, format_columns=input_columns, formatter=formatter)


def is_lazy(batch: object) -> bool:
    """`map` sees what a handler changes in such a row or batch, and applies `remove_columns` to it if returned."""
    return hasattr(batch, "keys_to_format")


def touched(batch: Any) -> dict[str, Any]:
    """The columns of a mapping, without decoding those that a lazy one was never asked for."""
    untouched = getattr(batch, "keys_to_format", ())
    return {name: batch[name] for name in batch if name not in untouched}


def is_table(value: object) -> bool:
    return type(value).__name__ in ("DataFrame", "Table")


def is_column(value: Any, *, stream: bool) -> bool:
    """Whether a batched `map` takes `value` as one cell for each row. A stream takes whatever it can index."""
    if getattr(value, "ndim", 1) == 0 or isinstance(value, str | bytes | Mapping):
        return False
    if stream:
        return hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return isinstance(value, list) or type(value).__module__.partition(".")[0] in _ARRAY_LIBRARIES


def is_unchanged(result: Any, dataset: Any) -> bool:
    """`map` hands back its input, fingerprint and all, if the handler's last call returned None."""
    return result._fingerprint == dataset._fingerprint


def failed_rows(error: BaseException) -> list[int] | None:
    """The rows of the call in which the handler raised, if `Dataset.map` made it in this process."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in frames:
        if frame.f_code.co_name in _CALLERS and frame.f_globals["__name__"] == "datasets.arrow_dataset":
            if "processed_inputs" in frame.f_locals or "fn_args" not in frame.f_locals:
                return None
            indices, offset = frame.f_locals["indices"], frame.f_locals["offset"]
            return [index + offset for index in (indices if isinstance(indices, list) else [indices])]
    return None


def failed_in_handler(error: BaseException) -> bool:
    """This holds for a worker's error too, whose traceback arrives as text."""
    return "function(*fn_args" in _trace(error)


def failed_on_rows(error: BaseException) -> bool:
    """`Dataset.map` had accepted its arguments and begun on the rows."""
    return ", in _map_single" in _trace(error)


def failed_to_store(error: BaseException) -> bool:
    return "arrow_writer.py" in _trace(error) and not isinstance(error, OSError | MemoryError)


def tokenizer_got_nothing(error: BaseException) -> bool:
    """The error came out of a tokenizer that was handed an empty list. Its type differs with version and class."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if is_tokenizer(frame.f_locals.get("self")):
            given = [frame.f_locals.get(name) for name in _TOKENIZER_INPUTS]
            return any(isinstance(value, list | tuple) and not value for value in given)
    return False


def is_tokenizer(value: object) -> bool:
    return any(kind.__name__ in ("PreTrainedTokenizerBase", "ProcessorMixin") for kind in type(value).__mro__)


def _trace(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))
