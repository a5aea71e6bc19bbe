"""Differences between two systems, B minus A, and what may be concluded from them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from recallbench.stats.betting import bounded_mean, units_needed
from recallbench.stats.blocks import t_interval, widened
from recallbench.stats.estimate import ALPHA, Estimate, Floats
from recallbench.stats.units import Units

QUALITY_MARGIN = 0.01
LATENCY_MARGIN = 0.10


class Verdict(StrEnum):
    EQUIVALENT = "equivalent"
    WORSE = "worse"
    BETTER = "better"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Comparison:
    difference: Estimate
    margin: float
    verdict: Verdict
    # The gate: B's loss is shown to be under the margin.
    passed: bool


def judge(difference: Estimate, margin: float, *, higher_is_better: bool = True) -> Comparison:
    low = -math.inf if difference.low is None else difference.low
    high = math.inf if difference.high is None else difference.high
    least_gain, most_gain = (low, high) if higher_is_better else (-high, -low)
    if -margin <= least_gain and most_gain <= margin:
        verdict = Verdict.EQUIVALENT
    elif most_gain < 0:
        verdict = Verdict.WORSE
    elif least_gain > 0:
        verdict = Verdict.BETTER
    else:
        verdict = Verdict.INCONCLUSIVE
    return Comparison(difference, margin, verdict, passed=least_gain >= -margin)


def paired_difference(differences: Units, alpha: float = ALPHA, *, time_reaches: Sequence[float] = ()) -> Estimate:
    """The mean of B minus A for a measure in [0, 1], from `Units.of(b - a, weights, numbers)`.

    `time_reaches` has one entry for each loaded run. Two runs vary independently, so theirs add as squares.
    """
    halved = bounded_mean(_halved(differences), alpha)
    if halved.low is None or halved.high is None or halved.hoeffding is None:
        return halved
    mean = differences.mean
    low, high = min(mean, 2 * halved.low - 1), max(mean, 2 * halved.high - 1)
    hoeffding = (2 * halved.hoeffding[0] - 1, 2 * halved.hoeffding[1] - 1)
    estimate = replace(halved, value=mean, low=low, high=high, hoeffding=hoeffding)
    return widened(estimate, math.hypot(*time_reaches), least=-1.0)


def pairs_needed(differences: Units, margin: float, alpha: float = ALPHA) -> int | None:
    """About how many units would show the loss to be under the margin. None if the measured loss is not under it."""
    if not len(differences) or differences.mean <= -margin:
        return None
    return units_needed(_halved(differences), (1 - margin) / 2, alpha)


def relative_difference(a: Estimate, b: Estimate) -> Estimate:
    """B / A - 1 for two independent positive figures, such as two runs' p99, from their own intervals.

    On the log scale, the distances from each value to its bounds add as squares. A bound that rests on a missing one
    is missing too. A figure that failed is slower than any, so its lower bound still says something.
    """
    units = min(a.units, b.units)
    needed = max(a.samples_needed or 0, b.samples_needed or 0) or None
    if not a.value or not b.value:
        low = _over(b.low if b.low or not b.failed else math.inf, a.high)
        high = _over(b.high, a.low if a.low or not a.failed else math.inf)
        return Estimate(None, low, high, units, True, failed=a.failed or b.failed, samples_needed=needed)
    ratio = b.value / a.value
    low = high = None
    if b.low and a.high:
        low = ratio / math.exp(math.hypot(math.log(b.value / b.low), math.log(a.high / a.value))) - 1
    if b.high and a.low:
        high = ratio * math.exp(math.hypot(math.log(b.high / b.value), math.log(a.value / a.low))) - 1
    return Estimate(ratio - 1, low, high, units, approximate=True, samples_needed=needed)


def paired_relative_difference(a: Floats, b: Floats, alpha: float = ALPHA) -> Estimate:
    """B / A - 1 from positive figures measured in pairs, such as interleaved repeats: a t interval of log ratios."""
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return Estimate(units=len(a), failed=True)
    logs = t_interval(np.log(b / a), alpha)
    value, low, high = (None if log is None else math.expm1(log) for log in (logs.value, logs.low, logs.high))
    return replace(logs, value=value, low=low, high=high)


def holm(differences: Sequence[Callable[[float], Estimate]], alpha: float = ALPHA) -> list[Estimate]:
    """Holm's correction, for differences that each give their interval at a requested alpha.

    All start at alpha over their number. Each that excludes 0 keeps its interval and leaves its alpha to the rest.
    """
    settled: dict[int, Estimate] = {}
    while open_ones := [number for number in range(len(differences)) if number not in settled]:
        intervals = {number: differences[number](alpha / len(open_ones)) for number in open_ones}
        clear = {number: found for number, found in intervals.items() if (found.low or 0) > 0 or (found.high or 0) < 0}
        settled |= clear or intervals
    return [settled[number] for number in range(len(differences))]


def _halved(differences: Units) -> Units:
    return replace(differences, values=(differences.values + 1) / 2)


def _over(numerator: float | None, denominator: float | None) -> float | None:
    """The ratio less 1. Any very large number stands for "failed against not failed", as JSON has no infinity."""
    return min(numerator / denominator, 1e9) - 1 if numerator and denominator else None
