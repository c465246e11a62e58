import pickle
import subprocess
import sys

import pytest

import tokguard
from tokguard import Finding, GuardError, Report
from tokguard.render.terminal import print_report
from tokguard.report import Severity, Skipped, merged


def found(rule="bad-row", severity="error", **fields):
    return Finding(rule, Severity(severity), "`text` is null", "filter them out", **fields)


def test_only_an_unrepaired_error_makes_a_report_fail():
    Report([found(severity="warning"), found(severity="note"), found(fixed=True)]).raise_for_errors()
    with pytest.raises(GuardError, match=r"error\[bad-row\] `text` is null: 1 of 2,000 rows") as raised:
        Report([found(rows=(7,), count=1, total=2000)]).raise_for_errors()
    assert isinstance(raised.value, ValueError)
    assert raised.value.report.findings[0].severity == "error"


def test_an_error_survives_pickling():
    error = GuardError(Report([found(rows=(3, 4))], [Skipped("truncated", "no reason")]))
    again = pickle.loads(pickle.dumps(error))
    assert (again.report, str(again)) == (error.report, str(error))


def test_the_text_of_a_row_reaches_the_terminal_and_no_exception(capsys):
    report = Report([found(excerpts=(("row 0", "[bold]secret[/bold] \x1b[2J"),))])
    print_report(report)
    assert r"[bold]secret[/bold] \x1b[2J" in capsys.readouterr().err
    assert "secret" not in str(GuardError(report)) + repr(GuardError(report))


def test_findings_come_worst_first_and_once():
    note, warning, error, fixed = found(severity="note"), found(severity="warning"), found(), found(fixed=True)
    assert merged([Report([fixed, note, error]), Report([warning, error])]).findings == [error, warning, note, fixed]


@pytest.mark.parametrize(
    ("text", "cause"), [('{"format": 99}', "upgrade tokguard"), ("[]", "not a tokguard"), ("{", "not a tokguard")]
)
def test_a_report_that_cannot_be_opened_says_why(text, cause):
    with pytest.raises(ValueError, match=cause):
        Report.from_json(text)


def test_every_public_name_exists():
    assert all(callable(getattr(tokguard, name)) for name in tokguard.__all__)


@pytest.mark.slow
def test_importing_tokguard_loads_neither_torch_nor_transformers():
    script = "import sys, tokguard; tokguard.GuardConfig(); print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
