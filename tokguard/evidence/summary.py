"""What a run trains on, in one line."""

from __future__ import annotations

from tokguard.evidence.markers import ABSENT
from tokguard.evidence.sequences import SequenceScan


def summarize(sequences: SequenceScan) -> str:
    measures, total = sequences.at_the_loss, sequences.total
    parts = [f"{_count(sequences.measures.sums['tokens'])} tokens"]
    parts.append(f"{percent(measures.sums['trained'], measures.sums['tokens'])} trained on")
    if sequences.in_pieces:
        return ", ".join([*parts, f"in pieces of up to {sequences.longest:,}"])
    parts.append(f"{percent(len(sequences.truncated), total)} of rows truncated")
    stops = [(count, stop) for stop, count in measures.stops.items() if stop != ABSENT]
    name = sequences.markers.name(max(stops)[1]) if len(stops) == 1 else "stop token"
    parts.append(f"{percent(sum(count for count, _ in stops), measures.sums['sequences'])} end in a trained {name}")
    return ", ".join(parts)


def percent(part: int, whole: int) -> str:
    """Never rounds a few to 0% or nearly all to 100%."""
    share = 100 * part / max(whole, 1)
    if part in (0, whole) or 1 <= share <= 99:
        return f"{share:.0f}%"
    return "under 0.1%" if share < 0.1 else "over 99.9%" if share > 99.9 else f"{share:.1f}%"


def _count(number: int) -> str:
    for size, letter in ((10**9, "B"), (10**6, "M")):
        if number >= size:
            return f"{number / size:.1f}{letter}"
    return f"{number:,}"
