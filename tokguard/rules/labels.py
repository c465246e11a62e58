"""Rules about what reaches the loss."""

from __future__ import annotations

from collections.abc import Iterator

from tokguard.evidence.rows.row_set import RowSet
from tokguard.evidence.sequences.collation import CollatorFailure
from tokguard.evidence.sequences.dropped_rows import DroppedRows
from tokguard.evidence.sequences.scan import SequenceScan
from tokguard.report import Severity
from tokguard.rules import fixes
from tokguard.rules.declare import Problem, Scale, also, rule
from tokguard.rules.fixes import Fix, Help


@rule("collator-error")
def collator_error(sequences: SequenceScan) -> Iterator[Problem]:
    """The collator fails on real rows.

    It is tried on the shortest and the longest rows together, since a failure to pad may show only hours into a run.
    """
    if (failure := sequences.collator_failure) and not sequences.keeps_batch_dimension:
        yield from collator_raised.run(failure)


@also(collator_error)
def collator_raised(failure: CollatorFailure) -> Iterator[Problem]:
    yield Problem(
        f"{failure.name} raises {type(failure.error).__name__} on a batch of real rows",
        cause="the trainer removes a column that it reads" if failure.starved else None,
        help="set remove_unused_columns=False" if failure.starved else fixes.PADDING_COLLATOR,
        rows=RowSet.of(failure.rows, counted=False),
        excerpts=[("it says", " ".join(str(failure.error).split())[:300])],
    )


@rule("labels-misaligned")
def labels_misaligned(sequences: SequenceScan) -> Iterator[Problem]:
    """Labels are shifted against the ids, or do not match them.

    A causal model shifts the labels itself. Shifted by hand as well, they teach it to predict two tokens ahead.
    Noise on a minority of the inputs is no alarm.
    """
    advice = "make labels a copy of input_ids, with -100 where no loss is wanted; the model does the shifting"
    for mark, message in (
        ("labels-uneven", "labels are not as long as input_ids"),
        ("labels-filled", "labels are masked with another value than -100"),
        ("labels-differ", "labels are shifted against input_ids, or belong to other text"),
    ):
        if rows := sequences.marked(mark):
            cause = f"{sequences.collation.name} builds them so" if sequences.changed_by_collator(mark) else None
            yield Problem(message, cause=cause, rows=rows, help=advice)
            return


@rule("mask-ignored")
def mask_ignored(sequences: SequenceScan) -> Iterator[Problem]:
    """Masking was asked for or supplied, and is not applied.

    The model is then trained on the prompts too. With `completion_only_loss=False`, an unused `completion_mask` is
    no alarm.
    """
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
            help="set completion_only_loss=True, and pass no `labels` column beside the masks",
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

    The loss looks excellent, because padding is easy to predict, and the model learns to emit it.
    """
    if rows := sequences.marked("padding-trained", "ends"):
        advice: Help = "tokenize without padding, and let the collator pad; or set the labels of the padding to -100"
        if sequences.changed_by_collator("padding-trained"):
            advice = [f"pad the labels with -100 in {sequences.collation.name}, or ", fixes.OWN_COLLATOR]
        yield Problem("the model is trained to predict padding", rows=rows, help=advice)


@rule("rows-dropped", Scale.SHARE)
def rows_dropped(sequences: SequenceScan) -> Iterator[Problem]:
    """Preparation removed rows without a word.

    TRL drops a row that has nothing left to learn, usually because its prompt alone fills `max_length`.
    """
    if rows := sequences.dropped:
        advice = _more_targets(sequences, rows)
        yield Problem("rows are dropped, since nothing in them is trained on", rows=rows, help=advice)


@also(rows_dropped)
def rows_left_out(dropped: DroppedRows) -> Iterator[Problem]:
    if rows := dropped.too_long:
        advice: Help = [fixes.RAISE_LIMIT.of(length=dropped.longest), ", or shorten or remove these rows"]
        yield Problem(f"rows are dropped, since they are longer than {dropped.limit:,} tokens", rows=rows, help=advice)
    if rows := dropped.without_targets:
        yield Problem("rows are dropped, since nothing in them is trained on", rows=rows, help=fixes.CHECK_ROWS)


@rule("no-targets", Scale.SHARE)
def no_targets(sequences: SequenceScan) -> Iterator[Problem]:
    """A row has nothing to learn: all of its labels are masked.

    The answer lies beyond `max_length`, or the masking did not find it. Such rows cost time and add no loss.
    """
    rows = sequences.marked("no-targets", "ends")
    if rows and not (sequences.in_pieces and len(rows) < (rows.total or 0)):
        advice = _more_targets(sequences, rows)
        proven = rows.are_all and not sequences.may_be_cut(rows)
        if sequences.changed_by_collator("no-targets"):
            advice = fixes.CHECK_MARKER.of(collator=sequences.collation.name)
        yield Problem("every label is masked, so nothing is learned", rows=rows, help=advice, few_rows_prove=proven)


@rule("truncated", Scale.SHARE)
def truncated(sequences: SequenceScan) -> Iterator[Problem]:
    """Rows are cut by a length limit.

    A cut answer loses its stop token, so the model learns to run on. For plain documents this is at most a warning,
    and blocks cut from a longer text are no alarm.
    """
    if rows := sequences.truncated_with_targets:
        limit, keep_end = sequences.limit, sequences.preparation.cut.keep_end
        yield Problem(
            f"rows lose their {'start' if keep_end else 'end'} at {limit:,} tokens",
            rows=rows,
            help=[_longer(sequences), ", or shorten or remove these rows"],
            at_most=Severity.ERROR if sequences.teaches_answers and not keep_end else Severity.WARNING,
        )


@rule("stop-not-trained", Scale.SHARE)
def stop_not_trained(sequences: SequenceScan) -> Iterator[Problem]:
    """The token that ends an answer is absent or masked, after the real collator.

    The model never learns to stop, and the loss does not show it. `pad == eos` alone is no alarm: only the labels
    tell. Nor are pieces of a longer text, which end wherever they were cut.
    """
    if not (rows := sequences.without_stop):
        return
    special_ids = sequences.special_ids
    stop = special_ids.name(
        special_ids.terminator if sequences.is_chat and special_ids.terminator >= 0 else special_ids.eos
    )
    if sequences.changed_by_collator("no-stop"):
        shared = ", and pad is also the stop token" if special_ids.pad in special_ids.stops else ""
        cause = f"{sequences.collation.name} masks {'every pad id' if shared else 'the stop token'}{shared}"
        advice: Help = fixes.COLLATOR_THAT_KEEPS_STOP
    elif sequences.ends_in_masked_stop(rows):
        cause = "the stop token is in the row, and its label is masked"
        advice = fixes.UNMASK_STOP.of(stop=stop)
    elif sequences.raw and sequences.raw.columns.kind == "conversation":
        cause, advice = "the chat template writes no stop token", "write {{ eos_token }} after each answer in it"
    elif sequences.raw and {"completion", "text"} <= set(sequences.raw.rows.columns):
        cause, advice = "TRL appends EOS to `text`, and trains on `completion`", "remove the `text` column"
    elif column := sequences.raw and sequences.raw.renamed_text:
        cause, advice = "this TRL appends EOS only to a column called `text`", f"rename `{column}` to `text`"
    else:
        cause, advice = "the rows do not end in a stop token", fixes.APPEND_STOP.of(stop=stop)
    masked = sequences.ends_in_masked_stop(rows) and len(rows) * 2 >= (rows.total or 0)
    proven = masked or (rows.are_all and not sequences.may_be_cut(rows))
    yield Problem("the model will not learn to stop", cause=cause, rows=rows, help=advice, few_rows_prove=proven)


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
        )


@rule("double-eos", Scale.WARNING)
def double_eos(sequences: SequenceScan) -> Iterator[Problem]:
    """Rows end with two EOS tokens.

    The text or the trainer supplies one, and the tokenizer adds another. Such a tokenizer also ends every prompt
    with EOS at serving time.
    """
    if sequences.special_ids.ends_with_two_eos or sequences.in_pieces:
        return
    if rows := sequences.marked("double-eos", "ends"):
        yield Problem(
            "rows end with two EOS tokens",
            rows=rows,
            help="append EOS in one place only: load the tokenizer with add_eos_token=False, or pass input_ids",
        )


def _longer(sequences: SequenceScan) -> Fix:
    longest = sequences.longest if sequences.longest > sequences.limit else sequences.preparation.longest_before
    return fixes.RAISE_LIMIT.of(length=longest) if longest else fixes.RAISE_SOME_LIMIT


def _more_targets(sequences: SequenceScan, rows: RowSet) -> Help:
    return [_longer(sequences), ", or shorten the prompts"] if sequences.fills_the_limit(rows) else fixes.CHECK_ROWS
