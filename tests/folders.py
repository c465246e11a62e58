"""Small real tokenizers that load in milliseconds, and ways to save and edit their folders."""

import functools
import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, MyT5Tokenizer, PreTrainedTokenizerFast

import kit

TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
END, DONE = 0, 2


@functools.cache
def _trained():
    rust = Tokenizer(models.BPE())
    rust.pre_tokenizer, rust.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"special_tokens": ["<|end|>", "<|turn|>", "<|done|>"], "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    rust.train_from_iterator([f"{kit.ask(i)} {kit.reply(i)} two plain words" for i in range(30)], trainer)
    return rust.to_str()


def small(**options):
    """A byte-level chat tokenizer, built in memory."""
    defaults = {"eos_token": "<|done|>", "pad_token": "<|end|>", "chat_template": TURNS}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_trained()), **defaults | options)


def byte_rewriter(folder, merges):
    capitals = {f"{code:02x}": f"{code + 32:02x} 41" for code in range(ord("A"), ord("Z") + 1)}
    maps = Path(folder, "maps.json")
    maps.write_text(json.dumps({"decompose_map": capitals, "merge_map": merges}))
    return MyT5Tokenizer(str(maps), extra_ids=4)


def saved(name="model", tok=None):
    """An unsealed folder that every supported version reads."""
    (tok or small()).save_pretrained(name)
    edit(name, "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return Path(name)


def loaded(name="source"):
    """`small()`, loaded from files that it can be compared with."""
    return AutoTokenizer.from_pretrained(saved(name))


def read(folder, name):
    return json.loads(Path(folder, name).read_text())


def edit(folder, name, change=None, **keys):
    stored = (read(folder, name) if Path(folder, name).exists() else {}) | keys
    if change:
        change(stored)
    Path(folder, name).write_text(json.dumps(stored))


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def flags_on(tok, content):
    token = tok.added_tokens_decoder[tok.convert_tokens_to_ids(content)]
    return {flag for flag in ("lstrip", "rstrip", "single_word", "normalized") if getattr(token, flag)}


def stores_strip_flags(folder):
    texts = ("".join(file.read_text().split()) for file in Path(folder).glob("*.json"))
    return any('strip":true' in text for text in texts)


def fixed(report):
    return {finding.rule for finding in report.findings if finding.fixed}
