"""Python runs this at start-up in each process under `tokguard run`, which puts its folder on PYTHONPATH.

That may be any Python 3, with or without tokguard. It loads nothing until the process imports a training library.
"""

import os
import sys


class _FirstImport:
    """Finds no module. It only notices the first library that may train."""

    def __init__(self, libraries: "list[str]") -> None:
        self._libraries = libraries

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in self._libraries:
            return
        self._libraries = []
        if name == "transformers":  # This import is under way, and too far along for a hook.
            _leave("imported")
        try:
            __import__("tokguard.integrations.installed", fromlist=["join"]).join()
        except Exception as error:
            reason = f"{sys.executable} cannot load tokguard ({type(error).__name__}: {error}); install it there"
            _leave("failed", reason)
            print("tokguard: this process is NOT guarded: " + reason, file=sys.stderr)


def _leave(event: str, text: str = "") -> None:
    try:
        with open(os.path.join(os.environ["TOKGUARD_TRAIL"], event), "w", encoding="utf-8") as file:
            file.write(text)
    except (KeyError, OSError, ValueError):  # As on another node of a cluster.
        pass


def _run_the_hidden_one() -> None:
    """Python imports only the first sitecustomize on its path."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if "TOKGUARD_LIBRARIES" in os.environ:
    _leave("started")
    sys.meta_path.insert(0, _FirstImport(os.environ["TOKGUARD_LIBRARIES"].split()))
_run_the_hidden_one()
