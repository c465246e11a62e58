"""Real tokenizers, tiny real models and small datasets for the tests."""

import copy
import functools
import importlib.util
import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CHAT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
GPT2, T5, BERT = "openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"
ROBERTA, XLMR = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"
MISTRAL = "mistral"
SCRATCH = tempfile.TemporaryDirectory()


def release(package):
    return tuple(int(part) for part in version(package).split(".")[:2])


def needs(package, least, feature):
    """Skip a test on a stack that lacks the named feature."""
    return pytest.mark.skipif(release(package) < least, reason=f"{package} {version(package)} lacks {feature}")


def _reads_sentencepiece():
    try:
        importlib.import_module("sentencepiece.sentencepiece_model_pb2")
    except Exception:
        return False
    return True


_OLD_PROTOBUF = "this protobuf is too old for this sentencepiece, so no tokenizer.model loads"
needs_sentencepiece = pytest.mark.skipif(not _reads_sentencepiece(), reason=_OLD_PROTOBUF)


@functools.cache
def mistral_folder():
    """Mistral's SentencePiece model, from its makers' package, laid out as a tokenizer folder. Do not write to it."""
    if not _reads_sentencepiece():
        pytest.skip(_OLD_PROTOBUF)
    folder = Path(SCRATCH.name, "mistral")
    folder.mkdir()
    package = Path(importlib.util.find_spec("mistral_common").origin).parent
    shutil.copy(package / "data/tokenizer.model.v1", folder / "tokenizer.model")
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True, "add_eos_token": False}
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | tokens))
    return folder


@functools.cache
def _loaded(name, **options):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(mistral_folder() if name == MISTRAL else name, **options)


def tokenizer(name=CHAT, *, template=None, **options):
    """A fresh copy that a test may spoil."""
    fresh = copy.deepcopy(_loaded(name, **options))
    if template:
        fresh.chat_template = template
    return fresh


def set_flags(tok, content, **flags):
    from transformers import AddedToken

    flags.setdefault("normalized", False)
    tok.add_tokens([AddedToken(content, special=True, **flags)], special_tokens=True)
    return tok


def model_for(tok, **settings):
    """A one-layer Llama with seeded weights."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(7)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(tok), "bos_token_id": tok.bos_token_id, "eos_token_id": tok.eos_token_id}
    return AutoModelForCausalLM.from_config(LlamaConfig(**shape | tokens | settings))


QUICK = {
    "output_dir": "run",
    "max_steps": 1,
    "per_device_train_batch_size": 2,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
}


def sft(tok, rows, **options):
    """The arguments of an SFTTrainer. Options that SFTConfig knows go to it."""
    from trl import SFTConfig

    settings = {key: options.pop(key) for key in list(options) if key in SFTConfig.__dataclass_fields__}
    options["model"] = options.get("model") or model_for(tok)
    return {"args": SFTConfig(**QUICK | settings), "train_dataset": rows, "processing_class": tok, **options}


def dataset(make_row, size=24, swap=None):
    """`make_row(i)` for each row, except those that `swap` gives by number."""
    from datasets import Dataset

    swap = swap or {}
    return Dataset.from_list([swap[i] if i in swap else make_row(i) for i in range(size)])


def ask(i):
    return f"Which number follows {i}?"


def reply(i):
    return f"After it comes {i + 1}."


def dialogue(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def text_row(i):
    return {"text": f"{ask(i)} {reply(i)}"}


def chat_row(i):
    return {"messages": dialogue(ask(i), reply(i))}


def pair_row(i):
    return {"prompt": ask(i), "completion": f" {reply(i)}"}


def alarms(report):
    """The rules with an unrepaired warning or error."""
    return {finding.rule for finding in report.findings if finding.severity != "note" and not finding.fixed}


def finding(report, rule):
    """The worst finding of `rule`."""
    found = [entry for entry in report.findings if entry.rule == rule]
    assert found, f"no {rule} among {report.findings}"
    return found[0]
