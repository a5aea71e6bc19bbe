"""Two runs' values of one measure, query by query: their difference, and where most was lost."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from recallbench.scoring import Scores
from recallbench.scoring.slots import Ints
from recallbench.stats import ALPHA, Estimate, Units, holm, paired_difference


@dataclass(frozen=True)
class QueryLoss:
    # In the runs' query list.
    row: int
    id: int | str
    text: str | None
    a: float
    b: float


@dataclass(frozen=True)
class SliceLoss:
    by: str
    value: str
    queries: int
    # Corrected for the number of slices that were looked at.
    difference: Estimate


class Pairing:
    """Only queries that both runs asked, and that have the measure in both, are paired."""

    def __init__(self, a: Scores, b: Scores, measure: str) -> None:
        self._runs, self._measure = (a.per_query, b.per_query), measure
        self._slices = a.slices
        self._a, self._b = (run.delivered[measure] for run in self._runs)
        # With another seed, or in a closed loop, the two runs ask each query a different number of times.
        share_a, share_b = (run.weights / run.weights.sum() for run in self._runs)
        self._differences = self._b - self._a
        paired = (share_a > 0) & (share_b > 0) & ~np.isnan(self._differences)
        self._weights = np.where(paired, share_a + share_b, 0)
        self.queries = int(paired.sum())
        self.unpaired = int((((share_a > 0) & ~np.isnan(self._a)) | ((share_b > 0) & ~np.isnan(self._b))).sum())
        self.unpaired -= self.queries

    def units(self, rows: Ints | slice = slice(None)) -> Units:
        by_chance = all(run.by_chance(rows) for run in self._runs)
        return Units.of(self._differences[rows], self._weights[rows], self._runs[0].unit_numbers[rows], by_chance)

    def difference(self, alpha: float = ALPHA, rows: Ints | slice = slice(None)) -> Estimate:
        reaches = [run.time_reach(self._measure, alpha) for run in self._runs]
        return paired_difference(self.units(rows), alpha, time_reaches=reaches)

    def worst_queries(self, texts: Sequence[str | None] | None, most: int) -> tuple[QueryLoss, ...]:
        """The largest losses; of equal ones, the heaviest queries."""
        lost = np.flatnonzero((self._weights > 0) & (self._differences < -1e-12))
        rows = lost[np.lexsort((-self._weights[lost], self._differences[lost].round(12)))][:most].tolist()
        ids = self._runs[0].ids
        return tuple(
            QueryLoss(row, ids[row].as_py(), texts[row] if texts else None, float(self._a[row]), float(self._b[row]))
            for row in rows
        )

    def worst_slices(self, most: int) -> tuple[SliceLoss, ...]:
        # Splits are drawn at random, so they say nothing of where a loss comes from.
        slices = [part for part in self._slices if part.by != "split" and self._weights[part.rows].any()]
        estimates = holm([partial(self.difference, rows=part.rows) for part in slices])
        losses = [
            SliceLoss(part.by, part.value, int(np.count_nonzero(self._weights[part.rows])), estimate)
            for part, estimate in zip(slices, estimates, strict=True)
            if (estimate.value or 0) < -1e-12
        ]
        # A loss that is shown comes before a larger one that a few queries could give by chance.
        losses.sort(key=lambda loss: ((loss.difference.high or 0) >= 0, loss.difference.value))
        return tuple(losses[:most])
