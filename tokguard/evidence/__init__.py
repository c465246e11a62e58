"""Read-only facts for the rules, each computed once."""

from dataclasses import dataclass


class Unavailable(Exception):
    """A fact cannot be had here. The rule that asked for it is listed as skipped, with this reason."""


@dataclass(frozen=True)
class Unchecked:
    """Why no training row could be judged, and what the user can do about it."""

    reason: str
    cure: str = "check a sample of the rows with `tokguard check MODEL --data FILE`"


@dataclass(frozen=True)
class Unwritten:
    """The report could not be stored."""

    path: str
    reason: str
