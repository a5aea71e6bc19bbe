"""Each row's rank among the distinct ids, for more ids than fit in memory."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from recallbench.data.batches import flags, whole
from recallbench.data.scratch import Scratch, steps, text_buffers

# Integers need no sorting if their range is at most this many times their count.
_SPARSEST_TABLE = 4
_RUN_BYTES = 2**26
_SAMPLED_KEYS, _SORTED_PARTS = 1_024, 16
_CACHED_ROWS = 2**15


@dataclass(frozen=True, eq=False)
class Ranking:
    """The distinct `ids` in order, and the position there of each row's id."""

    ids: pa.Array
    of_row: NDArray[np.int64]

    def most_rows(self, scratch: Scratch) -> int:
        """The most rows that share an id."""
        if len(self.ids) == len(self.of_row):
            return 1
        counts = scratch.zeros(len(self.ids))
        np.add.at(counts, self.of_row, 1)
        return int(counts.max())

    def first_rows(self, scratch: Scratch, among: NDArray[np.bool_] | None = None) -> NDArray[np.int64]:
        """The first row with each id."""
        firsts = scratch.zeros(len(self.ids))
        firsts[:] = len(self.of_row)
        for rows in self._parts(among):
            np.minimum.at(firsts, self.of_row[rows], rows)
        return firsts

    def first_repeat(self, scratch: Scratch, among: NDArray[np.bool_] | None = None) -> tuple[int, int] | None:
        """The first row with the id of an earlier one, after that earlier row."""
        if len(self.ids) == len(self.of_row):
            return None
        firsts = self.first_rows(scratch, among)
        for rows in self._parts(among):
            if len(later := rows[firsts[self.of_row[rows]] != rows]):
                return int(firsts[self.of_row[later[0]]]), int(later[0])
        return None

    def _parts(self, among: NDArray[np.bool_] | None) -> Iterator[NDArray[np.int64]]:
        for part in steps(len(self.of_row)):
            rows = np.arange(part.start, part.stop)
            yield rows if among is None else rows[among[part]]


def is_ascending(ids: pa.ChunkedArray) -> bool:
    # Ids in no order show it in their first few.
    parts = chain([ids[:64]], (ids[rows.start : rows.stop + 1] for rows in steps(len(ids))))
    return all(pc.all(pc.less(part[:-1], part[1:])).as_py() is not False for part in parts)


def rank(ids: pa.ChunkedArray, scratch: Scratch) -> Ranking:
    if is_ascending(ids):
        return Ranking(scratch.whole(ids), scratch.numbers(len(ids)))
    if ids.type == pa.int64():
        lowest, highest = pc.min_max(ids).as_py().values()
        if highest - lowest < _SPARSEST_TABLE * len(ids):
            return _by_table(ids, lowest, highest - lowest + 1, scratch)
    of_row = scratch.zeros(len(ids))

    def distinct() -> Iterator[pa.Array]:
        done = 0
        for part in _in_order(ids, scratch):
            ordered = whole(part["id"])
            is_new = np.concatenate([[True], flags(pc.not_equal(ordered[1:], ordered[:-1]))])
            of_row[part["row"].to_numpy()] = done + np.cumsum(is_new) - 1
            done += int(is_new.sum())
            yield ordered if is_new.all() else ordered.filter(is_new)

    return Ranking(scratch.whole(pa.chunked_array(scratch.arrays(distinct()))), of_row)


def _by_table(ids: pa.ChunkedArray, lowest: int, span: int, scratch: Scratch) -> Ranking:
    present = scratch.zeros(span, np.bool_)
    for rows in steps(len(ids)):
        present[ids[rows].to_numpy() - lowest] = True
    distinct, ranks, done = scratch.zeros(int(np.count_nonzero(present))), scratch.zeros(span), 0
    for part in steps(span):
        found = np.flatnonzero(present[part]) + part.start
        distinct[done : done + len(found)], ranks[found] = found + lowest, np.arange(done, done + len(found))
        done += len(found)
    of_row = scratch.zeros(len(ids))
    for rows in steps(len(ids)):
        of_row[rows] = ranks[ids[rows].to_numpy() - lowest]
    return Ranking(pa.array(distinct), of_row)


def _in_order(ids: pa.ChunkedArray, scratch: Scratch) -> Iterator[pa.Table]:
    """`id` and `row` in id order, in parts that never split equal ids: a sort by regular sampling.

    Runs of rows are sorted apart. Evenly spaced ids from all of them then cut the runs into parts of like size.
    """
    step = max(1, _RUN_BYTES * len(ids) // (ids.nbytes + 8 * len(ids)))
    rows = (np.arange(start, min(start + step, len(ids))) for start in range(0, len(ids), step))
    tables = (pa.table({"id": ids[part[0] : part[-1] + 1], "row": part}) for part in rows)
    if len(ids) <= step:
        yield from _sorted(next(tables))
        return
    runs = scratch.tables(pa.concat_tables(_sorted(table)).combine_chunks() for table in tables)
    samples = [whole(run["id"]).take(np.arange(len(runs)) * len(run) // len(runs)) for run in runs]
    cuts = pc.unique(pa.concat_arrays(samples).sort()[len(runs) :: len(runs)])
    bounds = np.array([[0, *pc.search_sorted(whole(run["id"]), cuts).to_pylist(), len(run)] for run in runs])
    for starts, stops in pairwise(bounds.T):
        part = pa.concat_tables([run[start:stop] for run, start, stop in zip(runs, starts, stops, strict=True)])
        if len(part):
            yield from _sorted(part)


def _sorted(table: pa.Table) -> Iterator[pa.Table]:
    """In parts that never split equal ids, each sorted by itself, so that the cores share the work."""
    table = table.combine_chunks()
    ids = whole(table["id"])
    is_text = pa.types.is_string(ids.type)
    # NumPy sorts integers several times faster than Arrow sorts text.
    keys = _text_keys(ids) if is_text else ids.to_numpy()
    sample = np.sort(keys[:: max(1, len(keys) // _SAMPLED_KEYS)])
    cuts = sample[:: _SAMPLED_KEYS // _SORTED_PARTS][1:]
    part_of = np.zeros(len(keys), np.uint8)
    for cut in cuts:
        part_of += keys > cut

    def part(number: int) -> pa.Table:
        # Gathered in row order first, a part is small enough to be shuffled within the cache.
        rows = np.flatnonzero(part_of == number)
        own, own_keys = table.take(rows), keys[rows]
        order = np.argsort(own_keys)
        if is_text:
            same = np.diff(own_keys[order]) == 0
            ties = np.flatnonzero(np.append(same, False) | np.append(False, same))
            order[ties] = order[ties][pc.sort_indices(own["id"].take(order[ties]))]
        return own.take(order)

    with ThreadPoolExecutor(pa.cpu_count()) as sorters:
        yield from filter(len, sorters.map(part, range(len(cuts) + 1)))


def _text_keys(ids: pa.Array) -> NDArray[np.uint64]:
    lowest, highest = (text.encode() for text in pc.min_max(ids).as_py().values())
    shared = next((at for at, byte in enumerate(lowest) if byte != highest[at]), len(lowest))
    starts = range(0, len(ids), _CACHED_ROWS)
    return np.concatenate([_leading_bytes(ids[start : start + _CACHED_ROWS], shared) for start in starts])


def _leading_bytes(ids: pa.Array, shared: int) -> NDArray[np.uint64]:
    """The 8 bytes after the prefix that all share, padded with zeros, as a number."""
    offsets, text = text_buffers(ids)
    # The 8 bytes from each place in the text.
    windows = sliding_window_view(np.append(text, np.zeros(8, np.uint8)), 8).view(">u8")[:, 0]
    padding_bits = (8 * (8 + shared - np.diff(offsets)).clip(min=0)).astype(np.uint64)
    keys: NDArray[np.uint64] = windows[offsets[:-1] + shared] >> padding_bits << padding_bits
    return keys
