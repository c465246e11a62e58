"""The preflight on several cores, and cleaning's second round, against one plain preparation."""

import os

import pytest
from transformers import PreTrainedTokenizerBase
from trl import SFTConfig

from tokguard import check_data, clean_data
from tokguard.preflight import cores
from tokguard.upstream.replay import Replay

import kit

LONG = "word " * 80
SWAP = {
    0: {"messages": kit.dialogue("a", " ")},
    17: {"messages": kit.dialogue("a", LONG)},
    41: {"messages": kit.dialogue(LONG, "b")},
    58: {"messages": kit.dialogue("a", None)},
}


def outcome(report):
    return [(found.rule, found.message, list(found.all_rows)) for found in report.findings], report.summary


def settings(**options):
    return SFTConfig("run", use_cpu=True, bf16=False, max_length=64, **options)


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is one core")
def test_several_cores_give_the_findings_and_rows_of_one(model, monkeypatch):
    rows, forks = kit.dataset(kit.chat_row, 60, SWAP), []
    alone = check_data(model, rows, settings())
    monkeypatch.setattr(cores, "ROWS_FOR_A_CORE", 25)
    os.register_at_fork(after_in_parent=lambda: forks.append(1))
    assert outcome(check_data(model, rows, settings())) == outcome(alone)
    assert (len(alone.findings) > 2, bool(forks)) == (True, True)


@pytest.mark.parametrize("columns", ["messages", "prompt"])
def test_cleaning_tokenizes_once_and_ends_as_with_a_fresh_preparation(model, monkeypatch, columns):
    rows = kit.dataset(kit.chat_row, 60, SWAP)
    if columns == "prompt":
        rows = rows.map(
            lambda row: {"prompt": row["messages"][:1], "completion": row["messages"][1:]}, remove_columns="messages"
        )
    rendered, render = [], PreTrainedTokenizerBase.apply_chat_template

    def counting(self, messages, *args, **kwargs):
        rendered.append(kwargs.get("tokenize", True) and "33" in str(messages))
        return render(self, messages, *args, **kwargs)

    monkeypatch.setattr(PreTrainedTokenizerBase, "apply_chat_template", counting)
    kept, report = clean_data(model, rows, settings())
    once = sum(rendered)
    monkeypatch.setattr(Replay, "covers", lambda *_: False)
    fresh, expected = clean_data(model, rows, settings())
    assert (kept.to_list(), outcome(report)) == (fresh.to_list(), outcome(expected))
    assert (len(kept), sum(rendered)) == (56, 3 * once)
