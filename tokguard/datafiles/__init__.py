"""Rows from files as people save them, and what `datasets` would make of the same files."""

from tokguard.datafiles.reading import Data, read_data
from tokguard.datafiles.source import DataError

__all__ = ["Data", "DataError", "read_data"]
