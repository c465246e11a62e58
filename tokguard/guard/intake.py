"""Follows each dataset through TRL's preparation, so that findings carry the user's own row numbers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import datasets

from tokguard.evidence import Unchecked
from tokguard.evidence.collation import Collator
from tokguard.evidence.formatter import Formatting
from tokguard.evidence.head import MustBeWatched, read_ahead
from tokguard.evidence.measure import TOKEN_COLUMNS
from tokguard.evidence.preparation import inferred, observed
from tokguard.evidence.sequences import SequenceScan
from tokguard.evidence.table import HeldRows, StoredRows
from tokguard.guard.judge import rules_on, shielded
from tokguard.guard.ranks import current_share
from tokguard.guard.run import Guard
from tokguard.guard.splits import RawSetting, Split, judge_formatted
from tokguard.guard.taps import FormatterTap
from tokguard.isolation.reach import Reach
from tokguard.isolation.traces import without_trace
from tokguard.report import GuardError, Report, merged
from tokguard.upstream import loaders, sft, storage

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
    watched: bool = False
    packing: bool = False
    formatted: Report | None = None
    """On the texts of a watched formatter."""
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
        """Find the datasets among a trainer's arguments.

        TRL uses up a row of a one-shot stream before it prepares any, so such a stream gets its tap here.
        """
        places = [key for key in ("train_dataset", "eval_dataset") if key not in kwargs]
        given = dict(zip(places, filter(_holds_rows, args), strict=False)) | kwargs
        train, evaluation = given.get("train_dataset"), given.get("eval_dataset")
        entry = self._admit(train, None) if isinstance(train, _DATASETS) else None
        for key, rows in _by_key(evaluation) if _holds_rows(evaluation) else ():
            self._admit(rows, _named(key))
        if entry is None or entry.split.rows or not loaders.takes_filters(train):
            return args, kwargs
        if Reach(loaders.source_of(train)).holds_iterator:
            entry.given = self._tapped(entry, one_shot=True)
        kwargs = kwargs | {"train_dataset": entry.given} if "train_dataset" in kwargs else kwargs
        return tuple(entry.given if value is train else value for value in args), kwargs

    def check_raw(self, setting: RawSetting, crash: Exception | None = None) -> None:
        if waiting := [entry for entry in self._entries if not entry.raw_checked]:
            for entry in waiting:
                entry.raw_checked = True
                if crash and entry.split.rows is None:  # The run has failed, so there is nothing left to harm.
                    with suppress(Exception):
                        entry.split.rows = read_ahead(entry.given, on_request=True, count=1)
            self.guard.before_data([entry.split for entry in waiting], setting, crash)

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
        entry = setting = None
        with self.guard.hook():
            # A dict of evaluation sets is prepared again when it is evaluated.
            if not any(entry.final is dataset for entry in self._entries):
                known = next((e for e in self._entries if e.given is dataset and e.final is None), None)
                known = known or self._admit(
                    dataset, None if name == "train" else _named(None if name == "eval" else name)
                )
                setting = self.guard.raw_setting(args, Formatting.of(formatter), template_source)
                self.check_raw(setting)
                entry, known.packing = known, packing
        if entry is None or setting is None:
            return prepare(dataset, args, packing, formatter)
        with sft.barriers_kept_on_error() if current_share().size > 1 else nullcontext():
            if storage.is_stream(dataset):
                self._prepare_stream(entry, prepare, setting, repeatable)
            elif not repeatable or not self._prepare_in_two_steps(entry, prepare, setting):
                entry.final = self._explained(entry, setting, lambda: prepare(dataset, args, packing, formatter))
        return entry.final

    def can_check(self, dataset: Any) -> bool:
        """A stream that TRL did not prepare can only be followed from its dataloader."""
        return not storage.is_stream(dataset) or any(entry.final is dataset for entry in self._entries)

    def is_new(self, dataset: Any) -> bool:
        if not isinstance(dataset, _DATASETS) or not self.can_check(dataset):
            return False
        return not any(entry.checked and entry.final is dataset for entry in self._entries)

    def to_watch_once(self, dataset: Any) -> Split | None:
        """The split of an evaluation set that has not passed its watch yet."""
        for entry in self._entries:
            if entry.final is dataset and entry.split.watch and entry.split.name and not entry.watched:
                entry.watched = True
                return entry.split
        return None

    def splits(self, train: Any, evaluation: Any, args: Any, collator: Collator) -> tuple[list[Split], Report]:
        """The trainer's own datasets, with how each was prepared."""
        named = [(None, train)] * (train is not None) + [(_named(key), rows) for key, rows in _by_key(evaluation)]
        splits, reports = [], []
        for name, dataset in named:
            if not self.can_check(dataset):
                continue
            known = (e for e in self._entries if (e.given if e.final is None else e.final) is dataset and not e.checked)
            entry = next(known, None) or _Entry(Split(name), dataset, raw_checked=True)
            self._entries += [entry] * (entry not in self._entries)
            entry.checked, entry.final, report = True, dataset, Report()
            if entry.split.raw and entry.split.raw.layout.kind == "images":
                entry.split.unread = Unchecked("the rows hold images")
            else:
                with shielded(report, *rules_on(SequenceScan)):
                    self._describe(entry, args, collator)
            splits.append(entry.split)
            reports += [entry.formatted or Report(), report]
        return splits, merged(reports)

    def _describe(self, entry: _Entry, args: Any, collator: Collator) -> None:
        split = entry.split
        if entry.cut is not None:
            split.preparation = observed(entry.whole, entry.cut, args, entry.packing, collator)
        elif not split.watched_because:
            try:
                split.preparation = inferred(read_ahead(entry.final), args, entry.packing, collator)
            except MustBeWatched as state:
                split.wait_for_batches("the dataset", str(state))
            # A preparation of the user's own may have changed or moved any row.
            if split.preparation and not sft.skips_preparation(args) and entry.final is not entry.given:
                split.raw, split.preparation = None, replace(split.preparation, numbered=False, sees_dropped=False)
        split.collated_by(collator)
        if split.watched_because and not split.watch:
            split.watch = self.guard.watching.new_watch(split.name)

    def _prepare_in_two_steps(self, entry: _Entry, prepare: Prepare, setting: RawSetting) -> bool:
        """False if this TRL fails on the two steps, and no row is to blame."""
        args, formatter = setting.args, setting.formatter
        uncut, function = sft.without_cutting(args), formatter and formatter.function
        try:
            whole = _together(lambda: prepare(entry.given, uncut, False, function))
            entry.final = _together(lambda: prepare(sft.resumable(whole), args, entry.packing, None))
        except _Crashed as crashed:
            self.guard.explain_crash(entry.split, formatter, crashed.error)
            if (formatter and formatter.watched) or not self.guard.ledger.report.ok:
                raise crashed.as_raised() from crashed.as_raised().__cause__
            return False
        entry.whole, entry.cut = whole, entry.final
        with self.guard.hook():
            if formatter and formatter.watched and "text" in whole.column_names:
                entry.formatted = judge_formatted(entry.split, setting, StoredRows(whole))
        return True

    def _prepare_stream(self, entry: _Entry, prepare: Prepare, setting: RawSetting, repeatable: bool) -> None:
        split, args, formatter = entry.split, setting.args, setting.formatter
        split.wait_for_batches("formatting_func", formatter.reach.state if formatter else None)
        ahead = repeatable and not split.watched_because and isinstance(split.rows, HeldRows)
        if all(current_share().gather(ahead)):
            self._prepare_head(entry, prepare, setting)
        stream, function = entry.given, formatter and formatter.function
        with self.guard.hook():
            if loaders.takes_filters(stream):
                stream = stream if split.watch else self._tapped(entry, one_shot=False)
                assert split.watch is not None
                split.watch.raw_setting = setting
                function = formatter and FormatterTap(formatter.function, split.watch.taps, records=formatter.watched)
        entry.final = self._explained(entry, setting, lambda: prepare(stream, args, entry.packing, function))
        with self.guard.hook():
            watch = split.watch = split.watch or self.guard.watching.new_watch(split.name)
            if entry.final is stream:  # TRL passes it on as it is, and the user may count on that.
                entry.final, watch.raw_setting = entry.given, None
            elif watch.raw_setting and loaders.takes_filters(entry.final):
                taps = watch.taps
                batches, taps.drops_rows = loaders.steps_after(entry.final, taps.see_raw)
                taps.shuffled = getattr(args, "shuffle_dataset", False)
                taps.in_order = repeatable and not (entry.packing or taps.shuffled or (batches and taps.drops_rows))
                entry.final = loaders.explaining(entry.final.filter(taps.see_prepared), taps.explain)

    def _tapped(self, entry: _Entry, *, one_shot: bool) -> Any:
        entry.split.watch = watch = self.guard.watching.new_watch(entry.split.name)
        watch.taps.one_shot = one_shot
        return entry.given.filter(watch.taps.see_raw, with_indices=True)

    def _prepare_head(self, entry: _Entry, prepare: Prepare, setting: RawSetting) -> None:
        head, args, formatter = entry.split.rows, setting.args, setting.formatter
        assert head is not None
        uncut, function = sft.without_cutting(args), formatter and formatter.function

        def tokenized() -> Any:
            first_rows = storage.stream_of(
                lambda: (copy.deepcopy(head.item(at)) for at in range(head.total)), entry.given
            )
            rows = list(prepare(first_rows, uncut, False, function))
            return datasets.Dataset.from_dict({c: [row[c] for row in rows] for c in TOKEN_COLUMNS if c in rows[0]})

        tokenizer = setting.template and setting.template.tokenizer
        ahead = formatter.reach.run_ahead() if formatter else nullcontext()
        try:
            with ahead, without_trace(tokenizer), storage.without_progress_bars():
                whole = _together(tokenized)
                entry.whole, entry.cut = whole, _together(lambda: prepare(whole, args, entry.packing, None))
        except _Crashed as crashed:
            self.guard.explain_crash(entry.split, formatter, crashed.error)
            entry.split.wait_for_batches("TRL's preparation", "it fails on the first rows of the stream")

    def _explained(self, entry: _Entry, setting: RawSetting, step: Callable[[], Any]) -> Any:
        try:
            return _together(step)
        except _Crashed as crashed:
            crash = crashed
        self.guard.explain_crash(entry.split, setting.formatter, crash.error)
        raise crash.as_raised()

    def _admit(self, dataset: Any, name: str | None) -> _Entry:
        entry = _Entry(Split(name), dataset)
        try:
            with self.guard.ledger.timed():
                entry.split.rows = read_ahead(dataset)
        except MustBeWatched as state:
            entry.split.wait_for_batches("the dataset", str(state))
        self._entries.append(entry)
        return entry


def _together(step: Callable[[], Any]) -> Any:
    """If the step fails on one rank, it fails on all, before the next step's barrier."""
    result = error = None
    try:
        result = step()
    except Exception as raised:
        error = raised
    if any(current_share().gather(error is not None)):
        if isinstance(error, GuardError) and current_share().size == 1:
            raise error
        raise _Crashed(error)
    return result


class _Crashed(Exception):
    def __init__(self, error: Exception | None) -> None:
        self.error = error

    def as_raised(self) -> Exception:
        return self.error or RuntimeError("the preparation of the dataset failed on another rank")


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
