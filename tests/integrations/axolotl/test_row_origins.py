"""What the plugin keeps beside axolotl's cache."""

import pytest
from datasets import Dataset

import kit
from integrations.axolotl.runs import needs_axolotl

pytestmark = needs_axolotl


@pytest.mark.parametrize("stored", sorted(kit.ROOT.glob("tests/promises/*/tokguard-rows.npz")))
def test_the_origins_that_a_release_stored_still_name_the_rows(stored):
    from tokguard.integrations.axolotl.row_origins import RowOrigins

    origins = RowOrigins.read(stored.parent)
    shuffled = Dataset.from_dict({"input_ids": [[8, 9, 10, 2], [7, 2]], "labels": [[-100, -100, 10, 2], [7, 2]]})
    (entries,) = origins.entries_of([shuffled])
    assert list(map(origins.locate, entries)) == [("train.jsonl", 2), ("train.jsonl", 1)]
    assert origins.header.inputs == {"train.jsonl": "0" * 64}
