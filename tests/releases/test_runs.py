"""Sound and faulty runs on whichever TRL is installed. Where releases differ, the bare run's real batches decide."""

import pytest
import torch
import transformers as hf
from trl import SFTTrainer

from tokguard import GuardedSFTTrainer, GuardError, TokGuardCallback
from tokguard.upstream import families

import kit
from rules.trials import CHATML, FILLER, MASKING, chatty, ids_of, small
from tasks import runs

STOPS = {2, 5}


def long_pair(i):
    return {"prompt": kit.ask(i), "completion": f" {kit.reply(i)}{FILLER * 12}"}


def tokenized(tok, *, labels):
    rows = kit.dataset(lambda i: {"input_ids": (ids := ids_of(tok, i)), "n": i} | ({"labels": ids} if labels else {}))
    return rows.filter(lambda row: row["n"] % 3)


def own_collator(tok):
    pad = hf.DataCollatorForSeq2Seq(tok)
    return lambda rows: pad([{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in rows])


def with_processor():
    class Texts(hf.ProcessorMixin):
        attributes = ["tokenizer"]  # noqa: RUF012
        tokenizer_class = "AutoTokenizer"

        def __init__(self, tokenizer, chat_template=None):
            super().__init__(tokenizer, chat_template=chat_template)

        def __call__(self, text=None, **options):
            return self.tokenizer([text] if isinstance(text, str) else text, add_special_tokens=False)

    either = "{% if turn.content is string %}{{ turn.content }}{% else %}{{ turn.content[0].text }}{% endif %}"
    tok = chatty(template := CHATML.replace("{{ turn.content }}", either))
    return tok, kit.dataset(kit.chat_row), {"processing_class": Texts(tok, template)}


def calls(i):
    call = {"type": "function", "function": {"name": "next", "arguments": {"n": i}}}
    return {"messages": [*kit.dialogue(kit.ask(i)), {"role": "assistant", "content": "So.", "tool_calls": [call]}]}


CALL = "{% for c in turn.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
CALLS = CHATML.replace("<|im_end|>", f"{CALL}<|im_end|>")
RUNS = {
    "text": lambda: (small(), kit.dataset(kit.text_row), {}),
    "chats": lambda: (chatty(), kit.dataset(kit.chat_row), {}),
    "answers only": lambda: (chatty(MASKING), kit.dataset(kit.chat_row), {"assistant_only_loss": True}),
    "pairs": lambda: (small(), kit.dataset(kit.pair_row), {}),
    "a formatter": lambda: (small(), kit.dataset(kit.text_row), {"formatting_func": lambda row: row["text"] + "!"}),
    "a stream": lambda: (chatty(), kit.dataset(kit.chat_row).to_iterable_dataset(), {}),
    "tool calls in a stream": lambda: (chatty(CALLS), kit.dataset(calls).to_iterable_dataset(), {}),
    "ids after a filter": lambda: (tok := small(), tokenized(tok, labels=False), {}),
    "ids and labels after a filter": lambda: (tok := small(), tokenized(tok, labels=True), {}),
    "ids after a filter and a shuffle": lambda: (tok := small(), tokenized(tok, labels=True).shuffle(seed=1), {}),
    "packed": lambda: (small(), kit.dataset(kit.text_row), {"packing": True, "max_length": 64}),
    "a processor with text-only chats": with_processor,
    "long rows": lambda: (small(), kit.dataset(long_pair), {"max_length": 24}),
    "long rows with a collator": lambda: (
        tok := small(),
        kit.dataset(lambda i: {"input_ids": ids_of(tok, i, FILLER * 12 + "</s>")}),
        {"max_length": 24, "data_collator": own_collator(tok)},
    ),
    "long rows, packed": lambda: (
        tok := small(),
        kit.dataset(lambda i: {"input_ids": ids_of(tok, i, FILLER * 12 + "</s>")}),
        {"max_length": 24, "packing": True},
    ),
    "pairs with Liger": lambda: (small(), kit.dataset(kit.pair_row), {"use_liger_kernel": True}),
    "answers only with Liger": lambda: (
        chatty(MASKING),
        kit.dataset(kit.chat_row),
        {"assistant_only_loss": True, "use_liger_kernel": True},
    ),
}


@pytest.fixture(autouse=True)
def _liger_only_in_preparation(monkeypatch):
    """Its kernels need a GPU. What concerns us is what TRL does to the rows for it."""
    build = hf.Trainer.__init__

    def without_kernels(self, *args, **options):
        options["args"].use_liger_kernel = False
        build(self, *args, **options)

    monkeypatch.setattr(hf.Trainer, "__init__", without_kernels)
    if kit.release("trl") == (1, 15):  # Its own loss needs Triton.
        monkeypatch.setattr(SFTTrainer, "compute_loss", hf.Trainer.compute_loss)


def trainer_of(build, run):
    tok, rows, options = RUNS[run]()
    return build(
        **kit.sft(tok, rows, max_steps=2, learning_rate=0.01, **options)
        | {"processing_class": options.get("processing_class", tok)}
    )


def fault_in(trainer, run):
    """What is really wrong, by all batches of the bare run."""
    labels = [int(label) for batch in trainer.get_train_dataloader() for label in batch["labels"].flatten()]
    if run.startswith("long") and not STOPS & {*labels}:
        return "truncated"
    asked = small().encode(" follows")[0]
    return "mask-ignored" if "Liger" in run and asked in labels else None


def outcome(build, run):
    try:
        trainer = trainer_of(build, run)
        trainer.train()
    except GuardError as stop:
        return stop.report, None
    return getattr(trainer, "guard_report", None), trainer.model.state_dict()


@pytest.mark.parametrize("run", RUNS)
def test_the_verdict_fits_the_real_batches(run):
    try:
        fault, (_, bare) = fault_in(trainer_of(SFTTrainer, run), run), outcome(SFTTrainer, run)
    except Exception as error:
        if "processor" not in run and "answers only" not in run:
            raise
        pytest.skip(f"this TRL cannot do it: {error!r:.100}")
    report, weights = outcome(GuardedSFTTrainer, run)
    assert (kit.alarms(report), report.complete) == ({fault} - {None}, True), [*map(str, report.findings)]
    assert (weights is None) == (fault == "mask-ignored" or not report.ok)
    assert weights is None or all(torch.equal(weights[name], bare[name]) for name in bare)
    if fault is None:
        callback = TokGuardCallback()
        outcome(lambda **options: SFTTrainer(**options, callbacks=[callback]), run)
        assert (kit.alarms(callback.report), callback.report.complete) == (set(), True), callback.report.findings


FAULTS = {
    "bad-row": lambda: (small(), kit.dataset(kit.text_row, swap={5: {"text": None}}), {}),
    "unknown-role": lambda: (
        chatty(),
        kit.dataset(lambda i: {"messages": [*kit.dialogue(kit.ask(i)), {"role": "gpt", "content": "So."}]}),
        {},
    ),
    "stop-not-trained": lambda: (tok := small(), kit.dataset(lambda i: {"input_ids": ids_of(tok, i, "")}), {}),
    "id-out-of-range": lambda: (small(), kit.dataset(lambda i: {"input_ids": [7, 8 + i, 10**6 * (i == 5), 2]}), {}),
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("rule", FAULTS)
def test_a_fault_stops_the_start(rule, streamed):
    tok, rows, options = FAULTS[rule]()
    with pytest.raises(GuardError) as raised:
        GuardedSFTTrainer(**kit.sft(tok, rows.to_iterable_dataset() if streamed else rows, **options))
    assert 5 in kit.finding(raised.value.report, rule).rows


SINCE = {"dpo": (0, 29), "reward": (0, 29), "kto": (1, 8), "grpo": (0, 19), "rloo": (0, 22)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", SINCE)
def test_each_task_works_from_its_release_on_and_is_skipped_before(family):
    known = kit.release("trl") >= SINCE[family]
    assert families.is_known(family) == known
    if kit.release("trl") == (1, 15) and family != "reward":
        pytest.skip("the loss of this TRL needs Triton")
    if family in families.ONLINE and known:
        rows = kit.dataset(runs.asking)
        runs.assert_quiet(family, chatty(), rows, reward_funcs=runs.in_content, train=True)
        assert kit.alarms(runs.judged(family, chatty(), rows, reward_funcs=runs.in_text, train=True)) == {
            "reward-blind"
        }
    elif family in families.PAIRED:
        rows = kit.dataset(
            runs.whole_chats, swap={4: runs.whole_chats(4) | {"rejected": runs.whole_chats(4)["chosen"]}}
        )
        # An older RewardTrainer does not tell the model its pad token, without which it takes no larger batch.
        size = 1 if family == "reward" and not known else 2
        report = runs.judged(family, chatty(), rows, train=True, per_device_train_batch_size=size)
        assert [found.rows for found in report.findings if found.rule == "pair-identical"] == [(4,)] * known
        assert (kit.alarms(report) - {"pair-identical"}, report.complete) == (set(), known)
        assert known or "an older way" in dict(report.skipped)["pair-identical"]
