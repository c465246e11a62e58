"""Comparing the tokenizers of two folders."""

from __future__ import annotations

from typing import Any

from tokguard.evidence.checkpoint.comparison import TokenizerDiff
from tokguard.evidence.checkpoint.folder import Checkpoint
from tokguard.evidence.folder.files import Files, Unreadable
from tokguard.evidence.folder.origin import locate
from tokguard.upstream.tokenizer import undisturbed


def diff_checkpoints(a: str, b: str, *, trust_remote_code: bool = False) -> TokenizerDiff:
    """Raises Unreadable if either tokenizer does not load."""
    with undisturbed():
        return TokenizerDiff(_tokenizer(a, trust_remote_code), _tokenizer(b, trust_remote_code))


def _tokenizer(name: str, trust_remote_code: bool) -> Any:
    checkpoint = Checkpoint(Files(locate(name)), name, trust_remote_code=trust_remote_code)
    if checkpoint.tokenizer is None:
        error = checkpoint.damage.serious[0]
        raise Unreadable(f"in {name},", str(error), error.help)
    return checkpoint.tokenizer
