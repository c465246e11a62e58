"""Saves that llama.cpp's converter reads faithfully."""

import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tokguard import GuardConfig, GuardedSFTTrainer, check_checkpoint, fix_checkpoint, save_tokenizer

import folders
import kit
from export import llama

pytestmark = [llama.needed, pytest.mark.slow, pytest.mark.current_stack]
TEXTS = [*llama.PARAGRAPHS, "<|turn|>", "<|done|>"]


def differing(file, tok):
    return [text for text in TEXTS if llama.tokenize(file, text) != tok.encode(text, add_special_tokens=False)]


def plain_save(name="plain"):
    folder = llama.with_weights(name, tok := llama.tokenizer("sentencepiece"))
    tok.save_pretrained(folder)
    return folder, tok


@pytest.mark.parametrize("family", llama.FAMILIES)
def test_a_guarded_save_gives_llama_cpp_the_trained_ids(family):
    (folder, file), tok = llama.sound(family), llama.tokenizer(family)
    assert differing(file, tok) == []
    assert check_checkpoint(folder).findings == []
    rust, reloaded = Tokenizer.from_file(str(folder / "tokenizer.json")), AutoTokenizer.from_pretrained(folder)
    assert [rust.encode(text).ids for text in TEXTS] == reloaded(TEXTS)["input_ids"] == tok(TEXTS)["input_ids"]


def test_each_save_of_a_run_keeps_the_scores_without_a_word():
    tok = llama.tokenizer("sentencepiece")
    trainer = GuardedSFTTrainer(
        **kit.sft(tok, kit.dataset(kit.chat_row), max_steps=2, save_strategy="steps", save_steps=1)
    )
    trainer.train()
    trainer.save_model()
    trainer.save_model()
    assert trainer.guard_report.findings == check_checkpoint("run").findings == []
    assert len(list(Path("run").glob("**/tokenizer.model"))) == 3


def test_a_plain_save_converts_badly_and_the_advised_fix_cures_it():
    folder, tok = plain_save()
    assert differing(llama.convert(folder, "--vocab-only"), tok)
    found = kit.finding(check_checkpoint(folder), "serving-mismatch")
    assert (found.severity, "--base" in found.help) == ("warning", True)
    assert "serving-mismatch" in kit.alarms(fix_checkpoint(folder))
    fix_checkpoint(folder, kit.mistral_folder())
    assert kit.alarms(check_checkpoint(folder)) == set()
    assert differing(llama.convert(folder, "--vocab-only"), tok) == []


def test_the_file_alone_loses_added_tokens_and_fix_lists_them():
    folder, tok = plain_save()
    shutil.copy(kit.mistral_folder() / "tokenizer.model", folder)
    assert "lose <|turn|>, <|done|>" in kit.finding(check_checkpoint(folder), "serving-mismatch").message
    (lost, *_) = llama.said(check_checkpoint(llama.convert(folder, "--vocab-only"), folder))
    assert lost.startswith("error: the vocabulary lacks <|turn|>")
    assert kit.alarms(fix_checkpoint(folder)) == set()
    assert differing(llama.convert(folder, "--vocab-only"), tok) == []


@pytest.mark.parametrize("cure", ["fix", "save"])
def test_another_tokenizers_file_is_named_and_taken_out(cure):
    folder = llama.copy_of("byte-level")
    shutil.copy(kit.mistral_folder() / "tokenizer.model", folder)
    assert "another vocabulary" in kit.finding(check_checkpoint(folder), "serving-mismatch").message
    if cure == "fix":
        fix_checkpoint(folder)
        assert len(list(folder.glob("tokguard-originals/**/tokenizer.model*"))) == 1
    else:
        save_tokenizer(llama.tokenizer("byte-level"), folder)
    assert (check_checkpoint(folder).findings, (folder / "tokenizer.model").exists()) == ([], False)


def test_the_file_is_not_kept_for_a_vocabulary_that_was_changed():
    source, _ = plain_save("source")
    shutil.copy(kit.mistral_folder() / "tokenizer.model", source)
    file = source / "tokenizer.json"
    file.write_text(file.read_text().replace('"梦"', '"☃☃"'))
    save_tokenizer(AutoTokenizer.from_pretrained(source), "out")
    assert not Path("out/tokenizer.model").exists()


@pytest.mark.parametrize("config", [GuardConfig(repair=False), GuardConfig(ignore=["serving-mismatch"])])
def test_the_repair_can_be_switched_off(config):
    save_tokenizer(llama.tokenizer("sentencepiece"), "out", config)
    assert not Path("out/tokenizer.model").exists()


def test_a_model_that_does_not_generate_draws_no_warning():
    folder, _ = plain_save()
    folders.edit(folder, "config.json", architectures=["LlamaForSequenceClassification"])
    assert "serving-mismatch" not in kit.alarms(check_checkpoint(folder))


def test_a_tokenizer_without_the_first_space_keeps_that_in_llama_cpp():
    tok = kit.tokenizer(kit.MISTRAL, add_prefix_space=False)
    save_tokenizer(tok, llama.with_weights("out", tok))
    file = llama.convert("out", "--vocab-only")
    assert llama.tokenize(file, TEXTS[0]) == tok.encode(TEXTS[0], add_special_tokens=False)
    assert llama.said(check_checkpoint(file, "out")) == []
