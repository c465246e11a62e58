"""The small files of a saved folder, as they are or as a repair would leave them."""

from __future__ import annotations

import codecs
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

TOKENIZER, SETTINGS, TOKEN_MAP = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
ADDED_TOKENS, TEMPLATE, MORE_TEMPLATES = "added_tokens.json", "chat_template.jinja", "additional_chat_templates"
MODEL, GENERATION, ADAPTER, SEAL = "config.json", "generation_config.json", "adapter_config.json", "tokguard.json"
_VOCABULARY = re.compile(
    r"(.*[-_])?vocab([-_].*)?\.(json|txt)|merges\.txt|.*\.(model|spm|tiktoken|codes)|tokenizer\.model\..*"
    r"|(tekken|byte_maps)\.json"
)
MAX_BYTES = 256 * 2**20
MAX_DEPTH = 64

FIX = "run `tokguard fix` on the folder"
RESTORE = "restore the file from a backup, or save the folder again"
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_PIPELINE_KEYS = {"truncation", "padding", "added_tokens"}

Edits = Mapping[str, bytes | None]
"""New contents by file name. None removes the file."""


class Unreadable(Exception):
    """A file cannot be used. The text names it and the cause."""

    def __init__(self, name: str, cause: str, help: str = RESTORE) -> None:
        super().__init__(f"{name} {cause}")
        self.name, self.help = name, help


class Member(NamedTuple):
    value: Any
    start: int
    end: int


class Files:
    """The folder at `path`, seen with `edits` applied."""

    def __init__(self, path: Path, edits: Edits | None = None) -> None:
        self.path, self.edits = path, dict(edits or {})
        self._parsed: dict[str, dict[str, Any]] = {}

    def edited(self, edits: Edits) -> Files:
        return Files(self.path, {**self.edits, **edits}) if edits else self

    @cached_property
    def names(self) -> list[str]:
        try:
            entries = [*self.path.iterdir(), *self.path.glob(f"{MORE_TEMPLATES}/*.jinja")]
        except OSError as error:
            raise Unreadable(str(self.path), f"cannot be listed: {error.strerror}", "check the path") from error
        found = {entry.relative_to(self.path).as_posix() for entry in entries} - {MORE_TEMPLATES}
        return sorted(name for name in found | self.edits.keys() if self.edits.get(name, b"") is not None)

    @property
    def slow_vocabulary(self) -> list[str]:
        """The vocabulary files other than tokenizer.json."""
        return [name for name in self.names if _VOCABULARY.fullmatch(name)]

    @property
    def templates(self) -> list[str]:
        return [name for name in self.names if name == TEMPLATE or name.startswith(f"{MORE_TEMPLATES}/")]

    @property
    def tokenizer_files(self) -> list[str]:
        fixed = [name for name in (TOKENIZER, TOKEN_MAP, ADDED_TOKENS, SETTINGS) if name in self.names]
        return [*self.slow_vocabulary, *self.templates, *fixed]

    def read(self, name: str) -> bytes:
        if (edited := self.edits.get(name)) is not None:
            return edited
        try:
            if (size := regular_file(self.path / name).stat().st_size) > MAX_BYTES:
                raise Unreadable(name, f"has {size >> 20:,} MiB, and the limit is {MAX_BYTES >> 20} MiB")
            return (self.path / name).read_bytes()
        except OSError as error:
            raise Unreadable(name, f"cannot be read: {error.strerror}", "check the file's permissions") from error

    def text(self, name: str) -> str:
        content = require_content(name, self.read(name))
        if encoding := marked_encoding(content):
            cause = "starts with a byte order mark" if encoding == "utf-8-sig" else "is not UTF-8 but UTF-16"
            raise Unreadable(name, f"{cause}, which transformers does not expect", FIX)
        try:
            return content.decode()
        except UnicodeDecodeError as error:
            raise Unreadable(name, f"is not UTF-8, or is cut off, at byte {error.start:,}") from error

    def json(self, name: str) -> dict[str, Any]:
        """The object in the file, or {} if there is no such file. Do not change it."""
        if name not in self._parsed:
            self._parsed[name] = _parse(name, self.text(name)) if name in self.names else {}
        return self._parsed[name]

    @cached_property
    def pipeline(self) -> dict[str, Member]:
        """The top of tokenizer.json, with positions. The vocabulary after it is not parsed."""
        if TOKENIZER not in self.names:
            return {}
        text, position, decoder = self.text(TOKENIZER), 0, json.JSONDecoder()
        members: dict[str, Member] = {}
        try:
            while not members.keys() >= _PIPELINE_KEYS and (key := _KEY.match(text, position)):
                value, position = decoder.raw_decode(text, key.end())
                members[json.loads(key.group(1))] = Member(value, key.end(), position)
        except (ValueError, RecursionError):
            members = {}
        if not members.keys() >= _PIPELINE_KEYS:
            self.json(TOKENIZER)  # Names the damage, if that is the reason.
        return members

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """A folder that libraries can load. With edits it is a temporary one, which links to the unchanged files."""
        if not self.edits:
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="tokguard-") as scratch:
            for name in self.names:
                source, target = self.path.absolute() / name, Path(scratch, name)
                target.parent.mkdir(exist_ok=True)
                if (content := self.edits.get(name)) is not None:
                    target.write_bytes(content)
                    continue
                try:
                    target.symlink_to(source)
                except OSError:  # Windows, without the right to make links.
                    if name in self.tokenizer_files or name == MODEL or name.endswith(".py"):
                        shutil.copyfile(source, target)
            yield Path(scratch)


def regular_file(path: Path) -> Path:
    if path.is_symlink() and not path.exists():
        raise Unreadable(path.name, "is a link to a file that is gone", "copy the folder again with `cp -L`")
    if not path.is_file():
        raise Unreadable(path.name, "is not a regular file" if path.exists() else "is missing")
    return path


def require_content(name: str, start: bytes) -> bytes:
    if start.startswith(b"version https://git-lfs"):
        raise Unreadable(name, "is a Git LFS pointer, not the file itself", "run `git lfs pull`")
    if not start or start.isspace():
        raise Unreadable(name, "is empty")
    return start


def marked_encoding(content: bytes) -> str | None:
    """The encoding that a byte order mark announces."""
    if content.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    return "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else None


def _parse(name: str, text: str) -> dict[str, Any]:
    too_deep = Unreadable(name, f"is nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        parsed = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or not text.rstrip().endswith(("}", "]"))
        cause = "is cut off" if cut and text.lstrip().startswith("{") else "is not valid JSON"
        raise Unreadable(name, f"{cause} (line {error.lineno:,}: {error.msg.removesuffix(' at')})") from error
    except ValueError as error:
        raise Unreadable(name, f"is not valid JSON ({error})") from error
    if not isinstance(parsed, dict):
        raise Unreadable(name, f"holds {'null' if parsed is None else 'a ' + type(parsed).__name__}, not a JSON object")
    level: list[Any] = [parsed]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return parsed
