"""Where the edges of a mask are not those of an answer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tokguard.evidence.turns.answers import Answers
from tokguard.evidence.turns.lexer import Signs
from tokguard.evidence.turns.runs import among, matched
from tokguard.evidence.turns.sightings import Sighting
from tokguard.evidence.turns.spans import Ints, Mask

_FIRST_HEADER = 3
"""A mask over this many ids at the start of a row hides no message."""


def mask_sightings(answers: Answers) -> Iterator[Sighting]:
    tokens, ends = answers.tokens, answers.ends
    if not len(ends):
        return
    closed = among(tokens.at(ends), answers.grammar.closers) & (ends < answers.limits)
    taught = tokens.first_target(answers.first_word) < ends
    stop_trained = tokens.first_target(ends) == ends
    if answers.grammar.special_ids.handover >= 0:
        yield Sighting("hands-over", answers.owners[chosen := closed & taught & stop_trained], ends[chosen])
    if tokens.targets is None:
        return
    late, places = _start_late(answers)
    yield Sighting("first-masked", answers.owners[late], places[late])
    yield from _holes(answers)
    yield Sighting("stop-masked", answers.owners[chosen := closed & taught & ~stop_trained], ends[chosen])
    yield from _swapped(answers, taught | late | answers.blank)
    yield from _edges_in_prompts(answers)
    yield from _tool_results(answers)


def _start_late(answers: Answers) -> tuple[Mask, Ints]:
    """The template's own words may be masked to the end of any of its forms, and so may the reasoning."""
    tokens, ends = answers.tokens, answers.ends
    word = np.minimum(answers.first_word, ends)
    from_prompt, from_word = tokens.first_target(answers.served), tokens.first_target(word)
    late_word = (from_word > word) & ((from_word < ends) | ((from_word == ends) & answers.own.closes))
    late_word &= from_word < answers.limits
    merged = ~answers.as_served & (answers.served > word)  # The prompt's last whitespace is one id with the answer's.
    late_word &= ~(merged & (from_word <= _past_spaces(answers, answers.served)))
    inside_form = (from_prompt > answers.served) & (from_prompt < word) & answers.as_served
    for form_end in answers.form_ends:
        inside_form &= from_prompt != form_end
    inside_form &= from_prompt > _past_spaces(answers, answers.served)
    places = np.where(late_word, from_word, from_prompt)
    late = late_word | inside_form
    late[late] = ~_follow_a_thought(answers, places[late])
    return late, places


def _holes(answers: Answers) -> Iterator[Sighting]:
    """The reasoning or the space before an answer is trained on, and so is the answer, but for its first tokens."""
    tokens = answers.tokens
    assert tokens.targets is not None
    places = tokens.targets.ends
    last = _last_before(answers.own, places)
    resumed = tokens.first_target(places)
    inside = (places >= answers.own.ends[last]) & (resumed <= answers.ends[last]) & (resumed < answers.limits[last])
    if not inside.any():
        return
    places, resumed, last = places[inside], resumed[inside], last[inside]
    word = _past_spaces(answers, answers.first_word[last])
    holes = (_follow_a_thought(answers, places) | (places == word)) & ~_follow_a_thought(answers, resumed)
    yield Sighting("first-masked", answers.owners[last[holes]], resumed[holes])


def _past_spaces(answers: Answers, places: Ints) -> Ints:
    for _ in range(2):
        places = places + among(answers.tokens.at(places), answers.grammar.special_ids.spaces)
    return places


def _follow_a_thought(answers: Answers, places: Ints) -> Mask:
    """Nothing but whitespace stands between the end of some reasoning and each of these."""
    tokens, found = answers.tokens, np.zeros(len(places), dtype=bool)
    blank = np.ones(len(places), dtype=bool)
    for spaces in range(3) if len(places) else ():
        for run in answers.grammar.thought_ends:
            found |= blank & (matched(tokens.ids, places - spaces - len(run), places, run) == len(run))
        blank &= among(tokens.at(places - 1 - spaces), answers.grammar.special_ids.spaces)
    return found


def _swapped(answers: Answers, taught: Mask) -> Iterator[Sighting]:
    """No answer is trained on, and a question is."""
    tokens = answers.tokens
    first = answers.own.opens & ~tokens.flags(answers.owners[taught])[answers.owners]
    owners, headers = answers.owners[first], answers.own.starts[first]
    asked = tokens.first_target(tokens.starts[owners] + 1) < headers
    yield Sighting("swapped", owners[asked], headers[asked])


def _edges_in_prompts(answers: Answers) -> Iterator[Sighting]:
    tokens, grammar = answers.tokens, answers.grammar
    assert tokens.targets is not None
    answered = tokens.flags(answers.owners)
    for mark, places in (("starts-in-prompt", tokens.targets.starts), ("ends-in-prompt", tokens.targets.ends)):
        owners = tokens.owners(places)
        inside = answered[owners] & (places > tokens.starts[owners] + 1) & (places < tokens.ends[owners])
        places, owners = places[inside], owners[inside]
        last = _last_before(answers.own, places)
        in_answer = (answers.owners[last] == owners) & (places >= answers.own.starts[last])
        if not (outside := ~in_answer | (places > answers.ends[last] + 1)).any():
            continue
        places, owners = places[outside], owners[outside]
        header = _last_before(answers.headers, places)
        headed = (answers.headers.owners[header] == owners) & (answers.headers.starts[header] <= places)
        at_a_turn = headed & (places <= answers.headers.ends[header] + 1)
        for step in (-1, 0):
            at_a_turn |= np.isin(tokens.at(places + step), [*grammar.special_ids.added, *grammar.plain[0][:1]])
        at_a_turn &= places - tokens.starts[owners] > _FIRST_HEADER
        since = np.where(headed, answers.headers.starts[header], tokens.starts[owners])
        after_result = np.searchsorted(answers.results, since) < np.searchsorted(answers.results, places, side="right")
        in_question = headed & (answers.headers.kinds[header] == grammar.question)
        in_prompt = in_question if mark == "ends-in-prompt" else in_question | ~headed
        odd = in_prompt & ~at_a_turn & ~after_result
        yield Sighting(mark, owners[odd], places[odd])


def _tool_results(answers: Answers) -> Iterator[Sighting]:
    """Trained on, in a sequence whose first question is not."""
    if not len(answers.results):
        return
    tokens, first = answers.tokens, answers.own.opens
    before = answers.own.starts[first] - 2
    masks_questions = tokens.flags(answers.owners[first][tokens.first_target(before) > before])
    places = answers.results + len(answers.grammar.tool_result) + 1
    owners = tokens.owners(answers.results)
    taught = masks_questions[owners] & (places < tokens.ends[owners]) & (tokens.first_target(places) == places)
    yield Sighting("result-taught", owners[taught], places[taught])


def _last_before(signs: Signs, places: Ints) -> Ints:
    return np.maximum(np.searchsorted(signs.starts, places, side="right") - 1, 0)
