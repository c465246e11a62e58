"""What the installed `trl sft` and its siblings accept, and how to build a trainer without a sound."""

from __future__ import annotations

import dataclasses
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata

from tokguard.upstream.families import NAMES, ONLINE, Family
from tokguard.upstream.storage import without_progress_bars

_ARGUMENT_CLASSES = ("ScriptArguments", "ModelConfig", "DatasetMixtureConfig")
_OF_ONLINE_SCRIPTS = ("reward_model_name_or_path", "reward_funcs")


def version() -> str:
    return f"TRL {metadata.version('trl')}"


def known_keys(family: Family) -> set[str]:
    """The keys of a command's YAML file. Mixtures of datasets came after 0.19."""
    import trl

    names = (*_ARGUMENT_CLASSES, f"{NAMES[family]}Config")
    classes = [getattr(trl, name) for name in names if hasattr(trl, name)]
    return {
        "env",
        *(_OF_ONLINE_SCRIPTS if family in ONLINE else ()),
        *(field.name for kind in classes for field in dataclasses.fields(kind)),
    }


@contextmanager
def overheard(*, progress: bool) -> Iterator[list[str]]:
    """Collect the warnings that TRL logs, drop those of the libraries under it, and send no usage statistics."""
    import datasets
    import transformers
    from huggingface_hub import constants

    said: list[str] = []

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            said.append(" ".join(record.getMessage().removeprefix("[RANK 0]").split()))

    with ExitStack() as restore:
        restore.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for library in (datasets, transformers):
            restore.callback(library.logging.set_verbosity, library.logging.get_verbosity())
            library.logging.set_verbosity(logging.CRITICAL)
        for name, handler in (("trl", Listener(logging.WARNING)), ("accelerate", logging.NullHandler())):
            logger = logging.getLogger(name)
            logger.addHandler(handler)
            restore.callback(logger.removeHandler, handler)
        if not progress:
            restore.enter_context(without_progress_bars())
        restore.callback(setattr, constants, "HF_HUB_DISABLE_TELEMETRY", constants.HF_HUB_DISABLE_TELEMETRY)
        constants.HF_HUB_DISABLE_TELEMETRY = True
        yield said
