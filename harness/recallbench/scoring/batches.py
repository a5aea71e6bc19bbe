"""Cutting a log into batches of the right size, and scoring several at once."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

from recallbench.data.batches import read_ahead
from recallbench.reference.arrays import keep_freed_memory

T = TypeVar("T")

# Enough that threads seldom queue for the GIL, and few enough to stay near the cache.
_SLOTS_AT_ONCE = 2**19
_MOST_ROWS = 2**16
# Beyond this, the one thread that adds up the results cannot keep up.
_MOST_THREADS = 4


def batch_rows(k: int) -> int:
    """How many requests to score at a time."""
    return min(_SLOTS_AT_ONCE // k, _MOST_ROWS)


def even_batch_rows(k: int, requests: int) -> int:
    """`batch_rows`, or fewer so that every thread gets the same work."""
    rounds = math.ceil(requests / (batch_rows(k) * _threads()))
    return math.ceil(requests / (rounds * _threads()))


def joined(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Join small batches until they near `rows`. A slow run's pieces are tiny, and each call has a fixed cost."""
    waiting: list[pa.RecordBatch] = []
    count = 0
    for batch in batches:
        waiting.append(batch)
        if 2 * (count := count + len(batch)) >= rows:
            yield pa.concat_batches(waiting) if len(waiting) > 1 else batch
            waiting, count = [], 0
    if count:
        yield pa.concat_batches(waiting)


def in_threads(
    work: Callable[[pa.RecordBatch], T], batches: Iterable[pa.RecordBatch]
) -> Iterator[tuple[pa.RecordBatch, T]]:
    """Each batch with its result, in order, so that sums do not depend on timing. Only a few are held at once."""
    keep_freed_memory()
    threads = _threads()
    started: deque[tuple[pa.RecordBatch, Future[T]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch in read_ahead(batches, _MOST_THREADS):
            started.append((batch, pool.submit(work, batch)))
            if len(started) > 2 * threads:
                oldest, result = started.popleft()
                yield oldest, result.result()
        for batch, result in started:
            yield batch, result.result()


def _threads() -> int:
    return min(_MOST_THREADS, os.cpu_count() or 1)
