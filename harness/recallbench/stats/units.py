"""The independent units behind a mean: queries, or groups of them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from recallbench.stats.estimate import Floats


@dataclass(frozen=True, eq=False)
class Units:
    """Unit means and their weights, all above 0, in an order that has nothing to do with the values."""

    values: Floats
    weights: Floats
    # The weights say nothing of the values, as when a shuffled load ends part of the way through a pass.
    weighted_by_chance: bool = False

    @classmethod
    def of(cls, values: Floats, weights: Floats, numbers: NDArray[np.integer], by_chance: bool = False) -> Self:
        """Pool queries that share a number from `unit_numbers`. A NaN value or a weight of 0 leaves a query out."""
        if not (kept := ~np.isnan(values) & (weights > 0)).all():
            values, weights, numbers = values[kept], weights[kept], numbers[kept]
        if len(numbers) and numbers.max() > 8 * len(numbers):
            # A small slice of many queries must not cost as much as all of them.
            numbers = np.unique(numbers, return_inverse=True)[1]
        sums, totals = (np.asarray(np.bincount(numbers, terms), np.float64) for terms in (values * weights, weights))
        if not (present := totals > 0).all():
            sums, totals = sums[present], totals[present]
        # The size of a group is no matter of chance.
        return cls(sums / totals, totals, by_chance and len(totals) == len(numbers))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def mean(self) -> float:
        # Rounding must not move the mean of equal values off that value.
        mean = (self.values * self.weights).sum() / self.weights.sum()
        return float(min(max(mean, self.values.min()), self.values.max()))


def unit_numbers(keys: NDArray[np.int64], seed: int = 0) -> NDArray[np.int64]:
    """Number the distinct keys, such as ids, in the order of a seeded hash.

    Betting depends on order. This one is the same however a file is sorted, and is unrelated to difficulty.
    """
    hashes = keys.view(np.uint64) + np.uint64(seed + 1)
    for _ in range(3):
        scramble(hashes)
    return np.unique(hashes, return_inverse=True)[1].astype(np.int64)


def scramble(words: NDArray[np.uint64]) -> None:
    """One round of a hash, in place. Different words stay different; after two rounds they look unrelated."""
    words *= np.uint64(0x9E3779B97F4A7C15)
    words ^= words >> np.uint64(32)
