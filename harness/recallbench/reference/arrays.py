"""The array types of this package, and operations on runs of equal keys."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]
Floats = NDArray[np.floating[Any]]
Scores = NDArray[np.float64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

# Arrays of this many numbers stay in cache over several passes. With smaller ones, threads queue for the GIL.
_CACHED_NUMBERS = 2**18


def spans(count: int, size: int) -> Iterator[slice]:
    """Cover `count` items with the fewest slices of at most `size`, of nearly equal length."""
    pieces = -(-count // max(size, 1))
    return (slice(count * piece // pieces, count * (piece + 1) // pieces) for piece in range(pieces))


def cached_spans(rows: int, dimension: int) -> Iterator[slice]:
    return spans(rows, _CACHED_NUMBERS // dimension)


def keep_freed_memory() -> None:
    """glibc hands freed arrays back to the system, to be faulted in afresh, unless it has seen a larger one freed.

    See M_MMAP_THRESHOLD in mallopt(3), which stops at 32 MiB. This block is never touched, so it takes no memory.
    """
    np.empty(31 * 2**20, np.uint8)


def gather(vectors: Vectors, rows: Indices) -> Vectors:
    """`vectors[rows]`, in less time."""
    if not vectors.flags.c_contiguous:  # `take` would first copy the whole array.
        return vectors[rows]
    vectors = np.asarray(vectors)
    # Copying a row waits for its page to be found. Reading one number of each first lets the CPU seek many at once.
    vectors.reshape(-1).take(rows * vectors.shape[1])
    return vectors.take(rows, axis=0)


def places(counts: Indices) -> Indices:
    """For runs of the given lengths laid end to end, each item's place in its run."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def run_starts(*keys: NDArray[Any]) -> Mask:
    """True where any key differs from the item before."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def stable_order(keys: Indices) -> Indices:
    """Sort non-negative keys 16 bits at a time, for which NumPy has a radix sort that is many times quicker."""
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    for shift in range(16, int(keys.max(initial=0)).bit_length(), 16):
        order = order.take(np.argsort((keys.take(order) >> shift).astype(np.uint16), kind="stable"))
    return order


def groups(keys: Indices) -> Iterator[tuple[int, Indices]]:
    """Each distinct non-negative key, with the positions that hold it in ascending order."""
    order = stable_order(keys)
    starts = np.flatnonzero(run_starts(keys[order]))
    for key, (start, end) in zip(keys[order[starts]].tolist(), pairwise([*starts.tolist(), len(keys)]), strict=True):
        yield key, order[start:end]


def rectangles(keys: Indices) -> Iterator[tuple[Indices, Indices]]:
    """Distinct non-negative keys, and a row for each of the positions that hold it, padded with -1.

    Many short rows sort far more quickly than one long array. A key that is much commoner than the rest comes again in
    later rectangles, so that none is mostly padding.
    """
    order = stable_order(keys)
    starts = np.flatnonzero(run_starts(keys.take(order)))
    counts = np.diff(starts, append=len(keys))
    while len(starts):
        steps = np.arange(min(counts.max(), 2 * counts.sum() // len(counts) + 16))
        positions = order.take(starts[:, None] + steps, mode="clip")
        yield keys.take(positions[:, 0]), np.where(steps < counts[:, None], positions, -1)
        starts, counts = starts[counts > len(steps)] + len(steps), counts[counts > len(steps)] - len(steps)
