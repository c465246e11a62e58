"""axolotl's prepared datasets as the guard's splits, in the order of the user's files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from tokguard.evidence.collation import Collator
from tokguard.evidence.left_out import LeftOut
from tokguard.evidence.preparation import inferred
from tokguard.evidence.sequences import OUT_OF_SIGHT
from tokguard.evidence.table import Positions, StoredRows
from tokguard.guard.judge import judge, rules_on, shielded
from tokguard.guard.splits import Split
from tokguard.integrations.axolotl.lineage import Lineage
from tokguard.integrations.axolotl.raw import entries
from tokguard.integrations.axolotl.wording import PreparedConfig
from tokguard.report import Report, Skipped, merged

_EVALUATION = "the evaluation set"
_HINT = "; for this rule and for row numbers, run `axolotl preprocess`"


class Prepared:
    def __init__(self, cfg: Any, config: PreparedConfig, lineages: dict[str, Lineage]) -> None:
        self._cfg, self._config, self._lineages = cfg, config, lineages
        self.splits: list[Split] = []
        self.report = Report()
        """On the rows that are gone."""

    def add(self, train: Any, evaluation: Any, collators: Sequence[Collator]) -> None:
        parts = [(None, train, collators[0]), *[(_EVALUATION, evaluation, collators[1])] * bool(evaluation)]
        # `val_set_size` takes the evaluation rows from the training datasets.
        groups = {"train": parts[:1], "test": parts[1:]} if self._cfg.test_datasets else {"train": parts}
        for split, group in groups.items():
            lineage, found = self._lineages.get(split), None
            with shielded(self.report, *rules_on(LeftOut)):
                found = lineage.entries_of([rows for _, rows, _ in group]) if lineage and group else None
            if lineage and found:
                self._judge_left_out(lineage, np.concatenate(found), group[0][0])
                for part, own in zip(group, found, strict=True):
                    self._add_traced(*part, lineage, own)
                continue
            reason = OUT_OF_SIGHT + _HINT * (not self._cfg.skip_prepare_dataset)
            self.report.skipped += [Skipped(rule, reason) for rule in rules_on(LeftOut) if group]
            pieces = any(entry.type == "completion" for of, entry in entries(self._cfg) if of == split)
            limit = (split == "test" and self._cfg.eval_sequence_len) or self._cfg.sequence_len
            for part in group:
                self._add(*part, limit, pieces)

    def _judge_left_out(self, lineage: Lineage, kept: Positions, where: str | None) -> None:
        left_out = lineage.left_out(kept)
        self._config.number(where, lineage.locate)
        self._config.note_longest(left_out.longest if left_out.longest > left_out.limit else 0)
        self.report = merged([self.report, judge(self._config, left_out, where=where)])

    def _add_traced(self, name: str | None, rows: Any, collator: Collator, lineage: Lineage, own: Positions) -> None:
        """Pieces of documents need not end in a stop token, so they are judged apart from whole rows."""
        order = np.argsort(own)
        pieces = lineage.are_pieces(own[order])
        for kind in np.unique(pieces).tolist():
            chosen = order[pieces == kind]
            where = f"the documents of {name or 'the training set'}" if kind and not pieces.all() else name
            self._config.number(where, lineage.numbering(own[chosen]))
            self._add(where, rows.select(chosen, keep_in_memory=True), collator, lineage.header.limit, kind)

    def _add(self, name: str | None, dataset: Any, collator: Collator, limit: int, pieces: bool) -> None:
        rows = StoredRows(dataset)
        rows.coverage = rows.coverage.replace(" row", " prepared row")
        args = SimpleNamespace(per_device_train_batch_size=self._cfg.micro_batch_size or 1, max_seq_length=limit)
        preparation = replace(inferred(rows, args, False, collator), pieces=pieces, sees_dropped=True)
        self.splits.append(Split(name, preparation=preparation))
