"""The trainer's findings, for someone who has only asked for a check."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tokguard.host import Host
from tokguard.preflight.selection import Splits
from tokguard.report import Finding, Severity
from tokguard.rules.fixes import Fix

_GUARDED_RUN = "train with tokguard.GuardedSFTTrainer, which repairs this"


def host_of(splits: Splits, words: Mapping[Fix, str], *, describes_model: bool) -> Host:
    return Host(
        words,
        locate=lambda finding: splits[finding.where].renumbered(finding) if finding.where in splits else finding,
        renumber=lambda where, position: int(splits[where].numbers[position]),
        console=None,
        on_request=True,
        no_weights="it needs the weights, which only a guarded run loads",
        describes_model=describes_model,
    )


def unrepaired(finding: Finding) -> Finding:
    """Only the copy in memory was repaired, and a run without the guard would keep the fault."""
    if not finding.fixed:
        return finding
    advice = _GUARDED_RUN + ("; or run `tokguard fix` on the folder" if finding.rule == "token-flags" else "")
    return replace(finding, fixed=False, severity=Severity.WARNING, help=advice, _blame="nobody")
