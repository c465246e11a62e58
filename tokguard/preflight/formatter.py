"""Importing the user's `formatting_func`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from tokguard.preflight.plan import CannotRun


@contextmanager
def imported(name: Callable[..., Any] | str | None) -> Iterator[Callable[..., Any] | None]:
    """`module:function` from the working directory, or `path/file.py:function`. No `__pycache__` is left there."""
    if not isinstance(name, str):
        yield name
        return
    module, _, function = name.rpartition(":")
    if not module or not function:
        raise CannotRun(f"--formatter {name}: name it as module:function or file.py:function")
    folder = os.getcwd()
    if module.endswith(".py"):
        if not (file := Path(module).expanduser().absolute()).is_file():
            raise CannotRun(f"--formatter {name}: there is no file {module}; check the path")
        folder, module = str(file.parent), file.stem
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, folder)
    try:
        yield _find(name, module, function)
    finally:
        sys.path.remove(folder)
        sys.dont_write_bytecode = writes_none


def _find(name: str, module: str, function: str) -> Callable[..., Any]:
    try:
        loaded = import_module(module)
    except (Exception, SystemExit) as error:
        raise CannotRun(f"--formatter {name}: importing {module} raises {type(error).__name__}: {error}") from None
    if not callable(found := getattr(loaded, function, None)):
        place = getattr(loaded, "__file__", None) or module
        raise CannotRun(f"--formatter {name}: {place} has no function {function!r}; check both names")
    return found
