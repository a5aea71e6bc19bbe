"""A float32 .npy file written as vectors arrive, and questions about equal rows, both in flat memory."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from recallbench.data.batches import BATCH_BYTES
from recallbench.data.fingerprints import fingerprints, tags
from recallbench.data.hashing import NPY_HEADER_BYTES
from recallbench.data.scratch import Scratch, steps
from recallbench.v1.arrays import Vectors

_TASKS_IN_FLIGHT = 4
# Linux caches a write of 2 MiB or more in huge pages. A virtual machine may have given its free ones back to its host,
# and then takes several times as long to write.
_WRITE_BYTES = 2**18


@dataclass(frozen=True)
class VectorFile:
    vectors: Vectors
    tags: NDArray[np.uint32]
    sha256: str
    scratch: Scratch = field(default_factory=Scratch)

    def blocks(self) -> Iterator[tuple[slice, Vectors]]:
        step = self._batch_rows
        for start in range(0, len(self.vectors), step):
            yield slice(start, start + step), self.vectors[start : start + step]

    def repeats(self) -> tuple[int, int]:
        """How many rows equal an earlier row, and the size of the largest set of equal rows."""
        prints, repeated, largest = self._sorted_prints(_again(self.sorted_tags)), 0, 1
        for again in _again(prints):
            sizes = prints.searchsorted(again, "right") - prints.searchsorted(again)
            repeated, largest = repeated + len(again), int(sizes.max(initial=largest))
        return repeated, largest

    def count_held(self, other: "VectorFile") -> int:
        """How many of the other file's rows equal some row here."""
        own, theirs = self._sorted_prints(_parts(other.tags)), other._sorted_prints(_parts(self.tags))
        return sum(int((own.searchsorted(part, "right") > own.searchsorted(part)).sum()) for part in _parts(theirs))

    def matches(self, others: Vectors) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """The rows that equal any of `others`, and which of `others` equal some row."""
        distinct, firsts, inverse = np.unique(fingerprints(others), return_index=True, return_inverse=True)
        matching, found = [np.empty(0, np.intp)], np.zeros(len(distinct), np.bool_)
        for rows in self._suspects([tags(others)]):
            vectors = self.vectors[rows]
            slots = np.searchsorted(distinct, fingerprints(vectors)).clip(max=len(distinct) - 1)
            equal = (vectors == others[firsts[slots]]).all(axis=1)
            matching.append(rows[equal])
            found[slots[equal]] = True
        return np.concatenate(matching), found[inverse]

    @cached_property
    def sorted_tags(self) -> NDArray[np.uint32]:
        ordered = self.scratch.zeros(len(self.tags), np.uint32)
        ordered[:] = self.tags
        ordered.sort()
        return ordered

    def _suspects(self, wanted: Iterable[NDArray[np.uint32]]) -> Iterator[NDArray[np.intp]]:
        """Every row with one of these tags, and a few more, a batch at a time."""
        # A table of the tags' top bits turns away most rows far faster than a search does.
        bits = min(len(self.tags).bit_length() + 2, 32)
        maybe = self.scratch.zeros(2**bits, np.bool_)
        for part in wanted:
            maybe[part >> 32 - bits] = True
        for span in steps(len(self.tags)):
            rows = np.flatnonzero(maybe[self.tags[span] >> 32 - bits]) + span.start
            yield from (rows[start : start + self._batch_rows] for start in range(0, len(rows), self._batch_rows))

    def _sorted_prints(self, wanted: Iterable[NDArray[np.uint32]]) -> NDArray[np.uint64]:
        """Of the suspects."""
        prints, count = self.scratch.zeros(len(self.tags), np.uint64), 0
        for rows in self._suspects(wanted):
            prints[count : count + len(rows)] = fingerprints(self.vectors[rows])
            count += len(rows)
        prints[:count].sort()
        return prints[:count]

    @property
    def _batch_rows(self) -> int:
        return max(1, BATCH_BYTES // int(self.vectors[0].nbytes))


def _parts(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    return (values[rows] for rows in steps(len(values)))


def _again(ordered: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Each value that equals the one before it."""
    return (ordered[rows][ordered[rows] == ordered[1:][rows]] for rows in steps(len(ordered) - 1))


class VectorWriter:
    """Hashing and writing each have a thread, so that both overlap the caller's reading."""

    def __init__(self, path: Path, file: BinaryIO, tagged: BinaryIO, hasher: Executor, saver: Executor) -> None:
        self.rows = 0
        self.dimension: int | None = None
        self._path, self._file, self._tagged, self._hasher, self._saver = path, file, tagged, hasher, saver
        self._digest = hashlib.sha256()
        self._pending: deque[Future[object]] = deque()
        file.seek(NPY_HEADER_BYTES)

    def write(self, vectors: Vectors) -> None:
        if not len(vectors):
            return
        vectors = np.ascontiguousarray(vectors)
        self.rows += len(vectors)
        self.dimension = vectors.shape[1]
        self._pending.append(self._hasher.submit(self._hash, vectors))
        self._pending.append(self._saver.submit(self._save, vectors))
        self._wait(_TASKS_IN_FLIGHT)

    def _hash(self, vectors: Vectors) -> None:
        self._digest.update(vectors.data)
        self._tagged.write(tags(vectors).data)

    def _save(self, vectors: Vectors) -> None:
        data = vectors.data.cast("B")
        self._file.writelines(data[start : start + _WRITE_BYTES] for start in range(0, len(data), _WRITE_BYTES))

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
        self._tagged.flush()
        self._digest.update(header)
        tagged = np.asarray(np.memmap(self._tagged, np.uint32, "r"))
        vectors = np.asarray(np.load(self._path, mmap_mode="r"))
        return VectorFile(vectors, tagged, self._digest.hexdigest(), Scratch(self._path.parent))


@contextmanager
def vector_writer(path: Path) -> Iterator[VectorWriter]:
    """Write `path` afresh. Maps of a file that it replaces stay readable, so a file can be rewritten from itself."""
    path.unlink(missing_ok=True)
    with (
        path.open("wb") as file,
        TemporaryFile(dir=path.parent) as tagged,
        ThreadPoolExecutor(1) as hasher,
        ThreadPoolExecutor(1) as saver,
    ):
        yield VectorWriter(path, file, tagged, hasher, saver)


def keep_rows(stored: VectorFile, keep: NDArray[np.bool_], path: Path) -> VectorFile:
    with vector_writer(path) as writer:
        for rows, block in stored.blocks():
            writer.write(block[keep[rows]])
        return writer.finish()
