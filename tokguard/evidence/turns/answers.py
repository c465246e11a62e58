"""For each answer in many sequences: where it starts and ends, and where a server's prompt would."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from tokguard.evidence.turns.grammar import Grammar
from tokguard.evidence.turns.lexer import Tokens
from tokguard.evidence.turns.runs import among, matched
from tokguard.evidence.turns.spans import Ints, Mask


class Answers:
    """Each array has an entry for each answer, in their order."""

    def __init__(self, tokens: Tokens, grammar: Grammar) -> None:
        self.tokens, self.grammar = tokens, grammar
        self.signs = signs = grammar.lexer.signs(tokens)
        self.headers = signs.where(signs.kinds <= grammar.question)
        """Those of answers and of questions."""
        self.own = own = self.headers.where(self.headers.kinds < grammar.question)
        self.owners, self.limits = own.owners, tokens.ends[own.owners]
        self.served = np.zeros(len(own.starts), dtype=np.int64)
        """Where the generation prompt ends, or the row parts from it."""
        self.as_served = np.zeros(len(own.starts), dtype=bool)
        self.option = np.full(len(own.starts), -1)
        """The option whose generation prompt it follows instead."""
        self.option_ends: dict[int, tuple[Ints, Ints]] = {}
        """For each option, the answers to a question that part from its generation prompt, and where."""
        self.first_word = own.ends.copy()
        self.form_ends: list[Ints] = []
        """Where each way of writing its header ends, or -1."""
        for kind in range(grammar.question):
            self._compare(kind)

    @cached_property
    def results(self) -> Ints:
        """Where the headers of tool results start."""
        return self.grammar.lexer.find(self.tokens, self.grammar.tool_result)

    @cached_property
    def ends(self) -> Ints:
        """The place of its stop token; or else where the next header starts, or the sequence ends."""
        tokens, ends = self.tokens, self.limits
        stops = tokens.added[np.flatnonzero(among(tokens.added_ids, self.grammar.special_ids.stops))]
        for places in (stops, self.headers.starts, self.results):
            ends = np.minimum(ends, _next(places, self.own.ends, len(tokens.ids)))
        return ends

    @cached_property
    def blank(self) -> Mask:
        """Nothing but the template's own words and whitespace stands before its end."""
        sizes, spaces = self.ends - self.first_word, self.grammar.special_ids.spaces
        blank = (sizes <= 3) & ~np.array([asking.after_tool for asking in self.grammar.askings])[self.own.kinds]
        for step in range(3) if blank.any() else ():
            at = self.tokens.at(self.first_word + step)
            blank &= (sizes <= step) | among(at, spaces | self.grammar.special_ids.closing)
        return blank

    @cached_property
    def ends_the_row(self) -> Mask:
        """No other header follows it. A template may end the last answer with the next question's."""
        after = _next(self.headers.starts, self.own.ends, len(self.tokens.ids))
        return after + len(self.grammar.headers.question) + 2 >= self.limits

    @cached_property
    def follows_an_answer(self) -> Mask:
        """No question stands between it and the answer before."""
        headers = self.headers
        asked = headers.kinds < self.grammar.question
        return (np.append(False, asked[:-1]) & ~headers.opens)[asked]

    @cached_property
    def precedes_an_answer(self) -> Mask:
        return np.append(self.follows_an_answer[1:], False)[: len(self.owners)]

    def _compare(self, kind: int) -> None:
        asking, chosen = self.grammar.askings[kind], np.flatnonzero(self.own.kinds == kind)
        starts, limits, ids = self.own.starts[chosen], self.limits[chosen], self.tokens.ids
        if not len(chosen):
            return
        optional = [run for _, run in asking.optional]
        for form in dict.fromkeys([asking.served, *reversed(optional), *asking.written]):
            ends = starts + matched(ids, starts, limits, form)
            whole = ends - starts == len(form)
            if form == asking.served:
                self.served[chosen], self.as_served[chosen] = ends, whole | (ends == limits)
            elif form in optional and len(form) >= len(asking.core):
                self.option[chosen[whole]] = optional.index(form)
                self.option_ends[optional.index(form)] = chosen[~whole], ends[~whole]
            self.first_word[chosen] = np.maximum(self.first_word[chosen], np.where(whole, ends, 0))
            self.form_ends.append(np.full(len(self.served), -1))
            self.form_ends[-1][chosen[whole]] = ends[whole]


def _next(places: Ints, starts: Ints, otherwise: int) -> Ints:
    return np.append(places, otherwise)[np.searchsorted(places, starts)]
