"""What is known of the libraries that a user's code calls. Whatever is not listed here counts as state."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from tokguard.isolation.code import module_of, package_of

HOSTS = frozenset(["transformers", "trl", "datasets", "tuning", "axolotl"])
"""Their collators and handlers keep nothing between calls, but may hold a user's code that does."""
STEADY = frozenset(
    [
        *("re", "regex", "_regex", "pathlib", "typing", "decimal", "fractions", "operator", "string", "textwrap"),
        *("json", "jinja2", "pyarrow", "sentencepiece", "tiktoken", "dataclasses"),
    ]
)
"""Their objects do not change by being used."""
_COMPUTING = frozenset(
    [
        *("builtins", "abc", "ast", "base64", "collections", "copy", "csv", "_csv", "enum", "functools", "_functools"),
        *("genericpath", "glob", "gzip", "hashlib", "_hashlib", "html", "itertools", "math", "ntpath", "_operator"),
        *("posixpath", "unicodedata", "zlib", "_bisect", "numpy", "pandas", "torch", "tokenizers"),
    ]
)
_EFFECTS = re.compile(
    r"""
    rand(om|int|n|perm)?(_.*)?|.*seed.*|shuffle|sample|multinomial|bernoulli|normal|poisson|.*dropout.*|Generator
    |default_rng|cuda|mps|xpu|distributed|multiprocessing|hub|get_worker_info|DataLoader|memmap|now
    |print|input|exec|eval|compile|globals|locals|vars|breakpoint|exit|setattr|delattr|(set|del)item|set_.*|insort.*
    |copyto|place|putmask|fill_diagonal|iadd|iconcat|ior|write.*|save.*|dump|to(file|_csv|_json|_parquet)|push_to_hub
    |touch|unlink|mkdir|rmdir|rename|add_(special_)?tokens|(enable|no)_(padding|truncation)|from_pretrained|pipeline
    |__(dict|globals|closure|import|set.*|del.*|iadd|next)__
    """,
    re.VERBOSE,
)
PATH_EFFECTS = frozenset(
    ["replace", "move", "move_into", "copy_into", "chmod", "lchmod", "symlink_to", "hardlink_to", "link_to"]
)
"""Only where a Path is in reach, since texts are replaced all the time."""
_DATA_CLASSES = ("ndarray", "Tensor", "DataFrame", "Series")
_TORCH_DATASETS = ("Subset", "ConcatDataset", "ChainDataset", "StackDataset", "TensorDataset")
_BARE_BASES = ("builtins.object", "abc.ABC", "typing.Generic", "typing.Protocol")


def effect_among(names: Iterable[str]) -> str | None:
    """A name by which a library that otherwise only computes draws a number, writes, or asks where it runs."""
    return next((name for name in sorted(names) if _EFFECTS.fullmatch(name)), None)


def only_computes(value: Any) -> bool:
    """For a library's module, class or function."""
    parts = [*module_of(value).split("."), getattr(value, "__name__", "")]
    return parts[0] in _COMPUTING | STEADY | HOSTS and not effect_among(parts)


def is_array(value: object) -> bool:
    kind = type(value)
    return kind.__name__ in _DATA_CLASSES and package_of(kind) in _COMPUTING


def objects_in(array: Any) -> list[object]:
    """The cells of an array or a table that are Python objects."""
    if type(array).__name__ == "DataFrame":
        return [cell for _, column in array.items() for cell in objects_in(column)]
    return np.ravel(array).tolist() if str(array.dtype) == "object" else []


def passes_rows_on(kind: type) -> bool:
    """A library's collator, stream or view of a dataset. It is as free of state as what it holds."""
    if package_of(kind) == "torch":
        return kind.__name__ in _TORCH_DATASETS
    return package_of(kind) == "datasets" or (package_of(kind) in HOSTS and "Collator" in kind.__name__)


def is_bare_base(kind: type) -> bool:
    """A library's base class that adds no behaviour."""
    interface = module_of(kind) in ("collections.abc", "torch.utils.data.dataset") and not passes_rows_on(kind)
    return interface or f"{module_of(kind)}.{kind.__name__}" in _BARE_BASES
