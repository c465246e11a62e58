"""The trainer's findings, for someone at the command line."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tokguard.host import Host
from tokguard.preflight.rows import PlannedRows
from tokguard.report import Finding, Severity
from tokguard.rules import fixes

WORDS = {
    fixes.NAME_TEXT_COLUMN: (
        "name the columns with --text-column, --messages-column, or --prompt-column and --completion-column; "
        "or build the text with --formatter MODULE:FUNCTION"
    ),
    fixes.NAME_ANSWERS: "name the column of answers with --completion-column, or another with --text-column",
    fixes.REMOVE_PROMPT: "remove `prompt`; --messages-column messages does that here",
    fixes.RENAME_TO_MESSAGES: "rename it to `messages`; --messages-column NAME does that here",
    fixes.SET_TEMPLATE: "pass --chat-template (TRL's chat_template_path), or start from the model's instruct version",
}
_GUARDED_RUN = "train with tokguard.GuardedSFTTrainer, which repairs this"


def command_line(splits: Sequence[PlannedRows], *, describes_model: bool) -> Host:
    no_weights = "it needs the weights, which only a guarded run loads"
    return Host(WORDS, partial(_located, splits), console=None, no_weights=no_weights, describes_model=describes_model)


def unrepaired(finding: Finding) -> Finding:
    """Only the copy in memory was repaired, and a run without the guard would keep the fault."""
    if not finding.fixed:
        return finding
    advice = _GUARDED_RUN + ("; or run `tokguard fix` on the folder" if finding.rule == "token-flags" else "")
    return replace(finding, fixed=False, severity=Severity.WARNING, help=advice)


def _located(splits: Sequence[PlannedRows], finding: Finding) -> Finding:
    rows = splits[-1 if finding.where else 0]
    first = rows.locate(finding.rows[0]) if finding.rows else None
    if first is None or first == f"{rows.sources[0]} row {finding.rows[0]}":
        return finding
    return replace(finding, details=(("first at", first), *finding.details))
