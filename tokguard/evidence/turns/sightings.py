"""What the checks on turns return."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tokguard.evidence.turns.runs import Run
from tokguard.evidence.turns.spans import Ints


class Sighting(NamedTuple):
    """One kind of thing, in all the places of a batch where it stands."""

    mark: str
    owners: Ints
    places: Ints
    served: Callable[[int, int], tuple[int, Run]] | None = None
    """For a sequence and its place: where it parts from what a server would send, and how that goes on."""
