"""Mend, then drop what the preflight finds in the rows, until it finds nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tokguard.cleaning.dialects import are_alpacas
from tokguard.cleaning.mending import Mended, mend
from tokguard.guard.judge import Judge
from tokguard.preflight.plan import CannotRun, Plan
from tokguard.preflight.rows import PlannedRows
from tokguard.preflight.run import Preflight, Rehearsal
from tokguard.preflight.selection import Selection, added_up, rows_of
from tokguard.report import Finding, GuardError, Report, Severity, merged, problems, with_rows
from tokguard.upstream.replay import Replay

_MOST_ROUNDS = 8
_OF_THE_SET_UP = "dropping rows would not cure this; correct it, or ignore its rule if it is meant"


@dataclass(frozen=True)
class Cleaned:
    rehearsal: Rehearsal
    """Of the rows that are kept. Its report also says what was mended and dropped."""
    dropped: list[Finding]


def clean(preflight: Preflight) -> Cleaned:
    """Raises a `GuardError` where dropping rows is no cure."""
    given = preflight.splits[None]
    _require_known_encoding(given.rows)
    try:
        return _clean(given, preflight)
    except GuardError as refusal:
        if preflight.choice.task != "sft" or not _is_alpacas_own_text(refusal.report, given, preflight.plan):
            raise
    given.rows.set_aside(["text"])
    return _clean(Selection.of(given.rows), preflight)


def _is_alpacas_own_text(report: Report, given: Selection, plan: Plan) -> bool:
    """Many Alpaca files also hold each row rendered in Alpaca's format, which TRL prefers and no chat model is sent."""
    columns = given.dataset.column_names
    mismatched = any(finding.rule == "prompt-mismatch" and not finding.where for finding in problems(report))
    return mismatched and "text" in columns and are_alpacas(columns) and not plan.formatter and not plan.columns


def _clean(given: Selection, preflight: Preflight) -> Cleaned:
    mended = mend(given.dataset, preflight)
    kept, dropped, replay = replace(given, dataset=mended.dataset), list[Finding](), Replay()
    for _ in range(_MOST_ROUNDS):
        rehearsal = preflight.rehearse({None: kept}, replay)
        of_rows = [finding for finding in rehearsal.report.findings if _is_of_rows(finding)]
        dropped = added_up([*dropped, *of_rows])
        _refuse_the_set_up(rehearsal.report, dropped, len(given.numbers))
        if not of_rows:
            break
        kept = kept.without(rows_of(of_rows))
    else:
        raise _refusal(rehearsal.report, of_rows, "each check finds more of these rows, so the cause is not in them")
    if len(preflight.splits) > 1:
        rehearsal = preflight.rehearse({**preflight.splits, None: kept}, replay)
    last = replace(rehearsal.report, checked=["the rows that are kept"]) if dropped else rehearsal.report
    report = merged([_account(mended, dropped, kept, preflight), last, _on_folders(preflight)])
    return Cleaned(replace(rehearsal, report=report), dropped)


def _require_known_encoding(rows: PlannedRows) -> None:
    for source in rows.read_from:
        if source.assumed:
            cause = f"it is not UTF-8, and a wrong guess would garble its text; it may be {source.encoding}"
            raise CannotRun(f"{source.name}: {cause}. Name it with --encoding, or in Python with encoding=")


def _is_of_rows(finding: Finding) -> bool:
    return bool(finding.rows) and finding._blame in ("rows", "either")


def _refuse_the_set_up(report: Report, dropped: list[Finding], total: int) -> None:
    going = rows_of(dropped)
    others = [found for found in problems(report) if not _is_of_rows(found) and found._blame != "nobody"]
    if others := [found for found in others if not found.rows or not np.isin(found.all_rows, going).all()]:
        raise _refusal(report, others, _OF_THE_SET_UP)
    certain = rows_of(finding for finding in dropped if finding._blame == "rows")
    doubtful = [finding for finding in dropped if finding._blame == "either"]
    in_doubt = np.setdiff1d(rows_of(doubtful), certain)
    on_samples = [finding for finding in doubtful if finding.total != total]
    if 2 * len(in_doubt) > total - len(certain) or any(2 * len(f.all_rows) > (f.total or total) for f in on_samples):
        raise _refusal(report, doubtful, f"most rows would be dropped, so the fault is the set-up's; {_OF_THE_SET_UP}")
    if len(certain) == total:
        raise _refusal(report, dropped, "no row would be left")
    if not report.complete and not any(map(_is_of_rows, report.findings)):
        raise _refusal(report, [], "the rows could not be checked")


def _refusal(report: Report, causes: list[Finding], advice: str) -> GuardError:
    """What keeps rows from being cleaned is an error here."""
    errors = [replace(finding, severity=Severity.ERROR) for finding in causes]
    return GuardError(merged([replace(report, findings=added_up([*errors, *report.findings]))]), advice)


def _why_dropped(finding: Finding) -> str:
    return f"dropped, since {finding.message.removeprefix('rows are dropped, since ')}"


def _account(mended: Mended, dropped: list[Finding], kept: Selection, preflight: Preflight) -> Report:
    total, changes = len(kept.rows.dataset), list(_mends(mended, kept))
    drops = [
        replace(finding, severity=Severity.WARNING, fixed=True, message=_why_dropped(finding)) for finding in dropped
    ]
    counts = f"{len(rows_of(changes)):,} mended, {total - len(kept.numbers):,} dropped"
    lines = [f"{len(kept.numbers):,} of {total:,} rows are kept: {counts}"]
    lines += [f"the column `{old}` is now `{new}`" for old, new in kept.rows.renamed.items()]
    lines += ["the evaluation rows were checked as they are, and not cleaned"] if len(preflight.splits) > 1 else []
    return Report([*changes, *drops], summary=lines)


def _mends(mended: Mended, kept: Selection) -> Iterator[Finding]:
    for mend_made, numbers in mended.rows.items():
        if len(rows := np.intersect1d(numbers, kept.numbers)):
            finding = Finding(mend_made.rule, Severity.WARNING, f"mended: {mend_made.what}", "", fixed=True)
            yield replace(with_rows(finding, rows), count=len(rows), total=len(kept.rows.dataset))


def _on_folders(preflight: Preflight) -> Report:
    """Files that a folder holds and that were not read. The faults of those that were end with the cleaning."""
    folders = (file for file in preflight.splits[None].rows.files if file.format == "folder")
    return merged(Judge(preflight.config)(file, where=file.name) for file in folders)
