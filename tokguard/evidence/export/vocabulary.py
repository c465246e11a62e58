"""The tokenizer's keys of a GGUF file, as llama.cpp's loader reads them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tokguard.evidence.export.chats import Source
from tokguard.evidence.folder.files import Unreadable
from tokguard.upstream import llama_cpp


class Vocabulary:
    def __init__(self, keys: Mapping[str, Any], name: str) -> None:
        """Raises Unreadable, with that `name`, if they are not a tokenizer's."""
        self._keys, self._name = keys, name
        self.model, self.splitter = self._get("ggml.model", str), self._get("ggml.pre", str)
        self.tokens: list[str] = self._list("tokens", str) or []
        if not self.tokens:
            if keys.get("split.no"):
                raise Unreadable(name, "is a later part of a split model", "pass its first part")
            cure = "for a LoRA adapter or a projector, check the file of the model that it goes with"
            raise Unreadable(name, "holds no vocabulary", cure)
        self.types: list[int] = self._list("token_type", int, whole=True) or [llama_cpp.NORMAL] * len(self.tokens)
        self.scores: list[float] | None = self._list("scores", float | int, whole=True)
        self.merges: list[str] = self._list("merges", str) or []
        self.adds_bos = llama_cpp.adds_bos(self._get("ggml.add_bos_token", bool), self.model, self.splitter)
        self.adds_eos = bool(self._get("ggml.add_eos_token", bool))
        self.adds_space = self.model in llama_cpp.BY_SCORES and self._get("ggml.add_space_prefix", bool) is not False
        self.title: str | None = str(keys.get("general.name", ""))
        """None where a server leaves it out."""

    def token(self, role: str) -> str | None:
        """Such as "eos"."""
        default = llama_cpp.DEFAULT_IDS.get(self.model, {}).get(role)
        index = self._get(f"ggml.{role}_token_id", int)
        index = default if index is None else index
        return self.tokens[index] if index is not None and 0 <= index < len(self.tokens) else None

    @property
    def stops(self) -> list[str]:
        return [token for role in ("eos", "eot", "eom") if (token := self.token(role))]

    def template(self, name: str = "") -> Source | None:
        text = self._get(f"chat_template.{name}".rstrip("."), str)
        return self.source(text) if text else None

    def source(self, text: str) -> Source:
        return Source(text, {f"{role}_token": self.token(role) or "" for role in ("bos", "eos")})

    def is_matched_whole(self, index: int) -> bool:
        return self.types[index] in llama_cpp.MATCHED_WHOLE or self.tokens[index] in llama_cpp.STOP_NAMES

    @cached_property
    def has_flat_scores(self) -> bool:
        scored = zip(self.scores or (), self.types, strict=False)
        return self.model in llama_cpp.BY_SCORES and len({s for s, kind in scored if kind == llama_cpp.NORMAL}) < 2

    def _get(self, key: str, kind: type) -> Any:
        value = self._keys.get(f"tokenizer.{key}")
        if value is not None and not isinstance(value, kind):
            raise self._damaged(f"tokenizer.{key} has the wrong type")
        return value

    def _list(self, key: str, kind: Any, *, whole: bool = False) -> Any:
        values = self._get(f"ggml.{key}", list)
        if values and not all(isinstance(value, kind) for value in values):
            raise self._damaged(f"tokenizer.ggml.{key} has the wrong type")
        if values and whole and len(values) < len(self.tokens):
            raise self._damaged(f"tokenizer.ggml.{key} is shorter than the vocabulary")
        return values

    def _damaged(self, how: str) -> Unreadable:
        return Unreadable(self._name, f"has a damaged vocabulary: {how}", "convert it again")
