"""A guarded start against a bare one, from the trainer's constructor to the end of step 1."""

import sys
from functools import partial
from pathlib import Path

from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import DPOTrainer, SFTTrainer

import tokguard
from tokguard import GuardedSFTTrainer

import kit
from benchmarks.timing import best, fastest, seconds, show
from tasks import runs

KINDS = ("text", "chat")


def guard_cost(rows, load, *, rounds=5, step=True, model=None, **options):
    """On a warm cache, without loading the tokenizer and the model.

    Where step 1 takes many seconds on a CPU, its noise would hide the guard, so `step` can leave it out.
    """

    def start(kind):
        given = kit.sft(load(), rows, per_device_train_batch_size=1, model=model and model(), **options)
        return seconds(lambda: kind(**given).train() if step else kind(**given))

    start(GuardedSFTTrainer), start(SFTTrainer)
    guarded, bare = best(lambda: start(GuardedSFTTrainer), lambda: start(SFTTrainer), rounds=rounds)
    return guarded - bare


def cold_preparation(corpus, kind):
    if kind not in corpus.cold:
        given = kit.sft(corpus.tokenizer(), corpus.rows(kind, cold=True))
        corpus.cold[kind] = seconds(lambda: SFTTrainer(**given))
    return corpus.cold[kind]


def against_a_load(what, rows, load, most=8, **options):
    cost, (loading,) = guard_cost(rows, load, **options), fastest(load)
    show(what, cost / loading, "x", f"{cost:.2f} s against {loading:.3f} s", most=most)


def fixed_cost(corpus):
    """the guard at 100 rows, against one load of the tokenizer"""
    for kind in KINDS:
        against_a_load(kind, corpus.rows(kind, 100), corpus.tokenizer)
    against_a_load(
        "chat, LoRA on SmolLM2-135M's real weights",
        corpus.rows("chat", 100),
        corpus.tokenizer,
        model=lambda: AutoModelForCausalLM.from_pretrained(kit.CHAT).float(),
        step=False,
        peft_config=LoraConfig(task_type="CAUSAL_LM"),
    )


def whole_guard(corpus):
    """the whole guard, against TRL's cold preparation"""
    for kind in KINDS:
        cold = cold_preparation(corpus, kind)
        cost = guard_cost(corpus.rows(kind), corpus.tokenizer)
        show(f"{corpus.size:,} rows of {kind}", 100 * cost / cold, "%", f"{cost:.2f} s against {cold:.1f} s", most=1)


def pairs(corpus):
    """the whole guard, against DPO's cold preparation"""

    def start(kind, rows):
        given = runs.arguments("dpo", corpus.tokenizer(), rows, per_device_train_batch_size=1)
        return seconds(lambda: kind(**given).train())

    cold, rows = start(DPOTrainer, corpus.rows("pairs", cold=True)), corpus.rows("pairs")
    guarded, bare = best(lambda: start(tokguard.guarded(DPOTrainer), rows), lambda: start(DPOTrainer, rows), rounds=3)
    cost = guarded - bare
    show(
        f"{corpus.size:,} pairs of conversations", 100 * cost / cold, "%", f"{cost:.2f} s against {cold:.1f} s", most=2
    )


def each_step(corpus):
    """tokguard's functions that run in a step on a map-style dataset"""
    called, package = [], str(Path(tokguard.__file__).parent)

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            called.append(frame.f_code.co_name)

    class Watching(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            sys.setprofile(watch if 1 <= state.global_step <= 10 else None)

    given = kit.sft(corpus.tokenizer(), corpus.rows("chat", 100), max_steps=13, callbacks=[Watching()])
    seconds(lambda: GuardedSFTTrainer(**given).train())
    show("calls in each step", len(called) / 10, "", ", ".join(sorted(set(called))))


def cliffs(corpus):
    """large vocabularies and long rows"""
    large, reserved = partial(corpus.tokenizer, kit.XLMR), partial(corpus.tokenizer, kit.CHAT, 1000)
    against_a_load("100 rows, 250,000 tokens (XLM-R)", corpus.rows("text", 100), large, rounds=3, step=False)
    against_a_load("100 rows, 1,000 special tokens", corpus.rows("chat", 100), reserved)
    for what, rows, load in (
        ("1,000 special tokens", corpus.rows("chat", corpus.size // 2, cold=True), reserved),
        ("32,000 tokens", corpus.rows("chat", corpus.size // 140 + 1, 32_000, cold=True), corpus.tokenizer),
    ):
        cold = seconds(partial(SFTTrainer, **kit.sft(load(), rows, max_length=65_536)))
        cost = guard_cost(rows, load, step=False, max_length=65_536)
        show(f"{len(rows):,} rows, {what}", 100 * cost / cold, "%", f"{cost:.2f} s against {cold:.1f} s to prepare")
