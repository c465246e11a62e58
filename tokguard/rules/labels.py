"""Rules about what reaches the loss."""

from __future__ import annotations

from collections.abc import Iterator

from tokguard.evidence.rows.row_set import NO_ROWS, RowSet
from tokguard.evidence.sequences.collation import CollatorFailure
from tokguard.evidence.sequences.dropped_rows import DroppedRows, RefusedRows
from tokguard.evidence.sequences.endings import ends_in_masked_stop, without_stop
from tokguard.evidence.sequences.scan import SequenceScan
from tokguard.evidence.sequences.unwanted import unwanted_turns
from tokguard.evidence.tokenizer.prompt_ending import PromptEnding
from tokguard.report import Blame, Severity
from tokguard.rules import fixes
from tokguard.rules.declare import Problem, Scale, also, rule
from tokguard.rules.fixes import Fix, Help

_PROMPT_CUT = "the prompt is cut by itself, so it loses its end and the header of the answer"


@rule("collator-error")
def collator_error(sequences: SequenceScan) -> Iterator[Problem]:
    """The collator fails on real rows.

    It is tried on the shortest and the longest rows together, since a failure to pad may show only hours into a run.
    """
    if (failure := sequences.collator_failure) and not sequences.keeps_batch_dimension:
        yield from collator_raised.run(failure)


@also(collator_error)
def collator_raised(failure: CollatorFailure) -> Iterator[Problem]:
    cause = None
    advice: Help = fixes.PADDING_COLLATOR
    if failure.starved:
        cause, advice = "the trainer removes a column that it reads", "set remove_unused_columns=False"
    elif isinstance(failure.error, KeyError):
        cause = "it reads a column that the rows do not have"
        advice = ["if the dataset has that column, set remove_unused_columns=False; if not, ", fixes.PADDING_COLLATOR]
    yield Problem(
        f"{failure.name} raises {type(failure.error).__name__} on a batch of real rows",
        cause=cause,
        help=advice,
        rows=RowSet.of(failure.rows, counted=False),
        excerpts=[("it says", " ".join(str(failure.error).split())[:300])],
    )


@rule("labels-misaligned")
def labels_misaligned(sequences: SequenceScan) -> Iterator[Problem]:
    """Labels are shifted against the ids, or do not match them.

    A causal model shifts the labels itself. Shifted by hand as well, they teach it to predict two tokens ahead.
    Noise on a minority of the inputs is no alarm. A few models do not shift, and need labels that are. Where a guarded
    trainer has a loss of your own, shifted labels are a warning.
    """
    demands = sequences.preparation.demands
    advice = "make labels a copy of input_ids, with -100 where no loss is wanted; the model does the shifting"
    for mark, message in (
        ("labels-uneven", "labels are not as long as input_ids"),
        ("labels-filled", "labels are masked with another value than -100"),
        ("labels-differ", "labels are shifted against input_ids, or belong to other text"),
    ):
        if (rows := sequences.marked(mark)) and not (mark == "labels-differ" and demands.shifted_labels):
            cause = f"{sequences.collation.name} builds them so" if sequences.changed_by_collator(mark) else None
            if mark == "labels-differ" and demands.own_loss:
                advice += "; if your own loss takes them shifted, ignore this rule"
                yield Problem(message, cause=cause, rows=rows, help=advice, at_most=Severity.WARNING)
            else:
                yield Problem(message, cause=cause, rows=rows, help=advice)
            return
    if demands.shifted_labels and not rows and sequences.collated:
        yield Problem(
            "labels are a copy of input_ids, and this model does not shift them",
            cause="it learns to repeat the token that it reads",
            help="pass ids[:-1] as input_ids, and ids[1:] as labels",
            at_most=Severity.WARNING,
        )


@rule("mask-ignored")
def mask_ignored(sequences: SequenceScan) -> Iterator[Problem]:
    """Masking was asked for or supplied, and is not applied.

    The model is then trained on the prompts too. With `completion_only_loss=False`, an unused `completion_mask` is
    no alarm. An answer with `weight: 0` or `train: false` that is trained on is a warning: TRL reads neither key.
    """
    if rows := unwanted_turns(sequences):
        yield Problem(
            "answers with `weight: 0` or `train: false` are trained on",
            rows=rows,
            help="split such a row into `prompt` and `completion`, with the marked answers in the prompt",
            blame="either",
            at_most=Severity.WARNING,
        )
    preparation = sequences.preparation
    unmasked = sequences.unmasked_by_collator
    if (rows := unmasked) and preparation.masks_lost and not preparation.packed:
        yield Problem(
            f"TRL removes `{'` and `'.join(preparation.masks)}`, so the prompts are trained on",
            rows=rows,
            help="set use_liger_kernel=False, or upgrade trl",
        )
    elif rows and ("labels" in sequences.rows.columns or not sequences.collation.collator.is_trls_own):
        cause = f"{sequences.collation.name} builds its own labels"
        yield Problem(
            "the collator trains on tokens that the rows mask", cause=cause, rows=rows, help=fixes.PADDING_COLLATOR
        )
    elif preparation.masks_lost and preparation.packed and sequences.masks_anything:
        yield Problem(
            "packing drops the masks, so the prompts are trained on", help="set packing=False, or upgrade trl"
        )
    elif rows := unmasked or sequences.marked("mask-ignored"):
        yield Problem(
            f"the labels do not follow `{'` and `'.join(preparation.masks)}`",
            rows=rows,
            help="set completion_only_loss=True, and pass no `labels` column beside the masks; "
            "if the prompts are meant to count, set it to False",
        )
    elif preparation.masking_asked_by and not sequences.masks_anything:
        yield Problem(
            f"{preparation.masking_asked_by}=True masks nothing in these rows",
            help="use completion_only_loss with `prompt` and `completion` columns, and assistant_only_loss "
            "with `messages`",
        )


@rule("padding-trained")
def padding_trained(sequences: SequenceScan) -> Iterator[Problem]:
    """Padding tokens are targets.

    The loss looks excellent, because padding is easy to predict, and the model learns to emit it. A seq2seq collator
    keeps the pad ids that labels hold already. Image tokens as targets are a warning.
    """
    if rows := sequences.marked("padding-trained", "ends"):
        advice: Help = "tokenize without padding, and let the collator pad; or set the labels of the padding to -100"
        if sequences.changed_by_collator("padding-trained"):
            advice = f"pad the labels with -100 in {sequences.collation.name}"
            advice = advice if sequences.side else fixes.PAD_LABELS.of(collator=sequences.collation.name)
        yield Problem("the model is trained to predict padding", rows=rows, help=advice)


@rule("rows-dropped", Scale.SHARE)
def rows_dropped(sequences: SequenceScan) -> Iterator[Problem]:
    """Preparation removed rows without a word.

    TRL drops a row that has nothing left to learn, usually because its prompt alone fills `max_length`. A reward
    trainer drops every pair with a side that is longer. LLaMA-Factory drops a row with a role that it does not
    know, with turns that do not alternate, or without an answer.
    """
    if (rows := sequences.dropped) and sequences.preparation.drops_long:
        longest = max(side.longest for side in sequences.sides)
        yield from rows_left_out.run(DroppedRows(rows, sequences.row_set(NO_ROWS), sequences.limit, longest))
    elif rows:
        advice = _more_targets(sequences, rows)
        yield Problem("rows are dropped, since nothing in them is trained on", advice, rows, blame="either")


@also(rows_dropped)
def rows_left_out(dropped: DroppedRows) -> Iterator[Problem]:
    if rows := dropped.too_long:
        advice = fixes.or_remove(fixes.RAISE_LIMIT.of(length=dropped.longest), ", or shorten these rows")
        yield Problem(f"rows are dropped, since they are longer than {dropped.limit:,} tokens", rows=rows, help=advice)
    if rows := dropped.without_targets:
        yield Problem("rows are dropped, since nothing in them is trained on", fixes.or_remove(fixes.CHECK_ROWS), rows)


@also(rows_dropped)
def rows_refused(refused: RefusedRows) -> Iterator[Problem]:
    yield Problem(f"rows are dropped, since {refused.reason}", refused.cure, refused.rows, blame="rows")


@rule("no-targets", Scale.SHARE)
def no_targets(sequences: SequenceScan) -> Iterator[Problem]:
    """A row has nothing to learn: all of its labels are masked.

    The answer lies beyond `max_length`, or the masking did not find it. Such rows cost time and add no loss.
    """
    rows = sequences.marked("no-targets", "ends")
    if rows and not (sequences.in_pieces and len(rows) < (rows.total or 0)):
        advice = _more_targets(sequences, rows)
        proven = rows.are_all and not sequences.may_be_cut(rows)
        blame: Blame = "either"
        if sequences.changed_by_collator("no-targets"):
            blame = "set-up"
            advice = fixes.CHECK_MARKER.of(collator=sequences.collation.name)
        yield Problem("every label is masked, so nothing is learned", advice, rows, few_rows_prove=proven, blame=blame)


@rule("truncated", Scale.SHARE)
def truncated(sequences: SequenceScan) -> Iterator[Problem]:
    """Rows are cut by a length limit.

    A cut answer loses its stop token, so the model learns to run on. For plain documents this is at most a warning,
    and blocks cut from a longer text are no alarm. Half of the first completions of a GRPO or RLOO run reaching
    `max_completion_length` is a warning.
    """
    if rows := sequences.truncated_with_targets:
        limit, keep_end = sequences.limit, sequences.preparation.cut.keep_end
        yield Problem(
            f"rows lose their {'start' if keep_end else 'end'} at {limit:,} tokens",
            rows=rows,
            cause=_PROMPT_CUT if sequences.preparation.cuts_prompts else None,
            help=_longer(sequences, *fixes.or_remove("shorten these rows")),
            blame="either",
            at_most=Severity.ERROR if sequences.teaches_answers and not keep_end else Severity.WARNING,
        )


@rule("stop-not-trained", Scale.SHARE)
def stop_not_trained(sequences: SequenceScan) -> Iterator[Problem]:
    """The token that ends an answer is absent or masked, after the real collator.

    The model never learns to stop, and the loss does not show it. `pad == eos` alone is no alarm: only the labels
    tell. Nor are pieces of a longer text, which end wherever they were cut, or answers that end in a trained token of
    your own. Where only the next role's marker ends an answer and most rows teach that, it is a note.
    """
    if not (rows := without_stop(sequences)):
        return
    special_ids = sequences.special_ids
    stop = special_ids.name(
        special_ids.terminator if sequences.is_chat and special_ids.terminator >= 0 else special_ids.eos
    )
    by_collator = sequences.changed_by_collator("no-stop") or (sequences.in_pieces and sequences.collator_masks_pad)
    masks_pad = by_collator and special_ids.pad in special_ids.stops
    advice: Help
    if special_ids.handover >= 0 and sequences.is_chat:
        yield from _without_handover(sequences, rows)
        return
    if by_collator and ends_in_masked_stop(sequences, rows):
        shared = ", and pad is also the stop token" if masks_pad else ""
        cause = f"{sequences.collation.name} masks {'every pad id' if shared else 'the stop token'}{shared}"
        advice = fixes.COLLATOR_THAT_KEEPS_STOP
    elif ends_in_masked_stop(sequences, rows):
        cause = "the stop token is in the row, and its label is masked"
        advice = fixes.UNMASK_STOP.of(stop=stop)
    elif sequences.cut_by_collator(rows):
        cause = f"{sequences.collation.name} cuts the rows before their end"
        advice = f"raise the limit in {sequences.collation.name}, or shorten these rows"
    elif sequences.raw and sequences.raw.columns.kind == "conversation":
        cause, advice = "the chat template writes no stop token", "write {{ eos_token }} after each answer in it"
    elif sequences.raw and {"completion", "text"} <= set(sequences.raw.rows.columns):
        cause, advice = "TRL appends EOS to `text`, and trains on `completion`", "remove the `text` column"
    elif column := sequences.raw and sequences.raw.renamed_text:
        cause, advice = "this TRL appends EOS only to a column called `text`", f"rename `{column}` to `text`"
    else:
        cause, advice = "the rows do not end in a stop token", fixes.APPEND_STOP.of(stop=stop)
        if sequences.collator_masks_pad and special_ids.pad in special_ids.stops:
            advice = [advice, "; and since the collator masks every pad id, ", fixes.COLLATOR_THAT_KEEPS_STOP]
    masked = ends_in_masked_stop(sequences, rows) and len(rows) * 2 >= (rows.total or 0)
    proven = masked or (rows.are_all and not sequences.may_be_cut(rows))
    tokenized = sequences.raw and sequences.raw.columns.kind == "tokens"
    blame: Blame = "either" if tokenized and not sequences.changed_by_collator("no-stop") else "set-up"
    yield Problem("the model will not learn to stop", advice, rows, cause, few_rows_prove=proven, blame=blame)


def _without_handover(sequences: SequenceScan, rows: RowSet) -> Iterator[Problem]:
    """The template ends an answer with the next role's marker, so the last answer has no end."""
    marker = sequences.special_ids.name(sequences.special_ids.handover)
    taught = len(sequences.at_the_loss.marks["hands-over"]) * 2 >= sequences.at_the_loss.sums["sequences"]
    yield Problem(
        "the last answer of a row does not teach the model to stop" if taught else "the model will not learn to stop",
        cause=f"the chat template ends an answer only with the next turn's {marker}"
        + (", which the earlier answers teach" if taught else ""),
        rows=rows,
        help=f"end the template with {{% if messages[-1].role == 'assistant' %}}{marker}{{% endif %}}, and train on it",
        at_most=Severity.NOTE if taught else Severity.ERROR,
        few_rows_prove=False,
    )


@rule("double-bos", Scale.WARNING)
def double_bos(sequences: SequenceScan) -> Iterator[Problem]:
    """Rows start with two BOS tokens.

    The text holds one and the tokenizer adds another. A server sends one, so the model is tuned on a start that it
    never meets again.
    """
    special_ids = sequences.special_ids
    if special_ids.opening == [special_ids.bos] * 2 or sequences.in_pieces:
        return
    if rows := sequences.marked("double-bos", "starts"):
        bos = special_ids.name(special_ids.bos)
        yield Problem(
            "rows start with two BOS tokens",
            rows=rows,
            help=f"remove {bos} from the start of the text, or pass `messages` unrendered",
            blame="either",
        )


@rule("bos-missing", Scale.WARNING)
def bos_missing(sequences: SequenceScan) -> Iterator[Problem]:
    """Rows lack the BOS token that serving will send.

    Rows that start as the chat template does, and pieces of a longer text, are no alarm.
    """
    if sequences.in_pieces or (sequences.raw and sequences.raw.columns.kind == "conversation"):
        return
    if rows := sequences.marked("no-bos", "starts"):
        yield Problem(
            f"rows do not start with {sequences.special_ids.name(sequences.special_ids.bos)}, as requests will",
            rows=rows,
            help="tokenize with add_special_tokens=True, or put the BOS id first",
            blame="either",
        )


@rule("double-eos", Scale.WARNING)
def double_eos(sequences: SequenceScan) -> Iterator[Problem]:
    """Rows end with two EOS tokens.

    The text or the trainer supplies one, and the tokenizer adds another. Such a tokenizer also ends every prompt
    with EOS at serving time, so a saved one with `add_eos_token` on is reported by itself. Those that do so by design,
    such as an encoder's, are no alarm.
    """
    if sequences.special_ids.ends_with_two_eos or sequences.in_pieces:
        return
    if rows := sequences.marked("double-eos", "ends"):
        yield Problem(
            "rows end with two EOS tokens",
            rows=rows,
            help="append EOS in one place only: load the tokenizer with add_eos_token=False, or pass input_ids",
            blame="either",
        )


@also(double_eos)
def prompts_end_in_eos(saved: PromptEnding) -> Iterator[Problem]:
    if saved.switched_to_eos:
        yield Problem(
            "the saved tokenizer ends every prompt with EOS",
            cause="add_eos_token was on when it was saved",
            help="load it with add_eos_token=False and save it again; for training, append EOS to the rows",
        )


def _longer(sequences: SequenceScan, *rest: str | Fix) -> Help:
    """Raise the limit, or do the `rest`."""
    positions = sequences.preparation.demands.positions
    if positions and sequences.limit >= positions:
        return [*rest, f": the model has only {positions:,} positions"]
    length = sequences.needed_length
    return [
        fixes.RAISE_LIMIT.of(length=length) if length else fixes.RAISE_SOME_LIMIT,
        f", {'and' if length == positions else 'or'} ",
        *rest,
    ]


def _more_targets(sequences: SequenceScan, rows: RowSet) -> Help:
    if sequences.fills_the_limit(rows):
        return _longer(sequences, *fixes.or_remove("shorten the prompts"))
    return fixes.or_remove(fixes.CHECK_ROWS)
