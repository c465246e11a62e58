"""The model, against the tokenizer and the rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tokguard.evidence import Unavailable
from tokguard.evidence.flags import shipped_tokens
from tokguard.evidence.hits import NO_ROWS, Hits
from tokguard.evidence.markers import ABSENT, Markers
from tokguard.evidence.sequences import SequenceScan
from tokguard.evidence.untrained import FrozenLayer, Untrained, find_untrained
from tokguard.isolation.forward import forward, obstacle_to_calling
from tokguard.upstream import sft, weights
from tokguard.upstream.tokenizer import added_tokens, media_tokens


def stop_ids(source: Any) -> set[int]:
    """Of a generation config or a model config."""
    ids = getattr(source, "eos_token_id", None)
    return set(ids) if isinstance(ids, list | tuple) else set() if ids is None else {int(ids)}


def live_stop_ids(model: Any) -> set[int]:
    base = weights.base_model(model)
    return stop_ids(getattr(base, "generation_config", None) or getattr(base, "config", None))


def task_of(model: Any, args: Any) -> str | None:
    """What the run is, if it is not one that teaches a causal model the next token."""
    if sft.is_other_trl_trainer(args):
        return "a preference or reward run"
    base = weights.base_model(model)
    if getattr(getattr(base, "config", None), "is_encoder_decoder", False):
        return "a seq2seq run"
    names = " ".join(kind.__name__ for kind in type(base).__mro__)
    if "ForMaskedLM" in names:
        return "a masked LM run"
    if "Classification" in names:
        return "a classification run"
    causal = sft.is_sft(args) or "ForCausalLM" in names or "GenerationMixin" in names
    return None if causal else "a run on a model that generates no text"


class Bounds:
    """How many tokens the model has rows for."""

    def __init__(self, model: Any, *, known: bool = True) -> None:
        self.wrapped, self.model, self.known = model, weights.base_model(model), known

    @cached_property
    def size(self) -> int:
        layer = self.model.get_input_embeddings() if self.known else None
        if layer is None or not (size := weights.row_count(layer)):
            raise Unavailable("the size of the embedding is unknown")
        return size

    @cached_property
    def outputs(self) -> int:
        """Some models read a few tokens, such as an image's, that they cannot write."""
        layer = self.model.get_output_embeddings()
        return min(self.size, (layer is not None and weights.row_count(layer)) or self.size)


class RowsAndBounds:
    """One dataset against the embedding."""

    def __init__(self, sequences: SequenceScan, bounds: Bounds) -> None:
        self.sequences, self.bounds = sequences, bounds

    @cached_property
    def beyond(self) -> Hits:
        measures, size = self.sequences.measures, self.bounds.size
        if measures.highest < size and measures.lowest >= 0:
            return self.sequences.hits(NO_ROWS)
        return self.sequences.hits(self.sequences.rows_with(lambda ids: (ids >= size) | (ids < 0)))

    @cached_property
    def unwritable(self) -> Hits:
        """Rows with a target that the output layer lacks, although the embedding has it."""
        size, outputs = self.bounds.size, self.bounds.outputs
        sequences = self.sequences
        only_read = {index for index in sequences.markers.added if not sequences.holds(index, as_target=True)}
        lacking = list(set(range(outputs, min(size, sequences.measures.highest + 1))) - only_read)
        return self.sequences.hits(
            self.sequences.rows_with(lambda ids: np.isin(ids, lacking)) if len(lacking) else NO_ROWS
        )

    @property
    def with_batch_dimension(self) -> Hits:
        """Rows of the shape (1, tokens), if the collator leaves them so or fails on them."""
        sequences, collation = self.sequences, self.sequences.collation
        if not sequences.keeps_batch_dimension or not (sequences.collator_failure or collation.spare_dimension):
            return sequences.hits(NO_ROWS)
        rows = sequences.rows
        return Hits(np.array(rows.spread(rows.total)), rows.total, numbered=sequences.preparation.numbered)

    @property
    def fails_on_batch_dimension(self) -> bool | None:
        """Some models fold the dimension away. None where the model cannot be asked."""
        if self.sequences.collation.failure or self.sequences.collation.collator.is_trls_own:
            return True
        if not self.bounds.known or obstacle_to_calling(self.bounds.wrapped):
            return None
        ones, padded = [[[1, 1, 1]]] * 2, [[[1, 1, 1]], [[1, 1, 0]]]
        try:
            forward(self.bounds.wrapped, input_ids=ones, attention_mask=padded, labels=ones)
        except Exception:
            return True
        return False

    @property
    def extreme(self) -> int:
        measures = self.sequences.measures
        return measures.lowest if measures.lowest < 0 else measures.highest


class ModelFacts:
    """The model against the training set. In place of its `frozen` layers, a text says why they were not read."""

    def __init__(self, sequences: SequenceScan, bounds: Bounds, frozen: Sequence[FrozenLayer] | str) -> None:
        self.model, self.sequences, self.bounds, self._frozen = bounds.wrapped, sequences, bounds, frozen
        self.markers: Markers = sequences.markers

    @cached_property
    def specials_beyond(self) -> list[str]:
        """Those that the run uses or that the user added. Some models ship a spare one without a row."""
        markers, shipped = self.markers, shipped_tokens(self.markers.tokenizer) | media_tokens(self.markers.tokenizer)
        used = (markers.bos, markers.eos, markers.pad, markers.terminator)
        return [
            token.content
            for index, token in added_tokens(markers.tokenizer).items()
            if index >= self.bounds.size and (index in used or (token.special and token.content not in shipped))
            if not self.sequences.holds(index)
        ]

    @cached_property
    def untrained(self) -> tuple[list[Untrained], Unavailable | None]:
        if isinstance(self._frozen, str):
            raise Unavailable(self._frozen)
        return find_untrained(self.model, self._frozen, self.sequences)

    @property
    def embedding_names(self) -> list[str]:
        base = weights.base_model(self.model)
        names = {layer: name.rpartition(".")[2] for name, layer in base.named_modules()}
        return [
            names.get(base.get_input_embeddings(), "embed_tokens"),
            names.get(base.get_output_embeddings(), "lm_head"),
        ]

    def rows_with(self, tokens: list[Untrained]) -> Hits:
        wanted = [token.id for token in tokens]
        return self.sequences.hits(self.sequences.rows_with(lambda ids: sum(ids == index for index in wanted) > 0))

    @cached_property
    def ending(self) -> int:
        """The token that the rows teach the model to end an answer with."""
        markers = self.markers
        if markers.terminator != ABSENT and self.sequences.holds(markers.terminator, as_target=True):
            return markers.terminator
        return markers.eos if self.sequences.holds(markers.eos, as_target=True) else ABSENT

    @cached_property
    def stops_live(self) -> set[int]:
        if not self.bounds.known:
            raise Unavailable("the model's stop ids are unknown")
        return live_stop_ids(self.model) | ({self.markers.eos} if sft.aligns_stop_ids() else set())
