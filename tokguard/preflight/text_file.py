"""Small files that TRL itself opens as UTF-8: its YAML file and a chat template."""

from __future__ import annotations

from pathlib import Path

from tokguard.preflight.plan import CannotRun

_MOST_BYTES = 2**20


def read_text(name: str) -> str:
    path = Path(name).expanduser()
    try:
        if not path.is_file():
            raise CannotRun(f"{name}: {'this is not a' if path.exists() else 'there is no such'} file; check the path")
        if path.stat().st_size > _MOST_BYTES:
            raise CannotRun(f"{name}: it is larger than the limit of 1 MiB; check the path")
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        raise CannotRun(f"{name}: {error.strerror}; check the path and its permissions") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise CannotRun(f"{name}: it is not UTF-8, which is all that TRL reads; save it as UTF-8")
    if not text.strip():
        raise CannotRun(f"{name}: the file is empty; check the path")
    return text
