"""Whatever grows with the corpus, kept in mapped files with no name, so that the system can drop it from memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile, gettempdir
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

ROWS_AT_ONCE = 2**20
# An array no larger than that many short ids stays in memory.
_SMALL_ROW_BYTES = 24


def steps(count: int) -> Iterator[slice]:
    """Ranges of rows that are short enough to work on in memory."""
    return (slice(start, min(start + ROWS_AT_ONCE, count)) for start in range(0, count, ROWS_AT_ONCE))


@dataclass(frozen=True)
class Scratch:
    """Import gives its own `folder`, because the system's temporary one is often in memory."""

    folder: Path = field(default_factory=lambda: Path(gettempdir()))

    def zeros(self, count: int, kind: DTypeLike = np.int64) -> NDArray[Any]:
        if count * np.dtype(kind).itemsize <= _SMALL_ROW_BYTES * ROWS_AT_ONCE:
            return np.zeros(count, kind)
        with TemporaryFile(dir=self.folder) as file:
            return np.asarray(np.memmap(file, kind, "w+", shape=(count,)))

    def numbers(self, count: int) -> NDArray[np.int64]:
        """`np.arange(count)`."""
        numbers = self.zeros(count)
        for rows in steps(count):
            numbers[rows] = np.arange(rows.start, rows.stop)
        return numbers

    def tables(self, tables: Iterable[pa.Table]) -> list[pa.Table]:
        """Copies, which may differ in their columns. They share one file, since a process can map only so many."""
        count = 0
        with NamedTemporaryFile(dir=self.folder) as file:
            with pa.output_stream(file.name, compression=None, buffer_size=2**16) as sink:
                for table in tables:
                    with pa.ipc.new_stream(sink, table.schema) as stream:
                        stream.write_table(table)
                    count += 1
            with pa.memory_map(file.name) as mapped:
                return [pa.ipc.open_stream(mapped).read_all() for _ in range(count)]

    def arrays(self, arrays: Iterable[pa.Array]) -> list[pa.Array]:
        """The same arrays, each moved out of memory before the next is made."""
        kept: list[pa.Array | None] = []

        def in_memory() -> Iterator[pa.Table]:
            for array in arrays:
                # What `tables` maps is read-only, and needs no second copy.
                moves = len(array) and any(buffer is not None and buffer.is_mutable for buffer in array.buffers())
                kept.append(None if moves else array)
                if moves:
                    yield pa.table([array], [""])

        moved = iter(self.tables(in_memory()))
        return [next(moved).column(0).chunk(0) if array is None else array for array in kept]

    def whole(self, column: pa.ChunkedArray) -> pa.Array:
        """A column of int64, or of under 2 GB of text, in one piece. It must have no nulls."""
        is_text = pa.types.is_string(column.type)
        values = self.zeros(column.nbytes, np.uint8) if is_text else self.zeros(len(column))
        ends = self.zeros(len(column) + 1 if is_text else 0, np.int32)
        row = 0
        for chunk in filter(len, column.chunks):
            if is_text:
                offsets, text = text_buffers(chunk)
                values[ends[row] : ends[row] + len(text)] = text
                ends[row : row + len(offsets)] = offsets + ends[row]
            else:
                values[row : row + len(chunk)] = chunk.to_numpy()
            row += len(chunk)
        buffers = [ends, values] if is_text else [values]
        return pa.Array.from_buffers(column.type, len(column), [None, *map(pa.py_buffer, buffers)])


def text_buffers(text: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Where each text starts, from 0, with the end of the last; and their bytes."""
    offsets = np.frombuffer(text.buffers()[1], np.int32, len(text) + 1, text.offset * 4)
    return offsets - offsets[0], np.frombuffer(text.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
