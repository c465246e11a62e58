"""The scan of raw rows."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tokguard.evidence import Unavailable
from tokguard.evidence.formatter import Formatting
from tokguard.evidence.hits import NO_ROWS, Hits, Marks, clipped, is_plain_name
from tokguard.evidence.inspection import OPTION_COLUMNS, Fault, Inspector, Shape, texts
from tokguard.evidence.layout import TELLING_COLUMNS, Layout, find_layout, misnamed
from tokguard.evidence.rendering import render_faults
from tokguard.evidence.share import Part, Share
from tokguard.evidence.sieve import sift
from tokguard.evidence.table import Positions, Row, Rows, StoredRows, is_list
from tokguard.evidence.template import Template

RENDERED_SAMPLE = 16


class RowScan:
    """What the rows hold as the user passed them. `run` must come first."""

    def __init__(
        self,
        rows: Rows,
        template: Template | None,
        *,
        text_field: str = "text",
        formatter: Formatting | None = None,
        layout: Layout | None = None,
    ) -> None:
        self.rows, self.template, self.text_field, self.formatter = rows, template, text_field, formatter
        self._layout, self.stored = layout, isinstance(rows, StoredRows)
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

    def on(self, rows: Rows, formatter: Formatting | None) -> RowScan:
        """The finished scan of more rows of the same dataset."""
        scan = RowScan(rows, self.template, text_field=self.text_field, formatter=formatter, layout=self.layout)
        scan.inspector = self.inspector
        scan.run(Share())
        return scan

    def run(self, share: Share) -> None:
        parts = share.divide(self.rows.identity, lambda part: self._scan(part, share))
        self._faults, self._shapes = Marks(part[0] for part in parts), Marks(part[1] for part in parts)
        if self.template is not None:
            self._render_shapes()
        if self.formatter and self.layout.kind == "formatted":
            with self.formatter.reach.run_ahead():
                self._format_nulls(self.formatter)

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
        few, formatter = np.array(self.rows.spread(4), dtype=np.int64), self.formatter
        if self.layout.kind != "formatted" or formatter is None:
            return any(text in said for said in self.content(few).values())
        if formatter.watched:
            return any(text in said for said in formatter.seen(few).values())
        with formatter.reach.run_ahead():
            return any(text in formatter.text_of(row) for row in self._copies(few).values())

    def content(self, positions: Positions) -> dict[int, str]:
        """What these rows say."""
        return {position: repr(row) for position, row in self.rows.each(self._read_columns, positions)}

    def gists(self, positions: Positions) -> dict[int, str]:
        """Equal for rows that are duplicates, apart from what tokenizers and templates drop by design."""
        return {position: self.inspector.gist(row) for position, row in self.rows.each(self._read_columns, positions)}

    @property
    def header_may_be_a_row(self) -> bool:
        """A CSV file without a header gives its first row as the names of the columns."""
        info = self.rows.dataset.info if isinstance(self.rows, StoredRows) else None
        return getattr(info, "builder_name", None) == "csv" or not all(map(is_plain_name, self.rows.columns))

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
        faults = render_faults(self.template, self.inspector.messages(row), row, stored=self.stored)
        for fault, excerpt in faults.items():
            self._excerpts[fault] = min(self._excerpts.get(fault, (position, excerpt)), (position, excerpt))
        return set(faults)

    def _format_nulls(self, formatter: Formatting) -> None:
        """An f-string turns a null into the word None without complaint."""
        printing_none = self._seen_printing_none if formatter.watched else self._printing_none
        for column in self._formatter_columns:
            if isinstance(self.rows, StoredRows):
                if not self.rows.dataset.data.column(column).null_count:
                    continue
                batches = self.rows.batches([column])
                nulls = np.concatenate([at[np.array(batch.column(0).is_null())] for batch, at in batches])
            else:
                nulls = np.array([at for at, row in self.rows.each([column]) if row[column] is None], dtype=np.int64)
            if printing_none(formatter, column, nulls[:: len(nulls) // RENDERED_SAMPLE + 1]):
                name = f"`{column}`" if is_plain_name(column) else "a column"
                fault = Fault("bad", f"{name} is null, and is formatted as the word None")
                self._faults.add(fault, np.array(printing_none(formatter, column, nulls), dtype=np.int64))

    def _printing_none(self, formatter: Formatting, column: str, positions: Positions) -> list[int]:
        found = []
        for position, row in self.rows.each(self.rows.columns, positions):
            without, text = (formatter.text_of(copy.deepcopy(given)) for given in (row | {column: ""}, row))
            if without and text.count("None") > without.count("None"):
                found.append(position)
        return found

    def _seen_printing_none(self, formatter: Formatting, column: str, positions: Positions) -> list[int]:
        """The word is in the text more often than the row, the code and the formatter's other texts explain."""
        if any("None" in constant for constant in formatter.constants):
            return []
        others = formatter.seen(np.array(self.rows.spread(RENDERED_SAMPLE), dtype=np.int64))
        usual = min((text.count("None") for text in others.values()), default=0)
        texts, found = formatter.seen(positions), []
        for position, row in self.rows.each(self.rows.columns, positions):
            said = repr([value for value in row.values() if value is not None])
            if texts.get(position, "").count("None") > usual + said.count("None"):
                found.append(position)
        return found

    def _copies(self, positions: Positions) -> dict[int, Row]:
        """A formatter may write into its row."""
        return copy.deepcopy(dict(self.rows.each(self.rows.columns, positions)))

    @cached_property
    def _formatter_columns(self) -> list[str]:
        """The columns that the formatter reads, or all of them if that cannot be told."""
        read: set[str] = set()

        class Noting(dict[str, Any]):
            def __getitem__(self, key: str) -> Any:
                read.add(key)
                return super().__getitem__(key)

            def get(self, key: str, default: Any = None) -> Any:
                read.add(key)
                return super().get(key, default)

        if self.formatter and self.formatter.watched:
            read = self.formatter.constants
        elif self.formatter:
            with self.formatter.reach.run_ahead():
                for row in self._copies(np.array(self.rows.spread(4), dtype=np.int64)).values():
                    self.formatter.text_of(Noting(row))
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
