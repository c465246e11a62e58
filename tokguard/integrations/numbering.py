"""The rows of a finding as the user's files number them, for a host that merges, shuffles and filters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from tokguard.report import Finding, with_rows

Numbering = Callable[[int], tuple[str, int] | None]
"""From a position among the scanned rows to the dataset and the row that it came from, if that is known."""


class RowNumbers:
    """A dataset that was not added has none."""

    def __init__(self) -> None:
        self._numberings: dict[str | None, Numbering] = {}

    def add(self, where: str | None, numbering: Numbering) -> None:
        self._numberings[where] = numbering

    def renumber(self, where: str | None, position: int) -> int | None:
        place = self._place(where, position)
        return place[1] if place else None

    def locate(self, finding: Finding) -> Finding:
        by_dataset: dict[str, list[int]] = defaultdict(list)
        for dataset, row in filter(None, (self._place(finding.where, position) for position in finding.all_rows)):
            by_dataset[dataset].append(row)
        if not by_dataset:
            return with_rows(finding, [])
        first, *others = by_dataset
        more = [("also in", f"{name}: {', '.join(map(str, sorted(by_dataset[name])[:8]))}") for name in others]
        named = [] if first == finding.where else [("rows of", first)]
        return replace(with_rows(finding, by_dataset[first]), details=(*named, *more, *finding.details))

    def _place(self, where: str | None, position: int) -> tuple[str, int] | None:
        return self._numberings[where](position) if where in self._numberings else None
