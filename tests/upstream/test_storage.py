"""These fail when `datasets` changes how it stores rows."""

from tokguard.upstream import storage

import kit


def test_stored_positions_lead_from_a_shuffled_and_filtered_row_to_its_data():
    rows = kit.dataset(lambda i: {"n": i})
    assert storage.stored_positions(rows) is None
    mixed = rows.shuffle(seed=1).filter(lambda row: row["n"] % 3)
    assert storage.stored_positions(mixed).tolist() == list(mixed["n"])
    assert storage.as_stored(mixed).to_list() == rows.to_list()
    assert storage.fingerprint(storage.as_stored(mixed)) != storage.fingerprint(mixed)


def test_a_transform_is_found_and_a_format_is_none():
    rows = kit.dataset(kit.text_row)
    assert storage.transform(rows.with_transform(dict)) is dict
    assert storage.transform(rows.with_format("numpy")) is None


def test_a_stream_of_our_own_can_be_mapped_and_read_twice():
    stream = storage.stream_of(lambda: iter([{"n": 1}, {"n": 2}])).map(lambda row: {"n": row["n"] * 2})
    assert storage.is_stream(stream)
    assert list(stream) == list(stream) == [{"n": 2}, {"n": 4}]
