"""One data file: its compression, format and encoding, and what reading it turned up."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import math
import re
from array import array
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, cast

from charset_normalizer import from_bytes

MAX_ROW = 64 * 2**20
"""Characters in a line or a row."""

FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_PACKED = (".gz", ".bz2", ".xz")
_UNPACKERS: list[tuple[bytes, Any]] = [(b"\x1f\x8b", gzip.open), (b"BZh[1-9]1AY", bz2.open), (b"\xfd7zXZ", lzma.open)]
_SAMPLE_BYTES = 2**24
# Among all the code pages that it knows, the library takes a few accented words for Urdu or Chinese.
_ENCODINGS = ["cp1252", "latin_1", "utf_16", "utf_16_le", "utf_32"]
_NAMES = {"cp1252": "Windows-1252", "iso8859-1": "Latin-1"}
_REFUSED = {
    b"PK\x03\x04": "this is a zip archive or an Excel workbook; unpack it, or export the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "this is an Excel workbook; export the sheet as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": "this is compressed with zstd; unpack it, or use gzip",
    b"version https://git-lfs": "this is a Git LFS pointer, not the data; run `git lfs pull`",
}


Rows = Generator[tuple[dict[str, Any], int, int], None, None]
"""Each row, with the line that it starts on and its size."""


class DataError(ValueError):
    """Data that cannot be read, or is ambiguous. The message is one line: the place, the cause and the fix."""


@dataclass
class Source:
    name: str
    format: str = "json"
    encoding: str = "utf-8"
    assumed: bool = False
    """The encoding is a guess."""
    packed: bool = False
    rows: int = 0
    lines: array[int] = field(default_factory=lambda: array("q"))
    """The line that each row starts on. Parquet has none."""
    types: dict[str, Any] = field(default_factory=dict)
    """The Arrow type of each column, by its name in the file."""
    renames: dict[str, str] = field(default_factory=dict)
    oddities: dict[str, str] = field(default_factory=dict)
    """What our reader put up with, and how to be rid of it."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """What `load_dataset` needs in order to find the same columns."""
    empty_rows: int = 0
    """How many rows of empty cells were left out."""
    off_the_fast_path: bool = False
    """`datasets` is likely to give up on reading it in pieces, and to try again with all of it in memory."""

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    def error(self, problem: str, line: int | None = None) -> DataError:
        assumed = f" ({_not_utf_8(self.encoding)})" if self.assumed else ""
        return DataError(f"{self.name}{f' line {line}' if line else ''}: {problem}{assumed}")

    def locate(self, row: int) -> str:
        if not self.lines:
            return f"{self.name} row {row}"
        line = self.lines[row]
        shared = self.lines[max(row - 1, 0) : row + 2].count(line) > 1
        return f"{self.name} line {line}" + (f", item {row + 1}" if shared else "")

    def binary(self) -> IO[bytes]:
        with open(self.name, "rb") as file:
            head = file.read(8)
        opener = next((opener for magic, opener in _UNPACKERS if re.match(magic, head)), open)
        self.packed = opener is not open
        return cast("IO[bytes]", opener(self.name, "rb"))

    def text(self, newline: str | None = None) -> IO[str]:
        with self.binary() as file:
            # UTF-16 without accents would pass for UTF-8.
            if b"\0" in file.read(4) and self.encoding == "utf-8":
                raise UnicodeError
        return io.TextIOWrapper(self.binary(), encoding=self.encoding, newline=newline)


def source_of(sources: Sequence[Source], row: int) -> tuple[Source, int]:
    """The one that holds a row of them all, and the row's number in it."""
    for source in sources:
        if 0 <= row < source.rows:
            return source, row
        row -= source.rows
    raise IndexError("there is no such row")


def suffix_of(name: str) -> str:
    path = Path(name.lower())
    return path.with_suffix("").suffix if path.suffix in _PACKED else path.suffix


def identify(name: str) -> Source:
    """Tell the format by the content, and by the name where the content could be anything."""
    source = Source(name)
    with source.binary() as file:
        head = file.read(4096)
    for magic, problem in _REFUSED.items():
        if head.startswith(magic):
            raise source.error(problem)
    named = FORMATS.get(source.suffix)
    start = head.decode("ascii", "ignore").replace("\0", "").lstrip()
    if head.startswith(b"PAR1\x15") or (named == "parquet" and head.startswith(b"PAR1")):
        source.format = "parquet"
    elif re.match(r'\{\s*"|\[\s*\{', start) or not start or named == "json":
        source.format = "json"
    elif named == "csv":
        source.format = "csv"
    elif named == "parquet":
        raise source.error("this is not a Parquet file; export it again, or name it for the format that it has")
    elif source.suffix == ".txt":
        raise source.error(
            "a row of a text file could be a line, a paragraph or the whole file; "
            'save the rows as JSON Lines of {"text": ...}, or name the file .csv if it is a table'
        )
    else:
        raise source.error(f"the format is not known; pass a file that ends in {', '.join(FORMATS)}")
    if head.startswith(codecs.BOM_UTF8):
        source.encoding = "utf-8-sig"
        if source.format == "json":
            source.oddities["it starts with a byte order mark"] = "save it as UTF-8 without a byte order mark"
    if named not in (None, source.format):
        source.oddities[f"it holds {source.format.upper()}, whatever its name says"] = f"rename it to .{source.format}"
    return source


def in_its_encoding(source: Source) -> Source:
    """For a file that is not UTF-8. Whatever is assumed may be wrong, so it is named among the oddities."""
    with source.binary() as file:
        guess = from_bytes(file.read(_SAMPLE_BYTES), cp_isolation=_ENCODINGS, threshold=math.inf).best()
    assert guess is not None, "any bytes are Latin-1"
    encoding = codecs.lookup(guess.encoding).name
    return replace(_in(encoding, identify(source.name), _not_utf_8(encoding)), assumed=not guess.bom)


def in_the_named_encoding(source: Source, name: str) -> Source:
    try:
        "".encode(name)
    except LookupError:
        raise DataError(f"there is no encoding {name!r}; name one such as utf-8, cp1252 or utf-16") from None
    encoding = codecs.lookup(name).name
    if encoding.startswith("utf-8") or source.format == "parquet" or source.encoding == "utf-8-sig":
        return source
    return _in(encoding, source, "it is not UTF-8")


def _in(encoding: str, source: Source, oddity: str) -> Source:
    source.oddities[oddity] = "save it as UTF-8"
    source.arguments["encoding"] = encoding
    return replace(source, encoding=encoding, off_the_fast_path=source.format == "json")


def _not_utf_8(encoding: str) -> str:
    return f"it is not UTF-8, and was taken to be {_NAMES.get(encoding, encoding.upper())}"
