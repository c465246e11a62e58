"""What llama.cpp's converter and loader do with a vocabulary, as of build 9222."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
MATCHED_WHOLE = (UNKNOWN, CONTROL, USER_DEFINED)
"""A token of another type is never found in a text, and falls into pieces."""

BY_SCORES, BY_MERGES = ("llama",), ("gpt2", "gemma4")
"""The values of `tokenizer.ggml.model` whose tokens are stored as the tokenizer has them."""

DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
"""For a file that names none."""

STOP_NAMES = frozenset(
    """<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> <|endoftext|> <|end_of_text|>
    <end_of_turn> <end_of_utterance> <turn|> <|tool_response> <eos> </s> <EOT> _<EOT> [EOT] [EOS]
    <｜end▁of▁sentence｜>""".split()  # noqa: SIM905
)
"""The loader stops at these, and matches them whole, whatever the file says."""

_SPLITTERS_WITH_BOS = frozenset(
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 tekken pixtral chameleon".split()  # noqa: SIM905
)
_NAMES_THAT_STRIP = ("phi3", "phi-3")
NEVER_STRIP = frozenset({"<unk>", "<s>", "<|endoftext|>"})
"""Under such a name, all other special tokens eat the whitespace after them. The load fails without these."""

_CONVERTED_FROM_MERGES = ("Gemma4",)
_TRY_SENTENCEPIECE_FIRST = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3")

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""What llama-server writes for a file without a template."""

BITS = {0: 32, 1: 16, 2: 4.5, 3: 5, 6: 5.5, 7: 6, 8: 8.5, 10: 2.625, 11: 3.4375, 12: 4.5, 13: 5.5, 14: 6.5625, 30: 16}
"""For each weight, by a tensor's type. The others take at least one."""


def adds_bos(stored: object, model: object, splitter: object) -> bool:
    if splitter == "gemma4":
        return True
    return stored if isinstance(stored, bool) else model in BY_SCORES or splitter in _SPLITTERS_WITH_BOS


def strips_by_name(name: str) -> bool:
    return any(part in name.lower() for part in _NAMES_THAT_STRIP)


def needs_no_scores(architectures: list[str]) -> bool:
    return any(kind.startswith(_CONVERTED_FROM_MERGES) for kind in architectures)


def reads_any_tokenizer_model(architectures: list[str]) -> bool:
    return any(kind.startswith(_TRY_SENTENCEPIECE_FIRST) for kind in architectures)


def by_scores(text: str, scored: Mapping[str, float]) -> list[str]:
    """The pieces of a text: the neighbours whose join scores highest are merged first."""
    pieces = list(text)
    while joins := [(scored[a + b], -at) for at, (a, b) in enumerate(pairwise(pieces)) if a + b in scored]:
        at = -max(joins)[1]
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return pieces
