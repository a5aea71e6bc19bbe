"""From sums by query to a run's quality figures: who counts, and with what weight."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from recallbench.base.errors import BadInput
from recallbench.data import Queries
from recallbench.loadgen import Load, Outcome
from recallbench.scoring.answers import Scorer
from recallbench.scoring.faults import FAULTS
from recallbench.scoring.findings import Blame, Finding
from recallbench.scoring.per_query import PerQuery, number_units, weighted_mean
from recallbench.scoring.scores import QueryCounts, Requests, UnknownIds
from recallbench.scoring.slots import Ints, Mask
from recallbench.scoring.tally import Tally
from recallbench.stats import Floats

# The share of returned ids that may be unknown before the service is taken to hold another corpus.
UNKNOWN_SHARE = 0.01


def is_even(load: Load) -> bool:
    """Whether it asks every query, in a random order, before it asks any again."""
    return load.trace is None and (load.mix == "shuffled" or load.each_query_once)


@dataclass(frozen=True, eq=False)
class QueryList:
    """What the policy needs to know of the queries."""

    ids: pa.Array
    has_vector: Mask
    weights: Floats
    unit_numbers: Ints

    @classmethod
    def of(cls, queries: Queries) -> Self:
        ids = queries.table["id"].combine_chunks()
        return cls(ids, queries.has_vector, queries.weights, number_units(ids, queries.table["group"].combine_chunks()))

    @classmethod
    def of_ids(cls, ids: pa.Array) -> Self:
        return cls(ids, np.ones(len(ids), np.bool_), np.ones(len(ids)), number_units(ids, None))


@dataclass(frozen=True, eq=False)
class Quality:
    """The policy, applied to the requests that a run is about."""

    scorer: Scorer
    queries: QueryList
    tally: Tally
    # Under load each request counts equally. Otherwise each query does, or by its weight.
    load: Load | None = None

    @cached_property
    def asked(self) -> Mask:
        return self._requests > 0

    @cached_property
    def _requests(self) -> Ints:
        return self.tally.requests

    @cached_property
    def weights(self) -> Floats:
        own, has_vector = self.queries.weights, self.queries.has_vector
        weights = self.tally.graded_requests.astype(np.float64) if self.load else own * self.asked
        # The queries that could not be sent keep their share of the split, whatever the others' weights came to.
        sendable = has_vector & self.scorer.judged
        scale = weights[sendable].sum() / own[sendable].sum() if sendable.any() else 1.0
        return np.where(has_vector, weights, own * scale)

    def delivered_only(self, blocks: Mapping[str, tuple[Floats, Floats]]) -> PerQuery:
        latency_ms = self.tally.latency_sums_ms / np.maximum(self._requests, 1)
        weighted = bool(np.ptp(self.queries.weights))
        return PerQuery(
            ids=self.queries.ids,
            unit_numbers=self.queries.unit_numbers,
            weights=self.weights,
            weighting="request" if self.load else "query weight" if weighted else "query",
            weighted_by_chance=self._weighted_by_chance,
            requests=self._requests,
            failures=self._requests - self.tally.outcomes[:, Outcome.OK],
            mean_latency_ms=np.where(np.isfinite(latency_ms) & (latency_ms > 0), latency_ms, np.nan),
            delivered=self._means(self.tally),
            unloaded={},
            exact={},
            blocks=blocks,
        )

    def per_query(self, unloaded: Tally | None, blocks: Mapping[str, tuple[Floats, Floats]]) -> PerQuery:
        """The three stages, on the same queries and weights."""
        per_query = self.delivered_only(blocks)
        if all(weighted_mean(values, self.weights) is None for values in per_query.delivered.values()):
            raise BadInput(
                "Nothing can be scored: no query that was asked has an eligible document or a judgment. Check the "
                "queries' filters, exclusions and times."
            )
        if unloaded is None:
            without_load = {}
        elif unloaded.requests[self.asked].all():
            without_load = self._means(unloaded)
        else:
            # A mean over the part that the unloaded pass reached could not stand beside the delivered one.
            without_load = {name: np.full(len(self.asked), np.nan) for name in per_query.delivered}
        return replace(per_query, unloaded=without_load, exact=self._counted(self.scorer.exact_values()))

    def requests(self, lost_without_row: int = 0) -> Requests:
        counts = np.einsum("ij->j", self.tally.outcomes)
        counts[Outcome.LOST] += lost_without_row
        return Requests(**{outcome.name.lower(): int(counts[outcome]) for outcome in Outcome})

    def query_counts(self) -> QueryCounts:
        has_vector, own = self.queries.has_vector, self.queries.weights
        nothing = self.tally.graded_requests == 0
        empty = (
            0
            if self.scorer.populations is None
            else int((self.asked & (nothing | (self.scorer.populations == 0))).sum())
        )
        distinct = int(self.asked.sum())
        return QueryCounts(
            total=len(has_vector),
            scored=distinct - empty,
            empty_population=empty,
            no_vector=int((~has_vector).sum()),
            not_asked=int((has_vector & ~self.asked).sum()),
            judged=int((self.scorer.judged & (self.asked | ~has_vector)).sum()),
            distinct=distinct,
            reuse=int(self._requests.sum()) / distinct,
            coverage=float(own[has_vector].sum() / own.sum()),
        )

    def faults(self) -> dict[str, int | None]:
        return {fault: self.tally.faults.get(fault) for fault in FAULTS}

    def successes_only(self) -> dict[str, float | None]:
        successes = self.tally.graded[:, Outcome.OK]
        weights = self.weights * successes / np.maximum(self.tally.graded_requests, 1)
        counts = np.maximum(successes, 1.0)
        return {name: weighted_mean(sums / counts, weights) for name, sums in self.tally.sums.items()}

    def losses(self, unsent: int = 0) -> dict[str, float]:
        """`unsent` of the unlogged requests were never due, because the load was stopped. The others were lost."""
        if (recall := self._share_of_lists(self._recall_sums)) is None:
            return {}
        tally, logged = self.tally, int(self.tally.outcomes.sum())
        causes = {"ties": tally.sums[f"ann_recall_ties@{self.scorer.k}"] - self._recall_sums}
        causes |= tally.lost_results
        causes |= {fate.name.lower(): tally.graded[:, fate].astype(np.float64) for fate in Outcome if fate}
        losses = {cause: self._share_of_lists(sums) or 0.0 for cause, sums in causes.items()}
        losses["lost"] += (tally.unlogged - unsent) / (logged + tally.unlogged)
        losses["unsent"] = unsent / (logged + tally.unlogged)
        return {"approximation": round(max(0.0, 1 - recall - sum(losses.values())), 12), **losses}

    def unknown_ids(self) -> UnknownIds | None:
        share = self.tally.faults.get("unknown", 0) / max(1, self.tally.slots)
        if share <= UNKNOWN_SHARE or (as_misses := self._share_of_lists(self._recall_sums)) is None:
            return None
        gain = self._share_of_lists(self.tally.unknown_results) or 0.0
        return UnknownIds(share, f"ann_recall@{self.scorer.k}", as_misses, min(1.0, as_misses + gain))

    def findings(self) -> list[Finding]:
        if (unknown := self.unknown_ids()) is None:
            return []
        message = (
            f"{unknown.share:.1%} of the returned ids are not in the dataset, so the service holds another corpus. "
            f"{unknown.measure} is between {unknown.as_misses:.4f}, counting them as misses, and "
            f"{unknown.as_hits:.4f}, counting them as hits."
        )
        return [Finding("unknown_ids", Blame.SETUP, message, "Export the service's corpus again, and import that.")]

    @property
    def _weighted_by_chance(self) -> bool:
        # The weight of a query that has no vector, or that writes left with nothing to find, goes with its value.
        if (~self.queries.has_vector & self.scorer.judged).any() or self.tally.apart.any():
            return False
        return is_even(self.load) if self.load else not np.ptp(self.queries.weights)

    def _means(self, tally: Tally) -> dict[str, Floats]:
        return self._counted(tally.means())

    def _counted(self, values: Mapping[str, Floats]) -> dict[str, Floats]:
        """The values of the queries that this run asked; for those with no vector, 0 on task measures."""
        if self.asked.all():
            return dict(values)
        unsendable = np.where(~self.queries.has_vector & self.scorer.judged, 0.0, np.nan)
        rest = {measure.name: unsendable if measure.needs_judgments else np.nan for measure in self.scorer.measures}
        return {name: np.where(self.asked, by_query, rest[name]) for name, by_query in values.items()}

    @property
    def _recall_sums(self) -> Floats:
        return self.tally.sums.get(f"ann_recall@{self.scorer.k}", self._expected)

    @cached_property
    def _expected(self) -> Floats:
        """The length of each exact list, or NaN where there is none."""
        if (populations := self.scorer.populations) is None:
            return np.full(len(self.asked), np.nan)
        return np.where(populations > 0, np.minimum(populations, self.scorer.k), np.nan)

    def _share_of_lists(self, sums: Floats) -> float | None:
        return weighted_mean(self.tally.per_request(sums) + 0 * self._expected, self.weights)
