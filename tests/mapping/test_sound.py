"""Sound handlers: no word from the guard, and the same rows and fingerprint as `map`."""

import asyncio
import collections
import functools
import itertools
import json
import os
import pickle
import random
import subprocess
import sys
import uuid

import numpy as np
import pytest
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict, load_from_disk
from datasets.fingerprint import Hasher

from tokguard import guarded_map, per_row

import kit

COLUMNS = ["text", "ids", "messages", "n", "listed"]
BATCHED = {"batched": True, "batch_size": 16}
RESHAPED = BATCHED | {"remove_columns": COLUMNS}


def row_at(i):
    listed = str([kit.ask(j) for j in range(i, i + 3)])
    return {"text": kit.ask(i), "ids": [i, i + 1], **kit.chat_row(i), "n": i, "listed": listed}


def rows(size=49):
    return kit.dataset(row_at, size)


@pytest.fixture(params=["dataset", "stream"])
def form(request):
    return (lambda data: data) if request.param == "dataset" else Dataset.to_iterable_dataset


@pytest.fixture(autouse=True)
def _nothing_is_reported(capsys):
    yield
    assert "[handler-" not in capsys.readouterr().err


def outcome(map_function, data, handler, *args, **options):
    random.seed(0)
    np.random.seed(0)
    mapped = map_function(data, handler, *args, **options)
    return list(mapped.with_format(None)), getattr(mapped, "_fingerprint", None), random.random()


def assert_like_map(data, make_handler, *args, **options):
    guarded = outcome(guarded_map, data, make_handler(), *args, **options)
    assert guarded == outcome(type(data).map, data, make_handler(), *args, **options)


def pop_and_return_nothing_new(row):
    row["question"] = row.pop("text")
    return {}


def logs_its_batch(batch):
    str(batch["text"])
    return {"text": [text.upper() for text in batch["text"]]}


def add_turn(row):
    row["messages"].append({"role": "user", "content": "And then?"})
    return row


SOUND = {
    "no handler": (None, {}),
    "str of a list cell": (lambda b: {"out": [str(ids) for ids in b["ids"]]}, BATCHED),
    "str of a list cell, by row": (lambda r: {"out": f"{r['ids']} {r['messages']}"}, {}),
    "json of a list cell": (lambda b: {"out": [json.dumps(turns) for turns in b["messages"]]}, BATCHED),
    "texts that are lists": (lambda b: {"out": [text + "!" for text in b["listed"]]}, BATCHED),
    "brackets at size 1": (lambda b: {"out": [f"[{n}]" for n in b["n"]]}, {"batched": True, "batch_size": 1}),
    "a list of one at size 1": (lambda b: {"out": [str([t]) for t in b["text"]]}, {"batched": True, "batch_size": 1}),
    "chunks": (lambda b: {"out": [t[i : i + 5] for t in b["text"] for i in range(0, len(t), 5)]}, RESHAPED),
    "letters as rows": (lambda b: {"out": [c for t in b["text"] for c in t]}, RESHAPED),
    "flattening": (lambda b: {"ids": [i for ids in b["ids"] for i in ids]}, RESHAPED),
    "grouping": (lambda b: {"texts": [b["text"]]}, RESHAPED),
    "turns": (lambda b: {"messages": [kit.dialogue(t) for t in b["text"]]}, BATCHED),
    "turns as rows": (lambda b: {"turn": [turn for turns in b["messages"] for turn in turns]}, RESHAPED),
    "joining": (lambda b: {"text": ["\n\n".join(b["text"])]}, RESHAPED),
    "counting": (lambda b: {"size": [len(b["text"])]}, RESHAPED),
    "doubling": (lambda b: {"text": b["text"] + [t.upper() for t in b["text"]]}, RESHAPED),
    "a separator row": (lambda b: {"text": b["text"] + ["\n"]}, RESHAPED),
    "keeping the first": (lambda b: {"text": [t for t in b["text"] if len(t) < 24]}, RESHAPED),
    "emptying a batch": (lambda b: {"n": [n for n in b["n"] if not 16 <= n < 32]}, RESHAPED),
    "needs a whole batch": (
        lambda b: {"n": np.reshape(b["n"], (4, 4)).sum(1)},
        RESHAPED | {"drop_last_batch": True},
    ),
    "one batch": (lambda b: {"n": b["n"][::-1]}, {"batched": True, "batch_size": None}),
    "logging": (logs_its_batch, BATCHED),
    "random": (lambda b: {"out": [random.random() + np.random.rand() for _ in b["text"]]}, BATCHED),
    "letters": (lambda r: {"text": list(r["text"])}, {}),
    "upper letters": (lambda r: {"out": [c.upper() for c in r["text"]]}, {}),
    "tagged letters": (lambda r: {"out": [f"<{c}>" for c in r["text"]]}, {}),
    "letter ids": (lambda r: {"out": [ord(c) for c in r["text"]], "mask": [1] * len(r["text"])}, {}),
    "a mask, named like a batch": (lambda examples: {"mask": [1] * len(examples["text"])}, {}),
    "spaced letters": (lambda r: {"text": " ".join(r["text"])}, {}),
    "n-grams": (lambda r: {"out": [r["text"][i : i + 3] for i in range(len(r["text"]))]}, {}),
    "n-grams in place": (lambda r: {"text": [r["text"][i : i + 3] for i in range(len(r["text"]))]}, {}),
    "padded windows": (lambda r: {"out": [r["text"][i : i + 9].ljust(9) for i in range(len(r["text"]))]}, {}),
    "bytes of each letter": (lambda row: {"out": [len(c.encode()) for c in row["text"]]}, {}),
    "windows": (lambda r: {"out": [r["text"][i:] + " </s>" for i in range(len(r["text"]))]}, {}),
    "pops a column": (pop_and_return_nothing_new, {}),
    "changes a cell": (add_turn, {}),
    "input columns": (lambda t, n, i: {"out": f"{i} {t} {n}"}, {"input_columns": ["text", "n"], "with_indices": True}),
    "partial": (functools.partial(lambda r, end: {"text": r["text"] + end}, end="!"), {}),
    "keywords": (lambda r, self, rows: {"out": self + rows}, {"fn_kwargs": {"self": "a", "rows": "b"}}),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_handler_gives_what_map_gives(form, name):
    handler, options = SOUND[name]
    assert_like_map(form(rows()), lambda: handler, **options)


def test_logging_beside_a_uuid_is_no_alarm(form):
    def stamped(batch):
        return logs_its_batch(batch) | {"id": [uuid.uuid4().hex for _ in batch["text"]]}

    assert len(list(guarded_map(form(rows()), stamped, batched=True))) == 49


SEEN = set()


def counter():
    count = 0

    def number(batch):
        nonlocal count
        count += 1
        return {"n": [count] * len(batch["n"])}

    return number


def deduplicator(seen):
    return lambda b: {"n": [n for n in b["n"] if n % 20 not in seen and not seen.add(n % 20)]}


def global_deduplicator():
    SEEN.clear()
    return lambda b: {"n": [n for n in b["n"] if n not in SEEN and not SEEN.add(n)]}


def drawing(draw):
    return lambda b: {"n": [float(draw()) for _ in b["n"]]}


class Tally:
    calls = 0

    def __init__(self):
        Tally.calls = 0
        self.counts = collections.Counter()

    def __call__(self, batch):
        Tally.calls += 1
        self.counts.update(n % 3 for n in batch["n"])
        return {"n": [self.counts[0] + Tally.calls]}


def from_iterator():
    tickets = itertools.count()
    return lambda b: {"n": [next(tickets) for _ in b["n"]]}


def torch_generator():
    import torch

    generator = torch.Generator().manual_seed(1)
    return lambda b: {"n": torch.rand(len(b["n"]), generator=generator).tolist()}


STATEFUL = {
    "counter": counter,
    "seen": lambda: deduplicator(set()),
    "global": global_deduplicator,
    "Random": lambda: drawing(random.Random(3).random),
    "Generator": lambda: drawing(np.random.default_rng(3).random),
    "RandomState": lambda: drawing(np.random.RandomState(3).rand),
    "object": Tally,
    "iterator": from_iterator,
    "torch": torch_generator,
}


@pytest.mark.parametrize("name", STATEFUL)
def test_the_trial_leaves_no_trace_in_a_handlers_state(form, name):
    assert_like_map(form(rows()), STATEFUL[name], **RESHAPED)


def test_state_in_keyword_arguments_ends_as_after_map():
    lengths = []
    guarded_map(rows(), lambda row, log: log.append(row["n"]) or {}, fn_kwargs={"log": lengths})
    assert lengths == list(range(49))


def test_a_handler_that_picks_a_device_runs_only_in_the_workers():
    def on_device(row):
        with open("processes", "a") as file:
            print(os.getpid(), file=file)
        return {"out": "cuda:0"}

    guarded_map(rows(4), on_device, num_proc=2)
    with open("processes") as file:
        assert str(os.getpid()) not in file.read().split()


def byt5():
    from transformers import ByT5Tokenizer

    return ByT5Tokenizer()


@pytest.mark.parametrize("load", [kit.tokenizer, lambda: kit.tokenizer(kit.T5), byt5])
def test_the_trial_leaves_no_trace_in_a_tokenizer(load):
    def padding():
        tokenizer = load()
        return lambda batch: tokenizer(batch["text"], padding="max_length", truncation=True, max_length=6)

    assert_like_map(rows(), padding, **BATCHED)
    assert_like_map(rows(), load, input_columns="text")


def test_chat_templates_and_a_filter_before_the_tokenizer_are_no_alarm(form):
    tokenizer = kit.tokenizer()
    rendered = guarded_map(
        form(rows()), lambda b: {"text": tokenizer.apply_chat_template(b["messages"], tokenize=False)}, **BATCHED
    )
    late = guarded_map(rendered, lambda b: tokenizer(b["text"][8:] or b["text"]), **RESHAPED)
    assert len(list(late)) == 25


@pytest.mark.slow
def test_the_trial_starts_no_tokenizer_threads_before_a_fork():
    kit.tokenizer().backend_tokenizer.save("tokenizer.json")
    script = """
import datasets, tokenizers, tokguard
tokenizer = tokenizers.Tokenizer.from_file("tokenizer.json")
data = datasets.Dataset.from_dict({"text": ["a b c"] * 64})
encode = lambda batch: {"ids": [encoding.ids for encoding in tokenizer.encode_batch(batch["text"])]}
tokguard.guarded_map(data, encode, batched=True, num_proc=2)
"""
    environment = {key: value for key, value in os.environ.items() if key != "TOKENIZERS_PARALLELISM"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120)
    assert (run.returncode, "forked" in run.stderr) == (0, False), run.stderr


@pytest.mark.parametrize("kind", ["numpy", "torch"])
@pytest.mark.parametrize("batched", [False, True])
def test_tensor_formats_work(form, kind, batched):
    data = form(rows().select_columns(["ids", "n"])).with_format(kind)
    mapped = guarded_map(data, lambda r: {"ids": r["ids"] * 2}, batched=batched)
    assert [row["ids"].tolist() for row in mapped] == [[2 * i, 2 * i + 2] for i in range(49)]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("kind", "handler"),
    [("pandas", lambda t: t.assign(text=t.text + "!")), ("arrow", lambda t: t.append_column("copy", t["text"]))],
)
def test_table_formats_work(form, kind, handler, batched):
    data = form(rows().select_columns(["text", "n"])).with_format(kind)
    assert_like_map(data, lambda: handler, batched=batched)
    assert list(guarded_map(data, per_row(handler), batched=True).with_format(None)) == list(
        data.map(handler).with_format(None)
    )


def test_a_transform_is_seen_through():
    data = rows().with_transform(lambda batch: {"loud": [text.upper() for text in batch["text"]]})
    assert_like_map(data, lambda: lambda row: {"out": row["loud"] + "!"})


def test_positional_arguments_function_and_rank_are_passed_on():
    def where(row, index, rank):
        return {"out": f"{index} on {rank}"}

    assert_like_map(rows(), lambda: where, True, True, num_proc=2)
    assert guarded_map(rows(), function=where, with_indices=True, with_rank=True)[3]["out"] == "3 on None"


def test_an_empty_dataset_passes():
    assert_like_map(rows().select([]), lambda: logs_its_batch, **RESHAPED)
    assert_like_map(rows(5), lambda: logs_its_batch, **BATCHED, drop_last_batch=True)


def test_an_async_handler_works(form):
    async def fetch(row):
        await asyncio.sleep(0)
        return {"text": row["text"] + "!"}

    assert_like_map(form(rows()), lambda: fetch)
    assert list(guarded_map(form(rows()), per_row(fetch), **BATCHED)) == list(rows().map(fetch))


@pytest.mark.parametrize("holder", [DatasetDict, IterableDatasetDict])
def test_dicts_keep_their_type_splits_and_fingerprints(holder):
    data = holder({n: rows(9) if holder is DatasetDict else rows(9).to_iterable_dataset() for n in ("train", "test")})

    def label(row, index, split):
        return {"out": f"{split} {index}"}

    guarded, plain = (run(data, label, with_indices=True, with_split=True) for run in (guarded_map, holder.map))
    assert type(guarded) is holder
    for name in data:
        assert list(guarded[name]) == list(plain[name])
        assert getattr(guarded[name], "_fingerprint", None) == getattr(plain[name], "_fingerprint", None)


def test_the_cache_of_map_is_hit():
    rows().save_to_disk("saved")
    data = load_from_disk("saved")
    assert data.map(add_turn).cache_files == guarded_map(data, add_turn).cache_files


class Once:
    def __init__(self):
        self.left = list(range(49))

    def __call__(self):
        while self.left:
            yield row_at(self.left.pop(0))


def test_a_one_shot_stream_loses_no_rows():
    mapped = guarded_map(IterableDataset.from_generator(Once()), logs_its_batch, **BATCHED)
    assert [row["n"] for row in mapped] == list(range(49))


def test_a_guarded_stream_can_be_pickled():
    mapped = guarded_map(rows().to_iterable_dataset(), per_row(add_turn), **BATCHED)
    assert list(pickle.loads(pickle.dumps(mapped))) == list(mapped)


@pytest.mark.parametrize("name", [name for name, (f, options) in SOUND.items() if f and "batched" not in options])
@pytest.mark.parametrize("removed", [None, ["listed", "messages"]])
def test_per_row_gives_the_rows_of_an_unbatched_map(form, name, removed):
    handler, options = SOUND[name]
    data, options = form(rows()), options | {"remove_columns": removed}
    assert list(guarded_map(data, per_row(handler), **options | BATCHED)) == list(data.map(handler, **options))


def test_per_row_passes_the_rank_on():
    lifted = per_row(lambda row, index, rank: {"out": [index, rank]})
    mapped = guarded_map(rows(4), lifted, batched=True, with_indices=True, with_rank=True, num_proc=2)
    assert list(mapped["out"]) == [[0, 0], [1, 0], [2, 1], [3, 1]]


def test_the_fingerprint_of_per_row_follows_the_code(monkeypatch):
    before = Hasher.hash(per_row(add_turn))
    assert before == Hasher.hash(per_row(add_turn))
    monkeypatch.setattr(add_turn, "__code__", pop_and_return_nothing_new.__code__)
    assert before != Hasher.hash(per_row(add_turn))
