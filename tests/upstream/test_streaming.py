import inspect
import re

import pytest
import transformers

from tokguard.upstream import streaming

import kit


def test_transformers_cleans_up_with_the_replacements_that_we_repeat():
    source = inspect.getsource(transformers.ByT5Tokenizer.clean_up_tokenization)
    assert tuple(re.findall(r'\.replace\("(.*?)", "(.*?)"\)', source)) == streaming.CLEAN_UP


@pytest.mark.parametrize("name", [kit.GPT2, kit.T5])
@pytest.mark.parametrize("asked", [True, False])
def test_we_know_when_decoding_cleans_up(name, asked):
    tok = kit.tokenizer(name, clean_up_tokenization_spaces=asked)
    assert streaming.cleans_up(tok) == (tok.decode(tok.encode("so .", add_special_tokens=False)) == "so.")


def test_a_stock_tokenizer_decodes_through_its_rust_backend():
    tok = kit.tokenizer()
    assert streaming.plain_backend(tok) is tok.backend_tokenizer
    assert streaming.decodes_byte_level(tok.backend_tokenizer)


def test_myt5_keeps_its_byte_maps_where_we_look(tmp_path):
    (tmp_path / "maps.json").write_text('{"decompose_map": {}, "merge_map": {"61 62": "42 80"}}')
    tok = transformers.MyT5Tokenizer("maps.json")
    assert streaming.rewrites_bytes(tok)
    assert [streaming.rewritten_for_good(tok, ["7a", "42", "80"][:end]) for end in (1, 2, 3)] == [1, 1, 3]
