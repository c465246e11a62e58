"""Rules about what reaches the loss."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tokguard.catalogue import Problem, Scale, also, rule
from tokguard.report import Severity

if TYPE_CHECKING:
    from tokguard.evidence.collation import CollatorFailure
    from tokguard.evidence.hits import Hits
    from tokguard.evidence.left_out import LeftOut
    from tokguard.evidence.sequences import SequenceScan

_CHECK_THE_ROWS = "check the roles, the answers and the masks of these rows, or remove them"
_OWN_COLLATOR = "remove data_collator=..., so that TRL's own collator pads by position"
_OR_SEQ2SEQ = f"{_OWN_COLLATOR} (in a plain Trainer, pass labels and use DataCollatorForSeq2Seq)"


@rule("collator-error")
def collator_error(sequences: SequenceScan) -> Iterator[Problem]:
    """The collator fails on real rows.

    It is tried on the shortest and the longest rows together, since a failure to pad may show only hours into a run.
    """
    if (failure := sequences.collator_failure) and not sequences.keeps_batch_dimension:
        yield from collator_raised(failure)


@also("collator-error")
def collator_raised(failure: CollatorFailure) -> Iterator[Problem]:
    yield Problem(
        f"{failure.name} raises {type(failure.error).__name__} on a batch of real rows",
        cause="the trainer removes a column that it reads" if failure.starved else None,
        help="set remove_unused_columns=False" if failure.starved else _OR_SEQ2SEQ,
        rows=failure.rows,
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
        if hits := sequences.marked(mark):
            cause = f"{sequences.collation.name} builds them so" if sequences.changed_by_collator(mark) else None
            yield hits.problem(message, cause=cause, help=advice)
            return


@rule("mask-ignored")
def mask_ignored(sequences: SequenceScan) -> Iterator[Problem]:
    """Masking was asked for or supplied, and is not applied.

    The model is then trained on the prompts too. With `completion_only_loss=False`, an unused `completion_mask` is
    no alarm.
    """
    preparation = sequences.preparation
    unmasked = sequences.unmasked_by_collator
    if (hits := unmasked) and preparation.masks_lost and not preparation.packed:
        yield hits.problem(
            f"TRL removes `{'` and `'.join(preparation.masks)}`, so the prompts are trained on",
            help="set use_liger_kernel=False, or upgrade trl",
        )
    elif hits and ("labels" in sequences.rows.columns or not sequences.collation.collator.is_trls_own):
        cause = f"{sequences.collation.name} builds its own labels"
        yield hits.problem("the collator trains on tokens that the rows mask", cause=cause, help=_OR_SEQ2SEQ)
    elif preparation.masks_lost and preparation.packed and sequences.masks_anything:
        yield Problem(
            "packing drops the masks, so the prompts are trained on", help="set packing=False, or upgrade trl"
        )
    elif hits := unmasked or sequences.marked("mask-ignored"):
        yield hits.problem(
            f"the labels do not follow `{'` and `'.join(preparation.masks)}`",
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
    if hits := sequences.marked("padding-trained", "ends"):
        advice = "tokenize without padding, and let the collator pad; or set the labels of the padding to -100"
        if sequences.changed_by_collator("padding-trained"):
            advice = f"pad the labels with -100 in {sequences.collation.name}, or {_OWN_COLLATOR}"
        yield hits.problem("the model is trained to predict padding", help=advice)


@rule("rows-dropped", Scale.SHARE)
def rows_dropped(sequences: SequenceScan) -> Iterator[Problem]:
    """Preparation removed rows without a word.

    TRL drops a row that has nothing left to learn, usually because its prompt alone fills `max_length`.
    """
    if hits := sequences.dropped:
        advice = _more_targets(sequences, hits)
        yield hits.problem("rows are dropped, since nothing in them is trained on", help=advice)


@also("rows-dropped")
def rows_left_out(left_out: LeftOut) -> Iterator[Problem]:
    if hits := left_out.too_long:
        advice = f"raise max_length to {left_out.longest:,}, or shorten or remove these rows"
        yield hits.problem(f"rows are dropped, since they are longer than {left_out.limit:,} tokens", help=advice)
    if hits := left_out.without_targets:
        yield hits.problem("rows are dropped, since nothing in them is trained on", help=_CHECK_THE_ROWS)


@rule("no-targets", Scale.SHARE)
def no_targets(sequences: SequenceScan) -> Iterator[Problem]:
    """A row has nothing to learn: all of its labels are masked.

    The answer lies beyond `max_length`, or the masking did not find it. Such rows cost time and add no loss.
    """
    hits = sequences.marked("no-targets", "ends")
    if hits and not (sequences.in_pieces and len(hits) < hits.total):
        advice = _more_targets(sequences, hits)
        proven = hits.are_all and not sequences.may_be_cut(hits)
        if sequences.changed_by_collator("no-targets"):
            advice = f"check that the marker which {sequences.collation.name} looks for is in these rows, as tokens"
        yield hits.problem("every label is masked, so nothing is learned", help=advice, few_rows_prove=proven)


@rule("truncated", Scale.SHARE)
def truncated(sequences: SequenceScan) -> Iterator[Problem]:
    """Rows are cut by a length limit.

    A cut answer loses its stop token, so the model learns to run on. For plain documents this is at most a warning,
    and blocks cut from a longer text are no alarm.
    """
    if hits := sequences.truncated_with_targets:
        limit, keep_end = sequences.limit, sequences.preparation.cut.keep_end
        yield hits.problem(
            f"rows lose their {'start' if keep_end else 'end'} at {limit:,} tokens",
            help=f"{_longer(sequences)}, or shorten or remove these rows",
            at_most=Severity.ERROR if sequences.teaches_answers and not keep_end else Severity.WARNING,
        )


@rule("stop-not-trained", Scale.SHARE)
def stop_not_trained(sequences: SequenceScan) -> Iterator[Problem]:
    """The token that ends an answer is absent or masked, after the real collator.

    The model never learns to stop, and the loss does not show it. `pad == eos` alone is no alarm: only the labels
    tell. Nor are pieces of a longer text, which end wherever they were cut.
    """
    if not (hits := sequences.without_stop):
        return
    markers = sequences.markers
    stop = markers.name(markers.terminator if sequences.is_chat and markers.terminator >= 0 else markers.eos)
    if sequences.changed_by_collator("no-stop"):
        shared = ", and pad is also the stop token" if markers.pad in markers.stops else ""
        cause = f"{sequences.collation.name} masks {'every pad id' if shared else 'the stop token'}{shared}"
        advice = _OR_SEQ2SEQ
    elif sequences.ends_in_masked_stop(hits):
        cause = "the stop token is in the row, and its label is masked"
        advice = f"include {stop} in the mask; in a chat template, move it inside {{% generation %}}"
    elif sequences.raw and sequences.raw.layout.kind == "conversation":
        cause, advice = "the chat template writes no stop token", "write {{ eos_token }} after each answer in it"
    elif sequences.raw and {"completion", "text"} <= set(sequences.raw.rows.columns):
        cause, advice = "TRL appends EOS to `text`, and trains on `completion`", "remove the `text` column"
    elif column := sequences.raw and sequences.raw.renamed_text:
        cause, advice = "this TRL appends EOS only to a column called `text`", f"rename `{column}` to `text`"
    else:
        cause, advice = "the rows do not end in a stop token", f"append {stop} to each row when you tokenize it"
    masked = sequences.ends_in_masked_stop(hits) and len(hits) * 2 >= hits.total
    proven = masked or (hits.are_all and not sequences.may_be_cut(hits))
    yield hits.problem("the model will not learn to stop", cause=cause, help=advice, few_rows_prove=proven)


@rule("double-bos", Scale.WARNING)
def double_bos(sequences: SequenceScan) -> Iterator[Problem]:
    """Rows start with two BOS tokens.

    The text holds one and the tokenizer adds another. A server sends one, so the model is tuned on a start that it
    never meets again.
    """
    markers = sequences.markers
    if markers.opening == [markers.bos] * 2 or sequences.in_pieces:
        return
    if hits := sequences.marked("double-bos", "starts"):
        yield hits.problem(
            "rows start with two BOS tokens",
            help=f"remove {markers.name(markers.bos)} from the start of the text, or pass `messages` unrendered",
        )


@rule("bos-missing", Scale.WARNING)
def bos_missing(sequences: SequenceScan) -> Iterator[Problem]:
    """Rows lack the BOS token that serving will send.

    Rows that start as the chat template does, and pieces of a longer text, are no alarm.
    """
    if sequences.in_pieces or (sequences.raw and sequences.raw.layout.kind == "conversation"):
        return
    if hits := sequences.marked("no-bos", "starts"):
        yield hits.problem(
            f"rows do not start with {sequences.markers.name(sequences.markers.bos)}, as requests will",
            help="tokenize with add_special_tokens=True, or put the BOS id first",
        )


@rule("double-eos", Scale.WARNING)
def double_eos(sequences: SequenceScan) -> Iterator[Problem]:
    """Rows end with two EOS tokens.

    The text or the trainer supplies one, and the tokenizer adds another. Such a tokenizer also ends every prompt
    with EOS at serving time.
    """
    if sequences.markers.ends_with_two_eos or sequences.in_pieces:
        return
    if hits := sequences.marked("double-eos", "ends"):
        yield hits.problem(
            "rows end with two EOS tokens",
            help="append EOS in one place only: load the tokenizer with add_eos_token=False, or pass input_ids",
        )


def _longer(sequences: SequenceScan) -> str:
    known = sequences.longest > sequences.limit
    return f"raise max_length to {sequences.longest:,}" if known else "raise the length limit"


def _more_targets(sequences: SequenceScan, hits: Hits) -> str:
    if sequences.fills_the_limit(hits):
        return f"{_longer(sequences)}, or shorten the prompts"
    return _CHECK_THE_ROWS
