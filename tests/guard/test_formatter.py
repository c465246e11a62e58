"""The checks on `formatting_func`."""

import itertools

import pytest

from tokguard.evidence.rows.formatting import Formatting
from tokguard.guard import formatter as checks
from tokguard.guard.judge import Judge
from tokguard.upstream.formatter import retries_on_batches

import kit

JUDGE = Judge()
ROWS = [{"q": kit.ask(i), "a": kit.reply(i)} for i in range(4)]


def try_formatter(function, *args, **options):
    return checks.try_formatter(Formatting.of(function), *args, **options)


def sound(row):
    return row["q"] + " " + row["a"]


def old_style(batch):
    return [f"{batch['q'][i]} {batch['a'][i]}" for i in range(len(batch["q"]))]


def test_a_sound_formatter_passes():
    report = try_formatter(sound, ROWS, JUDGE)
    assert not report.findings
    assert not report.skipped


@pytest.mark.parametrize(
    ("formatter", "rule"),
    [
        (lambda row: None, "handler-output"),
        (lambda row: {"text": sound(row)}, "handler-output"),
        (lambda row: [sound(row)], "handler-output"),
        (lambda row: [f"{row['q']}"], "handler-output"),
        (lambda row: [], "empty-batch"),
        (lambda row: row["question"], "handler-error"),
        (old_style, "handler-needs-batch"),
        (lambda batch: [q + "!" for q in batch["q"]], "handler-needs-batch"),
    ],
)
def test_a_formatter_that_gives_no_string_is_reported(formatter, rule):
    (finding,) = try_formatter(formatter, ROWS, JUDGE, positions=[0, 5, 6, 90], where="eval").findings
    assert (finding.rule, finding.rows, finding.where) == (rule, (0, 5, 6, 90), "eval")


def test_a_batched_formatter_only_warns_where_trl_retries_it_on_batches():
    assert try_formatter(old_style, ROWS, JUDGE).ok == retries_on_batches()


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("input_ids", [1, 2]),
        ("prompt", "Why?"),
        ("messages", kit.dialogue("Why?", "So.")),
        ("conversations", [{"from": "human", "value": "Why?"}]),
    ],
)
def test_a_column_that_wins_is_reported_and_renaming_it_clears_that(column, cell):
    finding = kit.finding(try_formatter(sound, [row | {column: cell} for row in ROWS], JUDGE), "formatter-ignored")
    assert column in finding.help
    assert not try_formatter(sound, [row | {"renamed": cell} for row in ROWS], JUDGE).findings


@pytest.mark.parametrize("setting", [{"text_field": "q"}, {"skips_preparation": True}])
def test_a_setting_that_bypasses_the_formatter_is_reported(setting):
    assert kit.alarms(try_formatter(sound, ROWS, JUDGE, **setting)) == {"formatter-ignored"}


def test_a_formatter_that_agrees_with_the_winning_column_is_no_alarm():
    tok, chats = kit.tokenizer(), [kit.chat_row(i) for i in range(3)]
    reports = [
        try_formatter(lambda r: tok.apply_chat_template(r["messages"], tokenize=False), chats, JUDGE, tokenizer=tok),
        try_formatter(lambda row: row.pop("messages")[0]["content"], chats, JUDGE),
        try_formatter(lambda row: row["q"], ROWS, JUDGE, text_field="q"),
        try_formatter(sound, [row | {"messages": "three"} for row in ROWS], JUDGE),
    ]
    assert not any(report.findings for report in reports)


def test_trying_a_formatter_uses_up_nothing():
    seen, tickets = [], itertools.count()
    try_formatter(lambda row: seen.append(row) or row.pop("q"), ROWS, JUDGE)
    try_formatter(lambda row: str(next(tickets)), ROWS, JUDGE)
    assert (seen, next(tickets), "q" in ROWS[0]) == ([], 0, True)


def test_after_a_crash_every_failing_row_is_named_with_the_first_cause():
    rows = [*ROWS, {"q": "my secret", "a": None}, *ROWS, {"q": None, "a": "b"}]
    report, cause = checks.find_formatter_failure(Formatting.of(sound), iter(rows), TypeError(), JUDGE)
    (finding,) = report.findings
    assert (finding.rule, finding.rows, finding.total) == ("handler-error", (4, 9), 10)
    assert f"test_formatter.py:{sound.__code__.co_firstlineno + 1}" in str(finding)
    assert isinstance(cause, TypeError)


def test_a_row_of_a_stream_keeps_its_position():
    report = checks.judge_formatted_row(lambda row: row["a"], {"a": None}, 20_000, (None, None), JUDGE)
    assert kit.finding(report, "handler-output").rows == (20_000,)
    assert not checks.judge_formatted_row(sound, ROWS[0], 7, (sound(ROWS[0]), None), JUDGE).findings
