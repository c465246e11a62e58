import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from transformers import AutoTokenizer

from tokguard import GuardConfig, check_checkpoint, fix_checkpoint, save_tokenizer

import folders
import kit

CAUSAL = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


def swap_two_ids(stored):
    vocab = stored["model"]["vocab"]
    vocab["þ"], vocab["ÿ"] = vocab["ÿ"], vocab["þ"]


def test_a_sound_folder_is_quiet_and_is_not_written_to():
    folder = folders.saved()
    kit.model_for(folders.small(), vocab_size=400).save_pretrained(folder)
    before = folders.contents(folder)
    assert not check_checkpoint(folder).findings
    assert folders.contents(folder) == before


@kit.needs_sentencepiece
def test_a_sentencepiece_folder_is_quiet():
    assert not kit.alarms(check_checkpoint(kit.mistral_folder()))


@pytest.mark.parametrize(
    "change",
    [
        lambda: folders.edit("out", "tokenizer.json", normalizer={"type": "Lowercase"}),
        lambda: folders.edit("out", "tokenizer.json", swap_two_ids),
        lambda: folders.edit("out", "tokenizer_config.json", eos_token="<|end|>"),
        lambda: Path("out/chat_template.jinja").unlink(),
    ],
)
def test_a_change_after_sealing_is_a_reload_mismatch(change):
    save_tokenizer(folders.small(), "out")
    change()
    assert kit.finding(check_checkpoint("out"), "reload-mismatch").severity == "error"


def test_a_seal_in_a_newer_format_says_so_and_is_left_alone():
    save_tokenizer(folders.small(), "out")
    folders.edit("out", "tokguard.json", format=99)
    before = folders.contents("out")
    found = kit.finding(fix_checkpoint("out"), "checkpoint-unreadable")
    assert "format 99" in found.message
    assert "upgrade" in found.help
    assert folders.contents("out") == before


@pytest.mark.parametrize(
    "change",
    [
        lambda: folders.edit("model", "tokenizer.json", swap_two_ids),
        lambda: folders.edit("model", "tokenizer_config.json", eos_token="<|end|>"),
        lambda: Path("model/chat_template.jinja").unlink(),
    ],
)
def test_drift_from_the_base_is_found_and_its_files_clear_it(change):
    base, folder = folders.saved("base"), folders.saved()
    change()
    assert kit.alarms(check_checkpoint(folder, base)) == {"base-drift"}
    shutil.copytree(base, folder, dirs_exist_ok=True)
    assert not check_checkpoint(folder, base).findings


def test_added_tokens_a_template_and_a_pad_token_are_no_drift():
    base, tok = folders.saved("base", folders.small(pad_token=None, chat_template=None)), folders.small()
    tok.add_tokens(["plain", "w", "<new>"])
    assert not check_checkpoint(folders.saved(tok=tok), base).findings


def test_a_seal_outranks_the_base():
    save_tokenizer(kit.set_flags(folders.small(eos_token="<|end|>"), "<|done|>", rstrip=True), "out")
    assert not kit.alarms(check_checkpoint("out", folders.saved("base")))


def test_an_adapter_is_compared_with_its_base_model_on_disk():
    base = folders.saved("base")
    folders.edit(base, "config.json", **CAUSAL, vocab_size=320, eos_token_id=folders.END)
    tok = kit.set_flags(folders.small(), "<|done|>", rstrip=True)
    tok.add_tokens([f"<new{i}>" for i in range(30)])
    adapter = folders.saved("adapter", tok)
    folders.edit(adapter, "adapter_config.json", base_model_name_or_path="base", task_type="CAUSAL_LM")
    assert kit.alarms(check_checkpoint(adapter)) == {"token-flags", "stop-not-configured", "id-out-of-range"}

    rows = {"base_model.model.model.embed_tokens.weight": np.zeros((len(tok), 2), np.float32)}
    save_file(rows, adapter / "adapter_model.safetensors")
    assert not kit.alarms(fix_checkpoint(adapter))


def test_a_token_beyond_the_saved_embedding_is_an_error_until_it_is_resized():
    model = kit.model_for(tok := folders.small())
    tok.add_special_tokens({"pad_token": "[PAD]"})
    model.save_pretrained(folder := folders.saved(tok=tok))
    assert "[PAD]" in kit.finding(check_checkpoint(folder), "id-out-of-range").message
    model.resize_token_embeddings(len(tok), mean_resizing=False)
    model.save_pretrained(folder)
    assert not check_checkpoint(folder).findings


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_a_terminator_that_is_no_stop_id_is_found_and_fixed(name):
    folder = folders.saved(tok=folders.small(eos_token="<|end|>"))
    folders.edit(folder, "config.json", **CAUSAL)
    folders.edit(folder, name, eos_token_id=folders.END)
    assert "<|done|>" in kit.finding(check_checkpoint(folder), "stop-not-configured").message
    assert folders.fixed(fix_checkpoint(folder)) == {"stop-not-configured"}
    assert folders.read(folder, "generation_config.json")["eos_token_id"] == [folders.END, folders.DONE]


def test_a_classifier_needs_no_stop_ids():
    folder = folders.saved()
    folders.edit(folder, "config.json", architectures=["LlamaForSequenceClassification"], eos_token_id=7)
    assert not check_checkpoint(folder).findings


def test_each_checkpoint_of_a_run_is_checked():
    for name in ("checkpoint-2", "checkpoint-10", "final"):
        save_tokenizer(folders.small(), f"run/{name}")
    Path("run/checkpoint-10/tokenizer.json").write_text("{")
    (found,) = check_checkpoint("run").findings
    assert (found.rule, found.where) == ("checkpoint-unreadable", "checkpoint-10")


def test_a_rule_can_be_ignored():
    folder = folders.saved()
    folders.edit(folder, "generation_config.json", eos_token_id=7)
    assert not check_checkpoint(folder, config=GuardConfig(ignore="stop-not-configured")).findings


@kit.needs("transformers", (5, 0), "the saved forms of version 5")
@kit.needs_sentencepiece
def test_a_folder_that_a_plain_save_would_change_gets_a_note():
    shutil.copytree(kit.mistral_folder(), "model")
    folders.edit("model", "tokenizer_config.json", legacy=True)
    assert kit.finding(check_checkpoint("model"), "reload-mismatch").severity == "note"
    save_tokenizer(AutoTokenizer.from_pretrained("model"), "again")
    assert not kit.alarms(check_checkpoint("again"))


def test_a_mask_token_without_a_row_is_only_a_note_for_a_model_that_generates():
    folder = folders.saved(tok=folders.small(mask_token="<mask>"))
    folders.edit(folder, "config.json", **CAUSAL, vocab_size=len(folders.small()))
    assert kit.finding(check_checkpoint(folder), "id-out-of-range").severity == "note"
