"""Run the rules on evidence, and act on the verdict."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tokguard import catalogue
from tokguard.catalogue import Problem, Scale
from tokguard.config import GuardConfig
from tokguard.evidence import Unavailable, Unchecked
from tokguard.guard.ranks import launched_first
from tokguard.render.terminal import print_report
from tokguard.report import ROWS_NAMED, Finding, GuardError, Report, Severity, Skipped, merged


def judge(config: GuardConfig, *evidence: object, where: str | None = None, enough: int = 0) -> Report:
    """Run every check that takes one of these pieces of evidence.

    A share of fewer than `enough` rows proves nothing, since more of them are to come.
    """
    report, by_kind = Report(), {type(item).__name__: item for item in evidence}
    for check in catalogue.checks(*map(type, evidence)):
        if check.rule in config.ignore:
            report.skipped.append(Skipped(check.rule, "ignored in the configuration"))
            continue
        with shielded(report, check.rule):
            for problem in check.run(by_kind[check.evidence]):
                if weighed := _weighed(check.rule, problem, enough):
                    report.findings.append(config._retold(_finding(check.rule, weighed, config, where)))
    return merged([report])


def rules_on(*evidence: type) -> list[str]:
    return list(dict.fromkeys(check.rule for check in catalogue.checks(*evidence)))


def unchecked(config: GuardConfig, why: Unchecked) -> Report:
    return replace(judge(config, why), complete=False)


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
        if debugging():
            raise
        report.skipped += [Skipped(name, our_failure(type(error).__name__)) for name in rules]
        report.complete &= not rules


def debugging() -> bool:
    return os.environ.get("TOKGUARD_DEBUG") == "1"


def our_failure(error: str) -> str:
    return f"tokguard failed with {error}; TOKGUARD_DEBUG=1 shows the traceback"


def enforce(report: Report, config: GuardConfig, *, cause: BaseException | None = None) -> None:
    """Print the findings, if there are any, and raise on errors unless the user chose to go on."""
    # Each rank maps the same rows, often before they have met.
    if report.findings and launched_first():
        print_report(report)
    if not report.ok and config.on_error == "raise":
        raise GuardError(report) from cause


def _weighed(name: str, problem: Problem, enough: int) -> Problem | None:
    """What can be said of it by now."""
    scale = catalogue.rules()[name].scale
    if not problem.total or problem.total >= enough:
        return problem
    if problem.few_rows_prove or (problem.few_rows_prove is None and scale in (Scale.ERROR, Scale.WARNING)):
        return problem
    return replace(problem, at_most=Severity.WARNING) if scale is Scale.SHARE_WARNING else None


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
