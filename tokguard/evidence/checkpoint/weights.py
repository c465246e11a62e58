"""The shapes in safetensors headers. No weights are read."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path

from tokguard.evidence.folder.files import Files, Unreadable, regular_file, require_content
from tokguard.upstream import weights

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_INPUT = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|shared|backbone\.embeddings)"
    r"(\.token_adapter)?(\.(modules_to_save|base_layer))?(\.default)?\.weight$"
)


class Weights:
    def __init__(self, files: Files) -> None:
        self._files = files

    @property
    def damage(self) -> list[Unreadable]:
        return self._read[1]

    @property
    def embedding(self) -> tuple[str, int] | None:
        """The file with the input embedding, and its rows. Of several embeddings, the largest is the one for text."""
        return max(self._read[0], key=lambda entry: entry[1], default=None)

    @cached_property
    def _read(self) -> tuple[list[tuple[str, int]], list[Unreadable]]:
        found, damage = [], []
        names = {name for name in self._files.names if name.endswith(".safetensors")}
        try:
            if _WHOLE in names:  # Loaders prefer it, so an index and shards beside it are left from an earlier save.
                names = {name for name in names if not _SHARD.fullmatch(name)}
            elif names:  # A copy that leaves out all weights on purpose is not damaged.
                names |= self._shards()
        except Unreadable as error:
            damage.append(error)
        for name in sorted(names):
            try:
                shapes = _shapes(self._files.path / name)
                found += [(name, shape[0]) for key, shape in shapes.items() if len(shape) == 2 and _INPUT.search(key)]
            except Unreadable as error:
                damage.append(error)
        return found, damage

    def _shards(self) -> set[str]:
        shards = self._files.json(_INDEX).get("weight_map", {})
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise Unreadable(_INDEX, "has a weight_map that does not map weights to file names")
        return {name for name in shards.values() if Path(name).name == name}


def _shapes(path: Path) -> dict[str, list[int]]:
    from safetensors import SafetensorError, safe_open

    try:
        with regular_file(path).open("rb") as file:
            require_content(path.name, file.read(64))
        with safe_open(path, "numpy") as tensors:
            return {key: tensors.get_slice(key).get_shape() for key in tensors.keys()}  # noqa: SIM118
    except OSError as error:
        raise Unreadable(path.name, f"cannot be read: {error.strerror}", "check the file's permissions") from error
    except SafetensorError as error:
        if weights.lacks_dtype(error):
            return {}
        raise Unreadable(path.name, "is cut off, or is not a safetensors file") from error
