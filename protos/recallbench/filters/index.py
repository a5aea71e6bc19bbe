"""The rows that pass each of many filters: without a scan for the selective ones, and with a quick one for the rest."""

import functools
import threading
from bisect import bisect_left, bisect_right
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recallbench.filters.evaluation import evaluate, list_items, operands
from recallbench.filters.tree import filter_columns
from recallbench.v1 import filter_pb2
from recallbench.v1.filter_pb2 import Filter

Rows = NDArray[np.int64]
Mask = NDArray[np.bool_]

_CACHE_BYTES = 128 * 2**20
_ENTRY_BYTES = 300
# Sorting a column costs about as much as this many scans of it, so a column that few filters test is never sorted.
_SCANS_BEFORE_SORTING = 32
# Gathering and sorting candidates beats a scan while they are under this share of the rows.
_SELECTIVE_SHARE = 1 / 64
# Each range of ranks is a pass over the column. With more, Arrow's hash table is quicker.
_MOST_RANGES = 16
# Arrow sorts whole numbers that lie this close together by counting them, in half the time of NumPy's radix sort.
_COUNTED_VALUES = 4096
# On so few rows, looking a filter up costs more than scanning for it, and a bit for each row takes little room.
_SMALL_TABLE_ROWS = 2**13


class _Postings:
    """A column's rows in the order of their values, and each row's rank among the distinct values."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        owners = None
        if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            column, ends = list_items(column)
            owners = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
        if pa.types.is_timestamp(column.type):
            column = column.cast(pa.timestamp("us", "UTC")).cast(pa.int64())
        self._values, ranks = _ranked(column)
        count = len(self._values)
        # Python searches a view many times as quickly as NumPy can be called.
        self._searched: Any = self._values if self._values.dtype == object else self._values.data
        if self._values.dtype.kind == "f":
            # NaN sorts last, and passes no test but <>.
            self._searched = self._searched[: np.count_nonzero(~np.isnan(self._values))]
        if count < _COUNTED_VALUES:
            # Arrow's own pool would claim fresh huge pages, which can take longer than the sort.
            rows = pc.sort_indices(pa.array(ranks), memory_pool=pa.system_memory_pool()).to_numpy().view(np.int64)
        else:
            rows = np.argsort(ranks, kind="stable")
        self.starts = np.searchsorted(ranks, np.arange(count + 1, dtype=ranks.dtype), sorter=rows).data
        self.rows: Rows = rows if owners is None else owners[rows]
        # A row that holds a list has no one rank.
        self.ranks: NDArray[np.unsignedinteger] | None = ranks if owners is None else None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self._values, self.rows, self.starts, self.ranks) if array is not None)

    def ranges(self, operator: int, constants: Sequence[Any]) -> list[tuple[int, int]]:
        """The ranks that pass a test, from the first of each range to one past its last."""
        equal = [(bisect_left(self._searched, each), bisect_right(self._searched, each)) for each in constants]
        first, end = equal[0]
        match operator:
            case filter_pb2.OPERATOR_EQUAL:
                return equal
            case filter_pb2.OPERATOR_LESS:
                return [(0, first)]
            case filter_pb2.OPERATOR_LESS_OR_EQUAL:
                return [(0, end)]
            case filter_pb2.OPERATOR_GREATER:
                return [(end, len(self._searched))]
            case filter_pb2.OPERATOR_GREATER_OR_EQUAL:
                return [(first, len(self._searched))]
        return [(0, first), (end, len(self._values))]


def _ranked(column: pa.ChunkedArray) -> tuple[NDArray[Any], NDArray[np.unsignedinteger]]:
    """Ascending values that include the column's, and each row's place among them.

    Nulls rank last, where no test reaches them.
    """
    if column.type == pa.int64() and len(column) and not column.null_count:
        numbers = column.to_numpy()
        lowest = int(numbers.min())
        if (count := int(numbers.max()) - lowest + 1) < _COUNTED_VALUES:
            ranks = np.empty(len(numbers), np.min_scalar_type(count))
            return lowest + np.arange(count), np.subtract(numbers, lowest, out=ranks, casting="unsafe")
    encoded = column.combine_chunks().dictionary_encode()
    order, count = pc.sort_indices(encoded.dictionary).to_numpy(), len(encoded.dictionary)
    rank_of = np.full(count + 1, count, np.min_scalar_type(count))
    rank_of[order] = np.arange(count)
    values = encoded.dictionary.take(order).to_numpy(zero_copy_only=False)
    return values, pc.take(rank_of, encoded.indices.fill_null(count)).to_numpy()


class _Plan(NamedTuple):
    """A filter, with each of its tests looked up in the postings that there are."""

    filter: Filter
    # Pieces that together hold every row that passes: exactly those, for a single test. None if they are not known.
    candidates: list[Rows] | None = None
    parts: Sequence["_Plan"] = ()
    postings: _Postings | None = None
    ranges: Sequence[tuple[int, int]] = ()

    @classmethod
    def of_ranges(cls, filter: Filter, postings: _Postings, ranges: Sequence[tuple[int, int]]) -> "_Plan":
        pieces = [postings.rows[postings.starts[first] : postings.starts[end]] for first, end in ranges]
        return cls(filter, pieces, (), postings, ranges)

    @property
    def ranks(self) -> NDArray[np.unsignedinteger] | None:
        return None if self.postings is None else self.postings.ranks


class _Cache:
    """The arrays that were used last, up to a total size. Threads may share it, so they become read-only."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._arrays: OrderedDict[bytes, NDArray[Any]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> NDArray[Any] | None:
        with self._lock:
            if key in self._arrays:
                self._arrays.move_to_end(key)
            return self._arrays.get(key)

    def put(self, key: bytes, array: NDArray[Any]) -> None:
        array.flags.writeable = False
        with self._lock:
            if self._arrays.setdefault(key, array) is array:
                self.nbytes += len(key) + array.nbytes + _ENTRY_BYTES
            while self.nbytes > _CACHE_BYTES and len(self._arrays) > 1:
                old_key, old_array = self._arrays.popitem(last=False)
                self.nbytes -= len(old_key) + old_array.nbytes + _ENTRY_BYTES


class FilterIndex:
    """Answers many filters on one table. Threads may share it."""

    def __init__(self, table: pa.Table, expected_filters: int = 0) -> None:
        """If many different filters are expected, a column is sorted as soon as one tests it."""
        self._table = table.combine_chunks()
        self._scans_before_sorting = 0 if expected_filters >= 2 * _SCANS_BEFORE_SORTING else _SCANS_BEFORE_SORTING
        self._postings: dict[str, _Postings] = {}
        self._scans: Counter[str] = Counter()
        self._rows, self._bits = _Cache(), _Cache()

    @property
    def nbytes(self) -> int:
        """Memory held beyond the table."""
        return self._rows.nbytes + self._bits.nbytes + sum(each.nbytes for each in list(self._postings.values()))

    def rows(self, filter: Filter) -> Rows:
        """The rows that pass, in order. The array is shared with later calls, and read-only."""
        key = filter.SerializeToString()
        if (rows := self._rows.get(key)) is not None:
            return rows
        plan = self._plan(filter)
        rows = self._selected(plan)
        if rows is None:
            rows = np.flatnonzero(self._passes(plan, None))
        self._rows.put(key, rows)
        return rows

    def count(self, filter: Filter) -> int:
        """How many rows pass. If that takes a scan of a small table, its mask is kept."""
        plan = self._plan(filter)
        if plan.ranks is not None and len(set(plan.ranges)) == len(plan.ranges):
            return _count(plan.candidates)
        if (rows := self._selected(plan)) is not None:
            return len(rows)
        passes = self._passes(plan, None)
        if len(passes) <= _SMALL_TABLE_ROWS:
            self._bits.put(filter.SerializeToString(), np.packbits(passes))
        return int(np.count_nonzero(passes))

    def mask(self, filter: Filter, rows: Rows | None = None) -> Mask:
        """Whether each of `rows` passes, by default each row of the table."""
        if self._bits.nbytes and (bits := self._bits.get(filter.SerializeToString())) is not None:
            passes = np.unpackbits(bits, count=len(self._table)).view(np.bool_)
            return passes if rows is None else passes[rows]
        if rows is not None and len(rows) < len(self._table):
            return self._passes(self._plan(filter, scanning=False), rows)
        plan = self._plan(filter)
        if (selected := self._selected(plan)) is None:
            passes = self._passes(plan, None)
        else:
            passes = np.zeros(len(self._table), dtype=np.bool_)
            passes[selected] = True
        return passes if rows is None else passes[rows]

    def _plan(self, filter: Filter, *, scanning: bool = True) -> _Plan:
        kind = filter.WhichOneof("kind")
        if kind in ("all_of", "any_of"):
            parts = [self._plan(part, scanning=scanning) for part in getattr(filter, kind).filters]
            if kind == "all_of" and len(parts := _with_ranges_joined(parts)) == 1:
                return parts[0]
            known = [part.candidates for part in parts if part.candidates is not None]
            if kind == "all_of":
                return _Plan(filter, min(known, key=_count, default=None), parts)
            pieces = [piece for part in known for piece in part]
            return _Plan(filter, pieces if len(known) == len(parts) else None, parts)
        if kind not in ("comparison", "one_of", "contains"):
            return _Plan(filter)
        test = getattr(filter, kind)
        if (postings := self._postings.get(test.column)) is None:
            self._scans[test.column] += scanning
            if self._scans[test.column] < self._scans_before_sorting:
                return _Plan(filter)
            postings = self._postings[test.column] = _Postings(self._table.column(test.column))
        constants, _ = operands(test.values if kind == "one_of" else [test.value])
        ranges = postings.ranges(test.operator if kind == "comparison" else filter_pb2.OPERATOR_EQUAL, constants)
        return _Plan.of_ranges(filter, postings, ranges)

    def _selected(self, plan: _Plan) -> Rows | None:
        """The rows that pass, or None if a scan would be quicker."""
        # Where there are no ranks to compare, a scan costs several times as much.
        share = _SELECTIVE_SHARE * (1 if all(part.ranks is not None for part in plan.parts or [plan]) else 4)
        if plan.candidates is None or _count(plan.candidates) > len(self._table) * share:
            return None
        if plan.ranks is not None and len(plan.ranges) == 1 and plan.ranges[0][1] - plan.ranges[0][0] <= 1:
            return plan.candidates[0]  # The rows of one value are in order already.
        rows = plan.candidates[0] if len(plan.candidates) == 1 else np.concatenate(plan.candidates)
        if (rows[1:] <= rows[:-1]).any():
            rows = np.sort(rows)
            rows = rows[np.diff(rows, prepend=-1) > 0]
        return rows[self._passes(plan, rows)] if plan.parts else rows

    def _passes(self, plan: _Plan, rows: Rows | None) -> Mask:
        if plan.parts:
            # Only "true" matters above a single test, so unknown needs no third value here.
            join = np.logical_and if plan.filter.HasField("all_of") else np.logical_or
            return functools.reduce(join, (self._passes(part, rows) for part in plan.parts))
        if plan.ranks is None or len(plan.ranges) > _MOST_RANGES:
            table = self._table if rows is None else self._table.select(list(filter_columns(plan.filter))).take(rows)
            return evaluate(plan.filter, table)
        ranks = plan.ranks if rows is None else plan.ranks.take(rows)
        # Ranks have no sign, so one below the range wraps round to above it.
        within = ((ranks - first if first else ranks) < end - first for first, end in plan.ranges)
        return functools.reduce(np.logical_or, within)


def _with_ranges_joined(parts: Sequence[_Plan]) -> list[_Plan]:
    """The parts of an AND. Two broad bounds on one column, as BETWEEN gives, become one range that may be narrow."""
    joined: list[_Plan] = []
    for part in parts:
        is_range = part.ranks is not None and len(part.ranges) == 1
        if is_range and joined and (last := joined[-1]).ranks is part.ranks and len(last.ranges) == 1 and part.postings:
            firsts, ends = zip(*last.ranges, *part.ranges, strict=True)
            joined[-1] = _Plan.of_ranges(part.filter, part.postings, [(max(firsts), max(*firsts, min(ends)))])
        else:
            joined.append(part)
    return joined


def _count(pieces: list[Rows] | None) -> int:
    return sum(map(len, pieces or ()))
