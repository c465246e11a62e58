"""Which columns of a dataset are trained on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Flaw = Literal[
    "missing", "absent", "no-completion", "mixed", "two-forms", "json-text", "keys", "misnamed", "no-template"
]
"""A column is "missing" where any of several would do, and "absent" where the user's settings name it."""


@dataclass(frozen=True)
class Columns:
    kind: Literal["tokens", "formatted", "text", "conversation", "images", "unusable"]
    names: tuple[str, ...] = ()
    """The last one holds the text that is taught."""
    flaw: Flaw | None = None
    about: tuple[str, ...] = ()
    """The columns that the flaw concerns."""
    optional: tuple[str, ...] = ()
    """Columns that the host's own format writes into the text, where a row fills them."""
