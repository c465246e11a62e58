"""Seeded, distinct rows on disk, and tokenizers in local folders."""

import shutil

import numpy as np
from datasets import Dataset, load_from_disk
from transformers import AutoTokenizer

import kit
import traces


class Corpus:
    def __init__(self, folder, size):
        self.folder, self.size = folder, size
        self.cold = {}
        """TRL's preparation time for each kind of rows, once it is measured."""

    def tokenizer_folder(self, name=kit.CHAT, specials=0):
        folder = self.folder / f"{name.rpartition('/')[2]}-{specials}"
        if not folder.exists():
            tok = kit.tokenizer(name)
            tok.add_tokens([f"<|reserved_{i}|>" for i in range(specials)], special_tokens=True)
            tok.save_pretrained(folder)
        return folder

    def tokenizer(self, *args):
        return AutoTokenizer.from_pretrained(self.tokenizer_folder(*args))

    def with_qwen3s_template(self):
        tok = self.tokenizer()
        tok.add_tokens([f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")])
        tok.chat_template = traces.template()
        return tok

    def rows(self, kind, size=None, tokens=230, *, cold=False):
        """`cold` leaves no cache of an earlier preparation."""
        size = size or self.size
        folder = self.folder / f"{kind}-{size}-{tokens}"
        if cold:
            shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            if kind == "traces":
                traces.stored(list(map(traces.trace, range(size)))).save_to_disk(folder)
            else:
                Dataset.from_dict(self._columns(kind, size, tokens)).save_to_disk(folder)
        return load_from_disk(folder)

    def _columns(self, kind, size, tokens):
        pieces = kit.tokenizer().convert_ids_to_tokens(list(range(300, 12_000)))
        words = np.array([piece[1:] for piece in pieces if piece[0] == "Ġ" and piece.isalpha() and piece[1:].isascii()])
        random = np.random.default_rng(0)

        def texts(length):
            lengths = random.integers(length * 3 // 4, length * 5 // 4, size)
            return [" ".join(words[random.integers(len(words), size=count)].tolist()) + "." for count in lengths]

        if kind == "text":
            return {"text": texts(tokens)}
        spoken = tokens - 32  # The template writes the rest.
        questions, answers = texts(spoken // 3), texts(spoken - spoken // 3)
        if kind == "pairs":
            roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
            said = (questions, answers, texts(spoken - spoken // 3))
            return {
                name: [[{"role": role, "content": text}] for text in column]
                for (name, role), column in zip(roles.items(), said, strict=True)
            }
        chats = {"messages": list(map(kit.dialogue, questions, answers))}
        if kind == "options":
            return chats | {
                "chat_template_kwargs": [{"enable_thinking": True, "case": f"case {i}"} for i in range(size)]
            }
        return chats
