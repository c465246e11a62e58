"""Running a command so that it cannot tell: its files, its signals and its end are as without us."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_WAIT = 0.2
"""In seconds, for a signal to show that it went to more processes than this one."""


def run(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """The exit code, or minus the signal that ended it. Raises OSError if it cannot start."""
    child = subprocess.Popen(command, env={**os.environ, **variables}, close_fds=False)
    if os.name != "posix":  # The console sends Ctrl-C to the command itself.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return child.wait()
    witness = _Witness(child.pid)

    def pass_on(number: int, frame: object) -> None:
        if not witness.got_it_too():
            child.send_signal(number)

    for name in _PASSED_ON:
        if signal.getsignal(number := signal.Signals[name]) is not signal.SIG_IGN:
            signal.signal(number, pass_on)
    code = child.wait()
    witness.dismiss()
    return code


def end_like(code: int) -> NoReturn:
    if code < 0:
        sys.stderr.flush()
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code if code >= 0 else 128 - code)  # A container's first process outlives its own signal.


class _Witness:
    """A shell that only waits.

    Ctrl-C and schedulers signal every process of a job. The shell then dies, which shows that the command has the
    signal already. And if we are killed outright, the shell's input ends, and it kills the command.
    """

    def __init__(self, pid: int) -> None:
        self._command = ["/bin/sh", "-c", f"ulimit -c 0; read line || kill -KILL {pid}"]
        self._shell = self._start()

    def got_it_too(self) -> bool:
        try:
            self._shell.wait(_WAIT)
        except subprocess.TimeoutExpired:
            return False
        self._shell = self._start()
        return True

    def dismiss(self) -> None:
        self._shell.communicate(b"\n")

    def _start(self) -> subprocess.Popen[bytes]:
        quiet = subprocess.DEVNULL
        return subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
