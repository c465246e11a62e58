"""Run the rules on evidence, and act on the verdict."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tokguard import catalogue
from tokguard.catalogue import Problem
from tokguard.config import GuardConfig
from tokguard.evidence import Unavailable
from tokguard.guard.ranks import launched_first
from tokguard.render.terminal import print_report
from tokguard.report import ROWS_NAMED, Finding, GuardError, Report, Severity, Skipped, merged


def judge(config: GuardConfig, *evidence: object, where: str | None = None) -> Report:
    """Run every check that takes one of these pieces of evidence."""
    report, by_kind = Report(), {type(item).__name__: item for item in evidence}
    for check in catalogue.checks(*map(type, evidence)):
        if check.rule in config.ignore:
            report.skipped.append(Skipped(check.rule, "ignored in the configuration"))
            continue
        with shielded(report, check.rule):
            for problem in check.run(by_kind[check.evidence]):
                report.findings.append(config._retold(_finding(check.rule, problem, config, where)))
    return merged([report])


def rules_on(*evidence: type) -> list[str]:
    return list(dict.fromkeys(check.rule for check in catalogue.checks(*evidence)))


def skip(reason: str, *evidence: type) -> Report:
    """A report that lists every rule on these kinds of evidence as skipped."""
    return Report(skipped=[Skipped(name, reason) for name in rules_on(*evidence)])


@contextmanager
def shielded(report: Report, *rules: str) -> Iterator[None]:
    """List `rules` as skipped if the block fails: a bug of ours must not end a user's run.

    With TOKGUARD_DEBUG=1, as in our tests, the bug is raised.
    """
    try:
        yield
    except GuardError:
        raise
    except Unavailable as reason:
        report.skipped += [Skipped(name, str(reason)) for name in rules]
    except Exception as error:
        if os.environ.get("TOKGUARD_DEBUG") == "1":
            raise
        failure = f"tokguard failed with {type(error).__name__}; TOKGUARD_DEBUG=1 shows the traceback"
        report.skipped += [Skipped(name, failure) for name in rules]


def enforce(report: Report, config: GuardConfig, *, cause: BaseException | None = None) -> None:
    """Print the findings, if there are any, and raise on errors unless the user chose to go on."""
    # Each rank maps the same rows, often before they have met.
    if report.findings and launched_first():
        print_report(report)
    if not report.ok and config.on_error == "raise":
        raise GuardError(report) from cause


def _finding(name: str, problem: Problem, config: GuardConfig, where: str | None) -> Finding:
    share = (problem.count or 0) / problem.total if problem.total else 1.0
    severity = max(catalogue.rules()[name].scale.severity(share), problem.at_most, key=lambda level: level.rank)
    return Finding(
        name,
        Severity(config.severity.get(name, severity)),
        problem.message,
        problem.help,
        rows=tuple(map(int, problem.rows[:ROWS_NAMED])),
        count=problem.count,
        total=problem.total,
        where=where,
        details=(*problem.details, *([("cause", problem.cause)] if problem.cause else [])),
        excerpts=tuple(problem.excerpts),
    )
