"""Index measures: answers against exact lists."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from recallbench.scoring.lookup import ListScan, index_lists
from recallbench.scoring.measures import Measure
from recallbench.scoring.slots import Ints, Mask, count_by_row
from recallbench.stats import Floats

# The exact scores of (list, ordinal) pairs.
Rescore = Callable[[Ints, Ints], Floats]
Ranks = NDArray[np.uint16]

_ABSENT = 2**16 - 1
# An index of more entries takes much memory and misses the cache, so each batch indexes the lists that it needs.
_MOST_INDEXED = 2**21


class ExactLists:
    """Exact lists, best if one deeper than any cutoff. A list need not be a query's: it can be one request's."""

    def __init__(
        self, ordinals: Ints, scores: Floats, populations: Ints, tolerances: Mapping[int, Floats], rescore: Rescore
    ) -> None:
        """`tolerances` has tau for each list, by cutoff."""
        self._ordinals = ordinals
        self.populations = populations
        self._rescore = rescore
        self._index = _RankIndex(ordinals) if ordinals.size <= _MOST_INDEXED else None
        self._ties = {cutoff: _Ties(scores, populations, cutoff, tau) for cutoff, tau in tolerances.items()}

    def ranks(self, lists: Ints, ordinals: Ints) -> Ranks:
        """Each slot's place in its exact list, from 0. One that is not in it gets a place beyond any cutoff."""
        if self._index:
            return self._index.ranks(lists, ordinals)
        asked, numbers = np.unique(lists, return_inverse=True)
        return _RankIndex(self._ordinals[asked]).ranks(numbers, ordinals)

    def holds(self, ranks: Ranks) -> Mask:
        return np.less(ranks, _ABSENT)

    def values(
        self, measures: Sequence[Measure], lists: Ints, ordinals: Ints, ranks: Ranks, valid: Mask
    ) -> dict[str, Floats]:
        """Each measure for each answer; NaN where the population is empty."""
        values: dict[str, Floats] = {}
        hits_at: dict[int, Ints] = {}
        populations = self.populations.take(lists)
        sizes = np.where(populations > 0, populations, np.nan)
        for measure in measures:
            assert measure.cutoff is not None
            cut = measure.cutoff
            expected = np.minimum(sizes, cut)
            if measure.family == "nn_found":
                values[measure.name] = count_by_row((ranks[:, :cut] == 0) & valid[:, :cut]) + 0 * expected
                continue
            if cut not in hits_at:
                hits_at[cut] = count_by_row((ranks[:, :cut] < cut) & valid[:, :cut])
            hits = hits_at[cut]
            if measure.family == "ann_recall_ties":
                hits = self._with_ties(cut, hits, lists, ordinals[:, :cut], ranks[:, :cut], valid[:, :cut])
            values[measure.name] = hits / expected
        return values

    def _with_ties(self, cutoff: int, hits: Ints, lists: Ints, ordinals: Ints, ranks: Ranks, valid: Mask) -> Ints:
        ties = self._ties[cutoff]
        rows = np.flatnonzero(ties.spill[lists] & (hits < cutoff))
        if not len(rows):
            return hits
        lists, ordinals, ranks, valid = lists[rows], ordinals[rows], ranks[rows], valid[rows]
        clear = ties.clear[lists]
        better = count_by_row(valid & (ranks < clear[:, None]))
        row, column = np.nonzero(valid & (ranks >= cutoff))
        # A loaded run repeats its queries, so most pairs come many times.
        span = int(ordinals.max()) + 2
        pairs, pair_of_slot = np.unique(lists[row] * span + ordinals[row, column], return_inverse=True)
        tied = self._rescore(pairs // span, pairs % span) >= ties.floor[pairs // span]
        outside = np.bincount(row[tied[pair_of_slot]], minlength=len(rows))
        with_ties = hits.copy()
        with_ties[rows] = better + np.minimum(hits[rows] - better + outside, cutoff - clear)
        return with_ties


class _RankIndex:
    def __init__(self, ordinals: Ints) -> None:
        count, depth = ordinals.shape
        held = ordinals >= 0
        self._index = index_lists(np.repeat(np.arange(count), count_by_row(held)), ordinals[held], count)
        places = np.broadcast_to(np.arange(depth, dtype=np.uint16), held.shape)
        self._entry_ranks = np.append(np.uint16(_ABSENT), places[held])

    def ranks(self, lists: Ints, ordinals: Ints) -> Ranks:
        if isinstance(self._index, ListScan):
            # Padding comes last in an exact list, so places are ranks. 0 wraps round to `_ABSENT`.
            return self._index.places(lists, ordinals) - np.uint16(1)
        return self._entry_ranks.take(self._index.find(lists, ordinals), mode="wrap")


class _Ties:
    """For each list, how its scores lie around the one at a cutoff."""

    def __init__(self, scores: Floats, populations: Ints, cutoff: int, tau: Floats) -> None:
        # Where the list holds the whole population, nothing outside it can tie.
        deeper = populations > cutoff
        last = np.where(deeper, scores[:, cutoff - 1], 0.0)
        tau = np.where(deeper, tau, 0.0)
        self.floor = last - tau
        # Only if the first document beyond the cutoff ties with the last within it can any other.
        self.spill = deeper & (scores[:, min(cutoff, scores.shape[1] - 1)] >= self.floor)
        self.clear = count_by_row(scores[:, :cutoff] > (last + tau)[:, None])
