"""The trainer's findings, for someone at the command line."""

from __future__ import annotations

from dataclasses import replace

from tokguard.integrations.preflight.rows import PlannedRows
from tokguard.report import Finding, Severity

_ADVICE = {
    "name the column of text with": (
        "name the columns with --text-column, --messages-column, or --prompt-column and --completion-column; "
        "or build the text with --formatter MODULE:FUNCTION"
    ),
    "name the answers with": "name the column of answers with --completion-column, or another with --text-column",
    'remove it with dataset.remove_columns("prompt")': "remove `prompt`; --messages-column messages does that here",
    "rename it: dataset.rename_column(": "rename it to `messages`; --messages-column NAME does that here",
    "set tokenizer.chat_template": (
        "pass --chat-template (TRL's chat_template_path), or start from the model's instruct version"
    ),
}
"""By how the trainer's advice starts."""
_GUARDED_RUN = "train with tokguard.GuardedSFTTrainer, which repairs this"


def retold(finding: Finding, rows: PlannedRows) -> Finding:
    if finding.fixed:
        # Only the copy in memory was repaired, and a run without the guard would keep the fault.
        advice = _GUARDED_RUN + ("; or run `tokguard fix` on the folder" if finding.rule == "token-flags" else "")
        return replace(finding, fixed=False, severity=Severity.WARNING, help=advice)
    advice = next((own for start, own in _ADVICE.items() if finding.help.startswith(start)), finding.help)
    first = rows.locate(finding.rows[0]) if finding.rows else None
    place = [("first at", first)] if first and first != f"{rows.sources[0]} row {finding.rows[0]}" else []
    return replace(finding, help=advice, details=(*place, *finding.details))
