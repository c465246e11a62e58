"""Evaluation rows that are also trained on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from tokguard.evidence.rows.row_set import RowSet
from tokguard.evidence.rows.table import StoredRows
from tokguard.evidence.sequences.scan import SequenceScan


class Overlap:
    def __init__(self, train: SequenceScan, evaluation: SequenceScan, number: Callable[[int], int | None]) -> None:
        """`number` gives the user's number of a training row."""
        self._train, self._evaluation, self._number = train, evaluation, number

    @cached_property
    def rows(self) -> RowSet:
        """Those of the evaluation set whose ids are a training row's."""
        train, evaluation = self._train, self._evaluation
        shared = np.intersect1d(train.measures.per_sequence("digest"), evaluation.measures.per_sequence("digest"))
        twins = {hash(content): row for row, content in train.with_digests(shared)}
        pairs = sorted((row, twins[key]) for row, ids in evaluation.with_digests(shared) if (key := hash(ids)) in twins)
        found = evaluation.row_set(np.array([row for row, _ in pairs], dtype=np.int64), "ends")
        details = [] if isinstance(train.rows, StoredRows) else [("held against", train.rows.coverage())]
        numbered = pairs and found.numbered and train.preparation.numbered and train.raw
        if numbered and (twin := self._number(pairs[0][1])) is not None:
            details.append(("the first is", f"row {twin} of the training set"))
        return replace(found, details=tuple(details))
