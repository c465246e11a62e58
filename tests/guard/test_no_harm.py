import random
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import load_from_disk
from peft import LoraConfig
from trl import SFTTrainer

from tokguard import GuardedSFTTrainer, TokGuardCallback

import kit

GUARDS = {
    "trainer": GuardedSFTTrainer,
    "callback": lambda **options: SFTTrainer(**options, callbacks=[TokGuardCallback(options["processing_class"])]),
}
RUNS = {
    "chat": lambda: (kit.dataset(kit.chat_row), {}),
    "lora": lambda: (kit.dataset(kit.pair_row), {"peft_config": LoraConfig(lora_dropout=0.3, task_type="CAUSAL_LM")}),
    "packed": lambda: (kit.dataset(kit.text_row), {"packing": True, "packing_strategy": "wrapped", "max_length": 16}),
    "stream": lambda: (kit.dataset(kit.chat_row).to_iterable_dataset().shuffle(seed=1, buffer_size=5), {}),
    "random formatter": lambda: (
        kit.dataset(kit.text_row),
        {"formatting_func": lambda row: f"{row['text']} {random.random()} {np.random.rand()}"},
    ),
}


def weights_after(build, run):
    tok = kit.tokenizer()
    rows, options = RUNS[run]()
    random.seed(3)
    np.random.seed(3)
    model = kit.model_for(tok, attention_dropout=0.3)
    settings = {"max_steps": 3, "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 2}
    trainer = build(**kit.sft(tok, rows, model=model, **settings, **options))
    trainer.train()
    return trainer.model.state_dict()


@pytest.mark.parametrize("run", RUNS)
def test_a_guarded_run_with_dropout_ends_with_the_same_weights(run):
    bare = weights_after(SFTTrainer, run)
    for name, build in GUARDS.items():
        guarded = weights_after(build, run)
        assert all(torch.equal(bare[key], guarded[key]) for key in bare), name


@pytest.mark.parametrize("options", [{}, {"max_length": 48}, {"packing": True, "max_length": 128}])
def test_the_datasets_cache_of_a_bare_run_is_hit(options):
    kit.dataset(kit.chat_row).save_to_disk("rows")
    bare = SFTTrainer(**kit.sft(kit.tokenizer(), load_from_disk("rows"), **options))
    cached = set(Path("rows").iterdir())
    guarded = GuardedSFTTrainer(
        **kit.sft(kit.tokenizer(), load_from_disk("rows"), **options), guard={"on_error": "warn"}
    )
    assert guarded.train_dataset._fingerprint == bare.train_dataset._fingerprint
    assert guarded.train_dataset.to_list() == bare.train_dataset.to_list()
    assert set(Path("rows").iterdir()) == cached


def test_a_sound_run_prints_a_few_lines(capsys):
    GuardedSFTTrainer(**kit.sft(kit.tokenizer(), kit.dataset(kit.chat_row)))
    lines = capsys.readouterr().err.partition("tokguard: ")[2].splitlines()
    assert lines[0].startswith("no problems in all 24 rows")
    assert "trained on" in lines[1]
    assert len(lines) <= 3
