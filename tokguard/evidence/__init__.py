"""Read-only facts for the rules, each computed once."""


class Unavailable(Exception):
    """A fact cannot be had here. The rule that asked for it is listed as skipped, with this reason."""
