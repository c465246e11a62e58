"""Prompts that a model is to answer while it trains."""

from __future__ import annotations

from tokguard.evidence.rows.row_set import NO_ROWS, RowSet
from tokguard.evidence.sequences.scan import SequenceScan


class Prompts:
    def __init__(self, sequences: SequenceScan) -> None:
        self.sequences = sequences

    @property
    def outside_the_template(self) -> RowSet:
        """Strings that open no answer as the chat template does."""
        sequences = self.sequences
        strings = sequences.raw is not None and sequences.raw.columns.kind == "text"
        if not strings or not sequences.special_ids.template.exists or sequences.reader.grammar is None:
            return sequences.row_set(NO_ROWS)
        return sequences.marked("no-turns", "ends")
