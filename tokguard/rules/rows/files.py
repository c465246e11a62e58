"""Rules about data files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tokguard.catalogue import Problem, Scale, rule
from tokguard.report import Severity

if TYPE_CHECKING:
    from tokguard.evidence.datafiles import DataFile


@rule("file-format", Scale.WARNING)
def file_format(file: DataFile) -> Iterator[Problem]:
    """A plain `load_dataset` call would refuse or misread a data file.

    The command line puts up with other encodings, semicolons, titles and headers in another letter case, but the
    trainer gets its rows from `datasets`, which does not. It also turns the text `NA` into a missing value, `007`
    into 7 and dates into timestamps, without a word. tokguard calls the installed `load_dataset` and compares its
    rows with those in the file.

    A misread column that the trainer does not use is only a note, and so is a `.tsv` file that needs nothing but its
    separator. Load the file with the call in the help, which was run on it (`Features`, `Value`, `List` and `Json`
    come from `datasets`). Where no call reads it, the help says how to save it again.
    """
    if not file.causes:
        return
    if file.routine:
        message = "load_dataset needs to be told that the cells are separated by tabs"
    elif file.unused:
        message = "load_dataset would misread a column that only a formatter would use"
    else:
        message = f"load_dataset would {'refuse' if file.refused else 'misread'} the data"
    yield Problem(
        message,
        help=f"read it with {file.call}" if file.call else file.remedy,
        cause="; ".join(file.causes),
        details=[("first at", file.first)] if file.first else [],
        at_most=Severity.NOTE if file.routine or file.unused else Severity.WARNING,
    )
