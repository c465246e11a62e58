"""`Finding.all_rows`."""

import json
import pickle
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokguard import Finding, Report
from tokguard.report import Severity, with_rows
from tokguard.row_numbers import RowNumbers, joined

BLANK = Finding("empty-content", Severity.WARNING, "an answer is blank", "fill it in")
NUMBERS = st.lists(st.integers(0, 60) | st.integers(0, 2**40))


@given(NUMBERS, NUMBERS)
def test_they_behave_as_the_sorted_list_of_the_numbers(one, other):
    rows = RowNumbers.from_text(joined(RowNumbers.of(one).text(), RowNumbers.of(other).text()))
    expected = sorted({*one, *other})
    assert list(rows) == expected == rows == pickle.loads(pickle.dumps(rows))
    assert [rows[at] for at in range(-len(rows), len(rows))] == expected * 2
    assert rows[1::2] == tuple(expected[1::2])
    assert [n for n in (*range(-1, 62), 2**50) if n in rows] == [n for n in range(62) if n in expected]


@pytest.mark.parametrize(("share", "most_bytes"), [(1, 1000), (0.5, 800_000), (0.1, 2_000_000)])
def test_a_million_rows_stay_small_and_come_back_whole(share, most_bytes):
    rows = np.flatnonzero(np.random.default_rng(0).random(int(1e6 / share)) < share)
    report = Report([with_rows(BLANK, rows)])
    assert max(len(report.to_json()), len(pickle.dumps(report))) < most_bytes
    (again,) = Report.from_json(report.to_json()).findings
    assert np.array_equal(again.all_rows, rows)
    assert again.rows == tuple(rows[:20])
    assert again == report.findings[0]


def test_json_spells_out_the_runs_and_asdict_stays_plain():
    finding = with_rows(BLANK, [3, *range(100, 160)])
    assert json.loads(Report([finding]).to_json())["findings"][0]["all_rows"] == "3,100-159"
    assert json.loads(json.dumps(asdict(finding)))["rows"][:2] == [3, 100]


def test_a_report_without_the_key_gives_the_rows_that_it_has():
    stored = json.loads(Report([with_rows(BLANK, range(30))]).to_json())
    del stored["findings"][0]["all_rows"]
    assert Report.from_json(json.dumps(stored)).findings[0].all_rows == range(20)


@pytest.mark.parametrize("text", ["x", "z!", "9-3", [1], "1" * 30])
def test_a_damaged_list_is_refused(text):
    stored = json.loads(Report([BLANK]).to_json())
    stored["findings"][0]["all_rows"] = text
    with pytest.raises(ValueError, match="not a tokguard report"):
        Report.from_json(json.dumps(stored))
