"""Rows from files as people save them, and what `datasets` would make of the same files."""

from tokguard.evidence.datafiles.reading import Data, read_data
from tokguard.evidence.datafiles.source import DataError
from tokguard.evidence.datafiles.trial import DataFile

__all__ = ["Data", "DataError", "DataFile", "read_data"]
