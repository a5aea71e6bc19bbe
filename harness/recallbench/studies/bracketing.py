"""The order in which a capacity search tries rates."""

import math
from collections.abc import Callable
from enum import StrEnum
from functools import partial

LEAST_RATE = 1.0

_MOST_CONFIRMATIONS = 5
# Latency that is over its goal at a sixty-fourth of the starting rate is not a matter of load.
_MOST_HALVINGS = 6
# Of the unloaded rate. Service and sender are then idle most of the time, so neither can be what delays the generator.
_LIGHT_SHARE = 1 / 8


class Verdict(StrEnum):
    MET = "met"
    # The figures meet the goals, but there were too few requests to show it.
    UNPROVEN = "unproven"
    MISSED = "missed"
    # The generator fell behind, so the trial says nothing of the service.
    GENERATOR = "generator"


# Takes a rate, and whether this is the longer, repeated trial that confirms it.
Attempt = Callable[[float, bool], Verdict]


class Starved(Exception):
    """The generator is late whatever the rate, so no further trial could say anything of the service."""


def highest_rate(
    attempt: Attempt, *, start: float, most: float, precision: float, unloaded: float, least: float = LEAST_RATE
) -> float | None:
    """Double or halve until the limit is bracketed, bisect to `precision`, and step down until a rate is confirmed.

    `unloaded` is the rate of one request after another, and `least` the lowest that can be offered.
    """
    verdict = partial(_verdict, attempt, unloaded, least)

    def passes(rate: float) -> bool:
        return verdict(rate) in (Verdict.MET, Verdict.UNPROVEN)

    low, high = _bracket(passes, min(_rounded(start, least), most), least, most)
    if low is None:
        return None
    while high and high > low * (1 + precision) and low < (middle := _rounded(math.sqrt(low * high), least)) < high:
        low, high = (middle, high) if passes(middle) else (low, middle)
    for failures in range(_MOST_CONFIRMATIONS):
        outcome = verdict(low, confirming=True)
        if outcome is Verdict.MET:
            return low
        if outcome is Verdict.UNPROVEN or low <= least:
            return None
        low = _rounded(low / (1 + max(precision, 0.05) * 2**failures), least)
    return None


def _verdict(attempt: Attempt, unloaded: float, least: float, rate: float, confirming: bool = False) -> Verdict:
    # One pause of the generator's machine should not end the search. A miss by the service is never tried again.
    for _ in range(2):
        if (outcome := attempt(rate, confirming)) is not Verdict.GENERATOR:
            return outcome
    if attempt(_rounded(_LIGHT_SHARE * min(rate, unloaded), least), False) is Verdict.GENERATOR:
        raise Starved
    return Verdict.GENERATOR


def _bracket(
    passes: Callable[[float], bool], rate: float, least: float, most: float
) -> tuple[float | None, float | None]:
    """The highest rate that passed and the lowest that did not."""
    if passes(rate):
        while rate < most:
            rate, below = min(_rounded(2 * rate, least), most), rate
            if not passes(rate):
                return below, rate
        return rate, None
    for _ in range(_MOST_HALVINGS):
        if rate <= least:
            break
        rate, above = _rounded(rate / 2, least), rate
        if passes(rate):
            return rate, above
    return None, rate


def _rounded(rate: float, least: float) -> float:
    return max(least, float(f"{rate:.3g}"))
