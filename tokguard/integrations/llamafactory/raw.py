"""The rows of one file, once LLaMA-Factory has aligned them: those that it will drop, and what the others hold."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from tokguard.evidence.rows.columns import Columns
from tokguard.evidence.rows.fast_scan import lengths_of
from tokguard.evidence.rows.host_rows import BadCalls, UnreadColumn
from tokguard.evidence.rows.inspection import Inspector
from tokguard.evidence.rows.left_out import filled
from tokguard.evidence.rows.row_set import Excerpt, RowSet
from tokguard.evidence.rows.scan import RowScan, scan_rows
from tokguard.evidence.rows.table import Positions, Row, StoredRows
from tokguard.evidence.rows.tool_calls import call_faults
from tokguard.evidence.sequences.dropped_rows import RefusedRows
from tokguard.evidence.tokenizer.template import Template
from tokguard.text import clipped
from tokguard.upstream.llamafactory import Call

_UNKNOWN_ROLE = (
    "a turn has a role that the dataset's tags do not name",
    "correct the role, or name it under `tags` in dataset_info.json",
)
_OUT_OF_TURN = (
    "their turns do not alternate between a question and an answer",
    "join neighbouring turns of one role, and keep a system prompt first",
)
_UNANSWERED = ("they have no answer", "add the answer, or remove these rows")
_UNLABELLED = ("their `kto_tag` is not true or false", "store it as a JSON boolean, not as a number or text")
_UNPAIRED = ("they lack `chosen` or `rejected`", "give both, as texts for alpaca and as single messages for sharegpt")


def kept_rows(aligned: Any, stage: str) -> Positions:
    kept = np.full(len(aligned), stage == "pt")
    for batch, positions in StoredRows(aligned).batches(["_prompt", "_response"]) if stage != "pt" else ():
        asked, answers = (lengths_of(column) for column in batch.columns)
        kept[positions] = (asked % 2 == 1) & (answers >= 2 if stage in ("rm", "kto") else answers == 1)
    return np.flatnonzero(kept)


def refused_rows(aligning: Call, kept: Positions, stage: str) -> Iterator[RefusedRows]:
    raw, by_reason = StoredRows(aligning.given["dataset"]), defaultdict(list)
    dataset_attr = aligning.given["dataset_attr"]
    read = [dataset_attr.messages] if dataset_attr.messages in raw.columns else []
    dropped = np.setdiff1d(np.arange(raw.total), kept)
    for position, row in raw.each(read or raw.columns[:1], dropped) if len(dropped) else ():
        by_reason[_why_dropped(row, dataset_attr, stage)].append(position)
    for (reason, cure), positions in by_reason.items():
        shown = Excerpt(first := min(positions), "", clipped(raw.row(first, read or raw.columns), 160))
        yield RefusedRows(RowSet(np.sort(positions), raw.total, (shown,)), reason, cure)


def unread_columns(aligning: Call) -> Iterator[UnreadColumn]:
    raw, dataset_attr = StoredRows(aligning.given["dataset"]), aligning.given["dataset_attr"]
    for name in ("tools", "system", "history"):
        if name in raw.columns and not getattr(dataset_attr, name) and name not in vars(dataset_attr).values():
            cure = (
                f'add `"{name}": "{name}"` under `columns` in dataset_info.json; or remove the column, if that is meant'
            )
            if len(rows := filled(raw, name)):
                yield UnreadColumn(name, RowSet(rows, raw.total), cure)


def bad_calls(aligned: Any) -> Iterator[BadCalls]:
    """A call is a turn whose content is JSON. What is not, LLaMA-Factory reads in its own ways or refuses."""
    rows, found = StoredRows(aligned), defaultdict(list)
    for position, row in rows.each(["_prompt", "_response", "_tools"], filled(rows, "_tools")):
        calls = []
        for turn in (turn for turn in (*row["_prompt"], *row["_response"][:1]) if turn["role"] == "function"):
            with suppress(TypeError, ValueError):
                calls += called if isinstance(called := json.loads(turn["content"]), list) else [called]
        for fault in set(call_faults([{"tool_calls": calls}], row["_tools"], nulls_stay=False)):
            found[fault].append(position)
    return (BadCalls(fault, RowSet(np.sort(positions), rows.total)) for fault, positions in found.items())


def scan_kept(aligned: Any, kept: Positions, stage: str, template: Template) -> RowScan:
    """In the columns of TRL's trainers, which the rules know."""
    table = aligned.with_format("arrow").select_columns(["_prompt", "_response"])[:]
    batches = (table if len(kept) == len(table) else table.take(kept)).to_batches()
    rows = Dataset(pa.Table.from_batches([_viewed(batch, stage) for batch in batches]), fingerprint="aligned")
    columns = {
        "pt": Columns("text", ("text",)),
        "rm": Columns("conversation", ("prompt", "chosen"), answers="chosen"),
        "kto": Columns("conversation", ("prompt", "completion"), answers="labelled"),
    }.get(stage, Columns("conversation", ("prompt", "completion")))
    return scan_rows(StoredRows(rows), Inspector(columns, template, rendered=False))


def _viewed(batch: Any, stage: str) -> Any:
    prompt, response = batch.column("_prompt"), batch.column("_response")
    if stage == "pt":
        return pa.RecordBatch.from_pydict({"text": _at(prompt, 0).field("content")})
    columns = {"prompt": prompt}
    if stage == "rm":
        columns |= {"chosen": _answer(response, 0), "rejected": _answer(response, 1)}
    elif stage == "kto":  # The answer stands first if it is desired, and a blank one has the other place.
        desired = pc.not_equal(_at(response, 0).field("content").fill_null("?"), "").to_numpy(zero_copy_only=False)
        columns |= {"completion": _answer(response, ~desired), "label": pa.array(desired)}
    else:
        columns["completion"] = _answer(response, 0)
    return pa.RecordBatch.from_pydict(columns)


def _at(turns: Any, place: Any) -> Any:
    return turns.values.take(turns.offsets.to_numpy()[:-1] + place)


def _answer(turns: Any, place: Any) -> Any:
    """A tool call has a role of its own there."""
    content = _at(turns, place).field("content")
    messages = pa.StructArray.from_arrays([pa.repeat("assistant", len(turns)), content], ["role", "content"])
    return pa.ListArray.from_arrays(np.arange(len(turns) + 1), messages)


def _why_dropped(row: Row, dataset_attr: Any, stage: str) -> tuple[str, str]:
    lacking = {"rm": _UNPAIRED, "kto": _UNLABELLED}.get(stage, _UNANSWERED)
    if dataset_attr.formatting == "alpaca":
        return lacking
    roles = [turn.get(dataset_attr.role_tag) for turn in row.get(dataset_attr.messages) or ()]
    asking = (dataset_attr.user_tag, dataset_attr.observation_tag)
    answering = (dataset_attr.assistant_tag, dataset_attr.function_tag)
    if not set(roles) <= {*asking, *answering, dataset_attr.system_tag}:
        return _UNKNOWN_ROLE
    turns = roles[1:] if roles[:1] == [dataset_attr.system_tag] else roles
    if any(role not in (asking, answering)[at % 2] for at, role in enumerate(turns)):
        return _OUT_OF_TURN
    if stage == "rm" and len(turns) % 2 == 0:
        return "the conversation before `chosen` does not end in a question", "end it with the question"
    return _UNANSWERED if stage == "kto" and len(turns) % 2 else lacking
