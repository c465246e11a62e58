"""Runs axolotl's commands, each in a process of its own, since axolotl patches the libraries that it uses.

The processes are forked from a server that has imported axolotl once.
"""

import gc
import importlib.util
import multiprocessing
import os
import pickle
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import yaml

from integrations import tiny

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


@dataclass
class Outcome:
    value: Any
    error: str | None
    """The exception's class and text."""
    output: str

    @property
    def report(self):
        return self.value


def in_a_process(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    preloaded = ["axolotl.cli.config", "axolotl.cli.preprocess", "axolotl.train", "axolotl.core.builders", "pytest"]
    context.set_forkserver_preload(preloaded)
    process = context.Process(target=_call, args=(function, arguments))
    process.start()
    process.join(240)
    process.kill()
    output = Path("output.txt").read_text()
    assert process.exitcode == 0, output[-3000:]
    return Outcome(*pickle.loads(Path("outcome.pickle").read_bytes()), output)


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


def _call(function, arguments):
    with open("output.txt", "w") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    # Workers that are spawned would import everything again.
    multiprocessing.set_start_method("fork", force=True)
    gc.freeze()  # axolotl collects garbage at every save, which would take most of the time.
    value = error = None
    try:
        value = function(*arguments)
    except Exception as raised:
        traceback.print_exc()
        error = f"{type(raised).__name__}: {raised}"
    if function is _command:
        from axolotl.integrations.base import PluginManager

        value = getattr(PluginManager.get_instance().plugins.get(PLUGIN), "report", None)
    Path("outcome.pickle").write_bytes(pickle.dumps((value, error)))
