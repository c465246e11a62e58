"""The scan of raw rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tokguard.evidence import Unavailable
from tokguard.evidence.handler_state import Snapshot
from tokguard.evidence.hits import NO_ROWS, Hits, Marks, clipped
from tokguard.evidence.inspection import OPTION_COLUMNS, Fault, Inspector, Shape, texts
from tokguard.evidence.layout import TELLING_COLUMNS, Layout, find_layout, misnamed
from tokguard.evidence.rendering import render_faults
from tokguard.evidence.share import Part, Share
from tokguard.evidence.sieve import sift
from tokguard.evidence.table import Positions, Row, Rows, StoredRows, is_list
from tokguard.evidence.template import Template

RENDERED_SAMPLE = 16
Formatter = Callable[[Row], Any]


class RowScan:
    """What the rows hold as the user passed them. `run` must come first."""

    def __init__(
        self,
        rows: Rows,
        template: Template | None,
        *,
        text_field: str = "text",
        formatter: Formatter | None = None,
        layout: Layout | None = None,
    ) -> None:
        self.rows, self.template, self.text_field, self.formatter = rows, template, text_field, formatter
        self._layout = layout
        self._faults: Marks[Fault] = Marks()
        self._shapes: Marks[Hashable] = Marks()
        self._excerpts: dict[Fault, tuple[int, str]] = {}

    @cached_property
    def layout(self) -> Layout:
        if self._layout:
            return self._layout
        telling = [name for name in TELLING_COLUMNS if name in self.rows.columns]
        sample: Row = {}
        for position in self.rows.spread(64) if telling else ():
            row = self.rows.row(position, telling)
            sample = {name: value for name, value in row.items() if _is_usable(value)} | sample
            if len(sample) == len(telling):
                break
        layout = find_layout(
            self.rows.columns,
            sample,
            text_field=self.text_field,
            formatted=self.formatter is not None,
            template=self.template is None or self.template.exists,
        )
        if layout.flaw in ("missing", "keys") and self.rows.total:
            return misnamed(self.rows.row(self.rows.spread(1)[0], self._list_columns)) or layout
        return layout

    @property
    def _list_columns(self) -> list[str]:
        """Others are not decoded, since they may hold audio."""
        if not isinstance(self.rows, StoredRows):
            return self.rows.columns
        return [field.name for field in self.rows.dataset.data.schema if is_list(field.type)]

    @cached_property
    def inspector(self) -> Inspector:
        return Inspector(self.layout, self.template)

    @property
    def columns(self) -> list[str]:
        """The columns that become tokens."""
        options = [name for name in OPTION_COLUMNS if name in self.rows.columns]
        return [*self.layout.columns, *(options if self.layout.kind == "conversation" else ())]

    def on(self, rows: Rows) -> RowScan:
        """The finished scan of more rows of the same dataset."""
        scan = RowScan(rows, self.template, text_field=self.text_field, formatter=self.formatter, layout=self.layout)
        scan.inspector = self.inspector
        scan.run(Share())
        return scan

    def run(self, share: Share) -> None:
        parts = share.divide(self.rows.identity, lambda part: self._scan(part, share))
        self._faults, self._shapes = Marks(part[0] for part in parts), Marks(part[1] for part in parts)
        if self.template is not None:
            self._render_shapes()
        if self.layout.kind == "formatted":
            with Snapshot(self.formatter).kept():
                self._format_nulls()

    def render_every_row(self) -> None:
        """For when TRL has crashed although each shape rendered."""
        for shape in self._shapes.kinds():
            self._render_each(self._shapes[shape])

    def having(self, *kinds: str) -> Iterator[tuple[Fault, Hits]]:
        if self.layout.kind == "images":
            raise Unavailable("the rows hold images")
        if self.layout.kind == "unusable" and self.rows.total:
            raise Unavailable("the dataset has no usable column")
        for fault in self._faults.kinds():
            if fault.kind in kinds:
                positions = np.unique(self._faults[fault])
                first, shown = self._excerpts.get(fault) or (positions[0], self._show(positions[0], fault))
                yield fault, Hits(positions, self.rows.total, ((f"row {first}", shown),))

    def mentions(self, text: str) -> bool:
        """Whether a few rows hold `text`, as pre-rendered ones hold the template's markers."""
        if self.layout.kind == "unusable":
            return False
        if self.layout.kind != "formatted":
            return any(text in said for said in self.content(np.array(self.rows.spread(4), dtype=np.int64)).values())
        with Snapshot(self.formatter).kept():
            return any(text in self._format(self.rows.row(at, self.rows.columns)) for at in self.rows.spread(4))

    def content(self, positions: Positions) -> dict[int, str]:
        """What these rows say."""
        return {position: repr(row) for position, row in self.rows.each(self._read_columns, positions)}

    def gists(self, positions: Positions) -> dict[int, str]:
        """Equal for rows that are duplicates, apart from what tokenizers and templates drop by design."""
        return {position: self.inspector.gist(row) for position, row in self.rows.each(self._read_columns, positions)}

    @property
    def renamed_text(self) -> str | None:
        """The column of plain text, if `dataset_text_field` gave it another name."""
        return self.text_field if self.layout.columns == (self.text_field,) != ("text",) else None

    @property
    def ending_in_a_question(self) -> Positions:
        shapes = (shape for shape in self._shapes.kinds() if isinstance(shape, Shape) and not shape.ends_in_answer)
        return np.concatenate([NO_ROWS, *(self._shapes[shape] for shape in shapes)])

    @property
    def _read_columns(self) -> list[str]:
        return self._formatter_columns if self.layout.kind == "formatted" else self.columns

    def _scan(self, part: Part, share: Share) -> tuple[Marks[Fault], Marks[Hashable]]:
        faults: Marks[Fault] = Marks()
        shapes: Marks[Hashable] = Marks()

        def record(verdict: tuple[set[Fault], Hashable], where: Positions | int) -> None:
            for fault in verdict[0]:
                faults.add(fault, where)
            if verdict[1] is not None:
                shapes.add(verdict[1], where)

        if not self.rows.total or not self.layout.columns:
            return faults, shapes
        inspect = self.inspector.inspect
        if not isinstance(self.rows, StoredRows):
            for position, row in self.rows.each(self.columns):
                record(inspect(row), position)
            return faults, shapes
        verdicts: dict[int, tuple[set[Fault], Hashable]] = {}
        for batch, positions in share.track(self.rows.batches(self.columns, part=part), self.rows.total // part[1]):
            suspect, hashes = sift(batch, self.inspector)
            if suspect.any():
                rows = self.rows.decode(batch if suspect.all() else batch.take(np.flatnonzero(suspect)))
                for position, row in zip(positions[suspect].tolist(), rows, strict=True):
                    record(inspect(row), position)
            for value in () if hashes is None else np.unique(hashes[~suspect]):
                alike = np.flatnonzero((hashes == value) & ~suspect)
                if value not in verdicts:
                    verdicts[value] = inspect(self.rows.decode(batch.slice(alike[0], 1))[0])
                record(verdicts[value], positions[alike])
        return faults, shapes

    def _render_shapes(self) -> None:
        """Render a few rows of each shape. Where those disagree, the text matters too, so render them all."""
        for shape in self._shapes.kinds():
            members = self._shapes[shape]
            count = min(len(members), 2 + RENDERED_SAMPLE * len(members) // self.rows.total)
            chosen = members[np.linspace(0, len(members) - 1, count).astype(int)]
            outcomes = [self._render(int(at), self.rows.row(at, self.columns)) for at in chosen]
            if any(outcome != outcomes[0] for outcome in outcomes):
                self._render_each(members)
                continue
            for fault in outcomes[0]:
                self._faults.add(fault, members)

    def _render_each(self, positions: Positions) -> None:
        for position, row in self.rows.each(self.columns, positions):
            for fault in self._render(position, row):
                self._faults.add(fault, position)

    def _render(self, position: int, row: Row) -> set[Fault]:
        assert self.template is not None
        faults = render_faults(self.template, self.inspector.messages(row), row)
        for fault, excerpt in faults.items():
            self._excerpts[fault] = min(self._excerpts.get(fault, (position, excerpt)), (position, excerpt))
        return set(faults)

    def _format_nulls(self) -> None:
        """An f-string turns a null into the word None without complaint."""
        for column in self._formatter_columns:
            if isinstance(self.rows, StoredRows):
                if not self.rows.dataset.data.column(column).null_count:
                    continue
                batches = self.rows.batches([column])
                nulls = np.concatenate([at[np.array(batch.column(0).is_null())] for batch, at in batches])
            else:
                nulls = np.array([at for at, row in self.rows.each([column]) if row[column] is None], dtype=np.int64)
            if self._printing_none(column, nulls[:: len(nulls) // RENDERED_SAMPLE + 1]).size:
                fault = Fault("bad", f"`{column}` is null, and is formatted as the word None")
                self._faults.add(fault, self._printing_none(column, nulls))

    def _printing_none(self, column: str, positions: Positions) -> Positions:
        found = []
        for position, row in self.rows.each(self.rows.columns, positions):
            without = self._format(row | {column: ""})
            if without and self._format(row).count("None") > without.count("None"):
                found.append(position)
        return np.array(found, dtype=np.int64)

    def _format(self, row: Row) -> str:
        assert self.formatter is not None
        try:
            text = self.formatter(row)
        except Exception:  # The handler rules report it.
            return ""
        return text if isinstance(text, str) else ""

    @cached_property
    def _formatter_columns(self) -> list[str]:
        """The columns that the formatter reads, or all of them if that cannot be told."""
        read: set[str] = set()

        class Watched(dict[str, Any]):
            def __getitem__(self, key: str) -> Any:
                read.add(key)
                return super().__getitem__(key)

            def get(self, key: str, default: Any = None) -> Any:
                read.add(key)
                return super().get(key, default)

        with Snapshot(self.formatter).kept():
            for position in self.rows.spread(4):
                self._format(Watched(self.rows.row(position, self.rows.columns)))
        return [name for name in self.rows.columns if name in read] or self.rows.columns

    def _show(self, position: int, fault: Fault) -> str:
        row = self.rows.row(position, self.columns or self._formatter_columns)
        if fault.kind in ("marker", "special"):
            said = (text for message in self.inspector.messages(row) for text in texts(message.get("content")))
            text = next(text for text in said if fault.what in text)
            return clipped(text[max(text.index(fault.what) - 40, 0) :])
        whole = clipped(row, 160)
        if whole.endswith("...") and self.layout.kind == "conversation":
            return self.inspector.message_with(fault, row) or whole
        return whole


def _is_usable(value: Any) -> bool:
    return (value[0] if isinstance(value, list) and value else value) not in (None, [])
