"""Equal ids within a row, found by sorting it: for lists that are used once, and are not worth an index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recallbench.reference.arrays import groups, places
from recallbench.scoring.id_keys import IdWords, ShortHashes, short_hashes
from recallbench.scoring.slots import Ints, Mask, filled_slots

# Given rows, and an earlier and a later column in each, says which pairs are equal.
PairTest = Callable[[Ints, Ints, Ints], Mask]

# In a wider row, 32 bits would leave too few for the hash beside the column.
_WIDEST_IN_32_BITS = 2**14


@dataclass(frozen=True, eq=False)
class Matches:
    """The slots that hold a judged document for the first time, by row and then by rank."""

    rows: Ints
    ranks: Ints
    # Positions among the judged ids.
    judgments: Ints
    # For each row, how many slots repeat an earlier one.
    duplicates: Ints


def match(judged: pa.Array, counts: Ints, returned: pa.Array, lengths: Ints) -> Matches:
    """Rows of `counts` judged ids against rows of `lengths` returned ids, each laid end to end."""
    width = int(lengths.max(initial=0))
    if not width:
        none = np.empty(0, np.int64)
        return Matches(none, none, none, np.zeros_like(lengths))
    sides = _Lists(judged, counts), _Lists(returned, lengths)
    # Rows are padded to the longest, so those with unusually many judgments go apart.
    size_classes = np.log2((counts + width) / (counts.mean() + width)).clip(0).astype(np.int64)
    answered = (rows for _, rows in groups(size_classes) if lengths[rows].any())
    rows, columns, judgments = _joined([_repeats(*sides, rows) for rows in answered])
    again = judgments < 0
    # They are nearly in order, which a merge sort makes use of.
    hits = np.sort(((rows * width + columns) << 32 | judgments)[~again], kind="stable")
    slots = hits >> 32
    hit_rows = slots // width
    duplicates = np.bincount(rows[again], minlength=len(lengths))
    return Matches(hit_rows, slots - hit_rows * width + 1, hits & 0xFFFFFFFF, duplicates)


def earlier_equals(hashes: list[ShortHashes], are_equal: PairTest) -> tuple[Ints, Ints, Ints]:
    """For each element that equals an earlier one in its row: the row, the last such one's column, and its own.

    `hashes` are rectangles that lie side by side. They only say which pairs are worth a test.
    """
    width = sum(part.shape[1] for part in hashes)
    # With its column in the low bits, each element sorts straight after the earlier ones that share its hash.
    packed: NDArray[np.unsignedinteger] = np.concatenate(hashes, axis=1)
    if width > _WIDEST_IN_32_BITS:
        packed = packed.astype(np.uint64) << np.uint64(32)
    mask = packed.dtype.type(2 ** (width - 1).bit_length() - 1)
    packed &= ~mask
    packed |= np.arange(width, dtype=packed.dtype)
    packed.sort(axis=1)
    flat, follows = packed.ravel(), np.empty(packed.size, np.bool_)
    np.less_equal(flat[1:] ^ flat[:-1], mask, out=follows[1:])
    follows[::width] = False

    later = np.flatnonzero(follows)
    earlier, found = later - 1, []
    while True:
        pairs = later // width, *((flat.take(each) & mask).astype(np.int64) for each in (earlier, later))
        equal = are_equal(*pairs)
        found.append([each[equal] for each in pairs])
        further = np.flatnonzero(~equal)
        further = further[follows.take(earlier.take(further))]
        if not len(further):
            return _joined(found)
        later, earlier = later.take(further), earlier.take(further) - 1


def _joined(parts: Sequence[Sequence[Ints]]) -> tuple[Ints, Ints, Ints]:
    first, second, third = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    return first, second, third


def _repeats(judged: "_Lists", returned: "_Lists", chosen: Ints) -> tuple[Ints, Ints, Ints]:
    """The slots of some rows that have an equal before them: row, column, and its judgment, or -1 for a duplicate."""
    left = judged.hashes(chosen, 0)
    split = left.shape[1]

    def are_equal(rows: Ints, earlier: Ints, later: Ints) -> Mask:
        rows = chosen.take(rows)
        slots = returned.positions(rows, later - split)
        equal = judged.holds(judged.positions(rows, earlier), returned, slots)
        if len(both := np.flatnonzero(earlier >= split)):
            equal[both] = returned.holds(returned.positions(rows[both], earlier[both] - split), returned, slots[both])
        return equal

    rows, earlier, later = earlier_equals([left, returned.hashes(chosen, split)], are_equal)
    rows = chosen.take(rows)
    return rows, later - split, np.where(earlier < split, judged.starts.take(rows) + earlier, -1)


class _Lists:
    def __init__(self, ids: pa.Array, sizes: Ints) -> None:
        self._ids, self.starts = IdWords(ids), np.cumsum(sizes) - sizes
        self._hashes, self._sizes = self._ids.hashes(), sizes

    def positions(self, rows: Ints, columns: Ints) -> Ints:
        """-1 where the list has no such column."""
        positions = self.starts.take(rows) + columns
        positions[(columns < 0) | (columns >= self._sizes.take(rows))] = -1
        return positions

    def holds(self, own: Ints, other: "_Lists", others: Ints) -> Mask:
        """Whether it has at these positions what the other has at those."""
        real = (own >= 0) & (others >= 0)
        if real.all():
            return self._ids.same(own, other._ids, others)
        real[real] = self._ids.same(own[real], other._ids, others[real])
        return real

    def hashes(self, rows: Ints, start: int) -> ShortHashes:
        """As a rectangle whose first column is to be `start`."""
        sizes, hashes = self._sizes.take(rows), self._hashes
        if len(rows) < len(self._sizes):
            hashes = hashes.take(np.repeat(self.starts.take(rows), sizes) + places(sizes))
        width = int(sizes.max())
        if len(hashes) == len(sizes) * width:
            return hashes.reshape(len(sizes), width)
        rectangle = np.tile(padding_hashes(width, start), (len(sizes), 1))
        rectangle[filled_slots(sizes, width)] = hashes
        return rectangle


def padding_hashes(width: int, start: int = 0) -> ShortHashes:
    """For places that hold nothing: all different, and unlike those of likely ids."""
    return short_hashes(np.arange(start, start + width) + 2**62 // 3)
