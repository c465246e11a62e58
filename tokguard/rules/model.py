"""Rules about the model, against the tokenizer and the rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tokguard.catalogue import Problem, Scale, also, rule
from tokguard.report import Severity

if TYPE_CHECKING:
    from tokguard.evidence.model import ModelFacts, RowsAndBounds

_RESIZE = "call model.resize_token_embeddings(len(tokenizer)), or use the tokenizer that belongs to the model"


@rule("id-out-of-range")
def id_out_of_range(data: RowsAndBounds) -> Iterator[Problem]:
    """An id in a row, or a special token's id, has no embedding row.

    The run dies at the first such row, on a GPU with a bare device-side assert. A pad token without a row makes the
    checkpoint unloadable. Spare embedding rows are normal.
    """
    if hits := data.beyond:
        index, markers, advice = data.extreme, data.sequences.markers, _RESIZE
        name = f"{markers.added[index]} (id {index:,})" if index in markers.added else f"id {index:,}"
        if index < 0:
            advice = "keep -100 in the labels, and out of input_ids"
        elif index >= len(markers.tokenizer):
            advice = "this tokenizer has no such id: tokenize the rows again with the model's own tokenizer"
        yield hits.problem(f"{name} lies outside the embedding's {data.bounds.size:,} rows", help=advice)
    elif hits := data.unwritable:
        yield hits.problem(f"a target lies outside the output layer's {data.bounds.outputs:,} rows", help=_RESIZE)


@also("id-out-of-range")
def special_token_out_of_range(model: ModelFacts) -> Iterator[Problem]:
    if tokens := model.specials_beyond:
        yield Problem(f"the embedding's {model.bounds.size:,} rows end before {_listed(tokens)}", help=_RESIZE)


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
            names = [model.markers.name(token.id) for token in tokens]
            advice = 'train the embeddings: LoraConfig(modules_to_save=["{}", "{}"])'.format(*model.embedding_names)
            if any(token.id == model.markers.terminator for token in tokens):
                advice = f"use a chat template of plain words that ends turns with the model's own EOS; or {advice}"
            yield model.rows_with(tokens).problem(
                f"the model cannot learn to {verb} {_listed(names)}",
                cause=f"{names[0]} is frozen and untrained: {tokens[0].sign}",
                help=advice,
                at_most=Severity.ERROR if target else Severity.WARNING,
            )
    if unread:
        raise unread


@rule("stop-not-configured", Scale.WARNING)
def stop_not_configured(model: ModelFacts) -> Iterator[Problem]:
    """The token that ends a turn is missing from the stop ids, live or as saved.

    The model writes it, and generation goes on regardless. An adapter is saved without a generation config, so a
    guarded save adds one where the run stops at ids that the base model does not.
    """
    if (ending := model.ending) < 0:
        return
    name = model.markers.name(ending)
    advice = f"add {ending} to model.generation_config.eos_token_id"
    if ending != model.markers.eos:
        advice = f"set tokenizer.eos_token = {name!r}, and {advice}"
    if ending not in model.stops_live:
        yield Problem(f"answers end in {name}, and generation does not stop there", help=advice)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")
