"""Rules about what the rows hold."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tokguard.catalogue import Problem, Scale, also, rule
from tokguard.report import Severity

if TYPE_CHECKING:
    from tokguard.evidence.model import RowsAndBounds
    from tokguard.evidence.rows import RowScan
    from tokguard.evidence.sequences import SequenceScan


@rule("dataset-empty")
def dataset_empty(scan: RowScan) -> Iterator[Problem]:
    """A dataset has no rows.

    Usually a filter removed them all, or a split or a file pattern matched nothing.
    """
    if not scan.rows.total:
        yield Problem("the dataset has no rows", help="check the filters, the split and the files that it comes from")


@rule("bad-columns")
def bad_columns(scan: RowScan) -> Iterator[Problem]:
    """The columns are not ones that TRL can train on, or they contradict each other.

    TRL takes `text`, `messages`, ShareGPT's `conversations`, `prompt` with `completion`, or `input_ids`.
    Other columns are ignored.
    """
    layout = scan.layout
    if not layout.flaw or not scan.rows.total:
        return
    name, other = (*layout.about, "", "")[:2]
    message, advice = {
        "missing": (
            f"there is no `{name}`, `messages` or `prompt` and `completion` column",
            "name the column of text with dataset_text_field=..., rename a column, or pass a formatting_func",
        ),
        "no-completion": (
            "there is a `prompt` column but no `completion`",
            'remove it with dataset.remove_columns("prompt"), so that `messages` is used'
            if "messages" in layout.about
            else 'name the answers with dataset.rename_column(..., "completion"), or remove `prompt`',
        ),
        "mixed": (
            f"`{name}` holds conversations and `{other}` does not, and TRL picks either one at random",
            f"remove the column that is not to be trained on, or make `{other}` a list of messages too",
        ),
        "json-text": (
            f"`{name}` holds JSON text, not lists of messages",
            f'parse it: dataset.map(lambda row: {{"messages": json.loads(row["{name}"])}})',
        ),
        "keys": (
            f"`{name}` does not hold messages in a form that TRL reads",
            "store lists of {role, content} in `messages`, or lists of {from, value} in `conversations`",
        ),
        "misnamed": (
            f"the conversations are in `{name}`, and TRL reads {{role, content}} only from `messages`",
            f'rename it: dataset.rename_column("{name}", "messages")',
        ),
        "no-template": (
            "the rows are conversations, and the tokenizer has no chat template",
            "set tokenizer.chat_template, or start from the model's instruct version",
        ),
    }[layout.flaw]
    columns = [("columns", ", ".join(scan.rows.columns) or "none")]
    if scan.header_may_be_a_row:
        hint = "if these are the cells of a row, give the file a header"
        yield Problem(message, help=advice, details=[("header", hint)], excerpts=columns)
    else:
        yield Problem(message, help=advice, details=columns)


@rule("unknown-role", Scale.SHARE_WARNING)
def unknown_role(scan: RowScan) -> Iterator[Problem]:
    """A message has a role that the chat template does not treat as meant.

    With `gpt` or `Assistant` for `assistant`, a template drops the turn or writes a header that serving never sends.
    TRL renames ShareGPT's keys, not its roles. A role that the template knows, or a role of your own that it writes
    out, is no alarm.
    """
    for fault, hits in scan.having("role"):
        yield hits.problem(fault.what, help=fault.fix, few_rows_prove=hits.are_all)


@rule("bad-row")
def bad_row(scan: RowScan) -> Iterator[Problem]:
    """A row holds a null or a value of the wrong type, or the chat template refuses it.

    One such row ends the run, or is trained on as the word None. Null content beside tool calls is normal.
    Rows that kept a batch dimension from `return_tensors` count too, unless the collator or the model copes with it.
    """
    for fault, hits in scan.having("bad"):
        yield hits.problem(fault.what, help=fault.fix or "correct these rows, or remove them with dataset.filter(...)")


@also("bad-row")
def kept_batch_dimension(data: RowsAndBounds) -> Iterator[Problem]:
    if (hits := data.with_batch_dimension) and (fails := data.fails_on_batch_dimension) is not False:
        yield hits.problem(
            "rows keep a batch dimension, so batches have the shape (rows, 1, tokens)",
            cause="the tokenizer was called on one text with return_tensors",
            help="tokenize without return_tensors, and leave it to the collator to make tensors",
            at_most=Severity.ERROR if fails else Severity.WARNING,
        )


@rule("empty-content", Scale.SHARE_WARNING)
def empty_content(scan: RowScan) -> Iterator[Problem]:
    """A text or an answer is blank, or a conversation has no assistant turn.

    Blank answers teach the model to stop at once. Blank content beside tool calls or reasoning is normal.
    """
    for fault, hits in scan.having("empty"):
        yield hits.problem(fault.what, help="fill these rows in, or remove them with dataset.filter(...)")


@rule("content-dropped", Scale.SHARE_WARNING)
def content_dropped(scan: RowScan) -> Iterator[Problem]:
    """The chat template drops or mangles a part of a message.

    Text, content parts, tool calls with their arguments, and the reasoning of the last answer must all survive
    rendering, or the model is trained on something other than the data. Trimming whitespace and dropping the
    reasoning of earlier turns are by design.
    """
    for fault, hits in scan.having("dropped"):
        yield hits.problem(fault.what, help=fault.fix, few_rows_prove=hits.are_all)


@rule("special-token-in-text", Scale.WARNING)
def special_token_in_text(scan: RowScan) -> Iterator[Problem]:
    """A message's content holds a control token.

    The tokenizer reads it as the real token, so the model sees a turn end or begin in the middle of a message.
    Pre-rendered text holds such tokens by design. So do messages with reasoning, tool or image tags, tokens that you
    added, and a spare special token that most rows use.
    """
    for fault, hits in scan.having("marker", "special"):
        if fault.kind == "marker" or len(hits) < hits.total / 2:
            yield hits.problem(
                f"messages hold the control token {fault.what}",
                help="remove it from the content; the chat template writes the control tokens itself",
                few_rows_prove=fault.kind == "marker",
            )


@rule("unknown-tokens", Scale.SHARE)
def unknown_tokens(sequences: SequenceScan) -> Iterator[Problem]:
    """Text becomes the unknown token.

    The vocabulary lacks these characters, so the model can neither read nor write them.
    """
    if hits := sequences.unknown:
        yield hits.problem(
            f"text becomes {sequences.markers.name(sequences.markers.unk)}",
            help="use a model whose tokenizer covers this text, or replace the characters that it lacks",
        )


@rule("rows-collapsed", Scale.SHARE)
def rows_collapsed(sequences: SequenceScan) -> Iterator[Problem]:
    """Distinct rows become one and the same sequence.

    A formatter ignores its row, the template drops what differs, or `max_length` ends before it. Rows that are
    duplicates to begin with, apart from spacing or letter case, are no alarm.
    """
    if hits := sequences.collapsed:
        cause, advice = None, "check that the chat template and the tokenizer keep what differs between these rows"
        if sequences.is_cut(hits):
            cause, advice = "what differs lies beyond max_length", f"raise max_length to {sequences.longest:,}"
        elif sequences.raw and sequences.raw.layout.kind == "formatted":
            advice = "make formatting_func use the row's values; is the f of an f-string missing?"
        yield hits.problem("distinct rows become the same tokens", cause=cause, help=advice)
