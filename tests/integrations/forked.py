"""Runs a function in a process of its own, for code that patches the libraries which it uses.

The processes are forked from a server that has imported those once.
"""

import gc
import multiprocessing
import os
import pickle
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Outcome:
    value: Any
    error: str | None
    """The exception's class and text."""
    output: str

    @property
    def report(self):
        return self.value


def call(function, *arguments, preloaded, finally_=None):
    """The value is that of `finally_()`, if there is one."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*preloaded, "pytest"])
    process = context.Process(target=_call, args=(function, arguments, finally_))
    process.start()
    process.join(240)
    process.kill()
    output = Path("output.txt").read_text()
    assert process.exitcode == 0, output[-3000:]
    return Outcome(*pickle.loads(Path("outcome.pickle").read_bytes()), output)


def _call(function, arguments, finally_):
    with open("output.txt", "w") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    # Workers that are spawned would import everything again.
    multiprocessing.set_start_method("fork", force=True)
    gc.freeze()  # Hosts collect garbage at every save, which would take most of the time.
    value = error = None
    try:
        value = function(*arguments)
    except Exception as raised:
        traceback.print_exc()
        error = f"{type(raised).__name__}: {raised}"
    Path("outcome.pickle").write_bytes(pickle.dumps((finally_() if finally_ else value, error)))
