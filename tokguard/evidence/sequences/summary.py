"""What a run trains on, in one line."""

from __future__ import annotations

from tokguard.evidence.sequences.endings import own_stop
from tokguard.evidence.sequences.scan import SequenceScan
from tokguard.evidence.tokenizer.special_ids import ABSENT
from tokguard.text import percent


def summarize(sequences: SequenceScan) -> str:
    if len(sequences.sides) > 1:
        return "; ".join(f"{scan.side.name}: {_of_a_side(scan)}" for scan in sequences.sides if scan.side)
    return _of_a_side(sequences)


def _of_a_side(sequences: SequenceScan) -> str:
    if not sequences.teaches:
        sample = f" in {sequences.rows.coverage()}" if sequences.side and sequences.side.name == "prompt" else ""
        return f"{_count(sequences.measures.sums['tokens'])} tokens{sample}, at most {sequences.longest:,} in a row"
    measures, total = sequences.at_the_loss, sequences.total
    parts = [f"{_count(sequences.measures.sums['tokens'])} tokens"]
    parts.append(f"{percent(measures.sums['trained'], measures.sums['tokens'])} trained on")
    if sequences.in_pieces:
        return ", ".join([*parts, f"in pieces of up to {sequences.longest:,}"])
    parts.append(f"{percent(len(sequences.truncated), total)} of rows truncated")
    stops = [(count, stop) for stop, count in measures.stops.items() if stop != ABSENT]
    if (own := own_stop(sequences)) != ABSENT:
        stops.append((len(measures.marks[f"ends-in {own}"]), own))
    name = sequences.special_ids.name(max(stops)[1]) if len(stops) == 1 else "stop token"
    parts.append(f"{percent(sum(count for count, _ in stops), measures.sums['sequences'])} end in a trained {name}")
    return ", ".join(parts)


def _count(number: int) -> str:
    for size, letter in ((10**9, "B"), (10**6, "M")):
        if number >= size:
            return f"{number / size:.1f}{letter}"
    return f"{number:,}"
