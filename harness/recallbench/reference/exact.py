"""The definition of a score, and of a ranking. Every path ends here, so every path gives the same bytes."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from recallbench.reference.arrays import Indices, Scores, Vectors, cached_spans, gather, rectangles, run_starts


def exact_scores(metric: str, queries: Vectors, query_rows: Indices, vectors: Vectors, rows: Indices) -> Scores:
    """For each pair, the cosine, the dot product or minus the squared distance, in float64.

    Each sum is NumPy's pairwise sum over one contiguous row, whose order depends on the dimension alone. BLAS would be
    quicker, but its order varies with the CPU, the threads and the neighbouring rows.
    """
    scores = np.empty(len(rows))
    for span in cached_spans(len(rows), 2 * vectors.shape[1]):
        terms = gather(vectors, rows[span]).astype(np.float64, order="C")
        lengths = _divisors(np.sqrt(np.square(terms).sum(axis=1))) if metric == "cosine" else 1.0
        if metric == "l2":
            terms -= gather(queries, query_rows[span])
            scores[span] = -np.square(terms, out=terms).sum(axis=1)
        else:
            terms *= gather(queries, query_rows[span])
            scores[span] = terms.sum(axis=1) / lengths
    if metric == "cosine":
        asked, query_lengths = np.unique(query_rows), np.empty(len(queries))
        query_lengths[asked] = _divisors(exact_lengths(queries, asked))
        scores /= query_lengths[query_rows]
    return scores + 0.0  # Turns -0.0 into 0.0.


def exact_lengths(vectors: Vectors, rows: Indices) -> Scores:
    lengths = np.empty(len(rows))
    for span in cached_spans(len(rows), vectors.shape[1]):
        lengths[span] = np.sqrt(np.square(vectors[rows[span]], dtype=np.float64, order="C").sum(axis=1))
    return lengths


def _divisors(lengths: Scores) -> Scores:
    """A zero vector's cosine with everything is 0."""
    return np.where(lengths > 0, lengths, 1.0)


@dataclass(frozen=True)
class Ranking:
    """Each query's best documents so far: higher scores first, then lower ordinals. Pads are -1 and -inf."""

    ordinals: Indices
    scores: Scores

    @classmethod
    def empty(cls, queries: int, k: int) -> Self:
        return cls(np.full((queries, k), -1, np.int64), np.full((queries, k), -np.inf))

    @property
    def k(self) -> int:
        return int(self.ordinals.shape[1])

    def offer(self, query_rows: Indices, ordinals: Indices, scores: Scores) -> None:
        """Merge in scored pairs, in any order and with any repeats. A document keeps its best score.

        Threads may offer at once if their queries differ.
        """
        contending = np.flatnonzero(scores >= self.scores[:, -1][query_rows])
        ordinals, scores = np.append(ordinals[contending], -1), np.append(scores[contending], -np.inf)
        for touched, positions in rectangles(query_rows[contending]):
            self._merge(touched, ordinals.take(positions), scores.take(positions))

    def _merge(self, touched: Indices, ordinals: Indices, scores: Scores) -> None:
        if (self.ordinals[touched, 0] >= 0).any():
            ordinals, scores = np.hstack([self.ordinals[touched], ordinals]), np.hstack([self.scores[touched], scores])
        row_starts = np.arange(0, ordinals.size, ordinals.shape[1])[:, None]
        by_ordinal = (np.argsort(ordinals) + row_starts).ravel()
        ordinals, scores = ordinals.take(by_ordinal), scores.take(by_ordinal)
        firsts = run_starts(ordinals)
        firsts[row_starts] = True
        documents = np.flatnonzero(firsts)
        best = np.full(len(scores), -np.inf)
        best[documents] = np.maximum.reduceat(scores, documents)
        # A stable sort leaves equal scores in the order of their ordinals.
        leading = np.argsort(-best.reshape(len(touched), -1), kind="stable")[:, : self.k] + row_starts
        scores = best.take(leading)
        self.scores[touched, : leading.shape[1]] = scores
        self.ordinals[touched, : leading.shape[1]] = np.where(scores > -np.inf, ordinals.take(leading), -1)
