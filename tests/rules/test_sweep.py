"""TRL's templates. With TOKGUARD_SWEEP=all, every one of them, and with `-s` the figures are printed."""

import functools
import os
from collections import Counter

import pytest

from rules import sweep

SOME = ("deepseekv3", "gemma4", "glm4moe", "gptoss", "idefics3", "llama3_1", "mistral", "phi4_mini", "qwen3")
NAMES = list(sweep.SOURCES) if os.environ.get("TOKGUARD_SWEEP") == "all" else [*sweep.SOURCES.keys() & SOME]
# The templates that draw a warning on sound rows, by the start of their names, for each cause.
TRUE_WARNINGS = {
    "opens a think block": ("deepseek_r1_distill", "deepseekv3", "lfm2_2_5", "olmo3_think"),
    "with enable_thinking=": ("gemma4_v", "glm4_7", "glm5", "laguna", "nemotron_3", "qwen3_5_nothink"),
    # SmolLM2's tokenizer has one id for two newlines at the end of a prompt, and two before a word.
    "merges with the start of the answer": ("llama3", "qwen3_5", "qwen3_6", "qwen3_8", "qwen3_thinking"),
    "end in the header of another answer": ("llama3_1_v2",),
    "only with the next turn's": ("glm",),
}
pytestmark = [pytest.mark.slow, pytest.mark.current_stack, pytest.mark.parametrize("family", sweep.FAMILIES)]


@functools.cache
def outcomes(family):
    return {name: sweep.sweep(family, name) for name in sorted(NAMES)}


def is_true(cause, row):
    """By the ids of the row, and those that a server sends at generation time."""
    if "header of another answer" in cause:
        return row.ids[-3:] == row.served[-3:]
    if "next turn's" in cause:
        return row.ids[-1] not in row.tok.added_tokens_decoder
    return row.ids[: len(row.served)] != row.served


def test_a_warning_on_sound_rows_is_listed_and_true(family):
    warned = set()
    for name, outcome in outcomes(family).items():
        for kind, form, finding, rows in outcome.alarms:
            cause = dict(finding.details).get("cause", finding.message)
            listed = [names for words, names in TRUE_WARNINGS.items() if words in cause]
            assert any(map(name.startswith, listed)), (name, cause)
            assert all(is_true(cause, rows[at]) for at in finding.rows), (name, kind, form, cause)
            warned.add(name)
    print(f"\n{family}: {len(warned)} of {len(NAMES)} templates draw a true warning")
    assert "deepseekv3" in warned
    assert "qwen3" not in warned


def test_spoiled_rows_are_named(family):
    changes = [change for outcome in outcomes(family).values() for change in outcome.changes]
    made, missed = (Counter(what for what, named, *_ in changes if not (named and only)) for only in (False, True))
    print(f"\n{family}: made {made.total()} {dict(made)}\n  missed {missed.total()} {dict(missed)}")
    assert len(made) >= 5
    assert missed.total() <= 0.01 * made.total(), [change for change in changes if not change[1]]
