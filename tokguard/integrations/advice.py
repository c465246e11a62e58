"""A finding's words, put into the settings of a host."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tokguard.report import Finding

Rewordings = Mapping[str, Sequence[tuple[str, str]]]
"""For each rule, patterns and what replaces them."""


def reworded(finding: Finding, rewordings: Rewordings) -> Finding:
    message, advice = finding.message, finding.help
    for pattern, replacement in rewordings.get(finding.rule, ()):
        message, advice = (re.sub(pattern, replacement, text) for text in (message, advice))
    return replace(finding, message=message, help=advice)
