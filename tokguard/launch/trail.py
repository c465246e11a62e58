"""What the processes of a command leave behind, so that its end can tell whether anything was guarded."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from tokguard.launch.settings import VARIABLE, Settings

Event = Literal["started", "imported", "guarded", "declined", "failed"]
"""Each is a file. The last two hold a reason: a host has trained nothing, or tokguard could not do its part."""
_FOLDER = "TOKGUARD_TRAIL"
_STARTUP = str(Path(__file__).with_name("startup"))


def leave(event: Event, text: str = "") -> None:
    with suppress(KeyError, OSError):
        Path(os.environ[_FOLDER], event).write_text(text, encoding="utf-8")


class Trail:
    """Of this process's children from now on. They load tokguard when they import one of the `libraries`."""

    def __init__(self, settings: Settings, libraries: Iterable[str]) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="tokguard-run-"))
        self._outer = os.environ.get(_FOLDER)
        path = [entry for entry in (_STARTUP, os.environ.get("PYTHONPATH")) if entry]
        self.variables = {
            "PYTHONPATH": os.pathsep.join(path),
            "TOKGUARD_LIBRARIES": " ".join(libraries),
            VARIABLE: settings.text(),
            _FOLDER: str(self._folder),
        }

    def end(self, *, succeeded: bool = True) -> str | None:
        """What the user must be told, if anything."""
        events = {file.name: file.read_text(encoding="utf-8") for file in self._folder.glob("*")}
        if self._outer and os.path.isdir(self._outer) and events:
            shutil.copytree(self._folder, self._outer, dirs_exist_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)
        if "guarded" not in events:
            return f"no trainer was guarded: {_why_not(events, succeeded)}"
        return f"a part of the command was not guarded: {events['failed']}" if "failed" in events else None


def _why_not(events: dict[str, str], succeeded: bool) -> str:
    if reason := events.get("failed") or events.get("declined"):
        return reason
    if "started" not in events:
        return (
            "no Python on this machine took tokguard from PYTHONPATH; python -I, -E and -S ignore it, and sudo, ssh "
            "and containers drop it. Put `tokguard run` after those, or call tokguard.install() in the script"
        )
    if not succeeded:
        return "the command failed before it built one"
    if "imported" not in events:
        return (
            "no process imported transformers, unless it ran with python -I, -E or -S, without PYTHONPATH, "
            "or on another machine"
        )
    return (
        "no transformers Trainer was built. A hand-written loop is out of the guard's sight: "
        "use tokguard.check_data before it, and tokguard.save_tokenizer after it"
    )
