"""Decide from times taken in turns whether one kernel is clearly faster than another."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

#: A winner must save this share of the time.
MARGIN = 0.03
#: And it must win so many rounds that chance would do so at most this often.
_CHANCE = 0.01


def ratio(times: Sequence[float], others: Sequence[float]) -> float:
    """The typical share of the other's time in the same round. Noise that lasts longer than a round cancels."""
    return statistics.median(time / other for time, other in zip(times, others, strict=True))


def doubt(times: Sequence[float], others: Sequence[float]) -> str:
    """Why `times` are not clearly the shorter ones, by the margin and by a sign test. It is empty if they are."""
    if (share := ratio(times, others)) > 1 - MARGIN:
        return f"took {share:.1%} of the time, and must save {MARGIN:.0%}"
    rounds, wins = len(times), sum(time < other for time, other in zip(times, others, strict=True))
    by_chance = sum(math.comb(rounds, count) for count in range(wins, rounds + 1)) / 2**rounds
    return f"won only {wins} of {rounds} rounds, which may be chance" if by_chance > _CHANCE else ""


def is_clearly_faster(times: Sequence[float], others: Sequence[float]) -> bool:
    return not doubt(times, others)
