import inspect

import datasets
import pyarrow as pa
import pytest
from datasets.packaged_modules.json.json import JsonConfig

from tokguard.upstream import loading


def test_the_json_loader_still_reads_ten_megabytes_first():
    assert JsonConfig.chunksize == loading.FIRST_CHUNK


@pytest.mark.parametrize("exact", [False, True])
def test_a_json_column_gives_back_what_we_store(exact):
    values = ["7", 7, None, {"a": ["é/"]}]
    column = pa.ExtensionArray.from_storage(loading.JSON, pa.array(loading.json_cells(values, exact=exact)))
    assert [row["a"] for row in datasets.Dataset(pa.table({"a": column}))] == values


def test_counting_the_use_of_a_loader_is_switched_off_for_a_while(monkeypatch):
    assert "config.HF_UPDATE_DOWNLOAD_COUNTS" in inspect.getsource(datasets.load.increase_load_count)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    with loading.quietly():
        assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    assert datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
