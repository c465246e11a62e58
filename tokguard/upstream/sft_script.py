"""What the installed `trl sft` accepts, and how to build its trainer without a sound."""

from __future__ import annotations

import dataclasses
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata

from tokguard.upstream.storage import without_progress_bars

_ARGUMENT_CLASSES = ("ScriptArguments", "SFTConfig", "ModelConfig", "DatasetMixtureConfig")


def version() -> str:
    return f"TRL {metadata.version('trl')}"


def known_keys() -> set[str]:
    """The keys of its YAML file. Mixtures of datasets came after 0.19."""
    import trl

    classes = [getattr(trl, name) for name in _ARGUMENT_CLASSES if hasattr(trl, name)]
    return {"env", *(field.name for kind in classes for field in dataclasses.fields(kind))}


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
