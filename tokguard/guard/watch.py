"""One dataset, judged from what the taps see of it while the host reads it."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tokguard.evidence import Unavailable, stages
from tokguard.evidence.rows.scan import RowScan, scan_rows
from tokguard.evidence.rows.table import HeldRows, Row, end_to_end
from tokguard.evidence.sequences.collation import Collator, SeenBatch
from tokguard.evidence.sequences.preparation import Preparation
from tokguard.evidence.sequences.scan import SequenceScan
from tokguard.guard.judge import Judge, our_failure, rules_on, shielded, skip
from tokguard.guard.lots import BatchLot, RawLot, Reader, first_of
from tokguard.guard.prepared_rows import LossSetting
from tokguard.guard.ranks import current_ranks
from tokguard.guard.raw_rows import RawSetting, judge_raw
from tokguard.guard.splits import ENOUGH_ROWS, Split
from tokguard.guard.tally import Tally
from tokguard.guard.taps import Broken, Collating, CollatorTap, Dropped, Formatted, FormatterTap, RawRow, Taps, untapped
from tokguard.isolation.mailbox import Mailbox
from tokguard.report import Report, merged
from tokguard.tasks.task import Task
from tokguard.upstream import families, loaders, sft, storage

LOT = 1000


class Watch:
    def __init__(self, judge: Judge, where: str | None, on_failure: Callable[[Exception], None]) -> None:
        self._taps, self._judge, self._where = Taps(judge, where, on_failure), judge, where
        self._raw_setting: RawSetting | None = None
        """Set where a tap sees the raw rows."""
        self._loss_setting: LossSetting | None = None
        self._split = Split(where)
        self._mailbox: Mailbox | None = None
        self._failures: list[Report] = []
        self._again: bool = False
        self._begin()

    @property
    def attached(self) -> bool:
        return self._mailbox is not None

    def tap_raw(self, stream: Any, *, one_shot: bool = False) -> Any:
        return self._taps.on_raw(stream, one_shot=one_shot)

    def tap_formatter(self, setting: RawSetting) -> Any:
        """The formatter to prepare the tapped stream with, if there is one. From now on its raw rows are judged."""
        self._raw_setting, formatter = setting, setting.formatter
        return FormatterTap(formatter.function, self._taps, records=formatter.watched) if formatter else None

    def tap_prepared(self, stream: Any, *, row_for_row: bool, shuffled: bool) -> Any:
        if self._raw_setting is None or not loaders.takes_filters(stream):
            return stream
        return self._taps.on_prepared(stream, row_for_row=row_for_row, shuffled=shuffled)

    def leave_raw_rows(self) -> None:
        self._raw_setting = None

    def hold_against(self, setting: LossSetting | None) -> None:
        self._loss_setting = setting

    def attach(self, split: Split, loader: Any, args: Any, task: Task) -> None:
        """Start to record. `loader` is the DataLoader itself."""
        self.detach()
        self._begin()
        dataset, shares = loaders.dataset_of(loader)
        self._split, self._args, self._task = split, args, task
        self._collator = Collator(untapped(loader.collate_fn), watched_because=split.collator_state)
        self._stream, self._one_of_several = storage.is_stream(dataset), shares or current_ranks().size > 1
        as_given = not sft.is_sft(args) or sft.skips_preparation(args)
        as_given = as_given and families.family_of(type(args)) in (None, "sft")
        self._counts_rows = self._stream and self._raw_setting is None and as_given and not shares
        known = split.preparation
        self._places = known.collation.places if known and not known.packed else None
        self._numbered = self._stream or known is None or (known.numbered and not known.packed)
        self._mailbox = self._taps.mailbox = Mailbox(from_workers=loader.num_workers > 0)
        numbered = self._numbered and self._places is None and not loader.num_workers
        loader.collate_fn = CollatorTap(self._collator, self._taps, numbered=numbered)

    def detach(self) -> None:
        if self._mailbox:
            self._mailbox.close()
        self._mailbox = self._taps.mailbox = None

    def collect(self) -> None:
        """Take in what the taps have seen."""
        for number, event in self._mailbox.collect() if self._mailbox else ():
            reader = self._readers[number]
            if isinstance(event, RawRow):
                if self._raw_setting:
                    reader.raw.rows[event.position] = event.row
            elif isinstance(event, Formatted):
                reader.raw.texts[event.position] = {"text": event.text}
            elif isinstance(event, Dropped):
                reader.prepared.dropped += event.positions
            elif isinstance(event, Collating):
                self._hold(reader, event)
            elif isinstance(event, Broken):
                self._trouble = replace(skip(our_failure(event.error), RowScan, SequenceScan), complete=False)
            else:
                self._failures.append(event)

    def show_first_batches(self, split: Split) -> Report:
        """Give the split what has been seen so far, and judge the raw rows of that."""
        self.collect()
        self._split, report = split, Report()
        first = min((number for number, reader in self._readers.items() if reader.prepared), default=None)
        if first is None:
            return report
        reader = self._readers[first]
        if known := split.preparation and split.preparation.having_seen(reader.prepared.batches):
            split.preparation = known
            return report
        if split.rows is None and self._raw_setting and reader.raw:
            setting = self._raw_setting_for(reader.raw)
            report = judge_raw(split, first_of(reader.raw.rows), setting, enough=ENOUGH_ROWS)
        # A scan of other rows must not be asked about these.
        split.raw = split.raw if split.rows is None else None
        split.preparation, split.few = self._preparation(reader.prepared, first_of(reader.prepared.rows)), True
        # TRL may have read more rows than it has passed on.
        return replace(report, checked=[split.preparation.rows.coverage()] if split.raw else [])

    def judge_lots(self, *, at_end: bool = False) -> Report | None:
        """The findings so far, if another lot was full. A share is first told when there are enough rows for one."""
        judged = False
        for number, reader in self._readers.items():
            if reader.raw and (at_end or len(reader.raw) >= self._size(self._raw)):
                lot, reader.raw, judged = reader.raw, RawLot(), True
                self._raw.add(self._judge_raw(lot).findings, len(lot), place=self._place(number), again=self._again)
                reader.prepared.at_fault += lot.at_fault
            if reader.prepared and (at_end or len(reader.prepared) >= self._size(self._prepared)):
                rows, reader.prepared, judged = reader.prepared, BatchLot(), True
                found = self._judge_prepared(rows).findings
                self._prepared.add(found, len(rows), place=self._place(number), again=self._again)
        return self.so_far() if judged else None

    def end_pass(self) -> Report | None:
        """The rows of later passes are judged too, since they may be new ones, but are not counted again."""
        self.collect()
        report = self.judge_lots(at_end=True)
        self._again = self._again or self._prepared.rows > 0
        for reader in self._readers.values():
            reader.collated = 0
        if self._mailbox:
            self._mailbox.tidy()
        return report

    def coverage(self) -> list[str]:
        seen, split = max(self._raw.rows, self._prepared.rows), self._split
        early = split.sequences.rows.total if split.sequences and not split.sequences.collation.watched else 0
        name = self._where or ("the stream" if self._stream else "the training set")
        return [f"{seen:,} rows of {name} as they passed"] if seen > early else []

    def failures(self) -> Report:
        """Those of the user's code that a tap has named since the last call."""
        self.collect()
        found, self._failures = merged(self._failures), []
        return found

    def errors_in_last_rows(self) -> Report:
        """Of a stream, in each process that reads it."""
        lots = [reader.raw for reader in self._readers.values() if reader.raw]
        if self._raw_setting is None:
            return Report()
        if self._taps.last and not lots:
            lots = [RawLot({self._taps.last.position: self._taps.last.row})]
        parts = [self._judge_raw(RawLot(dict([max(lot.rows.items())]))) for lot in lots]
        errors = [finding for part in parts for finding in part.findings if finding.rule in ("bad-row", "bad-columns")]
        return Report([replace(finding, count=None, total=None) for finding in errors])

    def judge_waiting_rows(self) -> Report:
        """What is wrong with the prepared rows that no lot has been made of yet."""
        return merged(self._judge_prepared(reader.prepared) for reader in self._readers.values() if reader.prepared)

    def _begin(self) -> None:
        self._readers: dict[int, Reader] = defaultdict(Reader)
        self._raw, self._prepared = Tally(), Tally()
        self._again = False
        self._trouble, self._pieces = Report(), False
        self.saw_id_out_of_range = False

    def _hold(self, reader: Reader, event: Collating) -> None:
        lot, positions = reader.prepared, event.positions
        if positions and self._places is not None and max(positions) < len(self._places):
            positions = self._places[positions].tolist()
        lot.numbered &= self._numbered and (positions is not None or self._counts_rows)
        rows = dict(
            zip(positions or range(reader.collated, reader.collated + len(event.rows)), event.rows, strict=True)
        )
        reader.collated += len(event.rows)
        lot.rows |= rows
        self.saw_id_out_of_range |= self._hold_an_id_out_of_range(event.rows)
        if event.batch is not None:
            lot.batches.append(SeenBatch(rows, event.batch))

    def _hold_an_id_out_of_range(self, rows: list[Row]) -> bool:
        with suppress(Unavailable, TypeError, struct.error):  # The other rules name rows that are not lists of ids.
            if self._loss_setting and len(ids := end_to_end(row.get("input_ids") or () for row in rows)):
                return bool(ids.max() >= self._loss_setting.embedding.size or ids.min() < 0)
        return False

    def _size(self, tally: Tally) -> int:
        return LOT if tally.rows else ENOUGH_ROWS

    def _place(self, worker: int) -> str | None:
        if self._taps.shuffled:
            return "the order in which the shuffled stream was read"
        shares = [f"dataloader worker {worker}"] if len(self._readers) > 1 else []
        shares += [f"rank {current_ranks().rank}"] if self._one_of_several else []
        return f"the share of {' of '.join(shares)}" if shares and self._stream else None

    def _raw_setting_for(self, lot: RawLot) -> RawSetting:
        assert self._raw_setting is not None
        formatter = self._raw_setting.formatter
        return replace(self._raw_setting, formatter=formatter and replace(formatter, outputs=HeldRows(lot.texts)))

    def _judge_raw(self, lot: RawLot) -> Report:
        report, setting, known = Report(), self._raw_setting_for(lot), self._split.raw
        with shielded(self._trouble, *rules_on(RowScan)):
            if known is None:
                return judge_raw(Split(self._where), HeldRows(lot.rows), setting)
            scan = scan_rows(HeldRows(lot.rows), known.inspector, setting.formatter)
            report, lot.at_fault = self._judge(scan, where=self._where), scan.at_fault.tolist()
        return report

    def _preparation(self, lot: BatchLot, rows: HeldRows) -> Preparation:
        assert self._task.preparation is not None
        start, host = self._task.preparation(rows, self._args, self._collator, self._where is None), self._judge.host
        follows = self._taps.in_order and lot.numbered
        dropped, at_fault = (np.array(at if follows else [], dtype=np.int64) for at in (lot.dropped, lot.at_fault))
        collation = replace(start.collation, seen=lot.batches)
        numbered = lot.numbered and (start.numbered or not start.packed)
        found = replace(start, collation=collation, numbered=numbered, pieces=start.pieces or self._pieces)
        found = replace(found, dropped=dropped, at_fault=at_fault, sees_dropped=follows)
        return host.prepared(found) if host.prepared else found

    def _judge_prepared(self, lot: BatchLot) -> Report:
        report, setting = Report(), self._loss_setting
        with shielded(self._trouble if setting else Report(), *rules_on(SequenceScan)):
            if setting:
                scan = setting.scan(replace(self._preparation(lot, first_of(lot.rows)), is_a_lot=len(lot) >= LOT))
                evidence = stages.at_the_loss(scan, setting.embedding) if scan.total else []
                report = self._judge(*evidence, where=self._where)
                self._trouble.complete &= report.complete
                # The last lot may be too small to show it.
                self._pieces |= scan.total >= ENOUGH_ROWS and scan.in_pieces
        return report

    def so_far(self) -> Report:
        findings = [*self._raw.findings(self._judge.config), *self._prepared.findings(self._judge.config)]
        return merged([Report(findings), self._trouble if not self._trouble.complete else Report()])
