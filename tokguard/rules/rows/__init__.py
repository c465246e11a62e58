"""Rules about rows, before they are tokenized or by what tokenizing makes of them."""

from tokguard.rules.rows import content, files

__all__ = ["content", "files"]
