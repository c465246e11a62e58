"""Follows each dataset through TRL's preparation, so that findings carry the user's own row numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import datasets

from tokguard.evidence.handler_state import Snapshot
from tokguard.evidence.head import Head
from tokguard.evidence.measure import TOKEN_COLUMNS
from tokguard.evidence.preparation import Collator, inferred, observed
from tokguard.evidence.sequences import SequenceScan
from tokguard.evidence.table import HeldRows, rows_of
from tokguard.guard.judge import rules_on, shielded
from tokguard.guard.passing import Passing
from tokguard.guard.ranks import current_share
from tokguard.guard.run import Guard, Split
from tokguard.report import Report
from tokguard.upstream import sft, storage

Prepare = Callable[[Any, Any, bool, Any], Any]
"""TRL's preparation of rows, with its settings, whether to pack, and the formatter."""
_DATASETS = (datasets.Dataset, datasets.IterableDataset)
_EVALUATION = "the evaluation set"


@dataclass(eq=False)
class _Entry:
    split: Split
    given: Any
    raw_checked: bool = False
    checked: bool = False
    packing: bool = False
    final: Any = None
    whole: Any = None
    """Tokenized, but not truncated, packed or shuffled. For a stream, only its first rows."""
    cut: Any = None
    """What the rest of the preparation makes of `whole`."""


class Intake:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self._entries: list[_Entry] = []

    def receive(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Find the datasets among a trainer's arguments. A one-shot stream is replaced by its replay."""
        by_name = {key: kwargs[key] for key in ("train_dataset", "eval_dataset") if key in kwargs}
        places = [key for key in ("train_dataset", "eval_dataset") if key not in by_name]
        admitted = [self._admit_all(value, places.pop(0)) if places and _holds_rows(value) else value for value in args]
        return tuple(admitted), kwargs | {key: self._admit_all(value, key) for key, value in by_name.items()}

    def check_raw(self, args: Any, formatter: Any, template_source: str | None, crash: Exception | None = None) -> None:
        if waiting := [entry for entry in self._entries if not entry.raw_checked]:
            for entry in waiting:
                entry.raw_checked = True
            self.guard.before_data([entry.split for entry in waiting], args, formatter, template_source, crash)

    def prepare(
        self,
        dataset: Any,
        prepare: Prepare,
        args: Any,
        packing: bool,
        formatter: Any,
        *,
        name: str,
        template_source: str | None,
        repeatable: bool,
    ) -> Any:
        """`repeatable` says that preparing prepared rows again only truncates, packs and shuffles them."""
        if any(entry.final is dataset for entry in self._entries):  # As when a dict of evaluation sets is evaluated.
            return prepare(dataset, args, packing, formatter)
        entry = next((entry for entry in self._entries if entry.given is dataset and entry.final is None), None)
        entry = entry or self._admit(dataset, None if name == "train" else _named(None if name == "eval" else name))
        self.check_raw(args, formatter, template_source)
        entry.packing, crash = packing, None
        share = current_share()
        try:
            with sft.barriers_kept_on_error() if share.size > 1 else nullcontext():
                if entry.split.passing:
                    self._prepare_stream(entry, entry.split.passing, prepare, args, formatter, repeatable)
                elif repeatable:
                    entry.whole = self._together(lambda: prepare(dataset, sft.without_cutting(args), False, formatter))
                    resumed = sft.resumable(entry.whole)
                    entry.final = entry.cut = self._together(lambda: prepare(resumed, args, packing, None))
                else:
                    entry.final = self._together(lambda: prepare(dataset, args, packing, formatter))
        except _Crashed as crashed:
            crash = crashed.error
            self.guard.explain_crash(entry.split, formatter, crash)
            if crash is None:
                raise RuntimeError("the preparation of the dataset failed on another rank") from None
        if crash:
            raise crash
        return entry.final

    def can_check(self, dataset: Any) -> bool:
        """A stream that TRL did not prepare can only be followed from its dataloader."""
        return not storage.is_stream(dataset) or any(e.final is dataset and e.cut is not None for e in self._entries)

    def is_new(self, dataset: Any) -> bool:
        if not isinstance(dataset, _DATASETS) or not self.can_check(dataset):
            return False
        return not any(entry.checked and entry.final is dataset for entry in self._entries)

    def splits(self, train: Any, evaluation: Any, args: Any, collator: Collator) -> tuple[list[Split], Report]:
        """The trainer's own datasets, with how each was prepared."""
        named = [(None, train)] * (train is not None) + [(_named(key), rows) for key, rows in _by_key(evaluation)]
        splits, report = [], Report()
        for name, dataset in named:
            if not self.can_check(dataset):
                continue
            known = (e for e in self._entries if (e.given if e.final is None else e.final) is dataset and not e.checked)
            entry = next(known, None) or _Entry(Split(name), dataset, raw_checked=True)
            self._entries += [entry] * (entry not in self._entries)
            entry.checked, entry.final = True, dataset
            splits.append(entry.split)
            if not entry.split.raw or entry.split.raw.layout.kind != "images":
                with shielded(report, *rules_on(SequenceScan)):
                    self._describe(entry, args, collator)
        return splits, report

    def _describe(self, entry: _Entry, args: Any, collator: Collator) -> None:
        split = entry.split
        if entry.cut is None:
            split.preparation = inferred(rows_of(entry.final), args, entry.packing, collator)
            # A preparation of the user's own may have changed or moved any row.
            if not sft.skips_preparation(args) and entry.final is not entry.given:
                split.raw, split.preparation = None, replace(split.preparation, numbered=False, sees_dropped=False)
            return
        split.preparation = observed(entry.whole, entry.cut, args, entry.packing, collator)
        if split.passing:
            later = inferred(HeldRows({0: dict.fromkeys(entry.cut.column_names)}), args, entry.packing, collator)
            in_order = not entry.packing and not getattr(args, "shuffle_dataset", False)
            split.stream_preparation = replace(later, numbered=in_order)

    def _prepare_stream(
        self, entry: _Entry, passing: Passing, prepare: Prepare, args: Any, formatter: Any, repeatable: bool
    ) -> None:
        head, given = passing.head.rows, entry.given
        if repeatable and head.total:
            first_rows = storage.stream_of(lambda: (dict(head.item(at)) for at in range(head.total)), like=given)
            with Snapshot(formatter).kept(), storage.without_progress_bars():
                rows = self._together(lambda: list(prepare(first_rows, sft.without_cutting(args), False, formatter)))
                entry.whole = datasets.Dataset.from_dict(
                    {c: [row[c] for row in rows] for c in TOKEN_COLUMNS if c in rows[0]}
                )
                entry.cut = self._together(lambda: prepare(entry.whole, args, entry.packing, None))
        watched = given.filter(passing.see_raw, with_indices=True)
        final = prepare(watched, args, entry.packing, formatter and passing.formatter(formatter))
        entry.final = final if entry.cut is None else final.filter(passing.see_prepared)

    @staticmethod
    def _together(step: Callable[[], Any]) -> Any:
        """If the step fails on one rank, it fails on all, before the next step's barrier."""
        result = error = None
        try:
            result = step()
        except Exception as raised:
            error = raised
        if any(current_share().gather(error is not None)):
            raise _Crashed(error)
        return result

    def _admit_all(self, value: Any, place: str) -> Any:
        if isinstance(value, _DATASETS):
            return self._admit(value, None if place == "train_dataset" else _named(None)).given
        if place == "eval_dataset" and _holds_rows(value):
            return type(value)({key: self._admit(rows, _named(key)).given for key, rows in value.items()})
        return value

    def _admit(self, dataset: Any, name: str | None) -> _Entry:
        with self.guard.ledger.timed():
            if storage.is_stream(dataset):
                head = Head(dataset)
                given = storage.stream_of(head.replay, like=dataset) if head.one_shot else dataset
                entry = _Entry(Split(name, head.rows, Passing(self.guard.ledger, head, name)), given)
            else:
                entry = _Entry(Split(name, rows_of(dataset)), dataset)
        self._entries.append(entry)
        return entry


class _Crashed(Exception):
    def __init__(self, error: Exception | None) -> None:
        self.error = error


def _holds_rows(value: Any) -> bool:
    values = list(value.values()) if isinstance(value, Mapping) else [value]
    return bool(values) and all(isinstance(item, _DATASETS) for item in values)


def _by_key(evaluation: Any) -> list[tuple[str | None, Any]]:
    return (
        []
        if evaluation is None
        else list(evaluation.items())
        if isinstance(evaluation, Mapping)
        else [(None, evaluation)]
    )


def _named(key: str | None) -> str:
    return _EVALUATION if key is None else f"{_EVALUATION} {str(key)!r}"
