"""The threads of a scan. NumPy, BLAS and onnxruntime release the GIL while they work."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

from threadpoolctl import threadpool_limits

from recallbench.reference.arrays import keep_freed_memory, spans

Item = TypeVar("Item")
Result = TypeVar("Result")

_REGISTER_NUMBERS = 16


@dataclass(frozen=True)
class Workers:
    count: int = 1
    pool: ThreadPoolExecutor | None = None
    stopping: threading.Event = field(default_factory=threading.Event)

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        items = list(items)
        return list(self.pool.map(work, items) if self.pool and len(items) > 1 else map(work, items))

    def shares(self, count: int, size: int) -> Iterator[slice]:
        """Slices of at most `size`, of which each thread can have an equal number."""
        pieces = self.count * -(-count // (self.count * max(size, 1)))
        # Products are made a whole register of columns at a time.
        unit = _REGISTER_NUMBERS if count // pieces >= 8 * _REGISTER_NUMBERS else 1
        units = -(-count // unit)
        in_units = spans(units, min(-(-units // pieces), max(size // unit, 1)))
        return (slice(span.start * unit, span.stop * unit) for span in in_units)

    def alone(self) -> Self:
        """For work that is already on one of these threads."""
        return replace(self, count=1, pool=None)

    def check(self) -> None:
        """End a long piece of work early, after Ctrl-C or another's error."""
        if self.stopping.is_set():
            raise CancelledError


@contextmanager
def start_workers(threads: int | None) -> Iterator[Workers]:
    """Use `threads` threads, or every core that the process may use, each with a single-threaded BLAS."""
    keep_freed_memory()
    if threads is None:
        threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with threadpool_limits(1, user_api="blas"), ThreadPoolExecutor(threads, "reference") as pool:
        workers = Workers(threads, pool if threads > 1 else None)
        try:
            yield workers
        finally:
            workers.stopping.set()
