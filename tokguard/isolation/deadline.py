"""A time limit on code that is free of state, and so can be broken off anywhere."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from tokguard.isolation.code import is_library


class TooSlow(BaseException):
    """Not an Exception, so that the user's code does not catch it."""


@contextmanager
def at_most(seconds: float) -> Iterator[None]:
    """Raises TooSlow in the user's own code or between the steps of a stream, never inside another library's work."""
    if sys.getprofile() is not None:  # The user's profiler keeps its place.
        yield
        return
    end = time.monotonic() + seconds

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if time.monotonic() > end and event in ("call", "c_call"):
            file = frame.f_code.co_filename
            if not is_library(file) or file.endswith("iterable_dataset.py"):
                raise TooSlow

    sys.setprofile(on_call)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextmanager
def template_at_most(seconds: float) -> Iterator[None]:
    """The same for a Jinja template, line by line, since its loops need not call anything.

    Only the template's own work counts: not the imports before it, nor the time that a busy machine gives to others.
    """
    end, before = 0.0, sys.gettrace()

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal end
        if frame.f_code.co_filename != "<template>":
            return None
        end = end or time.thread_time() + seconds
        if time.thread_time() > end:
            raise TooSlow
        return on_line

    sys.settrace(on_line)
    try:
        yield
    finally:
        sys.settrace(before)
