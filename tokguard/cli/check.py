"""`tokguard check`."""

from typing import Annotated

import typer

from tokguard.cli import options
from tokguard.evidence.origin import locate
from tokguard.guard.checkpoint import check_checkpoint


def check(
    path: Annotated[str, typer.Argument(help="A folder, a run's output folder, or the name of a model on the Hub.")],
    base: options.Base = None,
    strict: options.Strict = False,
    ignore: options.Ignore = None,
    as_json: options.AsJson = False,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Check a saved tokenizer against its model files, its seal and its base. No weights are loaded."""
    config = options.configuration(ignore)
    with options.running(needs_torch=trust_remote_code):
        for name in filter(None, (path, base)):
            locate(name)
        report = check_checkpoint(path, base, config, trust_remote_code=trust_remote_code)
    options.conclude(report, as_json=as_json, strict=strict)
