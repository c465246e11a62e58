"""What a host reads from disk: a tiny real model and data files."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

from tokguard import Report, check_checkpoint

import folders
import kit

MARKED = ("<unk>", "<s>", "</s>")


def model(name="model", *, spoiled=False, tok=None, chat=True):
    """With `spoiled`, the special tokens have the strip flags that transformers 4.34 left on its saves."""
    if tok is None:
        tok = folders.small(unk_token="<unk>", bos_token="<s>", additional_special_tokens=["</s>"])
    if not chat:
        tok.chat_template = None
    for token in (*MARKED, "<|done|>") if spoiled else ():
        kit.set_flags(tok, token, lstrip=True, rstrip=True)
    folders.saved(name, tok)
    kit.model_for(tok, attention_dropout=0.1).save_pretrained(name)
    return name


def jsonl(name, make_row, size=24, swap=None):
    rows = [(swap or {}).get(i) or make_row(i) for i in range(size)]
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def weights(folder):
    return {
        name: value.tolist() for file in Path(folder).glob("*.safetensors") for name, value in load_file(file).items()
    }


def stripping(folder):
    """The added tokens that are saved with a strip flag."""
    tokens = json.loads(Path(folder, "tokenizer.json").read_text())["added_tokens"]
    return {token["content"] for token in tokens if token["lstrip"] or token["rstrip"]}


def torchrun():
    """With two processes, on loopback."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    line = f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    return [sys.executable, "-m", *line.split()]


def on_two_ranks(module, *line):
    """`torchrun -m module`. Gives the exit code and the output."""
    command = [*torchrun(), "-m", module, *line]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | {"ACCELERATE_USE_CPU": "true"}, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=400)
        finally:
            process.terminate()  # torchrun ends its workers.
    return process.returncode, output


def copy_examples():
    shutil.copytree(kit.ROOT / "examples", "examples")


def run_guarded(*line, timeout=400, **variables):
    """`tokguard run`, with this environment's commands on the path."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-m", "tokguard", "run", *line]
    env = os.environ | {"PATH": path} | variables
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=env)


def stored_report(folder="out"):
    return Report.from_json(Path(folder, "tokguard-report.json").read_text())


def assert_sealed(*saves):
    for save in saves:
        assert Path(save, "tokguard.json").is_file()
        assert not kit.alarms(check_checkpoint(save))
