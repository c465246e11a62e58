"""Messages from whichever process reads the data to the one that trains."""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_MOST_HELD = 50_000
_PART_BYTES, _MOST_PARTS = 2**22, 64
"""A worker's backlog. While a resumed run skips batches nobody collects, and the oldest messages give way."""


class Mailbox:
    """Workers append to files, since a pipe could block them, and a message must outlast a worker that crashes."""

    def __init__(self, *, from_workers: bool) -> None:
        self._owner = os.getpid()
        self._folder = Path(tempfile.mkdtemp(prefix="tokguard-")) if from_workers else None
        self._held: deque[object] = deque(maxlen=_MOST_HELD)
        self._read: dict[Path, int] = {}
        self._part = 0
        self.close = weakref.finalize(self, _remove, self._folder, self._owner)

    def __getstate__(self) -> dict[str, Any]:
        return {"_owner": self._owner, "_folder": self._folder, "_held": deque(maxlen=0), "_part": 0}

    def send(self, message: object, *, given_up: bool = False) -> None:
        """Unless it is `given_up`, it is copied at once, so that the sender may go on changing it."""
        if os.getpid() == self._owner:
            self._held.append(message if given_up else pickle.loads(pickle.dumps(message)))
        elif self._folder:
            content = pickle.dumps(message)
            with self._file(self._part).open("ab") as file:
                file.write(len(content).to_bytes(8, "little") + content)
                if file.tell() > _PART_BYTES:
                    self._part += 1
                    self._file(self._part - _MOST_PARTS).unlink(missing_ok=True)

    def collect(self) -> Iterator[Any]:
        """Each sender's messages come in their order."""
        while self._held:
            yield self._held.popleft()
        for path in sorted(self._folder.glob("*")) if self._folder else ():
            yield from map(pickle.loads, self._unread(path))

    def tidy(self) -> None:
        """Remove the files of workers that are at rest or gone. Call it after `collect`."""
        for path in self._read:
            path.unlink(missing_ok=True)
        self._read.clear()

    def _file(self, part: int) -> Path:
        assert self._folder is not None
        return self._folder / f"{os.getpid()}-{part:09}"

    def _unread(self, path: Path) -> list[bytes]:
        start, contents = self._read.get(path, 0), []
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(start)
            while len(header := file.read(8)) == 8:
                size = int.from_bytes(header, "little")
                if len(content := file.read(size)) < size:  # It is still being written.
                    break
                contents.append(content)
                start = file.tell()
        self._read[path] = start
        if start > _PART_BYTES:
            path.unlink(missing_ok=True)
            del self._read[path]
        return contents


def _remove(folder: Path | None, owner: int) -> None:
    if folder and os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
