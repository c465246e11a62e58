"""What is broken in a folder's files, found before any library trips over it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from tokguard.evidence.folder.files import (
    ADAPTER,
    ADDED_TOKENS,
    GENERATION,
    MODEL,
    SETTINGS,
    TOKEN_MAP,
    TOKENIZER,
    Files,
    Unreadable,
    require_content,
)
from tokguard.evidence.folder.flag_tables import token_entries
from tokguard.evidence.tokenizer import probes
from tokguard.upstream.tokenizer import FLAGS, compile_template

_TRAINER_SPEC = 2
_NO_TOKENIZER = "save the tokenizer into it; after a merge, run `tokguard fix MERGED --base ADAPTER`"
_SWITCH = (bool | None, "true or false")
_TEXT = (str | None, "a string")
_IDS = (int | list[int] | None, "an id or a list of ids")
_SIDE = (Literal["left", "right"], '"left" or "right"')
_OBJECT = (dict[str, Any] | None, "an object")
_TOKENS = {
    **dict.fromkeys(probes.ROLES, (str | dict[str, Any] | None, "a token")),
    "additional_special_tokens": (list[str | dict[str, Any]] | None, "a list of tokens"),
    "extra_special_tokens": (list[str | dict[str, Any]] | dict[str, Any] | None, "a list or an object of tokens"),
}
_SWITCHES = "add_bos_token add_eos_token add_prefix_space clean_up_tokenization_spaces do_lower_case legacy"
_KINDS: dict[str, dict[str, tuple[Any, str]]] = {
    SETTINGS: {
        **_TOKENS,
        **dict.fromkeys([*_SWITCHES.split(), "split_special_tokens"], _SWITCH),
        "tokenizer_class": _TEXT,
        "added_tokens_decoder": (dict[str, dict[str, Any]], "an object of tokens by id"),
        "chat_template": (str | list[dict[str, str]] | dict[str, str] | None, "a template or a list of named ones"),
        "model_max_length": (int | float | None, "a number"),
        "model_input_names": (list[str], "a list of names"),
        "padding_side": _SIDE,
        "truncation_side": _SIDE,
        "auto_map": (dict[str, Any] | list[str | None], "an object"),
    },
    TOKEN_MAP: _TOKENS,
    MODEL: {
        "model_type": _TEXT,
        "tokenizer_class": _TEXT,
        "architectures": (list[str] | None, "a list of class names"),
        "vocab_size": (int | None, "a whole number"),
        "eos_token_id": _IDS,
        "text_config": _OBJECT,
    },
    GENERATION: {"eos_token_id": _IDS},
    ADAPTER: {"base_model_name_or_path": _TEXT, "task_type": _TEXT},
}


@dataclass(frozen=True)
class Damage:
    serious: Sequence[Unreadable]
    minor: Sequence[Unreadable] = ()


def checked_files(files: Files) -> list[str]:
    return [*files.tokenizer_files, *(name for name in (MODEL, GENERATION, ADAPTER) if name in files.names)]


def broken_files(files: Files) -> Iterator[Unreadable]:
    for name in checked_files(files):
        try:
            _examine(files, name)
        except Unreadable as error:
            yield error


def require_vocabulary(files: Files) -> None:
    """Without one, some classes load all the same and encode every text to nothing."""
    if not files.tokenizer_files:
        raise Unreadable("the folder", "holds no tokenizer files", _NO_TOKENIZER)
    if TOKENIZER in files.names:
        return
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    name = files.json(SETTINGS).get("tokenizer_class")
    try:
        needed = dict(tokenizer_class_from_name(name).vocab_files_names) if name else {}
    except Exception:  # A class from elsewhere, or one whose own dependencies are not installed.
        return
    alternatives = [file for key, file in needed.items() if key in ("vocab_file", "merges_file")]
    missing = [file for file in alternatives if file not in files.names]
    if needed and not files.slow_vocabulary:
        others = f", and so is {' with '.join(missing)}" if missing else ""
        raise Unreadable(TOKENIZER, f"is missing{others}, so the folder has no vocabulary")
    if missing and len(missing) < len(alternatives):
        raise Unreadable(missing[0], "is missing, and there is no tokenizer.json in its place")


def _examine(files: Files, name: str) -> None:
    if name == TOKENIZER:
        members = {key: member.value for key, member in files.pipeline.items()}
        _require_kinds(name, members, dict.fromkeys(("truncation", "padding"), _OBJECT))
    elif name.endswith(".json"):
        _examine_json(name, files.json(name))
    elif name.endswith(".jinja"):
        _require_compiles(name, files.text(name))
    elif name.endswith(".txt"):
        files.text(name)
    else:
        _require_sentencepiece(name, require_content(name, files.read(name)))


def _examine_json(name: str, stored: dict[str, Any]) -> None:
    if name in (ADDED_TOKENS, "vocab.json"):
        for token, index in stored.items():
            if type(index) is not int and not isinstance(index, dict):
                raise Unreadable(name, f"has {_shown(index)} for {token!r}, where an id is expected")
        return
    _require_kinds(name, stored, _KINDS.get(name, {}))
    if name == MODEL:
        _require_kinds(name, stored.get("text_config") or {}, _KINDS[MODEL])
    if name not in (SETTINGS, TOKEN_MAP):
        return
    for entry in token_entries(stored):
        _require_kinds(name, entry, dict.fromkeys((*FLAGS, "special"), (bool, "true or false")))
    for index, entry in stored.get("added_tokens_decoder", {}).items() if name == SETTINGS else ():
        if not index.isdecimal() or not isinstance(entry.get("content"), str):
            raise Unreadable(name, f"has an entry {index!r} in added_tokens_decoder that is not an id with a token")
    template = stored.get("chat_template") if name == SETTINGS else None
    if isinstance(template, list):
        if not all(entry.keys() >= {"name", "template"} for entry in template):
            raise Unreadable(name, "has an entry in chat_template without a name or a template")
        template = {entry["name"]: entry["template"] for entry in template}
    for source in template.values() if isinstance(template, dict) else [template or ""]:
        _require_compiles(name, source)


def _require_kinds(name: str, stored: dict[str, Any], kinds: dict[str, tuple[Any, str]]) -> None:
    for key, (kind, expected) in kinds.items():
        try:
            if key in stored:
                _validator(kind).validate_python(stored[key], strict=True)
        except ValidationError:
            cause = f"has {_shown(stored[key])} for {key}, where {expected} is expected"
            raise Unreadable(name, cause, "correct the value") from None


@cache
def _validator(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _require_compiles(name: str, source: str) -> None:
    try:
        compile_template(source)
    except Exception as error:  # Besides Jinja's own errors: nesting that is too deep for it or for Python.
        line = f"line {error.lineno}: " if hasattr(error, "lineno") else ""
        cause = f"has a chat template that does not compile ({line}{str(error)[:200]})"
        raise Unreadable(name, cause, "correct the template") from error


def _require_sentencepiece(name: str, content: bytes) -> None:
    from sentencepiece import SentencePieceProcessor

    # The same name is used for tiktoken's format, which is lines of plain ASCII.
    if not name.endswith((".model", ".spm")) or (content.isascii() and not content.startswith(b"\n")):
        return
    cut = Unreadable(name, "is cut off, or is not a SentencePiece model")
    try:
        SentencePieceProcessor(model_proto=content)
    except Exception as error:  # Its type depends on the version.
        raise cut from error
    # Cut between two pieces, it still loads. The trainer's settings come after the last piece.
    fields = import_module("google.protobuf.unknown_fields").UnknownFieldSet
    message = import_module("google.protobuf.empty_pb2").Empty.FromString(content)
    if not any(field.field_number == _TRAINER_SPEC for field in fields(message)):
        raise cut


def _shown(value: Any) -> str:
    return "null" if value is None else f"the {type(value).__name__} {repr(value)[:40]}"
