"""Runs axolotl's commands, each in a process of its own, since axolotl patches the libraries that it uses."""

import importlib.util
import sys
from pathlib import Path

import pytest
import yaml

from integrations import forked, tiny

PLUGIN = "tokguard.integrations.axolotl.TokGuardPlugin"
QUICK = {
    "base_model": "model",
    "datasets": [{"path": "rows.jsonl", "type": "chat_template"}],
    "dataset_prepared_path": "prepared",
    "dataset_num_proc": 1,
    "dataloader_num_workers": 0,
    "output_dir": "out",
    "sequence_len": 128,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 1,
    "max_steps": 2,
    "save_steps": 1,
    "learning_rate": 0.001,
    "optimizer": "adamw_torch",
    "bf16": False,
    "fp16": False,
    "seed": 1,
    "plugins": [PLUGIN],
}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_modules": ["q_proj", "v_proj"]}
needs_axolotl = pytest.mark.skipif(not importlib.util.find_spec("axolotl"), reason="axolotl is not installed")


def in_a_process(function, *arguments):
    preloaded = ["axolotl.cli.config", "axolotl.cli.preprocess", "axolotl.train", "axolotl.core.builders"]
    return forked.call(function, *arguments, preloaded=preloaded, finally_=_report if function is _command else None)


def configure(**settings):
    if not Path("model").exists():
        tiny.model()
    config = {key: value for key, value in (QUICK | settings).items() if value is not None}
    Path("config.yml").write_text(yaml.safe_dump(config))


def attempt(command, **settings):
    """`axolotl COMMAND`. The outcome's value is the plugin's report."""
    configure(**settings)
    return in_a_process(_command, command)


def succeeding(command, **settings):
    outcome = attempt(command, **settings)
    assert outcome.error is None, outcome.output[-2500:]
    return outcome


def stopped(command, **settings):
    outcome = attempt(command, **settings)
    assert str(outcome.error).startswith("GuardError"), outcome.output[-4000:]
    return outcome


def _command(name):
    sys.argv[1:] = []
    importlib.import_module(f"axolotl.cli.{name}").do_cli("config.yml")


def _report():
    from axolotl.integrations.base import PluginManager

    return getattr(PluginManager.get_instance().plugins.get(PLUGIN), "report", None)
