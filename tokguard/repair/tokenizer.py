"""Repairs to a live tokenizer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tokguard.evidence.folder.flag_tables import FlagTable
from tokguard.upstream.tokenizer import backend, switch_off


def repair_flags(tokenizer: Any, flags: FlagTable) -> None:
    if flags:
        switch_off(tokenizer, flags)


def forget_last_call(tokenizer: Any) -> None:
    """Every call sets its own truncation and padding, so clearing them changes only what is saved."""
    if (rust := backend(tokenizer)) is not None:
        rust.no_truncation()
        rust.no_padding()


def keep_settings(tokenizer: Any, settings: Mapping[str, Any]) -> None:
    """Make `save_pretrained` write these keys."""
    tokenizer.init_kwargs.update(settings)


def forget_arguments(tokenizer: Any, names: Iterable[str]) -> None:
    for name in names:
        del tokenizer.init_kwargs[name]
