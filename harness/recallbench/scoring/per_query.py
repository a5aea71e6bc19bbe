"""Each query's values and weight: what every mean, slice and paired comparison is made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recallbench.scoring.id_keys import text_keys
from recallbench.scoring.slots import Ints
from recallbench.stats import ALPHA, Estimate, Floats, Units, bounded_mean, time_reach, unit_numbers, widened

Stage = Literal["exact", "unloaded", "delivered"]


@dataclass(frozen=True, eq=False, kw_only=True)
class PerQuery:
    """Arrays follow the query list. A value is NaN where its measure does not apply to the query."""

    ids: pa.Array
    # The query's number, or its group's, from `stats.unit_numbers`.
    unit_numbers: Ints
    # The same for all three stages. 0 for a query that was not asked.
    weights: Floats
    weighting: Literal["request", "query", "query weight"]
    # Every query had the same claim to be asked, so their weights differ by chance if at all.
    weighted_by_chance: bool = False
    requests: Ints
    failures: Ints
    # NaN for a query with a failure.
    mean_latency_ms: Floats
    delivered: Mapping[str, Floats]
    unloaded: Mapping[str, Floats]
    exact: Mapping[str, Floats]
    # For a loaded run, by measure: sums of delivered less unloaded values, and their counts, by [repeat, time block].
    blocks: Mapping[str, tuple[Floats, Floats]] = field(default_factory=dict)

    def units(self, measure: str, stage: Stage = "delivered", rows: Ints | slice = slice(None)) -> Units:
        values = getattr(self, stage)[measure]
        return Units.of(values[rows], self.weights[rows], self.unit_numbers[rows], self.by_chance(rows))

    def by_chance(self, rows: Ints | slice) -> bool:
        """Queries that were asked once more saw a later time, which only the whole run's `time_reach` makes up for."""
        return self.weighted_by_chance and isinstance(rows, slice)

    def count(self, measure: str) -> int:
        """How many queries the measure is averaged over."""
        return int(np.count_nonzero(~np.isnan(self.delivered[measure]) & (self.weights > 0)))

    def time_reach(self, measure: str, alpha: float = ALPHA) -> float:
        """How far variation over time widens the delivered interval at each end."""
        return time_reach(*self.blocks[measure], alpha) if measure in self.blocks else 0.0

    def estimate(self, measure: str, stage: Stage = "delivered", rows: Ints | slice = slice(None)) -> Estimate:
        estimate = bounded_mean(self.units(measure, stage, rows))
        return widened(estimate, self.time_reach(measure)) if stage == "delivered" else estimate

    def estimates(self, stage: Stage) -> dict[str, Estimate]:
        return {measure: self.estimate(measure, stage) for measure in getattr(self, stage)}


def weighted_mean(values: Floats, weights: Floats) -> float | None:
    if not (kept := ~np.isnan(values) & (weights > 0)).all():
        values, weights = values[kept], weights[kept]
    return Units(values, weights).mean if len(values) else None


def number_units(ids: pa.Array, groups: pa.Array | None) -> Ints:
    """A query with no group is a unit by itself."""
    names = ids.cast(pa.string())
    if groups is not None and groups.null_count < len(groups):
        prefixed = (pc.binary_join_element_wise(*pair, " ") for pair in (("group", groups), ("query", names)))
        names = pc.coalesce(*prefixed)
    return unit_numbers(text_keys(names))
