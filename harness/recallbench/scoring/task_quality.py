"""Task measures: answers against relevance judgments, valued as trec_eval values them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Self

import numpy as np

from recallbench.scoring.lookup import index_lists
from recallbench.scoring.measures import Measure
from recallbench.scoring.slots import Ints, Mask
from recallbench.stats import Floats


class Judgments:
    """What each query is expected to find among a dataset's documents."""

    def __init__(self, query_count: int, queries: Ints, ordinals: Ints, grades: Ints) -> None:
        """A judged document with a negative ordinal has no vector. It is expected all the same."""
        self._grading = Grading(query_count, queries, grades)
        self.judged = np.bincount(queries, minlength=query_count) > 0
        findable = ordinals >= 0
        self._index = index_lists(queries[findable], ordinals[findable], query_count)
        self._entry_grades = np.append(0, grades[findable])

    def values(
        self, measures: Sequence[Measure], queries: Ints, ordinals: Ints, valid: Mask, lengths: Ints
    ) -> dict[str, Floats]:
        """Each measure for each answer; NaN where the query has no judgment."""
        slots, entries = self._index.matches(queries, ordinals)
        rows, width = slots // ordinals.shape[1], ordinals.shape[1]
        found = Found(queries, lengths, rows, slots - rows * width + 1, self._entry_grades.take(entries))
        if not (counted := valid.take(slots)).all():
            found = found.where(counted)
        values = self._grading.values(measures, found)
        if (judged := self.judged.take(queries)).all():
            return values
        unjudged = np.where(judged, 0.0, np.nan)
        return {name: each + unjudged for name, each in values.items()}


class Grading:
    """The grades that each query has to give, and so what the judged documents in an answer are worth."""

    def __init__(self, query_count: int, queries: Ints, grades: Ints) -> None:
        levels = _Levels.of(query_count, queries, grades)
        self.relevant, self.irrelevant = cache(levels.relevant), cache(levels.irrelevant)
        self.ideal_gain = cache(levels.ideal_gain)

    def values(self, measures: Sequence[Measure], found: "Found") -> dict[str, Floats]:
        last_rank = found.ranks.max(initial=0)
        cutoffs = {measure.cutoff for measure in measures if measure.cutoff and measure.cutoff < last_rank}
        within = {cutoff: found.where(found.ranks <= cutoff) for cutoff in cutoffs}
        return {
            measure.name: _FORMULAS[measure.family](self, measure, within.get(measure.cutoff or 0, found))
            for measure in measures
        }


@dataclass(frozen=True, eq=False)
class _Levels:
    """How many judgments each query has of each grade, by query and then from the highest grade down."""

    query_count: int
    queries: Ints
    grades: Ints
    counts: Ints

    @classmethod
    def of(cls, query_count: int, queries: Ints, grades: Ints) -> Self:
        highest, lowest = int(grades.max(initial=0)), int(grades.min(initial=0))
        if (highest - lowest) * query_count <= 8 * len(grades):
            scale = np.arange(highest, lowest - 1, -1)
            counts = np.bincount(queries * len(scale) + (highest - grades))
            cells = np.flatnonzero(counts > 0)
            counts = counts.take(cells)
        else:
            rising, places = np.unique(grades, return_inverse=True)
            scale = rising[::-1]
            cells, counts = np.unique(queries * len(scale) + (len(scale) - 1 - places), return_counts=True)
        queries = cells // len(scale)
        return cls(query_count, queries, scale.take(cells - queries * len(scale)), counts)

    def relevant(self, rel: int) -> Floats:
        return self._sum(self.counts * (self.grades >= rel))

    def irrelevant(self, rel: int) -> Floats:
        # To trec_eval, a negative grade marks a document that was pooled and not judged.
        return self._sum(self.counts * ((self.grades >= 0) & (self.grades < rel)))

    def ideal_gain(self, cutoff: int | None) -> Floats:
        ends = self._last_ranks
        sums = np.cumsum(_discounts(cutoff or int(ends.max(initial=0))))
        return self._sum(
            self.grades.clip(0) * (sums.take(ends, mode="clip") - sums.take(ends - self.counts, mode="clip"))
        )

    @cached_property
    def _last_ranks(self) -> Ints:
        """Where each level ends in its query's ideal list."""
        totals = self._sum(self.counts).astype(np.int64)
        return np.cumsum(self.counts) - (np.cumsum(totals) - totals).take(self.queries)

    def _sum(self, terms: Floats | Ints) -> Floats:
        return np.asarray(np.bincount(self.queries, terms, self.query_count), np.float64)


@dataclass(frozen=True, eq=False)
class Found:
    """The judged documents in some answers, by row and then by rank. They are few beside the slots."""

    queries: Ints
    lengths: Ints
    rows: Ints
    ranks: Ints
    grades: Ints
    _by_level: dict[int, "Found"] = field(default_factory=dict)

    def where(self, chosen: Mask) -> "Found":
        kept = np.flatnonzero(chosen)
        return Found(self.queries, self.lengths, self.rows.take(kept), self.ranks.take(kept), self.grades.take(kept))

    def relevant(self, measure: Measure) -> "Found":
        if measure.rel not in self._by_level:
            self._by_level[measure.rel] = self.where(self.grades >= measure.rel)
        return self._by_level[measure.rel]

    def sum(self, terms: Floats) -> Floats:
        return np.asarray(np.bincount(self.rows, terms, len(self.queries)), np.float64)

    @cached_property
    def counts(self) -> Ints:
        return np.bincount(self.rows, minlength=len(self.queries))

    @cached_property
    def starts(self) -> Ints:
        """Where each row's documents begin."""
        return np.cumsum(self.counts) - self.counts

    def before(self) -> Ints:
        """For each document, how many earlier ones share its row."""
        return np.arange(len(self.rows)) - self.starts.take(self.rows)


def _discounts(last_rank: int) -> Floats:
    """By rank, from an unused 0."""
    return np.append(0, 1 / np.log2(np.arange(2, last_rank + 2)))


def _share(parts: Floats | Ints, wholes: Floats | Ints) -> Floats:
    shares: Floats = parts / (wholes + (wholes == 0))
    # Rounding can leave a perfect nDCG on either side of 1.
    shares[shares > 1 - 1e-12] = 1
    return shares


def _ndcg(grading: Grading, measure: Measure, found: Found) -> Floats:
    gains = found.sum(np.maximum(found.grades, 0) * _discounts(int(found.ranks.max(initial=0))).take(found.ranks))
    return _share(gains, grading.ideal_gain(measure.cutoff)[found.queries])


def _recall(grading: Grading, measure: Measure, found: Found) -> Floats:
    return _share(found.relevant(measure).counts, grading.relevant(measure.rel)[found.queries])


def _precision(grading: Grading, measure: Measure, found: Found) -> Floats:
    return found.relevant(measure).counts / (measure.cutoff or 1)


def _average_precision(grading: Grading, measure: Measure, found: Found) -> Floats:
    hits = found.relevant(measure)
    return _share(hits.sum((hits.before() + 1) / hits.ranks), grading.relevant(measure.rel)[found.queries])


def _reciprocal_rank(grading: Grading, measure: Measure, found: Found) -> Floats:
    hits = found.relevant(measure)
    return np.where(hits.counts > 0, 1 / np.append(hits.ranks, 1).take(hits.starts), 0.0)


def _success(grading: Grading, measure: Measure, found: Found) -> Floats:
    return np.minimum(found.relevant(measure).counts, 1.0)


def _judged(grading: Grading, measure: Measure, found: Found) -> Floats:
    # trec_eval has no such measure. As in ir_measures, it is a share of what was returned.
    return _share(found.counts, np.minimum(found.lengths, measure.cutoff or 1))


def _bpref(grading: Grading, measure: Measure, found: Found) -> Floats:
    assessed = found.where(found.grades >= 0)
    hits = assessed.relevant(measure)
    irrelevant_before = assessed.before()[assessed.grades >= measure.rel] - hits.before()
    relevant = grading.relevant(measure.rel)[found.queries]
    pool = np.minimum(grading.irrelevant(measure.rel)[found.queries], relevant)
    penalties = _share(np.minimum(irrelevant_before, relevant[hits.rows]), pool[hits.rows])
    return _share(hits.sum(1 - penalties), relevant)


_FORMULAS: dict[str, Callable[[Grading, Measure, Found], Floats]] = {
    "nDCG": _ndcg,
    "R": _recall,
    "P": _precision,
    "AP": _average_precision,
    "RR": _reciprocal_rank,
    "Success": _success,
    "Judged": _judged,
    "Bpref": _bpref,
}
