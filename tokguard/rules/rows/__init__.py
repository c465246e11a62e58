"""Rules about raw rows."""

from tokguard.rules.rows import files

__all__ = ["files"]
