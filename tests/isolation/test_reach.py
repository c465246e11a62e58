"""Which code may be run ahead of the host."""

import collections
import functools
import itertools
import json
import os
import queue
import random
import re
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from datasets import Dataset, IterableDataset, interleave_datasets, load_dataset
from torch.nn.utils.rnn import pad_sequence
from trl import SFTTrainer

from tokguard import guarded_map, per_row
from tokguard.isolation.reach import Reach

import kit
from rules.trials import small

PROMPTS = {"short": "Q: {q}\nA: {a}"}
ROWS = [{"input_ids": [5, 6, 2], "text": "a"}, {"input_ids": [7, 2], "text": "b"}]
COUNT = 0


def stream():
    return kit.dataset(kit.text_row).to_iterable_dataset(2)


def on_disk():
    Path("rows.jsonl").write_text("".join(json.dumps(kit.text_row(i)) + "\n" for i in range(4)))
    return "rows.jsonl"


def with_tokenizer(make):
    return lambda: make(small())


class Listed(torch.utils.data.Dataset):
    def __init__(self, data, tok=None):
        self.data, self.tok, self.unused = data, tok, random.Random(0)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, i):
        return self.data[i]


class Tokenizing(Listed):
    def __getitem__(self, i):
        encoded = self.encode(self.data[i])
        encoded["labels"] = encoded["input_ids"].copy()
        encoded["labels"][:1] = [-100]
        return encoded

    def encode(self, row):
        return self.tok(row["text"], truncation=True, max_length=8)


class FromColumns(Listed):
    def __getitem__(self, i):
        item = {name: torch.tensor(column[i]) for name, column in self.data.items()}
        item["labels"] = item["input_ids"].clone()
        return item


class CopiesItsRow(Listed):
    def __getitem__(self, i):
        item = dict(self.data[i])
        item["labels"] = item["input_ids"] + [2]
        return item


class WritesIntoItsRow(Listed):
    def __getitem__(self, i):
        row = self.data[i]
        row["input_ids"].append(2)
        return row


class WritesThroughACopy(Listed):
    def __getitem__(self, i):
        row = dict(self.data[i])
        row["input_ids"] += [2]
        return row


class WritesThroughAHelper(Listed):
    def __getitem__(self, i):
        return self.finish(self.data[i])

    def finish(self, row):
        row["n"] = row.get("n", 0) + 1
        return row


class WritesIntoAnInnerDataset(Listed):
    def __getitem__(self, i):
        row = self.data[i]
        del row["text"]
        return row


class OpensOnFirstUse(Listed):
    def __getitem__(self, i):
        if self.tok is None:
            self.tok = Path("rows.jsonl").read_text()
        return self.data[i]


class Counting:
    calls = 0

    def __call__(self, rows):
        type(self).calls += 1


@dataclass
class Padding:
    pad: int

    def __call__(self, rows):
        ids = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True, self.pad)
        labels = ids.clone()
        labels[ids == self.pad] = -100
        return {"input_ids": ids, "labels": labels.to(torch.long), "attention_mask": ids.ne(self.pad)}


class Extended(hf.DataCollatorForLanguageModeling):
    def torch_call(self, rows):
        batch = super().torch_call(rows)
        batch["labels"][:, 0] = -100
        return batch


class ExtendedWithState(hf.DataCollatorForLanguageModeling):
    def torch_call(self, rows):
        self.calls = 1
        return super().torch_call(rows)


class ReadsTheTrainer:
    trainer = None

    def __call__(self, rows):
        return rows[: self.trainer.state.global_step]


def adds_in_place(row, total):
    np.add(total, 1, total)


def builds_a_text(row):
    parts = []
    for key in ("q", "a"):
        parts.append(re.sub(r"\s+", " ", row[key]))
    row["both"] = json.dumps(parts)
    return PROMPTS["short"].format(**row)


def counts_globally(row):
    global COUNT
    COUNT += 1


def counts_in_a_closure():
    count = 0

    def counted(row):
        nonlocal count
        count += 1

    return counted


def counts_in_a_list():
    count = [0]

    def counted(row):
        count[0] += 1

    return counted


def imports_inside(row):
    import random

    return random.choice(row)


def reads_lines(path):
    with open(path) as file:
        yield from map(json.loads, file)


def logs(row):
    with open("calls", "a") as file:
        file.write("x")


def reads_a_pipe():
    os.mkfifo("pipe")
    return functools.partial(reads_lines, "pipe")


def inserts_a_turn(row):
    row["input_ids"].insert(0, 1)
    return row


def holding(value, use):
    return lambda row: use(value)


def without_source(text):
    space = {"ROWS": ROWS}
    exec(text, space)
    return space["f"]


FREE = {
    "a formatter with a table of prompts": lambda: builds_a_text,
    "a formatter without source": lambda: without_source("f = lambda row: row['q'] + ROWS[0]['text']"),
    "a chat template": with_tokenizer(lambda tok: lambda row: tok.apply_chat_template(row["turns"], tokenize=False)),
    "a tokenizer's method": with_tokenizer(lambda tok: tok.pad),
    "a library's collator": with_tokenizer(hf.DataCollatorForSeq2Seq),
    "one that holds the model": with_tokenizer(lambda tok: hf.DataCollatorForSeq2Seq(tok, kit.model_for(tok))),
    "one in a lambda": with_tokenizer(lambda tok: lambda rows: hf.DataCollatorForSeq2Seq(tok)(rows)),
    "a subclass of one": with_tokenizer(lambda tok: Extended(tok, mlm=False)),
    "the default collator": lambda: hf.default_data_collator,
    "a dataclass that pads": lambda: Padding(3),
    "a table of texts": lambda: holding(pd.DataFrame(ROWS), lambda table: table.text[0].replace("a", "b")),
    "an option that is off": lambda: Padding(None),
    "numpy": lambda: lambda row: np.array(row["ids"], dtype=np.int64) + np.zeros(3),
    "a dataset over a list": lambda: Listed(ROWS),
    "one that tokenizes": with_tokenizer(lambda tok: Tokenizing(ROWS, tok)),
    "one over a tokenizer's output": with_tokenizer(lambda tok: FromColumns(tok(["a", "b"]))),
    "one that copies its row": lambda: CopiesItsRow(ROWS),
    "one over stored rows": with_tokenizer(lambda tok: Tokenizing(kit.dataset(kit.text_row), tok)),
    "a subset of one": lambda: torch.utils.data.Subset(Listed(ROWS), [1]),
    "a transform": with_tokenizer(lambda tok: kit.dataset(kit.text_row).with_transform(lambda b: tok(b["text"]))),
    "a shuffled stream": lambda: stream().shuffle(seed=1).skip(1).take(9).rename_column("text", "t"),
    "interleaved streams": lambda: interleave_datasets([stream(), stream()], [0.5, 0.5], seed=1),
    "a stream of a file": lambda: load_dataset("json", data_files=on_disk(), streaming=True, split="train"),
    "a generator of a file": lambda: IterableDataset.from_generator(reads_lines, gen_kwargs={"path": on_disk()}),
    "a mapped stream": lambda: stream().map(builds_a_text).filter(lambda row: len(row["text"]) > 3),
    "a guarded stream": lambda: guarded_map(stream(), per_row(lambda row: {"n": 1}), batched=True),
    "a stream that TRL prepared": lambda: SFTTrainer(**kit.sft(small(), stream())).train_dataset,
    "one that it packed": lambda: SFTTrainer(**kit.sft(small(), stream(), packing=True)).train_dataset,
}
STATEFUL = {
    "a global": lambda: counts_globally,
    "a closure": counts_in_a_closure,
    "a list as a counter": counts_in_a_list,
    "a class attribute": Counting,
    "a set of what it has seen": lambda: holding({0}, lambda seen: seen.add(1)),
    "a list's own method": lambda: functools.partial(lambda row, note: note(row), note=[0].append),
    "a default argument": lambda: lambda row, seen={"n": 0}: seen.update(n=1),
    "a defaultdict": lambda: holding(collections.defaultdict(int), lambda table: table["a"]),
    "a tensor in place": lambda: holding(torch.zeros(1), lambda total: total.add_(1)),
    "a list that is yet to be filled": lambda: Listed([]),
    "an iterator": lambda: holding(itertools.count(), next),
    "an iterator deep in data": lambda: Listed([{"a": [iter([1])]}]),
    "a queue": lambda: holding(queue.Queue(), lambda waiting: waiting.get()),
    "a Random": lambda: holding(random.Random(0), lambda rng: rng.choice("ab")),
    "the global generator": lambda: lambda row: random.choice(row),
    "one of its functions": lambda: holding(random.randrange, lambda draw: draw(3)),
    "one imported inside": lambda: imports_inside,
    "numpy's generator": lambda: lambda row: np.random.permutation(3),
    "torch's generator": lambda: lambda row: torch.randperm(3),
    "a uuid": lambda: lambda row: uuid.uuid4(),
    "the clock": lambda: lambda row: time.time(),
    "the process": lambda: lambda row: os.getpid(),
    "the worker": lambda: lambda row: torch.utils.data.get_worker_info().id,
    "a log": lambda: logs,
    "a cached iterator": lambda: holding(functools.cache(lambda: iter(ROWS)), lambda source: next(source())),
    "a spool of files": lambda: holding(Path("a"), lambda path: path.replace("done")),
    "objects in an array": lambda: holding(np.array([Counting()]), lambda cells: cells[0](1)),
    "objects in a table": lambda: holding(pd.DataFrame({"a": [iter(ROWS)]}), lambda table: next(table.a[0])),
    "an array as the place of a result": lambda: functools.partial(adds_in_place, total=np.zeros(1)),
    "a method of all lists": lambda: functools.partial(list.pop, [1]),
    "an attribute that is yet to be set": lambda: ReadsTheTrainer(),
    "a pipe": reads_a_pipe,
    "a model": with_tokenizer(lambda tok: holding(kit.model_for(tok), lambda model: model.config)),
    "a tokenizer that it extends": with_tokenizer(lambda tok: lambda row: tok.add_tokens(row["words"])),
    "a seeded collator": with_tokenizer(lambda tok: hf.DataCollatorForLanguageModeling(tok, mlm=False, seed=1)),
    "a subclass of a collator": with_tokenizer(lambda tok: ExtendedWithState(tok, mlm=False)),
    "a dataset that writes into its row": lambda: WritesIntoItsRow(ROWS),
    "one that does so through a copy": lambda: WritesThroughACopy(ROWS),
    "one that does so in a helper": lambda: WritesThroughAHelper(ROWS),
    "one that does so to another's": lambda: WritesIntoAnInnerDataset(Listed(ROWS)),
    "one that opens a file on first use": lambda: OpensOnFirstUse(ROWS),
    "writes without source": lambda: without_source("def f(row):\n    ROWS[0]['n'] = 1"),
    "a step of a stream": lambda: stream().map(counts_globally).shuffle(seed=1),
    "its keyword arguments": lambda: stream().map(lambda row, log: log.append(1), fn_kwargs={"log": []}),
    "a step that writes into the source": lambda: IterableDataset.from_generator(lambda: iter(ROWS)).map(
        inserts_a_turn
    ),
    "a guarded step": lambda: guarded_map(stream(), per_row(counts_globally), batched=True),
    "a transform": lambda: Dataset.from_list(ROWS).with_transform(counts_globally),
    "a formatter inside TRL's stream": lambda: (
        SFTTrainer(**kit.sft(small(), stream(), formatting_func=lambda row: str(random.random()))).train_dataset
    ),
}


@pytest.mark.parametrize("name", FREE)
def test_code_without_state_may_be_run_ahead(name):
    assert Reach(FREE[name]()).state is None


@pytest.mark.parametrize("name", STATEFUL)
def test_code_with_state_is_watched(name):
    state = Reach(STATEFUL[name]()).state
    assert state
    assert not state.startswith("looking at it")


def test_running_ahead_leaves_a_tokenizer_as_it_was():
    tok = small()
    rows = Tokenizing(ROWS, tok)
    with Reach(rows).run_ahead():
        rows[0]
        assert tok.backend_tokenizer.truncation
    assert tok.backend_tokenizer.truncation is None
