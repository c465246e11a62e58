"""Rules about pairs of answers, and answers with a label."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tokguard.evidence.rows.scan import RowScan
from tokguard.evidence.sequences.preferences import Preferences
from tokguard.rules import fixes
from tokguard.rules.declare import Problem, Scale, rule
from tokguard.rules.fixes import Help


@rule("pair-identical", Scale.SHARE_WARNING)
def pair_identical(pairs: Preferences) -> Iterator[Problem]:
    """Chosen and rejected reach the model as the same ids.

    Such a pair teaches nothing, and holds DPO's loss at 0.693. The sides are compared after the chat template and the
    collator's cut, so it also finds answers that differ only beyond `max_length`, or in what the template drops.
    """
    if not (rows := pairs.identical):
        return
    cut = pairs.differ_only_beyond_the_cut(rows)
    others = pairs.some_of(rows, np.setdiff1d(rows.positions, cut.positions))
    advice: Help
    if len(cut) >= len(others):
        length = max(side.needed_length for side in pairs.chosen.sides)
        cause, advice = "they differ only beyond max_length", fixes.RAISE_LIMIT.of(length=length)
        advice = fixes.or_remove(advice)
    elif len(pairs.stored_twice(others)) * 2 >= len(others):
        cause, advice = "the rows hold one answer twice", fixes.or_remove("give these rows two different answers")
    else:
        cause = "the chat template, the tokenizer or the collator drops what differs"
        advice = fixes.or_remove("put the difference into the content of the answers")
    yield Problem(
        "chosen and rejected are the same tokens",
        advice,
        rows,
        cause,
        blame="either",
        explains=("truncated", "rows-collapsed"),
    )


@rule("preference-conflict", Scale.WARNING)
def preference_conflict(preferences: Preferences) -> Iterator[Problem]:
    """A pair comes again with its sides swapped, or a KTO row with the other label.

    The two rows cancel each other. Both are named. An answer that wins one pair and loses to a third answer in another
    is a ranking, and no alarm. If the rows are votes that are meant to be averaged, ignore the rule.
    """
    if rows := preferences.conflicting:
        paired = preferences.chosen.second is not None
        yield Problem(
            "pairs come again with chosen and rejected swapped"
            if paired
            else "answers come again with the other label",
            rows=rows,
            help=fixes.or_remove("keep one verdict for each"),
            blame="either",
        )


@rule("prompt-repeated", Scale.SHARE_WARNING)
def prompt_repeated(scan: RowScan) -> Iterator[Problem]:
    """An answer holds its prompt again.

    Many datasets store the whole conversation in `chosen` and `rejected`, and the prompt once more beside them. TRL
    joins the two, so the model reads the question twice and is scored on writing it. A rejected string that echoes its
    prompt is no alarm.
    """
    for fault, rows in scan.having("repeated"):
        advice = "keep only the answer there"
        if scan.columns.answers != "labelled":
            advice += '; if all rows hold both, dataset.remove_columns("prompt") lets TRL find the prompt itself'
        yield Problem(fault.what, advice, rows, few_rows_prove=rows.are_all, blame="either")
