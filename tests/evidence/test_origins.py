"""Where a tokenizer or a base model came from, and a Hub cache that stays as usable as it was."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokguard import GuardedSFTTrainer, fix_tokenizer

import folders
import kit

OLD, NEW = "0" * 40, "1" * 40


def stripping():
    return kit.set_flags(folders.small(), "<|turn|>", rstrip=True)


def cached(cache, name, commit, source, branch="main"):
    repository = Path(cache, f"models--{name.replace('/', '--')}")
    shutil.copytree(source, repository / "snapshots" / commit)
    folders.edit(repository / "snapshots" / commit, "config.json")
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / branch).write_text(commit)


@pytest.mark.parametrize("root", [folders.small, lambda: kit.tokenizer(kit.T5)], ids=["same words", "other words"])
def test_a_tokenizer_from_a_subfolder_is_held_against_that_and_not_the_root(root):
    folders.saved("model", root()), folders.saved("model/other", stripping())
    tok = AutoTokenizer.from_pretrained("model", subfolder="other")
    assert not folders.fixed(fix_tokenizer(tok))
    kit.set_flags(tok, "<|done|>", lstrip=True)
    assert folders.fixed(fix_tokenizer(tok)) == {"token-flags"}
    assert (folders.flags_on(tok, "<|turn|>"), folders.flags_on(tok, "<|done|>")) == ({"rstrip"}, set())


@pytest.mark.parametrize("cache", ["usual", "another"])
def test_a_tokenizer_at_a_revision_is_not_repaired_to_match_main(cache, monkeypatch):
    if cache == "another" and kit.release("transformers") < (5, 0):
        pytest.skip("transformers 4 keeps nothing that tells two revisions with the same words apart")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("usual").absolute()))
    cached("usual", "owner/model", NEW, folders.saved("new"))
    cached(cache, "owner/model", OLD, folders.saved("old", stripping()), branch="first")
    tok = AutoTokenizer.from_pretrained("owner/model", revision="first", cache_dir=cache, local_files_only=True)
    fix_tokenizer(tok)
    assert folders.flags_on(tok, "<|turn|>") == {"rstrip"}


def test_an_adapter_keeps_its_stop_id_when_the_base_is_in_another_cache():
    kit.model_for(folders.small(), eos_token_id=folders.END).save_pretrained(folders.saved("base"))
    cached("cache", "owner/model", OLD, "base")
    where = {"cache_dir": "cache", "local_files_only": True}
    tok, model = (kind.from_pretrained("owner/model", **where) for kind in (AutoTokenizer, AutoModelForCausalLM))
    model.generation_config.eos_token_id = [folders.END, folders.DONE]
    lora = LoraConfig(r=2, task_type="CAUSAL_LM")
    trainer = GuardedSFTTrainer(**kit.sft(tok, kit.dataset(kit.chat_row), model=model, peft_config=lora))
    trainer.model.save_pretrained = lambda *args, **kwargs: None  # PEFT would ask the Hub about this name.
    trainer.save_model("adapter")
    assert folders.DONE in json.loads(Path("adapter/generation_config.json").read_text())["eos_token_id"]
    assert kit.finding(trainer.guard_report, "stop-not-configured").fixed


@pytest.mark.slow
@pytest.mark.parametrize("outdated", [True, False])
def test_checking_a_hub_name_leaves_what_is_cached_usable_offline(outdated):
    real = Path(snapshot_download(kit.GPT2, allow_patterns="config.json"))
    kit.model_for(folders.small(), vocab_size=50_257).save_pretrained("tiny")
    Path("tiny/config.json").write_bytes(Path("tiny/config.json" if outdated else real / "config.json").read_bytes())
    cached("cache", kit.GPT2, commit := OLD if outdated else real.name, "tiny")
    command = [sys.executable, "-m", "tokguard", "check", kit.GPT2]
    done = subprocess.run(command, env=os.environ | {"HF_HUB_CACHE": "cache"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    offline = Path(snapshot_download(kit.GPT2, cache_dir="cache", local_files_only=True))
    assert (offline.name, (offline / "model.safetensors").exists()) == (commit, True)


@kit.needs("transformers", (5, 0), "a record of the flags that a tokenizer was loaded with")
@pytest.mark.parametrize(("own", "other"), [("", "checkpoint-1"), ("inner", "")])
def test_a_flag_is_not_excused_by_a_folder_that_the_tokenizer_did_not_come_from(own, other):
    folders.saved(f"model/{own}"), folders.saved(f"model/{other}", stripping())
    tok = kit.set_flags(AutoTokenizer.from_pretrained("model", subfolder=own), "<|turn|>", rstrip=True)
    assert folders.fixed(fix_tokenizer(tok)) == {"token-flags"}
