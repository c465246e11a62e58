import inspect

import pytest
import transformers
from tokenizers import AddedToken

from tokguard.upstream import portability, tokenizer

import folders
import kit


def held_tokens(value):
    if isinstance(value, AddedToken):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from held_tokens(item)


def test_every_attribute_that_holds_a_token_is_repaired():
    spoiled = AddedToken("<|x|>", rstrip=True, special=True)
    for build in (folders.small, lambda **options: transformers.ByT5Tokenizer(extra_ids=0, **options)):
        tok = build(eos_token=spoiled, additional_special_tokens=[spoiled])
        tokenizer.switch_off(tok, {"<|x|>": ["rstrip"]})
        copies = [token for token in held_tokens([vars(tok), tok.added_tokens_decoder]) if token.content == "<|x|>"]
        assert len(copies) > 1
        assert not any(token.rstrip for token in copies)


@kit.needs_sentencepiece
def test_a_tokenizer_remembers_the_folder_of_its_files():
    assert {file.parent for file in tokenizer.loaded_files(kit.tokenizer(kit.MISTRAL))} == {kit.mistral_folder()}


def test_byte_maps_are_found(tmp_path):
    assert {"74 68": "52 85"} in tokenizer.byte_maps(folders.byte_rewriter(tmp_path, {"74 68": "52 85"}))


def test_templates_compile_with_the_extensions_of_transformers():
    tokenizer.compile_template("{% generation %}a{% endgeneration %}{% for m in x %}{% break %}{% endfor %}")


@kit.needs("transformers", (5, 0), "a save that forgets legacy")
@kit.needs_sentencepiece
def test_legacy_is_still_forgotten():
    assert tokenizer.unsaved_settings(kit.tokenizer(kit.MISTRAL, legacy=True)) == {"legacy": True}


@pytest.mark.skipif(kit.release("transformers") >= (5, 0), reason="describes transformers 4")
def test_the_defaults_of_version_4_are_as_listed():
    for family, adds in portability.ADDS_BOS_IN_4.items():
        kind = getattr(transformers, f"{family}TokenizerFast")
        assert inspect.signature(kind.__init__).parameters["add_bos_token"].default is adds
