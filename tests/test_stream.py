import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from tokguard import StreamDecoder

import kit

FORCED = {"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True}


def myt5():
    """Capitals and an accent are decomposed, and morphemes get codes that begin with a freed capital's byte."""
    capitals = {f"{byte:02x}": f"41 {byte + 32:02x}" for byte in range(0x41, 0x5B)}
    merges = {b"the": "42 80", b"ing": "42 81", b"and": "43 80 80", "世界".encode(): "43 80 81"}
    maps = {"decompose_map": capitals | {"c3 a9": "65 cc 81"}, "merge_map": {k.hex(" "): v for k, v in merges.items()}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "maps.json").write_text(json.dumps(maps))
        return transformers.MyT5Tokenizer(f"{folder}/maps.json")


def sentencepiece():
    if kit.release("transformers") < (5, 0):
        return kit.tokenizer(kit.MISTRAL, use_fast=False)
    from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

    class Pieces(SentencePieceBackend):
        def convert_tokens_to_string(self, tokens):
            return self.sp_model.decode(tokens)

    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return Pieces(vocab_file=str(kit.mistral_folder() / "tokenizer.model"), **tokens)


def chained():
    tok = kit.tokenizer(kit.CHAT)
    tok.backend_tokenizer.decoder = decoders.Sequence([decoders.ByteLevel()])
    return tok


MAKERS = {
    "byte-level": lambda: kit.tokenizer(kit.CHAT),
    "byte-level, cleaning up": lambda: kit.tokenizer(kit.GPT2, clean_up_tokenization_spaces=True, **FORCED),
    "byte-level, asked to clean up": lambda: kit.tokenizer(kit.GPT2, clean_up_tokenization_spaces=True),
    "byte-level, chained": chained,
    "byte fallback": lambda: kit.tokenizer(kit.MISTRAL),
    "sentencepiece": sentencepiece,
    "unigram": lambda: kit.tokenizer(kit.T5, clean_up_tokenization_spaces=True),
    "wordpiece": lambda: kit.tokenizer(kit.BERT, clean_up_tokenization_spaces=True),
    "byt5": transformers.ByT5Tokenizer,
    "byt5, cleaning up": lambda: transformers.ByT5Tokenizer(clean_up_tokenization_spaces=True),
    "myt5": myt5,
}
if kit.release("transformers") < (5, 0):
    MAKERS |= {
        f"python {name}": functools.partial(kit.tokenizer, name, use_fast=False) for name in (kit.GPT2, kit.BERT)
    }
BYTEWISE = ["byte-level", "byte-level, chained", "byte fallback", "sentencepiece", "byt5", "myt5"]
WORDS = [" ", "  ", "\n", "\t", ".", " ,", " ' ", "'", " n", "'t", " 's", " 've", "the", "The", "and", "sing", "é", "e"]
WORDS += ["\ufffd", "世界", "섬", "👩‍👩‍👧", "𓀀", "\x00", "##", "▁", "unaffable", "<eos>", "<unk>"]
TEXTS = st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=16).map("".join)


@functools.cache
def load(kind):
    return MAKERS[kind]()


def encode(tok, text):
    return tok.encode(text.replace("<eos>", tok.eos_token or tok.sep_token), add_special_tokens=False)


def chunks(tok, ids, **options):
    decoder = StreamDecoder(tok, **options)
    return [*map(decoder.step, ids), decoder.flush()]


def stream(tok, ids, **options):
    return "".join(chunks(tok, ids, **options))


def byte_ids(kind, data):
    if kind.startswith("byte-level"):
        first = load(kind).tokenize("\x7f")[0]
        names = [chr(ord(first) + byte - 0x7F) if 0x7F <= byte <= 0xA0 else chr(byte) for byte in data]
        return load(kind).convert_tokens_to_ids(names)
    return [byte + 3 for byte in data]


@pytest.mark.parametrize("kind", MAKERS)
@given(text=TEXTS, skip=st.booleans())
def test_chunks_add_up_to_the_whole_decode(kind, text, skip):
    tok = load(kind)
    ids = encode(tok, text)
    assert stream(tok, ids, skip_special_tokens=skip) == tok.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("piece", ["\ufffd \ufffdé", "<eos>.", "<eos>" * 15 + "x", " " * 45 + "' s"])
def test_the_text_does_not_depend_on_how_many_tokens_came_before(kind, piece):
    tok = load(kind)
    for before in range(8):
        ids = encode(tok, "a " * before + piece)
        assert stream(tok, ids) == tok.decode(ids)


@pytest.mark.parametrize("kind", ["unigram", "wordpiece", "byte fallback"])
@given(data=st.data(), skip=st.booleans())
def test_sequences_that_encoding_never_gives_add_up_too(kind, data, skip):
    tok = load(kind)
    spaces = encode(tok, "a  ' s . <eos>   \n")
    ids = data.draw(st.lists(st.integers(259, 30_000) | st.sampled_from(spaces), max_size=20))
    assert stream(tok, ids, skip_special_tokens=skip) == tok.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback", "sentencepiece", "byt5"])
@given(text=TEXTS)
def test_each_whole_character_comes_out_at_once(kind, text):
    tok = load(kind)
    ids = encode(tok, text)
    whole, parts = tok.decode(ids), chunks(tok, ids)
    assert parts[-1] == ""
    for end in range(1, len(ids)):
        known = tok.decode(ids[:end]).rstrip("\ufffd")
        assert not whole.startswith(known) or "".join(parts[:end]).startswith(known)


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback", "sentencepiece", "byt5", "myt5", "wordpiece"])
def test_nothing_is_left_for_flush_after_a_word_or_a_literal_replacement_character(kind):
    tok = load(kind)
    assert chunks(tok, encode(tok, "a word \ufffd"))[-1] == chunks(tok, encode(tok, "a word"))[-1] == ""


@pytest.mark.parametrize("kind", MAKERS)
@settings(max_examples=25)
@given(data=st.data(), skip=st.booleans())
def test_text_goes_on_after_any_ids(kind, data, skip):
    tok = load(kind)
    ids = data.draw(st.lists(st.integers(-5, 400) | st.integers(0, len(tok) + 9) | st.integers(), max_size=50))
    assert stream(tok, [*ids, *encode(tok, "so it ends")], skip_special_tokens=skip).endswith(" it ends")


@pytest.mark.parametrize("kind", BYTEWISE)
@given(data=st.lists(st.sampled_from([b"\x80", b"\xbf", b"\xe3\x81", b"\xf0\x9f", "섬".encode(), "𓀀".encode(), b"z"])))
def test_invalid_bytes_cost_only_themselves(kind, data):
    raw = b"".join(data)
    text = stream(load(kind), byte_ids(kind, raw))
    assert text == raw.decode(errors="ignore" if "t5" in kind else "replace")


def test_a_space_after_invalid_bytes_at_the_start_is_kept():
    tok = load("byte fallback")
    assert stream(tok, [*byte_ids("byte fallback", b"\x80"), *encode(tok, "end")]) == "\ufffd end"


@pytest.mark.parametrize("kind", BYTEWISE)
@pytest.mark.parametrize("stray", [-100, 2**32, 10**30, 4_000_000, "eos"])
def test_unknown_and_skipped_ids_do_not_break_a_character(kind, stray):
    tok = load(kind)
    ids = encode(tok, "a 𓀀 b")
    mixed = [each for token in ids for each in (token, *[tok.eos_token_id if stray == "eos" else stray] * 40)]
    assert stream(tok, mixed, skip_special_tokens=True) == tok.decode(ids)


@pytest.mark.parametrize("kind", [*BYTEWISE, "unigram"])
@pytest.mark.parametrize("run", ["invalid", "cut", "special", "space", "unknown"])
def test_the_work_on_a_long_run_is_linear(kind, run):
    tok, decoded = load(kind), []
    token = {
        "special": tok.eos_token_id,
        "space": encode(tok, "1 2" if kind != "unigram" else "𓀀")[-2],
        "unknown": 10**6,
    }
    token |= dict(zip(["invalid", "cut"], byte_ids(kind, b"\x80\xe3"), strict=True))
    decoder = StreamDecoder(tok, skip_special_tokens=True)
    decode = decoder._decode
    decoder._decode = lambda ids, skip: decoded.append(len(ids)) or decode(ids, skip)
    ids = [*encode(tok, "a"), *[token[run]] * 1000, *encode(tok, "so it ends")]
    text = "".join(map(decoder.step, ids)) + decoder.flush()
    assert sum(decoded) < 40 * len(ids)
    assert text == tok.decode(ids, skip_special_tokens=True) if run == "space" else text.endswith(" it ends")


@pytest.mark.parametrize("kind", MAKERS)
def test_flush_readies_the_decoder_for_another_sequence(kind):
    tok = load(kind)
    decoder, ids = StreamDecoder(tok), encode(tok, "Then , it ' 𓀀")
    for sequence in (ids[:-1], ids[:-4], [], ids):
        assert [*map(decoder.step, sequence), decoder.flush()] == chunks(tok, sequence)


@pytest.mark.parametrize("convert", [np.array, torch.tensor, lambda ids: torch.tensor(ids)[:, None]])
def test_ids_may_be_numpy_or_torch_scalars(convert):
    tok = load("byte fallback")
    assert stream(tok, convert([*encode(tok, "Hello 𓀀"), -100])) == "Hello 𓀀"


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback", "wordpiece"])
@given(text=TEXTS, skip=st.booleans())
def test_a_bare_rust_tokenizer_streams(kind, text, skip):
    bare, ids = load(kind).backend_tokenizer, encode(load(kind), text)
    assert stream(bare, ids, skip_special_tokens=skip) == bare.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("decoder", [None, decoders.BPEDecoder(), decoders.CTC()])
@given(ids=st.lists(st.integers(0, 6)))
def test_other_rust_decoders_stream(decoder, ids):
    bare = Tokenizer(models.BPE({name: i for i, name in enumerate(["a", "b</w>", "|", "<pad>", "<0x80>", "."])}, []))
    bare.decoder = decoder
    assert stream(bare, ids) == bare.decode(ids)


def test_text_is_not_repeated_where_a_tokenizer_moves_earlier_spaces():
    tok = kit.tokenizer(kit.T5, use_fast=False)
    ids = encode(tok, "世 one two 界 three")
    assert stream(tok, ids).replace(" ", "") == tok.decode(ids).replace(" ", "")


@pytest.mark.parametrize("skip", [True, False])
def test_added_tokens_stream_as_they_decode(skip):
    tok = kit.tokenizer()
    tok.add_tokens(["café", "two words", "世界", "\ufffd!"])
    tok.add_tokens(["<｜end｜>"], special_tokens=True)
    ids = encode(tok, "café two words世界<｜end｜>\ufffd! ok")
    assert stream(tok, ids, skip_special_tokens=skip) == tok.decode(ids, skip_special_tokens=skip)


def test_a_class_that_decodes_in_its_own_way_is_followed():
    class Shouting(transformers.PreTrainedTokenizerFast):
        def _decode(self, *args, **kwargs):
            return super()._decode(*args, **kwargs).upper()

    tok = load("byte-level")
    assert stream(Shouting(tokenizer_object=tok.backend_tokenizer), encode(tok, "hi 𓀀")) == "HI 𓀀"


def test_a_processor_streams_through_its_tokenizer():
    tok = load("byte-level")
    processor = transformers.Speech2TextProcessor.__new__(transformers.Speech2TextProcessor)
    processor.tokenizer = tok
    assert stream(processor, encode(tok, "Hello 𓀀")) == "Hello 𓀀"


def test_a_name_in_place_of_a_tokenizer_is_refused():
    with pytest.raises(TypeError, match="needs a tokenizer or a processor, not a str"):
        StreamDecoder(kit.GPT2)


def test_importing_it_loads_neither_torch_nor_transformers():
    code = "import sys; from tokguard import StreamDecoder; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
