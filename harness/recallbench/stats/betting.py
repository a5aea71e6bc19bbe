"""Intervals for the mean of values in [0, 1] that hold at any sample size.

This is the hedged betting interval of Waudby-Smith and Ramdas. A gambler bets, unit by unit, that the mean is above
m. If m is the true mean the game is fair, and by Ville's inequality the capital ever reaches 2 / alpha with
probability at most alpha / 2. The lower bound is the largest m at which it does; the upper is its mirror image.

With weights, a unit pays w * (x - m), whose expectation is 0 at the weighted mean even if weights and values are
related. Stakes are capped so that the heaviest unit could not ruin the gambler, wherever it comes and whatever its
value. That is why concentrated weights widen the interval. Where chance alone gave the weights, every unit has the same
mean whatever its weight, so a stake may depend on the unit's own weight, and each is capped by itself.
"""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from recallbench.stats.estimate import ALPHA, Estimate, Floats
from recallbench.stats.units import Units

# The most of the capital that one unit can lose. At 0.5, intervals on near-constant data are twice as wide.
_STAKE_CAP = 0.99
_PRECISION = 1e-7
# A long game is played in blocks of this many units, side by side, and so takes few logarithms.
_BLOCK = 16
_LONG_GAME = 2048


def bounded_mean(units: Units, alpha: float = ALPHA) -> Estimate:
    """The weighted mean, with the betting interval and Hoeffding's beside it."""
    if not len(units):
        return Estimate()
    mean, shares = units.mean, _shares(units)
    goal = math.log(2 / alpha)
    reach = math.sqrt(goal / 2 * np.square(shares).sum()) / float(shares.sum())
    values, blocked = _in_blocks(units.values), _in_blocks(shares)
    bets = _stakes(values, blocked, len(units), goal) * blocked
    limits = _STAKE_CAP if units.weighted_by_chance else _STAKE_CAP * blocked
    low = _lower_bound(values, bets, limits, mean, goal)
    high = 1 - _lower_bound(1 - values, bets, limits, 1 - mean, goal)
    hoeffding = (max(0.0, mean - reach), min(1.0, mean + reach))
    return Estimate(mean, low, max(high, mean), len(units), hoeffding=hoeffding)


def units_needed(units: Units, threshold: float, alpha: float = ALPHA) -> int | None:
    """About how many units like these would move the interval clear of `threshold`. None if no number would."""
    gap = units.mean - threshold
    if abs(gap) < _PRECISION or not 0 < threshold < 1:
        return None
    values, edge = (units.values, threshold) if gap > 0 else (1 - units.values, 1 - threshold)
    payoffs = (values - edge) * (1 if units.weighted_by_chance else _shares(units))
    # The best constant stake, and the growth of the capital for each unit at that stake.
    kelly = min(payoffs.mean() / np.square(payoffs).mean(), _STAKE_CAP / edge)
    growth = max(float(np.log1p(kelly * part * payoffs).mean()) for part in (0.25, 0.5, 0.75, 1))
    # A tenth more, as the gambler has to learn that stake.
    needed = math.ceil(1.1 * max(math.log(2 / alpha) / growth, len(units)))
    step = 10 ** max(0, len(str(needed)) - 2)
    return int(math.ceil(needed / step) * step)


def _shares(units: Units) -> Floats:
    shares: Floats = units.weights / units.weights.max()
    return shares


def _in_blocks(by_unit: Floats) -> Floats:
    """[place in its block, block]. The last block is filled with zeros: units of no weight, which change nothing."""
    size = _BLOCK if len(by_unit) >= _LONG_GAME else 1
    return np.append(by_unit, np.zeros(-len(by_unit) % size)).reshape(-1, size).T.copy()


def _running_totals(terms: Floats, start: float) -> Floats:
    """Of terms in blocks, which it overwrites."""
    for before, totals in pairwise(terms):
        totals += before
    terms += np.cumsum(terms[-1]) - terms[-1] + start
    return terms


def _stakes(values: Floats, shares: Floats, count: int, goal: float) -> Floats:
    """Each unit's stake, from the variance of the units before it. One imagined unit of the widest spread starts it."""
    typical = float(shares.sum()) / count
    means = _running_totals(shares * values, typical / 2) / _running_totals(shares.copy(), typical)
    squares = np.square(shares * (values - means))
    before = _running_totals(squares.copy(), np.square(shares).sum() / count / 4) - squares
    places = np.arange(1.0, len(values) + 1)[:, None] + np.arange(0.0, values.size, len(values))
    stakes: Floats = np.sqrt(2 * goal / count * places / before)
    return stakes


def _lower_bound(values: Floats, bets: Floats, limits: Floats | float, mean: float, goal: float) -> float:
    """`limits` are the most of the capital that each unit may lose."""
    if mean <= _PRECISION:
        return 0.0
    boldest = bets.max()

    def capped(candidate: float) -> Floats:
        most = limits / candidate
        return bets if np.all(most >= boldest) else np.minimum(bets, most)

    def surplus(candidate: float) -> float:
        payoffs = values - candidate
        payoffs *= capped(candidate)
        return _peak(payoffs) - goal

    # The stakes are made for a bound about this far from the mean.
    slope = float(capped(mean).sum())
    return _crossing(surplus, mean, mean - 2 * goal / slope, slope)


def _peak(payoffs: Floats) -> float:
    """The log of the highest capital, from each unit's gain as a share of it, in blocks. It overwrites them."""
    payoffs += 1
    for before, capitals in pairwise(payoffs):
        capitals *= before
    by_block = np.log(payoffs[-1])
    return float((np.cumsum(by_block) - by_block + np.log(payoffs.max(axis=0))).max())


def _crossing(falling: Callable[[float], float], high: float, guess: float, slope: float) -> float:
    """Where a function falls through 0, between 0 and `high`: by secants, or by halving where they lead outside.

    It errs low, which is the safe side.
    """
    low, last = 0.0, None
    while high - low > _PRECISION:
        point = guess if low + _PRECISION / 4 < guess < high else (low + high) / 2
        found = falling(point)
        low, high = (point, high) if found >= 0 else (low, point)
        if last:
            slope = (last[1] - found) / (point - last[0])
        if 0 <= found <= slope * _PRECISION:
            break
        guess, last = point + found / slope - _PRECISION / 2 if slope > 0 else high, (point, found)
    return low
