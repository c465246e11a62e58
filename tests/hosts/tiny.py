"""What a host reads from disk: a tiny real model and data files."""

import json
import shutil
from pathlib import Path

import folders
from safetensors.torch import load_file

import kit

MARKED = ("<unk>", "<s>", "</s>")


def model(name="model", *, spoiled=False, tok=None):
    """With `spoiled`, the special tokens have the strip flags that transformers 4.34 left on its saves."""
    if tok is None:
        tok = folders.small(unk_token="<unk>", bos_token="<s>", additional_special_tokens=["</s>"])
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


def copy_examples():
    shutil.copytree(kit.ROOT / "examples", "examples")
