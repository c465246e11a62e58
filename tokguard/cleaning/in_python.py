"""`clean_data`."""

from __future__ import annotations

import uuid
from pathlib import Path
from typing import Any

import datasets

from tokguard.cleaning.run import clean
from tokguard.datafiles import store
from tokguard.preflight.in_python import Config, plan_of, preflight_of
from tokguard.report import Report
from tokguard.upstream import families, storage


def clean_data(
    model: Any, dataset: Any, args: Any = None, *, config: Config = None, **kwargs: Any
) -> tuple[datasets.Dataset, Report]:
    """The rows that pass `check_data` with these arguments, and a report of those that were mended or dropped.

    It mends what is certain, such as role names and other dialects' keys, and drops rows that are faulty in themselves.
    Where the fault is the set-up's, it raises a `GuardError`. `dataset` is not changed.
    """
    if families.is_another(type(args)):
        raise ValueError(f"the guard has no rules for the rows of {type(args).__name__}, so it cannot clean them")
    if isinstance(dataset, datasets.IterableDataset):
        raise TypeError("a stream cannot be cleaned; load it without streaming, or pass the path of its files")
    with preflight_of(plan_of(model, dataset, args, **kwargs), config, to_write=True) as preflight:
        cleaned = clean(preflight).rehearsal
        return _lasting(cleaned.train.dataset, preflight.scratch, dataset), cleaned.report


def _lasting(rows: Any, scratch: Path, given: Any) -> Any:
    """Out of the scratch folder. Rows that were on disk stay there, until the process ends."""
    if not any(scratch in Path(file["filename"]).parents for file in rows.cache_files):
        return rows
    on_disk = isinstance(given, str | Path) or (isinstance(given, datasets.Dataset) and given.cache_files)
    path = Path(storage.temporary_folder() if on_disk else scratch, f"cleaned-{uuid.uuid4().hex}.arrow")
    stored, _ = store.write(store.tables_of(rows), rows.features, path)
    return stored if on_disk else datasets.Dataset.from_file(str(path), in_memory=True)
