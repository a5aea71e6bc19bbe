"""Every metric as one matrix product, and a bound on what floating point does to it.

The identity
------------
Let X be a row, scaled to length 1 under cosine, and Q a query, scaled to length 1 under cosine and ip; zero vectors
stay zero. Take any centres c and v, with v = c under l2 and |v| <= 1 otherwise, and write x = X - c and q = Q - v. Then

    score = unit * (q.x + bias + offset)

               unit       bias, by row    offset, by query
    cosine     1          v.x             Q.c
    ip         |query|    v.x             Q.c
    l2         2          -x.x / 2        -q.q / 2

The centres change no score. They only shorten x and q, and every error below shrinks with those lengths.

The bound
---------
Let u be the unit roundoff of the working precision, w that of float64, d the dimension, n = |x| and p = |q|. A sum of
d products, in any order and with or without fused multiply-add, is off by at most d*u times the sum of their
magnitudes, to first order; by Cauchy-Schwarz that sum is at most the product of the two lengths. So q.x + bias +
offset, as computed, differs from the float64 score that `exact_scores` computes, over the unit, by at most the sum of:

                               l2                         cosine and ip, where p <= 2
    rounding x and q           u (p + n)^2                u n + 2u n
    the bias                   d u n^2 / 2                d u n
    the product with the bias  (d + 2) u (p n + n^2 / 2)  (d + 2) u 3n
    scaling X to length 1                                 (d/2 + 3) u, under cosine
    the offset and scaling Q   d w p^2 / 2                (3d/2 + 3) w (n + |c|)
    `exact_scores` itself      (d + 3) w (p + n)^2 / 2    (2d + 4) w (n + |c|)

With g(u) = 2.5 (d + 8) u, w <= u and (p + n)^2 <= 2p^2 + 2n^2, that is less than a row's slack plus a query's:

    row's slack                2 g(u) n^2                 4 g(u) n
    query's slack              2 g(u) p^2                 2 g(w) |c|, plus g(u) under cosine

At least a fifth of each slack is spare. That covers the second-order terms (d*u <= 2^-8 at the largest dimension) and
the few float64 roundings in adding up a bound. Each float32 underflow adds at most 2^-126, which `_UNDERFLOW` covers.
With both centres at the origin, a row may be scaled to length 1 after its product, at no more error than before it.
Lengths that could overflow float32 raise `OutOfRange`. Float32 data can neither overflow nor underflow in float64.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from recallbench.reference.arrays import Floats, Indices, Mask, Scores, Vectors, gather

Precision = type[np.floating[Any]]

_LARGEST_SQUARE = 2.0**120
# Under cosine, a row whose squared length is outside 2^-80 to 2^80 is scaled in float64.
_ORDINARY_SQUARE = 2.0**80
# By dimension: a few underflows, magnified by at most the 2^40 that scales an ordinary row.
_UNDERFLOW = 2.0**-84


class OutOfRange(Exception):
    """The data would overflow the working precision."""


@dataclass(frozen=True)
class CentredRows:
    vectors: Floats  # x
    lengths: Scores  # at least |x|
    biases: Scores
    slack: Scores
    scales: Scores  # X = scale * row; NaN where the working precision cannot be trusted with the row as stored


@dataclass(frozen=True)
class CentredQueries:
    vectors: Scores  # q
    lengths: Scores  # at least |q|
    units: Scores
    offsets: Scores
    slack: Scores


@dataclass(frozen=True)
class Frame:
    metric: str
    precision: Precision
    row_centre: Floats  # c
    query_centre: Floats  # v

    @classmethod
    def around(cls, metric: str, precision: Precision, rows: Vectors, queries: Vectors) -> Self:
        """Centre on samples of the rows and queries. A median is not dragged away by a few huge rows."""
        sample = _unit_rows(rows)[0] if metric == "cosine" else rows
        centre = np.sort(sample.T)[:, len(rows) // 2].astype(precision)
        mean_query = centre if metric == "l2" else _unit_rows(queries)[0].mean(axis=0).astype(precision)
        return cls(metric, precision, centre, mean_query)

    @classmethod
    def at_origin(cls, metric: str, dimension: int) -> Self:
        """For float32 rows that are multiplied as they are stored."""
        origin = np.zeros(dimension, np.float32)
        return cls(metric, np.float32, origin, origin)

    def rounding(self, precision: Precision | None = None) -> float:
        """g of the argument above."""
        return 1.25 * (len(self.row_centre) + 8) * float(np.finfo(precision or self.precision).eps)

    def centre(self, vectors: Vectors, rows: Indices) -> tuple[Floats, Scores]:
        """x for each row, and its scale."""
        centred = gather(vectors, rows).astype(self.precision, copy=False)
        with np.errstate(all="ignore"):
            scales = _normalise(centred) if self.metric == "cosine" else np.ones(len(rows))
            centred -= self.row_centre
        return centred, scales

    def rows(self, vectors: Vectors, rows: Indices) -> CentredRows:
        centred, scales = self.centre(vectors, rows)
        with np.errstate(all="ignore"):
            squares = np.vecdot(centred, centred).astype(np.float64)
        lengths = self.lengths(squares)
        biases = -squares / 2 if self.metric == "l2" else (centred @ self.query_centre).astype(np.float64)
        return CentredRows(centred, lengths, biases, self.row_slack(lengths), scales)

    def row_slack(self, lengths: Scores) -> Scores:
        return 2 * self.rounding() * lengths**2 if self.metric == "l2" else 4 * self.rounding() * lengths

    def queries(self, queries: Vectors) -> CentredQueries:
        scaled, norms = (queries.astype(np.float64), None) if self.metric == "l2" else _unit_rows(queries)
        centred = scaled - self.query_centre
        squares = np.vecdot(centred, centred)
        lengths = self.lengths(squares)
        if norms is None:
            slack = 2 * self.rounding() * lengths**2 + self._underflow
            return CentredQueries(centred, lengths, np.full(len(queries), 2.0), -squares / 2, slack)
        scaling = self.rounding() if self.metric == "cosine" else 0.0
        slack = np.full(len(queries), 2 * self.rounding(np.float64) * self.centre_length + scaling + self._underflow)
        units = norms if self.metric == "ip" else np.ones(len(queries))
        return CentredQueries(centred, lengths, units, scaled @ self.row_centre, slack)

    @property
    def centre_length(self) -> float:
        return float(np.linalg.norm(self.row_centre.astype(np.float64)))

    @property
    def _underflow(self) -> float:
        return len(self.row_centre) * _UNDERFLOW if self.precision is np.float32 else 0.0

    def lengths(self, squares: Scores) -> Scores:
        """At least the true lengths, given their squares as computed in the working precision."""
        if self.precision is np.float32 and not squares.max() < _LARGEST_SQUARE:
            raise OutOfRange
        return np.sqrt(squares * (1 + self.rounding()) + self._underflow)


def sample_of(indices: Indices, size: int) -> Indices:
    return indices[:: -(-len(indices) // size)]


def unit_scales(vectors: Vectors, rows: Indices, squares: Vectors) -> Vectors:
    """What takes each row to length 1, given its squared length. Of the extreme rows, only zero vectors are allowed."""
    extreme = _extreme(squares)
    if vectors[rows[extreme]].any():
        raise OutOfRange
    return np.asarray(1 / np.sqrt(np.where(extreme, 1, squares)))


def _extreme(squares: Floats) -> Mask:
    return (squares < 1 / _ORDINARY_SQUARE) | (squares > _ORDINARY_SQUARE)


def _unit_rows(vectors: Floats) -> tuple[Scores, Scores]:
    """The rows at length 1 in float64, and what each was divided by."""
    wide = vectors.astype(np.float64)
    lengths = np.sqrt(np.vecdot(wide, wide))
    lengths[lengths == 0] = 1.0
    wide /= lengths[:, None]
    return wide, lengths


def _normalise(vectors: Floats) -> Scores:
    squares = np.vecdot(vectors, vectors)
    extreme = np.flatnonzero(_extreme(squares))
    scales = 1 / np.sqrt(squares)
    if len(extreme):
        vectors[extreme] = _unit_rows(vectors[extreme])[0]
        scales[extreme] = 1
    vectors *= scales[:, None]
    scales[extreme] = np.nan
    return np.asarray(scales, np.float64)
