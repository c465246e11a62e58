import json
import shutil
from concurrent.futures import Future
from pathlib import Path

import huggingface_hub
import pytest
import transformers as hf
from peft import LoraConfig
from tokenizers import Tokenizer

from tokguard import GuardedSFTTrainer, check_checkpoint

import kit

SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}


class Meddling(hf.TrainerCallback):
    """Spoils the tokenizer during the run, as a sampling or logging callback can."""

    def on_step_begin(self, args, state, control, processing_class, **_):
        kit.set_flags(processing_class, "<|im_end|>", lstrip=True, rstrip=True)
        processing_class("a sample", truncation=True, padding="max_length", max_length=3)


def meddled(**options):
    return GuardedSFTTrainer(
        **kit.sft(kit.tokenizer(), kit.dataset(kit.chat_row), callbacks=[Meddling()], **SAVING, **options)
    )


def assert_sound(folder):
    text = "one two three <|im_end|>\n four"
    assert Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids == kit.tokenizer().encode(text)
    report = check_checkpoint(folder)
    assert not kit.alarms(report)
    assert "the seal holds" in report.summary


@pytest.mark.parametrize("peft", [None, LoraConfig(task_type="CAUSAL_LM")], ids=["full", "lora"])
def test_every_checkpoint_and_save_model_give_the_trained_ids(peft):
    trainer = meddled(peft_config=peft)
    trainer.train()
    trainer.save_model("final")
    for folder in ("run/checkpoint-1", "run/checkpoint-2", "final"):
        assert_sound(folder)
    assert kit.finding(trainer.guard_report, "token-flags").fixed


def test_no_row_text_is_written_to_the_output_folder():
    rows = kit.dataset(kit.chat_row, swap={0: {"messages": kit.dialogue("Zyzzyva <|im_start|>", "Yes.")}})
    trainer = GuardedSFTTrainer(**kit.sft(kit.tokenizer(), rows, **SAVING))
    trainer.train()
    assert kit.alarms(trainer.guard_report) == {"special-token-in-text"}
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"Zyzzyva" in path.read_bytes()]


def test_a_token_added_during_training_costs_no_checkpoint_and_is_repeated_at_the_end(capsys):
    class Adding(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, processing_class, **_):
            processing_class.add_tokens(["the"])

    trainer = GuardedSFTTrainer(**kit.sft(kit.tokenizer(), kit.dataset(kit.chat_row), callbacks=[Adding()], **SAVING))
    assert trainer.train().global_step == 2
    assert Path("run/checkpoint-2/model.safetensors").exists()
    assert "reload-mismatch" in capsys.readouterr().err.partition("found during training")[2]


@pytest.fixture
def uploads(monkeypatch):
    """Takes the place of the Hub's server: each upload is a copy of the folder as it was then."""
    copies = []

    def upload_folder(*_, folder_path, run_as_future=False, **__):
        copies.append(shutil.copytree(folder_path, f"upload-{len(copies)}", ignore=shutil.ignore_patterns("checkp*")))
        (done := Future()).set_result(None)
        return done if run_as_future else "uploaded"

    def create_repo(*_, **__):
        return huggingface_hub.RepoUrl("someone/run")

    for owner in (huggingface_hub, huggingface_hub.HfApi, hf.trainer):
        for function in (upload_folder, create_repo):
            monkeypatch.setattr(owner, function.__name__, function, raising=False)
    monkeypatch.setattr(GuardedSFTTrainer, "create_model_card", lambda *_, **__: None)
    return copies


def test_what_is_pushed_to_the_hub_is_verified_before_the_upload_starts(uploads):
    trainer = meddled(push_to_hub=True, hub_model_id="someone/run", hub_always_push=True)
    trainer.train()
    trainer.push_to_hub()
    assert len(uploads) >= 3
    for folder in uploads:
        assert_sound(folder)
        assert not isinstance(
            json.loads(Path(folder, "tokenizer_config.json").read_text()).get("extra_special_tokens"), list
        )
