"""`tokguard explain`."""

from typing import Annotated

import typer

from tokguard.cli import options
from tokguard.render.rule_docs import print_rule, print_rules
from tokguard.render.terminal import console


def explain(rule: Annotated[str | None, typer.Argument(help="A rule's name, such as token-flags.")] = None) -> None:
    """List the rules, or say what one finds, why it matters and how to fix it."""
    if rule is None:
        print_rules(console(stderr=False))
    else:
        print_rule(options.known_rule(rule), console(stderr=False))
