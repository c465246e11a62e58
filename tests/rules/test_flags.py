import pickle

import pytest
from tokenizers import normalizers
from transformers import AddedToken, AutoTokenizer, ByT5Tokenizer, Wav2Vec2CTCTokenizer

from tokguard import GuardConfig, check_tokenizer, fix_tokenizer

import folders
import kit


def sentencepiece():
    """The SentencePiece backend, which transformers 5 no longer uses for Llama."""
    if kit.release("transformers") < (5, 0):
        return kit.tokenizer(kit.MISTRAL, use_fast=False)
    from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

    return SentencePieceBackend.from_pretrained(kit.mistral_folder())


def pure_python():
    ByT5Tokenizer(extra_ids=2).save_pretrained("byt5")
    return AutoTokenizer.from_pretrained("byt5")


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word", "normalized"])
def test_a_flag_that_the_files_have_off_is_found_and_repaired(flag):
    tok = kit.set_flags(folders.loaded(), "<|done|>", **{flag: True})
    found = kit.finding(check_tokenizer(tok), "token-flags")
    assert (found.severity, found.fixed) == ("warning", False)
    assert folders.flags_on(tok, "<|done|>") == {flag}

    repaired = kit.finding(fix_tokenizer(tok), "token-flags")
    assert (repaired.message, repaired.fixed) == (found.message, True)
    assert tok("a <|done|>\nb<|done|>c") == folders.loaded()("a <|done|>\nb<|done|>c")
    assert not fix_tokenizer(tok).findings


@pytest.mark.parametrize(
    ("build", "token"),
    [pytest.param(sentencepiece, "</s>", marks=kit.needs_sentencepiece), (pure_python, "<extra_id_0>")],
)
def test_python_backends_are_repaired_too(build, token):
    tok, text = build(), f"a {token}\nb"
    sound = tok(text)["input_ids"]
    kit.set_flags(tok, token, lstrip=True, rstrip=True)
    assert tok(text)["input_ids"] != sound
    assert "token-flags" in folders.fixed(fix_tokenizer(tok))
    assert tok(text)["input_ids"] == sound


def test_only_strip_flags_count_on_a_token_that_the_reference_lacks():
    tok = kit.set_flags(folders.loaded(), "<|tool|>", rstrip=True, normalized=True)
    fix_tokenizer(tok)
    assert folders.flags_on(tok, "<|tool|>") == {"normalized"}


def test_the_mark_of_transformers_4_34_is_repaired_although_the_files_have_it():
    tok = folders.small()
    for token in ("<unk>", "<s>", "</s>", "<|done|>"):
        kit.set_flags(tok, token, lstrip=True, rstrip=True)
    tok = AutoTokenizer.from_pretrained(folders.saved(tok=tok))
    assert "4.34" in str(kit.finding(fix_tokenizer(tok), "token-flags"))
    tok.save_pretrained("again")
    assert not folders.stores_strip_flags("again")


def test_a_token_that_falls_apart_after_normalization_is_repaired_without_a_reference():
    tok = folders.small()
    tok.backend_tokenizer.normalizer = normalizers.Prepend("_")
    kit.set_flags(tok, "<|tool|>", normalized=True)
    index = tok.convert_tokens_to_ids("<|tool|>")
    assert index not in tok("a<|tool|>")["input_ids"]
    fix_tokenizer(tok)
    assert index in tok("a<|tool|>")["input_ids"]


@pytest.mark.parametrize("build", [lambda: kit.tokenizer(kit.ROBERTA), ByT5Tokenizer, pure_python])
def test_flags_that_a_model_ships_with_stay(build):
    tok = build()
    before = repr(tok.added_tokens_decoder)
    assert not kit.alarms(fix_tokenizer(tok))
    assert repr(tok.added_tokens_decoder) == before


def test_a_flag_that_the_user_switched_off_is_not_switched_on():
    shipped = folders.saved(tok=kit.set_flags(folders.small(), "<|done|>", rstrip=True))
    tok = kit.set_flags(AutoTokenizer.from_pretrained(shipped), "<|done|>", rstrip=False)
    assert not kit.alarms(fix_tokenizer(tok))
    assert not folders.flags_on(tok, "<|done|>")


@pytest.mark.parametrize("config", [{"base": "base"}, {"repair_tokens": ["<|done|>"]}])
def test_flags_in_the_files_are_repaired_against_a_base_or_by_name(config):
    folders.saved("base")
    tok = AutoTokenizer.from_pretrained(folders.saved(tok=kit.set_flags(folders.small(), "<|done|>", rstrip=True)))
    assert not folders.fixed(fix_tokenizer(tok))
    assert folders.fixed(fix_tokenizer(tok, GuardConfig(**config))) == {"token-flags"}
    assert not folders.flags_on(tok, "<|done|>")


def test_an_added_word_can_be_named_and_stays_ordinary():
    tok = folders.small()
    tok.add_tokens([AddedToken("gadget", lstrip=True)])
    report = fix_tokenizer(tok, GuardConfig(repair_tokens=["gadget", "<typo>"]))
    assert not folders.flags_on(tok, "gadget")
    assert tok.decode(tok("a gadget")["input_ids"], skip_special_tokens=True) == "a gadget"
    assert "<typo>" in kit.finding(report, "token-flags").message


@pytest.mark.parametrize("config", [{"repair": False}, {"ignore": ["token-flags"]}])
def test_the_repair_can_be_switched_off(config):
    tok = kit.set_flags(folders.loaded(), "<|done|>", rstrip=True)
    before = pickle.dumps(tok)
    assert not folders.fixed(fix_tokenizer(tok, GuardConfig(**config)))
    assert pickle.dumps(tok) == before


def test_a_base_that_is_missing_is_reported_as_skipped(tmp_path):
    report = check_tokenizer(folders.loaded(), GuardConfig(base=tmp_path / "gone"))
    assert any(rule == "token-flags" and "does not exist" in reason for rule, reason in report.skipped)


def test_a_class_that_strips_around_every_token_does_not_bear_the_mark():
    folders.edit(".", "vocab.json", **{token: i for i, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|AB"])})
    assert "token-flags" not in folders.fixed(fix_tokenizer(Wav2Vec2CTCTokenizer("vocab.json")))
