"""Rows and queries encoded for one quick matrix product, from which each score is known to within a radius.

For every screen, with `raw` the product's entry for a row and a query,

    estimate = (raw - query.zero) * query.step * row.step + row.shift + query.offset
    radius   = query.length * row.error + query.error * row.length + row.slack + query.slack

and the exact score over the query's unit lies within the radius of the estimate. `frame` derives the slacks.

The float screens multiply x and q as they are, with the bias as one more column, so their errors are 0.

The int8 screen writes x = step * code + e and q = step * code + f, and measures |e| and |f|. The product of the codes
is exact, and leaves out (q - f).e + f.x, which by Cauchy-Schwarz is at most |q - f| |e| + |f| |x|: the radius's first
two terms. The bias rides in a few more columns. Each query's step is `carry / weight` for a whole weight, which it
holds in those columns, so a row whose digits there add up to z gains exactly `carry * row.step * z` with every query.
What is left of the bias is the row's shift.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recallbench.reference.arrays import Indices, Scores, Vectors, cached_spans, stable_order
from recallbench.reference.frame import CentredQueries, CentredRows, Frame, sample_of
from recallbench.reference.integer_product import Product, exact_levels, multiplier
from recallbench.reference.workers import Workers

_ROW_LEVELS = 127
_ROW_ZERO = 128
_SMALLEST_STEP = 2.0**-100


class Segment:
    """Encoded rows, in tiles that share a step. Every array is by position in `rows`."""

    def __init__(self, rows: Indices, tile_rows: int, width: int, dtype: type[np.number[Any]]) -> None:
        self.rows = rows
        self.tile_rows = tile_rows
        self.tiles = [slice(start, start + tile_rows) for start in range(0, len(rows), tile_rows)]
        self.codes: NDArray[Any] = np.empty((len(rows), width), dtype)
        self.steps, self.shifts, self.errors, self.lengths, self.slack, self.biases, self.scales = np.zeros(
            (7, len(rows))
        )

    def describe(self, span: slice, centred: CentredRows) -> None:
        self.lengths[span], self.slack[span] = centred.lengths, centred.slack
        self.biases[span], self.scales[span] = centred.biases, centred.scales

    @cached_property
    def tile_maxima(self) -> Scores:
        """By tile: the step, then the largest shift plus slack, error and length."""
        terms = (self.steps, self.shifts + self.slack, self.errors, self.lengths)
        return np.stack([np.maximum.reduceat(term, [tile.start for tile in self.tiles]) for term in terms])


@dataclass(frozen=True)
class Block:
    """Encoded queries."""

    centred: CentredQueries
    multiply: Product  # a tile's codes -> raw [rows, queries]
    steps: Scores
    zeros: Scores
    lengths: Scores
    errors: Scores

    def cuts(self, segment: Segment, tiles: Indices, floors: Scores) -> NDArray[Any]:
        """By tile and query, a value such that any row with a smaller raw product scores below the query's floor."""
        steps, shifts, errors, lengths = segment.tile_maxima[:, tiles, None]
        needed = floors / self.centred.units - self.centred.offsets - self.centred.slack
        cuts = (needed - shifts - errors * self.lengths - lengths * self.errors) / (steps * self.steps) + self.zeros
        if segment.codes.dtype == np.uint8:
            return np.asarray(np.floor(cuts).clip(-(2**31), 2**31 - 1), np.int32)
        # Rounding is monotonic, so a float32 that reaches the cut also reaches the rounded cut.
        with np.errstate(over="ignore"):
            return np.asarray(cuts, segment.codes.dtype)

    def intervals(
        self, segment: Segment, positions: Indices, columns: Indices, raw: NDArray[Any]
    ) -> tuple[Scores, Scores]:
        """The estimate and radius of each pair, as scores."""
        estimates = (raw - self.zeros[columns]) * self.steps[columns] * segment.steps[positions]
        estimates += segment.shifts[positions] + self.centred.offsets[columns]
        radii = self.lengths[columns] * segment.errors[positions] + self.errors[columns] * segment.lengths[positions]
        radii += segment.slack[positions] + self.centred.slack[columns]
        units = self.centred.units[columns]
        return estimates * units, radii * units


class Screen(ABC):
    frame: Frame
    bytes_per_row: int
    # The share of its radius by which an estimate is likely to be off. A wrong guess costs time, never a result.
    likely_error: float

    @abstractmethod
    def encode_rows(self, vectors: Vectors, rows: Indices, tile_rows: int, workers: Workers, pilot: int = 0) -> Segment:
        """The rows may change places, but the first `pilot` of them stay ahead of the rest."""

    @abstractmethod
    def encode_queries(self, queries: Vectors) -> Block: ...


class FloatScreen(Screen):
    likely_error = 1.0

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.bytes_per_row = frame.row_centre.nbytes + frame.row_centre.itemsize

    def encode_rows(self, vectors: Vectors, rows: Indices, tile_rows: int, workers: Workers, pilot: int = 0) -> Segment:
        segment = Segment(rows, tile_rows, vectors.shape[1] + 1, self.frame.precision)

        def encode(span: slice) -> None:
            centred = self.frame.rows(vectors, rows[span])
            segment.describe(span, centred)
            segment.codes[span, :-1] = centred.vectors
            # With its slack in its own product, one huge row cannot loosen the cut for its whole tile.
            segment.codes[span, -1] = centred.biases + centred.slack

        workers.map(encode, cached_spans(len(rows), vectors.shape[1]))
        segment.steps[:], segment.shifts[:] = 1.0, -segment.slack
        return segment

    def encode_queries(self, queries: Vectors) -> Block:
        centred = self.frame.queries(queries)
        codes = np.ones((len(queries), queries.shape[1] + 1), self.frame.precision)
        codes[:, :-1] = centred.vectors
        nothing = np.zeros(len(queries))
        return Block(centred, lambda tile: tile @ codes.T, np.ones(len(queries)), nothing, nothing, nothing)


class IntegerScreen(Screen):
    def __init__(self, frame: Frame, sample_rows: CentredRows, sample_queries: CentredQueries) -> None:
        self.frame = frame
        dimension = len(frame.row_centre)
        # Rounding errors point nowhere in particular, so they add up to about 1 / sqrt(d) of their bound.
        self.likely_error = min(1.0, 3 / np.sqrt(dimension))
        self._levels = exact_levels()
        # Nine queries in ten then get a step that is within a few percent of their finest.
        self._carry = max(float(np.quantile(_peaks(sample_queries.vectors), 0.1)), _SMALLEST_STEP)
        row_step = max(float(np.median(_peaks(sample_rows.vectors))) / _ROW_LEVELS, _SMALLEST_STEP)
        bias_range = 3 * float(np.ptp(np.quantile(sample_rows.biases, [0.16, 0.84])))
        digits = int(np.clip(bias_range / (2 * _ROW_LEVELS * self._carry * row_step), 1, 1 + dimension // 16))
        self.bytes_per_row = 4 * -(-(dimension + digits) // 4)  # The kernels take four columns at a time.

    def encode_rows(self, vectors: Vectors, rows: Indices, tile_rows: int, workers: Workers, pilot: int = 0) -> Segment:
        # Rows with like peaks share a tile, so that its one step suits them all.
        peaks = workers.map(
            lambda span: _peaks(self.frame.centre(vectors, rows[span])[0]), cached_spans(len(rows), vectors.shape[1])
        )
        # The leading bits of a peak are enough, and are quick to sort.
        keys = np.concatenate(peaks).view(np.int32) >> 16
        # The pilot's peaks fall and then the others' rise, so that the tile where they meet is as even as any.
        keys[:pilot] = ~keys[:pilot]
        segment = Segment(rows[stable_order(keys - keys.min())], tile_rows, self.bytes_per_row, np.uint8)
        workers.map(lambda tile: self._encode_tile(vectors, segment, tile), segment.tiles)
        return segment

    def _encode_tile(self, vectors: Vectors, segment: Segment, tile: slice) -> None:
        centred = self.frame.rows(vectors, segment.rows[tile])
        segment.describe(tile, centred)
        scaled, dimension = centred.vectors, vectors.shape[1]
        inverse = np.float32(1 / max(float(max(scaled.max(), -scaled.min())) / _ROW_LEVELS, _SMALLEST_STEP))
        step = 1 / float(inverse)
        scaled *= inverse
        codes = np.rint(scaled)
        scaled -= codes
        # The second term covers the rounding of `scaled` and of its length.
        errors = step * np.sqrt(np.vecdot(scaled, scaled), dtype=np.float64) + self.frame.rounding() * centred.lengths
        codes += _ROW_ZERO
        segment.codes[tile, :dimension] = codes

        # The highest bias takes the highest total. A bias too low to write is raised, which only loosens the cut.
        digits, unit = self.bytes_per_row - dimension, self._carry * step
        reach = _ROW_LEVELS * digits
        totals = (np.ceil((centred.biases - centred.biases.max()) / unit).clip(-2 * reach) + reach).astype(np.int32)
        segment.codes[tile, dimension:] = (totals[:, None] + np.arange(digits, dtype=np.int32)) // digits + _ROW_ZERO
        segment.steps[tile], segment.errors[tile], segment.shifts[tile] = step, errors, centred.biases - unit * totals
        # The totals cancel between product and shift only to float64's precision.
        segment.slack[tile] += self.frame.rounding(np.float64) * unit * reach

    def encode_queries(self, queries: Vectors) -> Block:
        centred, levels, dimension = self.frame.queries(queries), self._levels, queries.shape[1]
        weights = np.floor(self._carry * levels / np.maximum(_peaks(centred.vectors), self._carry)).clip(1)
        steps = self._carry / weights
        codes = np.empty((len(queries), self.bytes_per_row), np.int8)
        codes[:, :dimension] = np.rint(centred.vectors / steps[:, None]).clip(-levels, levels)
        codes[:, dimension:] = weights[:, None]
        rounded = codes[:, :dimension] * steps[:, None]
        zeros = _ROW_ZERO * codes.sum(axis=1, dtype=np.float64)
        lengths, errors = np.linalg.norm(rounded, axis=1), np.linalg.norm(centred.vectors - rounded, axis=1)
        return Block(centred, multiplier(codes.T), steps, zeros, lengths, errors)


def make_screen(name: str, metric: str, vectors: Vectors, rows: Indices, queries: Vectors, asking: Indices) -> Screen:
    """The screen called `name`, fitted to a sample of the rows and queries."""
    precision = np.float64 if name == "float64" else np.float32
    size = 1024 if name == "int8" else 32
    rows, sample_queries = sample_of(rows, size), queries[sample_of(asking, size)]
    frame = Frame.around(metric, precision, vectors[rows], sample_queries)
    if name == "int8":
        return IntegerScreen(frame, frame.rows(vectors, rows), frame.queries(sample_queries))
    return FloatScreen(frame)


def _peaks(vectors: NDArray[Any]) -> NDArray[Any]:
    # Magnitudes sort as their bits do, and NumPy's integer maximum is the quicker.
    return np.asarray(np.abs(vectors).view(f"i{vectors.itemsize}").max(axis=1).view(vectors.dtype))
