"""Finding the files behind a name or a live tokenizer."""

from __future__ import annotations

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from tokguard.evidence import Unavailable
from tokguard.evidence.files import ADAPTER, MODEL, SETTINGS, TOKENIZER, Files, Unreadable
from tokguard.upstream.tokenizer import load, loaded_files

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SMALL_FILES = [
    *("tokenizer*", "*config.json", "*tokens*.json", "tokguard.json", "tekken.json", "byte_maps.json"),
    *("*vocab*.json", "*vocab*.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken", "*.codes", "*.jinja", "*.py"),
]


def on_this_machine(name: object) -> Path | None:
    """The folder that `name` stands for, on disk or in the Hub cache. The network is not used."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(name, str) or not name:
        return None
    if os.path.isdir(name):
        return Path(name)
    for file in (SETTINGS, TOKENIZER, MODEL) if _HUB_NAME.fullmatch(name) else ():
        try:
            if isinstance(cached := try_to_load_from_cache(name, file), str):
                return Path(cached).parent
        except (OSError, ValueError):
            break
    return None


def locate(given: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The folder for a path or Hub name that the user gave. Of a Hub model, no weights are downloaded."""
    name = os.path.expanduser(given)
    if os.path.isdir(name):
        return Path(name)
    if os.path.exists(name):
        raise Unreadable(name, "is a file, not a folder", "pass the folder that holds it")
    if not isinstance(given, str) or not _HUB_NAME.fullmatch(name) or os.path.isdir(os.path.dirname(name)):
        raise Unreadable(name, "does not exist", "check the path")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    had_bars = not are_progress_bars_disabled()
    try:
        if had_bars:
            disable_progress_bars()
        folder = snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns="checkpoint-*")
        return Path(folder)
    except Exception as error:  # Each version of the client, and of its HTTP library, has its own errors.
        if revision in (None, "main") and (cached := on_this_machine(name)):
            return cached
        name += f" at revision {revision}" if revision else ""
        cause = f"is not a folder, and the Hub did not give a model of that name ({type(error).__name__})"
        raise Unreadable(name, cause, "check the path or name, the connection, and `hf auth login`") from error
    finally:
        if had_bars:
            enable_progress_bars()


def adapter_base(files: Files) -> Path | None:
    """An adapter's base model, if it is on disk or in the cache."""
    base = on_this_machine(files.json(ADAPTER).get("base_model_name_or_path"))
    return base if base and base.resolve() != files.path.resolve() else None


class Origin:
    """A folder that a live tokenizer is compared with."""

    def __init__(self, path: Path, name: str, like: Any) -> None:
        self.files, self.name, self._like = Files(path), name, like

    @cached_property
    def tokenizer(self) -> Any:
        """As it loads today. That is slow, so it only serves to confirm a suspicion. None if it does not load."""
        try:
            return load(self.files.path, like=self._like)
        except Exception:
            return None


def source_of(tokenizer: Any) -> Origin | None:
    """The files that the tokenizer was loaded from, if they are still there."""
    name = str(getattr(tokenizer, "name_or_path", ""))
    remembered = [file.parent for file in loaded_files(tokenizer) if name and os.path.isfile(file)]
    path = remembered[0] if remembered else on_this_machine(name)
    return Origin(path, name, tokenizer) if path and Files(path).tokenizer_files else None


def reference_of(tokenizer: Any, base: str | None) -> Origin | None:
    """What the flags should be: `base`, else the tokenizer's own files, else its adapter's base model."""
    try:
        if base:
            path = on_this_machine(base)
            return Origin(path if path and Files(path).tokenizer_files else locate(base), base, tokenizer)
        if source := source_of(tokenizer):
            return source
        folder = on_this_machine(getattr(tokenizer, "name_or_path", None))
        path = adapter_base(Files(folder)) if folder else None
    except Unreadable as error:
        raise Unavailable(str(error)) from error
    return Origin(path, "the adapter's base model", tokenizer) if path else None
