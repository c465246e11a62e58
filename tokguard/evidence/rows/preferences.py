"""What is different about a raw row whose answer is preferred or rejected."""

from __future__ import annotations

from typing import Any

from tokguard.evidence.rows.columns import Columns
from tokguard.evidence.rows.fault import Fault
from tokguard.evidence.rows.table import Row

SHORTEST_PROMPT = 8
"""An answer may start with a shorter one by chance."""
_REPEATED = Fault("repeated", "answers hold their prompt again")


def as_a_preference(faults: set[Fault], row: Row, columns: Columns) -> set[Fault]:
    """The row's `faults` as an answer to learn from, with those that only a preference has."""
    labelled = columns.answers == "labelled"
    if labelled and row["label"] not in (True, False):
        return faults | {_of_a_label(row["label"])}
    rejected = not row["label"] if labelled else columns.answers == "rejected"
    if rejected:  # A wrong call is what such an answer is there for, and a blank one may be.
        faults = {_of_a_rejected_answer(fault) for fault in faults if fault.kind != "call"}
    readable = columns.has_prompt and not any(fault.kind == "bad" for fault in faults)
    if readable and _repeats(row["prompt"], row[columns.names[-1]], rejected=rejected):
        return faults | {_REPEATED}
    return faults


def _of_a_rejected_answer(fault: Fault) -> Fault:
    return Fault("empty", "a rejected answer is blank or absent", may_be_meant=True) if fault.kind == "empty" else fault


def _of_a_label(label: Any) -> Fault:
    if label is None:
        return Fault("bad", "`label` is null")
    fix = "store True for a good answer and False for a bad one"
    if isinstance(label, int | float):
        what = f"`label` is {'negative' if label < 0 else 'a number other than 0 and 1'}, which KTO takes for True"
        return Fault("bad", what, fix, of_the_set_up=True)
    return Fault("bad", "`label` is neither True nor False", fix, of_the_set_up=True)


def _repeats(prompt: Any, answer: Any, *, rejected: bool) -> bool:
    if isinstance(prompt, str):  # An echo is a sound thing to reject.
        asked, said = prompt.strip(), answer.strip()
        return not rejected and SHORTEST_PROMPT <= len(asked) < len(said) and said.startswith(asked)
    last = _said(prompt[-1])
    return answer[0]["role"] != "assistant" and last in map(_said, answer[:-1])


def _said(message: Row) -> tuple[str, Any]:
    content = message.get("content")
    return message["role"], content.strip() if isinstance(content, str) else content
