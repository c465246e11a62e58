"""What the guard knows of each dataset of a run."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tokguard.evidence import Unchecked
from tokguard.evidence.rows.first_rows import MustBeWatched, read_ahead
from tokguard.evidence.rows.scan import RowScan
from tokguard.evidence.rows.table import Rows
from tokguard.evidence.sequences.collation import Collator
from tokguard.evidence.sequences.preparation import Preparation
from tokguard.evidence.sequences.scan import SequenceScan
from tokguard.report import Report

EVALUATION = "the evaluation set"
ENOUGH_ROWS = 100
"""To tell a share by."""


def evaluation_set(key: str | None) -> str:
    """Its name, given its key among several."""
    return EVALUATION if key is None else f"{EVALUATION} {str(key)!r}"


@dataclass(eq=False)
class Split:
    """One dataset. A host tells it what it has seen, and the guard adds its scans."""

    name: str | None
    """None for the training set."""
    rows: Rows | None = None
    """As the user passed them, where they can be read ahead."""
    preparation: Preparation | None = None
    raw: RowScan | None = None
    raw_report: Report = field(default_factory=Report)
    sequences: SequenceScan | None = None
    watched_because: str | None = None
    """Why the verdict has to wait for the first real batch."""
    collator_state: str | None = None
    unread: Unchecked | None = None
    """Why there is no preparation."""
    few: bool = False
    """Only the first real batches have been seen."""

    def read_ahead(self, dataset: Any) -> Rows | None:
        """Its rows, if that harms no run. Otherwise the split waits for them."""
        try:
            return read_ahead(dataset)
        except MustBeWatched as state:
            self.wait_for_batches("the dataset", str(state))
            return None

    def given(self, dataset: Any) -> None:
        self.rows = self.read_ahead(dataset)

    def given_to_a_failed_run(self, dataset: Any) -> None:
        """There is nothing left to harm."""
        with suppress(Exception):
            self.rows = self.rows or read_ahead(dataset, on_request=True, count=1)

    def prepared(self, preparation: Preparation, *, row_for_row: bool = True) -> None:
        """Unless `row_for_row`, any row may have been changed or moved since the raw ones were read."""
        self.preparation = preparation
        if not row_for_row:
            self.raw, self.preparation = None, replace(preparation, numbered=False, sees_dropped=False)

    def cannot_be_read(self, why: Unchecked) -> None:
        self.unread = why

    def collated_by(self, collator: Collator) -> None:
        self.collator_state = collator.state
        self.wait_for_batches("the collator", collator.state)

    def wait_for_batches(self, what: str, state: str | None) -> None:
        if state and not self.watched_because:
            self.watched_because = f"{what} is not called ahead of the run, since {state}"

    def described(self, coverage: str) -> str:
        return f"{coverage} of {self.name}" if self.name else coverage
