"""Follows each dataset through TRL's preparation, so that findings carry the user's own row numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import datasets

from tokguard.evidence import Unavailable, Unchecked
from tokguard.evidence.rows.table import HeldRows, StoredRows, copied
from tokguard.evidence.sequences.collation import Collator
from tokguard.evidence.sequences.measure import TOKEN_COLUMNS
from tokguard.evidence.sequences.preparation import Preparation
from tokguard.evidence.sequences.scan import SequenceScan
from tokguard.guard.judge import rules_on, shielded
from tokguard.guard.ranks import current_ranks
from tokguard.guard.raw_rows import RawSetting, judge_formatted
from tokguard.guard.run import Guard
from tokguard.guard.splits import Split, evaluation_set
from tokguard.isolation.reach import Reach
from tokguard.isolation.traces import without_trace
from tokguard.report import GuardError, Report, merged
from tokguard.tasks import preference
from tokguard.tasks.sft import SFT, inferred, observed
from tokguard.tasks.task import Task
from tokguard.upstream import families, loaders, pairs, sft, storage
from tokguard.upstream.families import Family

Prepare = Callable[[Any, Any, bool, Any], Any]
"""TRL's preparation of rows, with its settings, whether to pack, and the formatter."""
_DATASETS = (datasets.Dataset, datasets.IterableDataset)


@dataclass(eq=False)
class _Entry:
    split: Split
    given: Any
    raw_checked: bool = False
    checked: bool = False
    tapped: bool = False
    evaluated: bool = False
    packing: bool = False
    formatted: Report | None = None
    """On the texts of a watched formatter."""
    final: Any = None
    whole: Any = None
    """Tokenized, but not truncated, packed or shuffled. For a stream, only its first rows."""
    cut: Any = None
    """What the rest of the preparation makes of `whole`."""
    tokenized: pairs.Tokenized | None = None


class TrlPreparation:
    def __init__(self, guard: Guard, family: Family | None, stand_in: bool) -> None:
        self.guard, self._family, self._stand_in = guard, family, stand_in
        self._entries: list[_Entry] = []

    def raw_setting(self, task: Task, args: Any, formatter: Any, template_source: str | None) -> RawSetting:
        if self._stand_in and formatter is not None:
            task, formatter = replace(task, columns=_formatted_in_its_own_way), None
        return self.guard.raw_setting(task, args, formatter, template_source)

    def check_again(self) -> None:
        for entry in self._entries:
            entry.checked = False

    def receive(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Find the datasets among a trainer's arguments.

        TRL uses up a row of a one-shot stream before it prepares any, so such a stream gets its tap here.
        """
        places = [key for key in ("train_dataset", "eval_dataset") if key not in kwargs]
        given = dict(zip(places, filter(_holds_rows, args), strict=False)) | kwargs
        train, evaluation = given.get("train_dataset"), given.get("eval_dataset")
        entry = self._admit(train, None) if isinstance(train, _DATASETS) else None
        for key, rows in _by_key(evaluation) if _holds_rows(evaluation) else ():
            self._admit(rows, evaluation_set(key))
        if entry is None or entry.split.rows or self._family != "sft" or self._stand_in:
            return args, kwargs
        if loaders.takes_filters(train) and Reach(loaders.source_of(train)).holds_iterator:
            entry.given, entry.tapped = self.guard.watching.training.tap_raw(train, one_shot=True), True
        kwargs = kwargs | {"train_dataset": entry.given} if "train_dataset" in kwargs else kwargs
        return tuple(entry.given if value is train else value for value in args), kwargs

    def check_raw(self, setting: RawSetting, crash: Exception | None = None) -> None:
        if waiting := [entry for entry in self._entries if not entry.raw_checked]:
            for entry in waiting:
                entry.raw_checked = True
                if crash:
                    entry.split.given_to_a_failed_run(entry.given)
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
            if known := self._to_prepare(dataset, name):
                setting = self.raw_setting(SFT, args, formatter, template_source)
                self.check_raw(setting)
                entry, known.packing = known, packing
        if entry is None or setting is None:
            return prepare(dataset, args, packing, formatter)
        with sft.barriers_kept_on_error() if current_ranks().size > 1 else nullcontext():
            if storage.is_stream(dataset) and not self._stand_in:
                self._prepare_stream(entry, prepare, setting, repeatable)
            elif not repeatable or not self._prepare_in_two_steps(entry, prepare, setting):
                entry.final = self._explained(entry, setting, lambda: prepare(dataset, args, packing, formatter))
        return entry.final

    def prepare_pairs(self, dataset: Any, prepare: Callable[[], Any], setting: RawSetting, *, name: str) -> Any:
        entry = None
        with self.guard.hook():
            known = self._to_prepare(dataset, name)
            self.check_raw(setting)
            entry = known
        if entry is None:
            return prepare()
        with sft.barriers_kept_on_error() if current_ranks().size > 1 else nullcontext(), pairs.observed() as seen:
            entry.final = self._explained(entry, setting, prepare)
        if storage.is_arrow(dataset) and setting.task.columns:
            entry.tokenized = seen if seen.whole is not None else pairs.Tokenized(entry.final)
        return entry.final

    def can_check(self, dataset: Any) -> bool:
        """A stream that TRL did not prepare can only be followed from its dataloader."""
        followed = not self._stand_in and any(entry.final is dataset for entry in self._entries)
        if followed or not storage.is_stream(dataset):
            return True
        return self._family in families.ONLINE

    def is_new(self, dataset: Any) -> bool:
        if not isinstance(dataset, _DATASETS) or not self.can_check(dataset):
            return False
        return not any(entry.checked and entry.final is dataset for entry in self._entries)

    def first_evaluation(self, dataset: Any) -> Split | None:
        """The split of an evaluation set that has not been evaluated yet."""
        for entry in self._entries:
            if entry.final is dataset and entry.split.name and not entry.evaluated:
                entry.evaluated = True
                return entry.split
        return None

    def splits(
        self, task: Task, train: Any, evaluation: Any, args: Any, collator: Collator
    ) -> tuple[list[Split], Report]:
        """The trainer's own datasets, with how each was prepared."""
        named: list[tuple[str | None, Any]] = [] if train is None else [(None, train)]
        named += [(evaluation_set(key), rows) for key, rows in _by_key(evaluation)]
        splits, reports = [], []
        for name, dataset in named:
            if not self.can_check(dataset):
                continue
            known = (e for e in self._entries if (e.given if e.final is None else e.final) is dataset and not e.checked)
            entry = (
                next(known, None) or self._precomputed(name, dataset) or _Entry(Split(name), dataset, raw_checked=True)
            )
            if entry not in self._entries:
                self._entries.append(entry)
            entry.checked, entry.final, report = True, dataset, Report()
            if entry.split.raw and entry.split.raw.columns.kind == "images" and not task.raw_in_loader:
                entry.split.cannot_be_read(Unchecked("the rows hold images"))
            elif task.preparation:
                with self.guard.timed(), shielded(report, *rules_on(SequenceScan)):
                    self._describe(entry, task, args, collator)
            splits.append(entry.split)
            reports += [entry.formatted or Report(), report]
        return splits, merged(reports)

    def _to_prepare(self, dataset: Any, name: str) -> _Entry | None:
        """None for a dict of evaluation sets that is prepared again when it is evaluated."""
        if any(entry.final is dataset for entry in self._entries):
            return None
        known = next((entry for entry in self._entries if entry.given is dataset and entry.final is None), None)
        return known or self._admit(
            dataset, None if name == "train" else evaluation_set(None if name == "eval" else name)
        )

    def _precomputed(self, name: str | None, dataset: Any) -> _Entry | None:
        """TRL has added the reference model's scores to rows that it prepared."""
        if not storage.is_arrow(dataset) or not any(column.startswith("ref_") for column in dataset.column_names):
            return None
        return next((e for e in self._entries if e.tokenized and e.split.name == name and not e.checked), None)

    def _as_pairs(self, entry: _Entry, args: Any, collator: Collator) -> Preparation | None:
        """A collator of the user's own may need a column that is added later."""
        if entry.tokenized is None or self._family is None:
            return None
        if not collator.is_trls_own and set(entry.final.column_names) != set(entry.tokenized.whole.column_names):
            return None
        return preference.observed(self._family, entry.tokenized, len(entry.given), args, collator)

    def _describe(self, entry: _Entry, task: Task, args: Any, collator: Collator) -> None:
        split = entry.split
        if entry.cut is not None:
            split.prepared(observed(entry.whole, entry.cut, args, entry.packing, collator))
        elif not collator.state and (paired := self._as_pairs(entry, args, collator)):
            split.prepared(paired)
        elif task is not SFT and task.preparation:
            unprepared = entry.final is entry.given
            rows = (
                split.rows
                if unprepared and split.rows
                else None
                if split.watched_because
                else split.read_ahead(entry.final)
            )
            if rows is not None:
                split.prepared(task.preparation(rows, args, collator, split.name is None), row_for_row=unprepared)
        elif not split.watched_because and (rows := split.read_ahead(entry.final)) is not None:
            # A preparation of the user's own may have changed or moved any row.
            row_for_row = sft.skips_preparation(args) or entry.final is entry.given
            split.prepared(inferred(rows, args, entry.packing, collator), row_for_row=row_for_row)
        split.collated_by(collator)

    def _prepare_in_two_steps(self, entry: _Entry, prepare: Prepare, setting: RawSetting) -> bool:
        """False if this TRL fails on the two steps, and no row is to blame."""
        args, formatter = setting.args, setting.formatter
        uncut, function = sft.without_cutting(args), formatter and formatter.function
        try:
            whole = _together(lambda: prepare(entry.given, uncut, False, function))
            entry.final = _together(lambda: prepare(sft.resumable(whole), args, entry.packing, None))
        except _Crashed as crashed:
            self.guard.explain_crash(entry.split, setting, crashed.error)
            if (formatter and formatter.watched) or not self.guard.report.ok:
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
        if all(current_ranks().gather(ahead)):
            self._prepare_head(entry, prepare, setting)
        stream, function, watch = entry.given, formatter and formatter.function, self.guard.watching.of(split)
        with self.guard.hook():
            if loaders.takes_filters(stream):
                stream, function = stream if entry.tapped else watch.tap_raw(stream), watch.tap_formatter(setting)
        entry.final = self._explained(entry, setting, lambda: prepare(stream, args, entry.packing, function))
        if entry.final is stream:  # TRL passes it on as it is, and the user may count on that.
            entry.final = entry.given
            watch.leave_raw_rows()
        with self.guard.hook():
            row_for_row, shuffled = repeatable and not entry.packing, getattr(args, "shuffle_dataset", False)
            entry.final = watch.tap_prepared(entry.final, row_for_row=row_for_row, shuffled=shuffled)

    def _prepare_head(self, entry: _Entry, prepare: Prepare, setting: RawSetting) -> None:
        head, args, formatter = entry.split.rows, setting.args, setting.formatter
        assert head is not None
        uncut, function = sft.without_cutting(args), formatter and formatter.function

        def tokenized() -> Any:
            first_rows = storage.stream_of(lambda: (copied(head.item(at)) for at in range(head.total)), entry.given)
            rows = list(prepare(first_rows, uncut, False, function))
            return datasets.Dataset.from_dict({c: [row[c] for row in rows] for c in TOKEN_COLUMNS if c in rows[0]})

        ahead = formatter.reach.run_ahead() if formatter else nullcontext()
        try:
            with ahead, without_trace(setting.tokenizer), storage.without_progress_bars():
                whole = _together(tokenized)
                entry.whole, entry.cut = whole, _together(lambda: prepare(whole, args, entry.packing, None))
        except _Crashed as crashed:
            self.guard.explain_crash(entry.split, setting, crashed.error)
            entry.split.wait_for_batches("TRL's preparation", "it fails on the first rows of the stream")

    def _explained(self, entry: _Entry, setting: RawSetting, step: Callable[[], Any]) -> Any:
        try:
            return _together(step)
        except _Crashed as crashed:
            crash = crashed
        self.guard.explain_crash(entry.split, setting, crash.error)
        raise crash.as_raised()

    def _admit(self, dataset: Any, name: str | None) -> _Entry:
        entry = _Entry(Split(name), dataset)
        with self.guard.timed():
            entry.split.given(dataset)
        self._entries.append(entry)
        return entry


def _formatted_in_its_own_way(*_: Any) -> NoReturn:
    """Unsloth gives the formatter batches."""
    raise Unavailable("this trainer calls formatting_func in its own way, so only its results are checked")


def _together(step: Callable[[], Any]) -> Any:
    """If the step fails on one rank, it fails on all, before the next step's barrier."""
    result = error = None
    try:
        result = step()
    except Exception as raised:
        error = raised
    if any(current_ranks().gather(error is not None)):
        if isinstance(error, GuardError) and current_ranks().size == 1:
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
    if isinstance(evaluation, Mapping):
        return list(evaluation.items())
    return [] if evaluation is None else [(None, evaluation)]
