"""Rules about the check itself."""

from __future__ import annotations

from collections.abc import Iterator

from tokguard.evidence import Unchecked
from tokguard.rules.declare import Problem, Scale, rule


@rule("unchecked", Scale.WARNING)
def unchecked(rows: Unchecked) -> Iterator[Problem]:
    """No row was checked as it reaches the loss.

    The guard had no tokenizer, could not see into the dataloader, found no tokens in the rows, or failed itself. The
    run goes on, and `Report.complete` is false. A task that has no rules on rows, such as classification, is
    incomplete too, but draws no warning.
    """
    yield Problem("the training rows were not checked", rows.cure, cause=rows.reason)
