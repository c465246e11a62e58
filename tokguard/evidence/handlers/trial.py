"""The faults of a handler on a `Dataset`: before `map`, in its result, and after it has failed."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from tokguard.evidence.handlers.calls import Call, DatasetRows, ExtraCalls, MapCalls
from tokguard.evidence.handlers.diagnosis import CALLS_PROBED, SAMPLE_ROWS, ColumnKinds, Diagnosis
from tokguard.evidence.handlers.fault import HandlerFault
from tokguard.upstream.mapping import failed_in_handler, failed_on_rows, failed_rows, failed_to_store, is_unchanged

# `map` raises on these by itself, so it has the last word: the trial's calls come out of order and out of the workers.
_LEFT_TO_MAP = ("raises", "empty-batch", "uneven-columns")


class Trial:
    def __init__(self, plan: MapCalls) -> None:
        self._plan, self._handler = plan, plan.handler
        self._may_call = self._keeps_count = False

    @cached_property
    def _extra(self) -> ExtraCalls:
        return ExtraCalls(self._handler)

    def before(self) -> Iterator[HandlerFault]:
        """Try the first rows of a few calls. What looks wrong is tried again on the whole batch."""
        # A GPU that this process has touched cannot be used in the workers that are forked from it.
        picks_gpu = self._plan.workers > 0 and (self._handler.with_rank or self._extra.names_a_device)
        self._may_call = self._extra.harmless and not picks_gpu
        if not self._may_call:
            return
        self._keeps_count = True
        for index, rows in enumerate(self._telling_calls()):
            call, fault = self._try(rows[:SAMPLE_ROWS])
            if fault and len(rows.positions) > SAMPLE_ROWS:
                call, fault = self._try(rows)
            if not fault and call.batched:
                self._keeps_count &= set(call.lengths.values()) == {len(call.rows.positions)}
                fault = None if index else Diagnosis(call, extra=self._extra).printed_column()
            if fault and fault.kind not in _LEFT_TO_MAP:
                yield fault
                return

    def after(self, result: Any) -> Iterator[HandlerFault]:
        """Look for what `map` let pass. The handler is called again only if rows or its work went missing."""
        shards = list(self._plan.shards())
        step, firsts = shards[0][1].step, list(islice(self._telling_calls(), 1))
        lost = sum(min(len(starts) * starts.step, len(rows.positions)) for rows, starts in shards) - len(result)
        if not firsts:
            return
        # A call that returns None loses its rows, and one that prints its batch keeps a single row.
        whole_batches = self._keeps_count and lost > 0 and (lost % step == 0 or lost % (step - 1) == 0)
        if is_unchanged(result, self._plan.dataset) or (whole_batches if self._handler.batched else lost):
            if self._extra.harmless:
                yield from self._replay(None)
            else:
                yield HandlerFault("returns-nothing", self._handler.function)
        elif self._may_call and self._keeps_count and lost > 0:
            yield from self._replay(None, calls=1)
        elif not self._may_call and len(result):
            size = len(firsts[0].positions) + (2 if lost < 0 else 0)
            output = result.with_format(None)[slice(size) if self._handler.batched else 0]
            if fault := Diagnosis(Call(self._handler, firsts[0], self._handler.batched, output=output), False).marked():
                yield fault

    def behind(self, error: Exception) -> Iterator[HandlerFault]:
        """Why `map` raised. Nothing, if the handler is not to blame."""
        if positions := failed_rows(error):
            rows = self._plan.rows(range(positions[0], positions[-1] + 1))
            call = Call(self._handler, rows, self._handler.batched, rows.given(self._handler.batched), error=error)
            yield from filter(None, [Diagnosis(call, extra=self._extra, failed=True).fault()])
        elif failed_on_rows(error):
            faults = list(self._replay(error))
            yield from faults
            if not any(fault.certain for fault in faults):
                if failed_in_handler(error):
                    yield HandlerFault("raises", self._handler.function, error=error)
                elif failed_to_store(error):
                    yield HandlerFault("unstorable", self._handler.function, error=error)

    def _telling_calls(self) -> Iterator[DatasetRows]:
        """The first two calls, one in the middle, and each worker's last, where None undoes all its work."""
        for number, (rows, starts) in enumerate(self._plan.shards()):
            chosen = [*starts[:2], *starts[len(starts) // 2 :][:1]] if number == 0 else []
            for start in dict.fromkeys([*chosen, *starts[-1:]]):
                yield rows[start : start + starts.step]

    def _try(self, rows: DatasetRows) -> tuple[Call, HandlerFault | None]:
        call = self._extra.call(rows, self._handler.batched)
        return call, Diagnosis(call, extra=self._extra).fault()

    def _replay(self, error: Exception | None, calls: int | None = None) -> list[HandlerFault]:
        """Make the calls of `map` again, from the state that it began with, up to the first error."""
        faults: list[HandlerFault] = []
        kinds = ColumnKinds() if error and failed_to_store(error) else None
        for rows, starts in islice(self._plan.shards(), calls):
            with self._extra.handler() as handler:
                for start in starts[:calls]:
                    call = handler.call(rows[start : start + starts.step], handler.batched)
                    early = start < CALLS_PROBED * starts.step
                    fault = Diagnosis(call, probing=early, extra=self._extra, failed=error is not None).fault()
                    if not fault and kinds and error:
                        fault = kinds.odd(call, error)
                    if fault:
                        faults.append(fault)
                        if fault.certain:
                            return faults
        return faults
