"""The fast paths of the scan of raw rows, against a plain reference that inspects and renders each row."""

import random
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from tokguard.evidence.rows.columns import Columns
from tokguard.evidence.rows.inspection import Inspector
from tokguard.evidence.rows.rendering import render_faults
from tokguard.evidence.rows.scan import scan_rows
from tokguard.evidence.rows.table import HeldRows, StoredRows
from tokguard.evidence.rows.tool_calls import plainly_fits
from tokguard.evidence.tokenizer.template import Template

import folders
import kit
import traces

pytestmark = pytest.mark.current_stack
KINDS = ("bad", "empty", "marker", "special", "role", "dropped", "unused", "call", "unwanted")
CHAT = Columns("conversation", ("messages",))


def first(row, role):
    return next(turn for turn in row["messages"] if turn["role"] == role)


def last_call(row):
    return next(turn for turn in reversed(row["messages"]) if "tool_calls" in turn)["tool_calls"][-1]["function"]


SPOILS = {
    "a null question": lambda row: first(row, "user").update(content=None),
    "a blank answer": lambda row: row["messages"].__setitem__(-1, {"role": "assistant", "content": " "}),
    "a marker": lambda row: first(row, "tool").update(content="a <|done|> b"),
    "another name for results": lambda row: first(row, "tool").update(role="observation"),
    "a mistyped role": lambda row: first(row, "user").update(role="User"),
    "an undeclared tool": lambda row: last_call(row).update(name="nope"),
    "a wrong argument": lambda row: last_call(row).update(arguments=dict.fromkeys(last_call(row)["arguments"], 1.5)),
    "arguments as text": lambda row: last_call(row).update(arguments='{"a": 1}'),
    "reasoning under another key": lambda row: row["messages"][-1].update(thinking="Hm.", reasoning_content=None),
    "content parts": lambda row: first(row, "user").update(content=[{"type": "text", "text": "Hi"}]),
    "a late system turn": lambda row: row["messages"].insert(2, {"role": "system", "content": "Late."}),
}


def inspector_for(source):
    return Inspector(CHAT, Template(folders.small(chat_template=source)))


def fast(rows, inspector):
    return {fault: found.positions.tolist() for fault, found in scan_rows(rows, inspector).having(*KINDS)}


def row_by_row(rows, inspector):
    found = defaultdict(list)
    for position, row in rows.each(rows.columns):
        faults, shape = inspector.inspect(row)
        stored = isinstance(rows, StoredRows)
        for fault in faults | set(
            render_faults(inspector.template, row["messages"], row, stored=stored) if shape else ()
        ):
            found[fault].append(position)
    return found


@pytest.mark.parametrize(("seed", "name"), list(enumerate(["qwen3", "qwen2_5", "glm4moe", "gptoss"])))
def test_traces_give_the_findings_of_the_reference(seed, name):
    rows, seeded = [traces.trace(1000 * seed + at) for at in range(250)], random.Random(seed)
    for spoil in seeded.sample(list(SPOILS.values()), 6):
        spoil(seeded.choice(rows))
    stored, inspector = StoredRows(traces.stored(rows)), inspector_for(traces.template(name))
    assert fast(stored, inspector) == row_by_row(stored, inspector) != {}


def test_a_rare_turn_that_the_template_drops_is_named_among_thousands():
    rows = list(map(traces.trace, range(3000)))
    SPOILS["another name for results"](rows[2345])
    found = fast(StoredRows(traces.stored(rows)), inspector_for(traces.template()))
    assert {*map(tuple, found.values())} == {(2345,)}


def test_traits_that_only_harm_together_are_found():
    source = "{% if tools %}{{ tools | tojson }}{% endif %}" + folders.TURNS.replace(
        "{{ m.content }}",
        "{{ m.content if messages[0].role != 'system' or m.role != 'tool' }}{{ m | tojson if m.role == 'assistant' }}",
    )
    stored, inspector = StoredRows(traces.stored(list(map(traces.trace, range(300))))), inspector_for(source)
    assert fast(stored, inspector) == row_by_row(stored, inspector) != {}


def test_an_option_that_the_template_names_is_a_shape_of_its_own():
    source = folders.TURNS.replace("{{ m.content }}", "{{ m.content if case != 'hidden' }}")
    rows = kit.dataset(
        lambda i: kit.chat_row(i) | {"chat_template_kwargs": {"case": "hidden" if i == 77 else f"{i}"}}, 300
    )
    assert {*map(tuple, fast(StoredRows(rows), inspector_for(source)).values())} == {(77,)}


@pytest.mark.parametrize("spoil", ["a null question", "a blank answer", "a mistyped role", "content parts"])
def test_a_lot_of_a_stream_gives_the_findings_of_the_reference(spoil):
    rows = {5 * at: kit.chat_row(at) for at in range(60)}
    SPOILS[spoil](rows[35])
    inspector = inspector_for(folders.TURNS)
    assert fast(HeldRows(rows), inspector) == row_by_row(HeldRows(rows), inspector) != {}


NAMES = st.sampled_from("abc")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.just(1.5) | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)
TYPES = st.sampled_from(["string", "integer", "number", "boolean", "array", "object", "null"])
SCHEMAS = st.recursive(
    st.fixed_dictionaries({}, optional={"type": TYPES, "enum": st.lists(NAMES, min_size=1), "minimum": st.just(1)}),
    lambda inner: st.fixed_dictionaries(
        {}, optional={"properties": st.dictionaries(NAMES, inner), "required": st.lists(NAMES), "items": inner}
    ),
    max_leaves=3,
)


@given(SCHEMAS, st.lists(VALUES, min_size=8, max_size=8))
def test_what_plainly_fits_a_schema_is_valid(schema, values):
    assert [v for v in values if plainly_fits(schema, v) and not Draft202012Validator(schema).is_valid(v)] == []
