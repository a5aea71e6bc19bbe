"""Raw answers as a rectangle of slots: padding removed, cut at k, and ids turned into integer keys."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recallbench.reference.arrays import places

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

# Equal to no version that a document can have.
_NO_VERSION = np.iinfo(np.int64).min


@dataclass(frozen=True, eq=False)
class Slots:
    """[answers, width], where the width is that of the longest answer, from 1 to k."""

    # A document's ordinal, or -1 for an unknown id. Empty slots hold -1 too.
    keys: Ints
    lengths: Ints
    # The ids of the filled slots, row by row.
    ids: pa.Array
    # None if no answer has versions.
    versions: Ints | None = None
    has_versions: Mask | None = None

    @cached_property
    def filled(self) -> Mask:
        return filled_slots(self.lengths, self.keys.shape[1])


def read_slots(
    ids: pa.Array, versions: pa.Array | None, answered: Mask, k: int, keys_of: Callable[[pa.Array], Ints], pads: bool
) -> Slots:
    """Read list arrays. Rows not `answered` get no slots. `pads` is False if -1 is a real document's id."""
    flat, lengths, picked = counted_ids(ids, answered, k, pads)
    width = max(1, int(lengths.max(initial=0)))
    keys = _rectangle(keys_of(flat), lengths, width)
    if versions is None or not (version_lengths := _lengths(versions)).any():
        return Slots(keys, lengths, flat)
    flat_versions = versions.flatten().fill_null(_NO_VERSION).to_numpy()
    raw_lengths = _lengths(ids)
    aligned = version_lengths == raw_lengths
    if not aligned.all():
        # Versions that cannot be matched with their ids show nothing to be current.
        beside_ids = np.full(raw_lengths.sum(), _NO_VERSION)
        beside_ids[np.repeat(aligned, raw_lengths)] = flat_versions[np.repeat(aligned, version_lengths)]
        flat_versions = beside_ids
    if picked is not None:
        flat_versions = flat_versions[picked]
    return Slots(keys, lengths, flat, _rectangle(flat_versions, lengths, width), answered & (version_lengths > 0))


def count_by_row(mask: Mask) -> Ints:
    # Several times quicker than `sum(axis=1)` on narrow rows. A row holds at most MAX_K slots, which 16 bits can count.
    counts: Ints = np.einsum("ij->i", mask.view(np.uint8), dtype=np.uint16).astype(np.int64)
    return counts


def may_hold_padding(ids: pa.Array) -> bool:
    """False where a quick look shows that no id is -1."""
    if ids.null_count or not len(ids):
        return True
    if pa.types.is_integer(ids.type):
        return bool(ids.to_numpy().min() < 0)
    return bool(pc.binary_length(ids).to_numpy().min() <= len("-1"))


def _lengths(lists: pa.Array) -> Ints:
    lengths: Ints = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    return lengths


def counted_ids(ids: pa.Array, answered: Mask, k: int, pads: bool) -> tuple[pa.Array, Ints, Ints | None]:
    """The ids in slots, how many each answer has, and where they were among all. None if that is all, as is usual."""
    flat, lengths = ids.flatten(), _lengths(ids)
    real = flat.is_valid()
    if pads and may_hold_padding(flat):
        real = pc.not_equal(flat, -1 if pa.types.is_integer(flat.type) else "-1").fill_null(False)
    ends = np.cumsum(lengths)
    positions = None
    if real.false_count:
        positions = np.flatnonzero(real.to_numpy(zero_copy_only=False))
        ends = np.searchsorted(positions, ends)
        lengths = np.diff(ends, prepend=0)
    kept = np.where(answered, np.minimum(lengths, k), 0)
    if not np.array_equal(kept, lengths):
        picked = np.repeat(ends - lengths, kept) + places(kept)
        positions = picked if positions is None else positions[picked]
    return flat if positions is None else flat.take(positions), kept, positions


def filled_slots(lengths: Ints, width: int) -> Mask:
    filled, short = np.ones((len(lengths), width), np.bool_), np.flatnonzero(lengths < width)
    filled[short] = np.arange(width) < lengths[short, None]
    return filled


def _rectangle(flat: Ints, lengths: Ints, width: int) -> Ints:
    if len(flat) == len(lengths) * width:
        return flat.astype(np.int64, copy=False).reshape(len(lengths), width)
    rectangle = np.full((len(lengths), width), -1, np.int64)
    rectangle[filled_slots(lengths, width)] = flat
    return rectangle
