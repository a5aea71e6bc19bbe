"""A float32 .npy file written as vectors arrive, and questions about equal rows, both in flat memory."""

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from recallbench.data.batches import BATCH_BYTES
from recallbench.data.hashing import NPY_HEADER_BYTES
from recallbench.data.scratch import Scratch, steps
from recallbench.v1.arrays import Vectors

_TASKS_IN_FLIGHT = 12


@dataclass(frozen=True)
class VectorFile:
    vectors: Vectors
    prints: NDArray[np.uint64]
    sha256: str
    scratch: Scratch = field(default_factory=Scratch)

    def blocks(self) -> Iterator[tuple[slice, Vectors]]:
        step = max(1, BATCH_BYTES // self.vectors[0].nbytes)
        for start in range(0, len(self.vectors), step):
            yield slice(start, start + step), self.vectors[start : start + step]

    def repeats(self) -> tuple[int, int]:
        """How many rows equal an earlier row, and the size of the largest set of equal rows."""
        prints, repeated, largest = self.sorted_prints, 0, 1
        for rows in steps(len(prints) - 1):
            again = prints[rows][prints[rows] == prints[1:][rows]]
            sizes = prints.searchsorted(again, "right") - prints.searchsorted(again)
            repeated, largest = repeated + len(again), int(sizes.max(initial=largest))
        return repeated, largest

    def count_held(self, other: "VectorFile") -> int:
        """How many of the other file's rows equal some row here."""
        own, parts = self.sorted_prints, (other.sorted_prints[rows] for rows in steps(len(other.prints)))
        return sum(int((own.searchsorted(theirs, "right") > own.searchsorted(theirs)).sum()) for theirs in parts)

    def matches(self, others: Vectors) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """The rows that equal any of `others`, and which of `others` equal some row."""
        if not len(others):
            return np.empty(0, np.intp), np.empty(0, np.bool_)
        distinct, firsts, inverse = np.unique(fingerprints(others), return_index=True, return_inverse=True)
        # A table of the prints' top bits turns away most rows far faster than a search does.
        maybe = np.zeros(2**22, np.bool_)
        maybe[distinct >> 42] = True
        rows, found = [], np.zeros(len(distinct), np.bool_)
        for start, part in self._print_parts():
            near = np.flatnonzero(maybe[part >> 42])
            slots = np.searchsorted(distinct, part[near]).clip(max=len(distinct) - 1)
            alike = distinct[slots] == part[near]
            near, slots = near[alike] + start, slots[alike]
            equal = (self.vectors[near] == others[firsts[slots]]).all(axis=1)
            rows.append(near[equal])
            found[slots[equal]] = True
        return np.concatenate(rows), found[inverse]

    @cached_property
    def sorted_prints(self) -> NDArray[np.uint64]:
        prints = self.scratch.zeros(len(self.prints), np.uint64)
        prints[:] = self.prints
        prints.sort()
        return prints

    def _print_parts(self) -> Iterator[tuple[int, NDArray[np.uint64]]]:
        for start in range(0, len(self.prints), 2**15):
            yield start, self.prints[start : start + 2**15]


def fingerprints(vectors: Vectors) -> NDArray[np.uint64]:
    """64 bits a row, equal for equal rows. Integer arithmetic gives the same bits wherever a row falls in a block."""
    # A product keeps only the low bits of a change in high ones, so the sign and exponent are read as the low byte.
    words = np.ascontiguousarray(vectors).view(">u4")
    prints: NDArray[np.uint64] = np.einsum("ij,j->i", words, _multipliers(words.shape[1]))
    return prints


@cache
def _multipliers(dimension: int) -> NDArray[np.uint64]:
    return np.frombuffer(hashlib.shake_128(b"fingerprints").digest(8 * dimension), np.uint64) | np.uint64(1)


class VectorWriter:
    """Hashing, fingerprinting and writing each have a thread, so that all overlap the caller's reading."""

    def __init__(self, path: Path, file: BinaryIO, prints: BinaryIO, threads: Sequence[Executor]) -> None:
        self.rows = 0
        self.dimension: int | None = None
        self._path, self._file, self._prints, self._threads = path, file, prints, threads
        self._digest = hashlib.sha256()
        self._pending: deque[Future[object]] = deque()
        file.seek(NPY_HEADER_BYTES)

    def write(self, vectors: Vectors) -> None:
        if not len(vectors):
            return
        vectors = np.ascontiguousarray(vectors)
        self.rows += len(vectors)
        self.dimension = vectors.shape[1]
        hasher, printer, saver = self._threads
        self._pending += [
            hasher.submit(self._digest.update, vectors.data),
            printer.submit(lambda: self._prints.write(fingerprints(vectors).data)),
            saver.submit(self._file.write, vectors.data),
        ]
        self._wait(_TASKS_IN_FLIGHT)

    def _wait(self, left: int) -> None:
        while len(self._pending) > left:
            self._pending.popleft().result()

    def finish(self) -> VectorFile:
        """The finished file, which must have at least one row."""
        fields = f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({self.rows}, {self.dimension}), }}"
        text = fields.ljust(NPY_HEADER_BYTES - 11).encode() + b"\n"
        header = b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text
        self._wait(0)
        self._file.seek(0)
        self._file.write(header)
        self._file.flush()
        self._prints.flush()
        self._digest.update(header)
        prints = np.asarray(np.memmap(self._prints, np.uint64, "r"))
        vectors = np.asarray(np.load(self._path, mmap_mode="r"))
        return VectorFile(vectors, prints, self._digest.hexdigest(), Scratch(self._path.parent))


@contextmanager
def vector_writer(path: Path) -> Iterator[VectorWriter]:
    """Write `path` afresh. Maps of a file that it replaces stay readable, so a file can be rewritten from itself."""
    path.unlink(missing_ok=True)
    with (
        path.open("wb") as file,
        TemporaryFile(dir=path.parent) as prints,
        ThreadPoolExecutor(1) as hasher,
        ThreadPoolExecutor(1) as printer,
        ThreadPoolExecutor(1) as saver,
    ):
        yield VectorWriter(path, file, prints, (hasher, printer, saver))


def keep_rows(stored: VectorFile, keep: NDArray[np.bool_], path: Path) -> VectorFile:
    with vector_writer(path) as writer:
        for rows, block in stored.blocks():
            writer.write(block[keep[rows]])
        return writer.finish()
