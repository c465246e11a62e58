"""Handlers that are wrong: each is stopped, and the advice that it gets clears it."""

import asyncio
import itertools
import json
import pickle

import pytest
from datasets import Dataset, DatasetDict, Features, IterableDatasetDict, Value

from tokguard import GuardConfig, GuardError, guarded_map, per_row

import kit

EOS = "<|im_end|>"
COLUMNS = ["text", "answer", "ids", "messages", "n"]


def row_at(i):
    return {"text": kit.ask(i), "answer": kit.reply(i), "ids": [i, i + 1, 7], **kit.chat_row(i), "n": i}


def rows(size=60, swap=None):
    return kit.dataset(row_at, size, {i: row_at(i) | change for i, change in (swap or {}).items()})


@pytest.fixture(params=["dataset", "stream"])
def form(request):
    return (lambda data: data) if request.param == "dataset" else Dataset.to_iterable_dataset


@pytest.fixture(scope="module")
def tok():
    return kit.tokenizer()


def stopped(data, handler, **options):
    with pytest.raises(GuardError) as caught:
        list(guarded_map(data, handler, **options))
    return caught.value


def found(data, handler, **options):
    (finding,) = stopped(data, handler, **options).report.findings
    return finding


def add_eos(row):
    return {"text": row["text"] + EOS}


def add_eos_in_place(row):
    row["text"] += EOS
    return row


def add_newline_in_place(row):
    row["text"] += "\n"
    return row


def append_id(row):
    row["ids"].append(2)
    return row


def add_eos_to_batch(batch):
    return {"text": [text + EOS for text in batch["text"]]}


ROW_HANDLERS = {
    "plus": add_eos,
    "plus-equals": add_eos_in_place,
    "plus-equals one letter": add_newline_in_place,
    "method": lambda r: {"text": r["text"].strip()},
    "f-string": lambda r: {"text": f"{r['text']}{EOS}"},
    "f-string in a list": lambda r: {"text": [f"{r['text']}{EOS}"]},
    "str": lambda r: {"text": [str(r["text"]) + EOS]},
    "format": lambda r: {"text": ["Q: {text} A: {answer}".format(**r)]},
    "percent": lambda r: {"text": ["Q: %s" % r["text"]]},  # noqa: UP031
    "printed and changed": lambda r: {"text": [f"{r['text']}".upper()]},
    "number in a text": lambda r: {"text": [f"number {r['n']}"]},
    "len": lambda r: {"length": len(r["text"])},
    "json": lambda r: {"text": json.dumps(r["messages"])},
    "turns": lambda r: {"messages": [{"role": "user", "content": r["text"]}, {"role": "x", "content": f"{r['ids']}"}]},
    "column as content": lambda r: {"messages": kit.dialogue(r["text"], r["answer"])},
    "id appended": append_id,
    "id added": lambda r: {"ids": r["ids"] + [2]},
    "ids at both ends": lambda r: {"ids": [1, *r["ids"], 2]},
    "turn added": lambda r: {"messages": [{"role": "system", "content": "Count."}, *r["messages"]]},
}


@pytest.mark.parametrize("name", ROW_HANDLERS)
def test_a_row_handler_is_stopped_on_batches_and_runs_with_either_advice(form, name):
    handler, data = ROW_HANDLERS[name], form(rows())
    finding = found(data, handler, batched=True)
    assert finding.rule == "handler-not-batched"
    assert "per_row" in finding.help
    assert "test_faults.py" in dict(finding.details)["at"]
    expected = list(data.map(handler))
    assert list(guarded_map(data, handler)) == expected
    assert list(guarded_map(data, per_row(handler), batched=True)) == expected


@pytest.mark.parametrize("size", [1, 2, None])
def test_a_printed_batch_is_found_at_any_batch_size(form, size):
    finding = found(form(rows()), ROW_HANDLERS["f-string in a list"], batched=True, batch_size=size)
    assert finding.rule == "handler-not-batched"


@pytest.mark.parametrize("kind", ["numpy", "pandas"])
def test_a_printed_batch_is_found_in_other_formats(kind):
    data = rows().select_columns("text").with_format(kind)
    assert found(data, ROW_HANDLERS["f-string in a list"], batched=True).rule == "handler-not-batched"


def test_one_printed_column_is_found_beside_sound_ones(form):
    def half_batched(batch):
        return {"n": batch["n"], "text": [f"{batch['text']} {answer}" for answer in batch["answer"]]}

    assert "'text'" in dict(found(form(rows()), half_batched, batched=True).details)["cause"]


def test_a_printed_batch_is_found_after_it_was_tokenized(form, tok):
    finding = found(form(rows()), lambda r: tok(f"{r['text']}{EOS}"), batched=True, remove_columns=COLUMNS)
    assert finding.rule == "handler-not-batched"


def test_an_eos_appended_to_a_batch_of_ids_is_stopped(form, tok):
    def tokenize(row):
        return {"input_ids": tok(row["text"])["input_ids"] + [tok.eos_token_id]}

    assert found(form(rows()), tokenize, batched=True, remove_columns=COLUMNS).rule == "handler-not-batched"


def test_a_chat_template_meant_for_one_row_is_stopped_on_batches(form, tok):
    def rendered(row):
        return {"text": tok.apply_chat_template(row["messages"], tokenize=False) + EOS}

    def built(row):
        return {"text": tok.apply_chat_template(kit.dialogue(row["text"], row["answer"]), tokenize=False)}

    assert {found(form(rows()), handler, batched=True).rule for handler in (rendered, built)} == {"handler-not-batched"}


@pytest.mark.parametrize(
    "handler",
    [lambda r: {"text": r["text"] + r["answer"]}, lambda r: {"text": r["text"][:20]}, lambda r: {"ids": r["ids"][:20]}],
)
def test_what_a_sound_handler_could_mean_too_is_a_warning(form, handler, capsys):
    data = form(rows())
    result = list(guarded_map(data, handler, batched=True, remove_columns=COLUMNS))
    assert result == list(data.map(handler, batched=True, remove_columns=COLUMNS))
    assert capsys.readouterr().err.count("warning[handler-not-batched]") == 1


def test_a_silent_fault_is_stopped_before_the_data_is_mapped(tmp_path):
    log = str(tmp_path / "calls")

    def logged(row):
        with open(log, "a") as file:
            file.write(".")
        return {"text": [f"{row['text']}"]}

    stopped(rows(2000).select_columns("text"), logged, batched=True, batch_size=10)
    assert len((tmp_path / "calls").read_text()) < 6


@pytest.mark.parametrize("name", ["f-string in a list", "plus-equals"])
def test_a_handler_that_cannot_be_tried_is_judged_by_its_result(form, name):
    ticket = itertools.count()

    def counting(row):
        next(ticket)
        return ROW_HANDLERS[name](row)

    assert found(form(rows().select_columns("text")), counting, batched=True).rule == "handler-not-batched"


BATCH_HANDLERS = {
    "plus": add_eos_to_batch,
    "zip": lambda b: {"out": [f"Q: {q} A: {a}" for q, a in zip(b["text"], b["answer"], strict=False)]},
    "index": lambda b: {"out": [b["text"][i] + " " + b["answer"][i] for i in range(len(b["text"]))]},
    "strip": lambda b: {"text": [t.strip() for t in b["text"]]},
    "skips blanks": lambda b: {"out": [t + EOS for t in b["text"] if t.strip()]},
    "turns": lambda b: {"chat": [kit.dialogue(t) for t in b["text"]]},
    "numbers": lambda b: {"n": [n + 1 for n in b["n"]]},
    "nested": lambda b: {"first": [turns[0]["content"] for turns in b["messages"]]},
    "split": lambda b: {"words": [t.split() for t in b["text"]]},
    "named batch": lambda batch: {"length": [len(t) for t in batch["text"]]},
    "per_row": per_row(add_eos),
}


@pytest.mark.parametrize("name", BATCH_HANDLERS)
def test_a_batch_handler_is_stopped_on_rows_and_runs_when_batched(form, name):
    finding = found(form(rows()), BATCH_HANDLERS[name])
    assert (finding.rule, finding.help) == ("handler-needs-batch", "pass batched=True")
    assert len(list(guarded_map(form(rows()), BATCH_HANDLERS[name], batched=True))) == 60


def test_letters_joined_like_documents_are_stopped(form):
    assert found(form(rows()), lambda b: {"text": EOS.join(b["text"])}).rule == "handler-needs-batch"


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    "handler", [lambda r: None, lambda r: r.update(n=r["ids"]), lambda r: r["text"], lambda r: [r]]
)
def test_a_handler_must_return_a_dict(form, handler, batched):
    assert found(form(rows()), handler, batched=batched).rule == "handler-output"


def test_returning_the_changed_row_clears_handler_output(form):
    assert next(iter(guarded_map(form(rows()), lambda r: r.update(n=-1) or r)))["n"] == -1


@pytest.mark.parametrize("position", [0, 17, 29, 59])
@pytest.mark.parametrize("workers", [None, 2])
def test_a_single_row_that_returns_nothing_is_named(position, workers):
    finding = found(rows(), lambda r: None if r["n"] == position else add_eos(r), num_proc=workers)
    assert (finding.rule, finding.rows) == ("handler-output", (position,))


def test_a_row_that_returns_nothing_inside_per_row_is_named(form):
    finding = found(form(rows()), per_row(lambda r: None if r["n"] == 33 else r), batched=True, batch_size=10)
    assert (finding.rule, finding.rows) == ("handler-output", (33,))


@pytest.mark.parametrize(
    ("late", "rule"),
    [
        (lambda b: None, "handler-output"),
        (lambda b: {"text": b["text"], "n": b["n"][1:]}, "handler-output"),
        (lambda b: {"text": [f"{b['text']}"], "n": [0]}, "handler-not-batched"),
    ],
)
def test_a_late_batch_that_goes_wrong_is_named(form, late, rule):
    data = form(rows(100).select_columns(["text", "n"]))
    finding = found(data, lambda b: late(b) if 70 in b["n"] else dict(b), batched=True, batch_size=10)
    assert (finding.rule, finding.rows[0]) == (rule, 70)


def test_filtering_beside_kept_columns_needs_remove_columns(form):
    def sevens(batch):
        return {"text": [text for text in batch["text"] if "7" in text]}

    finding = found(form(rows()), sevens, batched=True)
    assert finding.rule == "handler-output"
    assert "remove_columns" in finding.help
    assert len(list(guarded_map(form(rows()), sevens, batched=True, remove_columns=COLUMNS))) == 6


@pytest.mark.parametrize("workers", [None, 2])
def test_a_value_that_does_not_fit_its_column_is_named(workers):
    features = Features({"label": Value("int64")})
    options = {"remove_columns": COLUMNS, "features": features, "num_proc": workers}
    finding = found(rows(), lambda r: {"label": "none" if r["n"] == 41 else 1}, **options)
    assert (finding.rule, finding.rows) == ("handler-output", (41,))


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize(("handler", "batched"), [(add_eos, False), (add_eos_to_batch, True)])
@pytest.mark.parametrize("position", [0, 47])
def test_an_error_names_handler_line_and_row(handler, batched, workers, position):
    error = stopped(rows(swap={position: {"text": None}}), handler, batched=batched, num_proc=workers)
    (finding,) = error.report.findings
    assert (finding.rule, finding.rows) == ("handler-error", (position,))
    assert handler.__name__ in finding.message
    assert f"test_faults.py:{handler.__code__.co_firstlineno + 1}" in str(error)
    assert isinstance(error.__cause__, TypeError)
    assert pickle.loads(pickle.dumps(error)).report.findings == [finding]


@pytest.mark.parametrize("options", [{}, {"batched": True, "batch_size": 8}, {"batched": True, "batch_size": 1}])
@pytest.mark.parametrize("position", [0, 47])
def test_an_error_on_a_stream_names_the_row_and_filtering_clears_it(options, position):
    data = rows(swap={position: {"text": None}}).to_iterable_dataset()
    handler = add_eos_to_batch if options else add_eos
    finding = found(data, handler, **options)
    assert (finding.rule, finding.rows) == ("handler-error", (position,))
    assert len(list(guarded_map(data.filter(lambda row: row["text"] is not None), handler, **options))) == 59


def test_rows_are_numbered_as_passed_and_all_of_a_batch_are_named():
    data = rows(swap={3: {"text": None}, 50: {"text": None}}).select(range(59, -1, -1))
    assert found(data, add_eos_to_batch, batched=True).rows == (9, 56)


def test_an_async_handler_is_diagnosed(form):
    async def fetch(row):
        await asyncio.sleep(0)
        return add_eos(row)

    assert found(form(rows(swap={9: {"text": None}})), fetch).rows == (9,)
    assert found(form(rows()), fetch, batched=True).rule == "handler-not-batched"


def test_a_handler_with_input_columns_is_diagnosed(form):
    options = {"input_columns": ["text", "answer"], "with_indices": True, "fn_kwargs": {"gap": " "}}

    def joined(text, answer, index, gap):
        return {"text": text + gap + answer}

    assert found(form(rows()), joined, batched=True, **options).rule == "handler-not-batched"
    assert found(form(rows(swap={9: {"answer": None}})), joined, **options).rows == (9,)


def test_the_text_of_a_row_stays_out_of_the_exception(form, capsys):
    def parse(row):
        return {"n": int(row["text"][21:-1] or row["text"])}

    error = stopped(form(rows(swap={5: {"text": "my secret"}})), parse)
    assert "my secret" not in str(error)
    assert "my secret" in capsys.readouterr().err


@pytest.mark.parametrize("holder", [DatasetDict, IterableDatasetDict])
def test_the_split_is_named(holder):
    splits = {"train": rows(), "test": rows(swap={4: {"text": None}})}
    data = holder({name: s if holder is DatasetDict else s.to_iterable_dataset() for name, s in splits.items()})
    with pytest.raises(GuardError, match="the split 'test'") as caught:
        list(guarded_map(data, add_eos)["test"])
    assert caught.value.report.findings[0].rows == (4,)


def byt5():
    from transformers import ByT5Tokenizer

    return ByT5Tokenizer()


@pytest.mark.parametrize("load", [kit.tokenizer, lambda: kit.tokenizer(kit.BERT), byt5])
def test_an_empty_batch_is_named_and_filtering_first_clears_it(form, load):
    tokenizer, data = load(), form(rows(100))
    options = {"batched": True, "batch_size": 10, "remove_columns": COLUMNS}

    def wanted(n):
        return not 70 <= n < 80

    def tokenize(batch):
        return tokenizer([text for text, n in zip(batch["text"], batch["n"], strict=True) if wanted(n)])

    finding = found(data, tokenize, **options)
    assert (finding.rule, finding.rows[0]) == ("empty-batch", 70)
    assert len(list(guarded_map(data.filter(wanted, input_columns="n"), tokenize, **options))) == 90


@pytest.mark.parametrize(
    ("guard", "printed"),
    [
        ({"ignore": "handler-not-batched"}, ""),
        ({"severity": {"handler-not-batched": "warning"}}, "warning"),
        (GuardConfig(on_error="warn"), "error"),
    ],
)
def test_the_configuration_lets_a_run_go_on_and_tells_once(form, guard, printed, capsys):
    data = form(rows().select_columns("text"))
    assert len(list(guarded_map(data, add_eos_in_place, batched=True, batch_size=20, guard=guard))) == 90
    assert capsys.readouterr().err.count(f"{printed}[handler-not-batched]") == bool(printed)


def test_a_crash_stays_a_crash_when_only_warning(form, capsys):
    with pytest.raises(TypeError):
        list(guarded_map(form(rows(swap={9: {"text": None}})), add_eos, guard={"on_error": "warn"}))
    assert "handler-error" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [({"remove_columns": "nope"}, "nope"), ({"input_columns": "nope"}, "nope"), ({"bached": True}, "bached")],
)
def test_wrong_arguments_are_not_blamed_on_the_handler(options, words):
    with pytest.raises((TypeError, ValueError), match=words) as caught:
        guarded_map(rows(), add_eos, **options)
    assert not isinstance(caught.value, GuardError)


def test_what_is_no_dataset_or_no_function_is_refused():
    with pytest.raises(TypeError, match="not list"):
        guarded_map([row_at(0)], add_eos)
    with pytest.raises(TypeError, match="callable"):
        guarded_map(rows(), "add_eos")
