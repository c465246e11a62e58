"""Rules about the model, against the tokenizer and the rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tokguard.evidence.model.facts import ModelFacts, RowsAndEmbedding
from tokguard.evidence.model.helpers import HelperFacts
from tokguard.evidence.sequences.foreign_ids import foreign_ids
from tokguard.evidence.sequences.lengths import longer_than
from tokguard.evidence.sequences.scan import SequenceScan
from tokguard.report import Severity
from tokguard.rules import fixes
from tokguard.rules.declare import Problem, Scale, also, rule
from tokguard.rules.fixes import Fix, Help

_RESIZE = "call model.resize_token_embeddings(len(tokenizer)), or use the tokenizer that belongs to the model"


_OF_FOREIGN_IDS = (
    *("stop-not-trained", "bos-missing", "prompt-mismatch", "mask-misplaced", "stray-token", "stop-not-configured"),
    *("token-untrained", "unknown-tokens", "empty-content"),
)


@rule("tokenizer-mismatch")
def tokenizer_mismatch(sequences: SequenceScan) -> Iterator[Problem]:
    """The ids belong to another tokenizer.

    They were read from a cache or a file that another model's run wrote. The model is trained on a jumble, and the
    loss falls all the same. A sample of the rows is decoded and encoded again. It is an error where the rows' own text
    or their last id confirms it, and a warning otherwise.

    A reference model is given the policy's ids, and a reward model those of `reward_processing_classes`. Each is held
    against the tokenizer in the folder that it was loaded from. Where that has none, an embedding of a very different
    size is a warning. A reward model with a tokenizer of its own is no alarm.
    """
    if found := foreign_ids(sequences):
        yield Problem(
            "the ids come from another tokenizer",
            rows=found.rows,
            cause=found.sign,
            help="tokenize the rows again with this model's tokenizer; pass load_from_cache_file=False to map",
            at_most=Severity.ERROR if found.certain else Severity.WARNING,
            explains=_OF_FOREIGN_IDS,
        )


@also(tokenizer_mismatch)
def helper_reads_other_ids(helper: HelperFacts) -> Iterator[Problem]:
    message = f"the {helper.role} model is given the ids of another tokenizer than its own"
    advice = "take a reference model that has the policy's tokenizer, such as the model that the policy starts from"
    if helper.role == "reward":
        advice = "pass the reward model's own tokenizer in reward_processing_classes, or leave that argument out"
    if helper.unlike:
        yield Problem(message, advice, cause=f"{helper.unlike:.0%} of the ids are other tokens in its own")
    elif sizes := helper.sizes_apart:
        cause = "its embedding has {:,} rows, where {:,} would fit".format(*sizes)
        yield Problem(message.replace(" is ", " seems to be "), advice, cause=cause, at_most=Severity.WARNING)


@rule("beyond-context")
def beyond_context(sequences: SequenceScan) -> Iterator[Problem]:
    """A row is longer than the model's positions.

    A model that looks its positions up in a table crashes at that row, which is an error. Any other is trained on
    positions that it has never seen and that a server refuses, which is a warning. Scaled rotary positions count as
    the model's own. The tokenizer's `model_max_length` is no evidence. A prompt that leaves a table too little room for
    `max_completion_length` is a warning.
    """
    demands = sequences.preparation.demands
    if demands.positions and (rows := longer_than(sequences, demands.positions, with_padding=demands.fails_beyond)):
        has_a_limit = sequences.side is None or sequences.side.name not in ("prompt", "source", "target")
        lower: list[str | Fix] = [fixes.LOWER_LIMIT.of(length=demands.positions), ", or "] if has_a_limit else []
        yield Problem(
            f"rows are longer than the model's {demands.positions:,} positions",
            rows=rows,
            help=fixes.or_remove(*lower, "shorten these rows"),
            blame="either",
            at_most=Severity.ERROR if demands.fails_beyond else Severity.WARNING,
        )
    elif demands.positions and demands.fails_beyond and sequences.preparation.generated:
        yield from _without_room(sequences, demands.positions, sequences.preparation.generated)


def _without_room(sequences: SequenceScan, positions: int, generated: int) -> Iterator[Problem]:
    if rows := longer_than(sequences, positions - generated, with_padding=False):
        yield Problem(
            f"a completion of {generated:,} tokens would pass the model's {positions:,} positions, and crash",
            rows=rows,
            help=f"set max_completion_length to {positions - sequences.longest:,}, or shorten these prompts",
            blame="either",
            at_most=Severity.WARNING,
        )


@rule("id-out-of-range")
def id_out_of_range(data: RowsAndEmbedding) -> Iterator[Problem]:
    """An id or a label in a row, or a special token's id, has no embedding row.

    The run dies at the first such row, on a GPU with a bare device-side assert. A pad token without a row makes the
    checkpoint unloadable. Spare embedding rows are normal.
    """
    if rows := data.beyond:
        index, special_ids, advice = data.extreme, data.sequences.special_ids, _RESIZE
        name = f"{special_ids.added[index]} (id {index:,})" if index in special_ids.added else f"id {index:,}"
        if index < 0:
            advice = "keep -100 in the labels, and out of input_ids"
        elif index >= len(special_ids.tokenizer):
            advice = "this tokenizer has no such id: tokenize the rows again with the model's own tokenizer"
        yield Problem(f"{name} lies outside the embedding's {data.embedding.size:,} rows", rows=rows, help=advice)
    elif rows := data.unwritable:
        yield Problem(
            f"a target lies outside the output layer's {data.embedding.outputs:,} rows", rows=rows, help=_RESIZE
        )
    elif rows := data.mislabelled:
        advice = "make each label its own token's id, or -100"
        yield Problem(f"a label lies outside the output layer's {data.embedding.outputs:,} rows", advice, rows)


@also(id_out_of_range)
def special_token_out_of_range(model: ModelFacts) -> Iterator[Problem]:
    if tokens := model.specials_beyond:
        yield Problem(f"the embedding's {model.embedding.size:,} rows end before {_listed(tokens)}", help=_RESIZE)


@also(id_out_of_range)
def helper_lacks_a_row(helper: HelperFacts) -> Iterator[Problem]:
    if not helper.unlike and (index := helper.beyond) is not None:
        advice = (
            "resize it as the policy was, and pass it as ref_model; or save the resized model, and load it from there"
        )
        yield Problem(
            f"id {index:,} lies outside the {helper.size:,} rows of the {helper.role} model's embedding",
            cause="tokens were added after it was saved",
            help=advice if helper.role == "reference" else "give its tokenizer a pad token that the model has",
        )


@rule("token-untrained")
def token_untrained(model: ModelFacts) -> Iterator[Problem]:
    """A token in the data was never trained, and its embedding is frozen.

    This happens under LoRA to new tokens, and to the chat markers of a base model. The model cannot learn to write
    such a token, so if it ends the turns, the model never stops. It is an error where the token is a target, and a
    warning where it is only read. Only added and special tokens are judged.
    """
    untrained, unread = model.untrained
    for target, verb in ((True, "write"), (True, "read"), (False, "read")):
        if tokens := [token for token in untrained if (token.target, token.cannot) == (target, verb)]:
            names = [model.special_ids.name(token.id) for token in tokens]
            inputs, outputs = model.embedding_names
            advice: list[str | Fix] = [fixes.TRAIN_EMBEDDINGS.of(inputs=inputs, outputs=outputs)]
            if any(token.id == model.special_ids.terminator for token in tokens):
                advice.insert(0, "use a chat template of plain words that ends turns with the model's own EOS; or ")
            rows = model.rows_with(tokens)
            yield Problem(
                f"the model cannot learn to {verb} {_listed(names)}",
                cause=f"{names[0]} is frozen and untrained: {tokens[0].sign}",
                rows=rows,
                help=advice,
                at_most=Severity.ERROR if target else Severity.WARNING,
            )
    if unread:
        raise unread


@rule("stop-not-configured", Scale.WARNING)
def stop_not_configured(model: ModelFacts) -> Iterator[Problem]:
    """The token that ends a turn is missing from the stop ids, live or as saved.

    The model writes it, and generation goes on regardless. That may be the template's marker, or an added token of
    your own that ends the answers. An adapter is saved without a generation config, so a
    guarded save adds one where the run stops at ids that the base model does not.

    Under GRPO and RLOO it is an error once a quarter of the first completions show it, since what follows the marker is
    rewarded too, or the completion is masked as truncated.
    """
    if (ending := model.ending) < 0:
        return
    name = model.special_ids.name(ending)
    advice: Help = f"add {ending} to model.generation_config.eos_token_id"
    if ending not in (model.special_ids.eos, model.special_ids.handover):
        advice = fixes.SET_EOS.of(token=name, index=ending)
    if ending not in model.stops_live:
        yield Problem(f"answers end in {name}, and generation does not stop there", help=advice)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")
