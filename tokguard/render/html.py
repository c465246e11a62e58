"""A report as one page that needs no script and no network."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import resources

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from tokguard.evidence.sequences.lengths import Lengths
from tokguard.evidence.sequences.scan import SequenceScan
from tokguard.render import preview
from tokguard.report import Report, problems, skipped_by_reason, verdict
from tokguard.text import percent, printable

_ROWS_SHOWN = 8


def page(
    model: str,
    report: Report,
    sequences: SequenceScan | None = None,
    faulty: Sequence[int] = (),
    named: Callable[[int], str] | None = None,
) -> str:
    """`faulty` are positions among `sequences`, to be shown first."""
    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, finalize=_as_text)
    jinja.filters.update(number="{:,}".format, share_of=percent)
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    rows = preview.preview_rows(sequences, _rows_to_show(faulty, sequences), named) if sequences else None
    return jinja.from_string(source).render(
        model=model,
        report=report,
        verdict=verdict(report),
        level=next((finding.severity for finding in problems(report)), "sound"),
        skipped=skipped_by_reason(report),
        lengths=Lengths(sequences) if sequences and sequences.longest else None,
        splits_rows=bool(sequences and sequences.preparation.packed and not sequences.preparation.cut.limit),
        rows=Markup(rows.html()) if rows and rows.rows else None,
        preview_style=Markup(preview.STYLE),
    )


def _rows_to_show(faulty: Sequence[int], sequences: SequenceScan) -> list[int]:
    faulty = [] if sequences.preparation.packed else faulty
    return list(dict.fromkeys([*faulty, *sequences.telling[:4]]))[:_ROWS_SHOWN]


def _as_text(value: object) -> object:
    return printable(value) if type(value) is str else value
