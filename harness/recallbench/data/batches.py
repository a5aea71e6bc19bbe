"""Rows on their way from a file to a dataset, each knowing where it came from, so that errors can say."""

import bisect
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recallbench.base.errors import BadInput
from recallbench.base.limits import MAX_DIMENSION
from recallbench.data.scratch import Scratch

# Small enough for a batch to stay in the processor's cache while it is checked, hashed and written, and large
# enough that the fixed cost of each is slight.
BATCH_BYTES = 8 * 2**20
MAX_COLUMNS = 1_000
_VECTOR_REMEDY = (
    "Give the vectors with --corpus and --queries, make them with --embed, or join a column for each dimension "
    "with --column 'vector=PREFIX*'. "
)

Rows: TypeAlias = NDArray[Any] | pa.Table | Iterable[pa.RecordBatch | pa.Table]


@dataclass(frozen=True)
class Place:
    """Where a batch's rows are. Lines count from 1, as in an editor; rows count from 0, as ids do."""

    file: str
    numbers: Sequence[int]
    unit: Literal["row", "line"] = "row"
    # The same rows in another file, which supplied some of their columns.
    beside: "Place | None" = None

    def at(self, index: int) -> str:
        return f"{self.file}, {self.unit} {self.numbers[index]}" + (
            f" ({self.beside.at(index)})" if self.beside else ""
        )

    def without_folders(self) -> "Place":
        """For what is stored: a folder's name can be private."""
        return Place(Path(self.file).name, self.numbers, self.unit, self.beside and self.beside.without_folders())

    def slice(self, start: int, stop: int) -> "Place":
        return Place(self.file, self.numbers[start:stop], self.unit, self.beside and self.beside.slice(start, stop))

    def error(self, index: int, problem: str) -> BadInput:
        return BadInput(f"{self.at(index)}: {problem}")


@dataclass(frozen=True)
class Batch:
    table: pa.Table
    place: Place

    def __len__(self) -> int:
        return len(self.place.numbers)

    def slice(self, start: int, stop: int) -> "Batch":
        return Batch(self.table.slice(start, stop - start), self.place.slice(start, stop))

    def renamed(self, names: Mapping[str, str]) -> "Batch":
        """Each column keeps its metadata, which says how its cells were spelled."""
        fields = [field.with_name(names.get(field.name, field.name)) for field in self.table.schema]
        return Batch(pa.table(self.table.columns, schema=pa.schema(fields)), self.place)

    def with_column(self, field: str | pa.Field, values: pa.Array | pa.ChunkedArray) -> "Batch":
        """Add a column, or replace the one of that name."""
        field = pa.field(field, values.type) if isinstance(field, str) else field
        kept = [other for other in self.table.schema if other.name != field.name]
        columns = [self.table[other.name] for other in kept]
        return Batch(pa.table([*columns, values], schema=pa.schema([*kept, field])), self.place)


class Gathered:
    """All the batches of one table. Their columns may differ in name and type."""

    def __init__(self, batches: Iterable[Batch], scratch: Scratch | None = None) -> None:
        self.batches = [batch for batch in batches if len(batch)]
        self._scratch = scratch
        self._starts = np.cumsum([0, *map(len, self.batches)]).tolist()
        self.names = list(dict.fromkeys(name for batch in self.batches for name in batch.table.column_names))

    @classmethod
    def out_of_memory(cls, batches: Iterable[Batch], scratch: Scratch) -> Self:
        """Each batch goes to a mapped file before the next is read."""
        places: list[Place] = []

        def tables() -> Iterator[pa.Table]:
            for batch in batches:
                places.append(batch.place)
                yield batch.table

        return cls(map(Batch, scratch.tables(tables()), places), scratch)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def at(self, row: int, *, folders: bool = True) -> str:
        number = bisect.bisect_right(self._starts, row) - 1
        place = self.batches[number].place
        return (place if folders else place.without_folders()).at(row - self._starts[number])

    def error(self, row: int, problem: str) -> BadInput:
        return BadInput(f"{self.at(row)}: {problem}")

    def pieces(self, name: str) -> Iterator[tuple[pa.Array, Place]]:
        """One column, batch by batch, with nulls where a batch lacks it."""
        for batch in self.batches:
            has_it = name in batch.table.column_names
            yield (whole(batch.table[name]) if has_it else pa.nulls(len(batch))), batch.place

    def held(self, pieces: Iterable[pa.Array]) -> list[pa.Array]:
        """Pieces of a column that is being made: out of memory, if the table is."""
        return self._scratch.arrays(pieces) if self._scratch else list(pieces)

    def require(self, *names: str) -> None:
        if self.batches and (missing := [name for name in names if name not in self.names]):
            raise missing_column(self.batches[0], *missing)


def missing_column(batch: Batch, *names: str) -> BadInput:
    remedy = _VECTOR_REMEDY if "vector" in names else ""
    found = ", ".join(batch.table.column_names[:20]) or "none"
    return BadInput(
        f"{batch.place.file} has no {' or '.join(map(repr, names))} column; its columns are: {found}. "
        f"{remedy}To use one of those, give {mapping_flags(*names)}."
    )


def mapping_flags(*names: str) -> str:
    return " ".join(f"--column {name}=NAME" for name in names)


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A column in one piece, copied only if it is in several."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def read_ahead(batches: Iterable[pa.RecordBatch], count: int) -> Generator[pa.RecordBatch, None, None]:
    """Decoding Parquet takes as long as using its rows, so it gets a thread that keeps `count` batches ahead."""
    rest = iter(batches)
    with ThreadPoolExecutor(1) as reader:
        coming = deque(reader.submit(next, rest, None) for _ in range(count))
        while (batch := coming.popleft().result()) is not None:
            coming.append(reader.submit(next, rest, None))
            yield batch


def take_rows(column: pa.ChunkedArray, rows: NDArray[np.int64]) -> pa.Array:
    """`column.take`, which would first copy the whole column into one piece."""
    order = np.argsort(rows)
    ordered, starts = rows[order], np.cumsum([0, *map(len, column.chunks)])
    groups = np.split(ordered, ordered.searchsorted(starts[1:-1]))
    pieces = [chunk.take(group - start) for chunk, group, start in zip(column.chunks, groups, starts, strict=False)]
    return pa.concat_arrays(pieces).take(np.argsort(order))


def flags(mask: pa.Array | pa.ChunkedArray) -> NDArray[np.bool_]:
    """An Arrow mask for NumPy, with null as false."""
    return np.asarray((mask.fill_null(False) if mask.null_count else mask).to_numpy(zero_copy_only=False), np.bool_)


def first(mask: pa.Array | pa.ChunkedArray | NDArray[np.bool_]) -> int | None:
    """The first row where a mask is true."""
    values = mask if isinstance(mask, np.ndarray) else flags(mask)
    return int(values.argmax()) if values.any() else None


def check_dimension(dimension: int, where: str) -> None:
    if not 1 <= dimension <= MAX_DIMENSION:
        raise BadInput(f"{where}: the dimension is {dimension:,}, and must be from 1 to {MAX_DIMENSION:,}.")


def matrix_batches(matrix: Any, file: str, start: int = 0) -> Iterator[Batch]:
    """The rows of anything with a shape that can be sliced, such as an array or an HDF5 dataset, as `vector`."""
    if len(matrix.shape) != 2:
        raise BadInput(f"{file} has shape {tuple(matrix.shape)}, but vectors need two axes: one vector a row.")
    if matrix.dtype.kind not in "fiu" or matrix.dtype.itemsize > 8:
        raise BadInput(f"{file} holds {matrix.dtype}, but vectors need floats or integers, of up to 64 bits.")
    rows, dimension = matrix.shape
    check_dimension(dimension, file)
    step = max(1, BATCH_BYTES // (4 * dimension))
    for row in range(0, rows, step):
        block = matrix[row : row + step]
        values = np.ascontiguousarray(block, dtype=block.dtype.newbyteorder("=")).reshape(-1)
        items = pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])
        table = pa.Table.from_arrays([pa.FixedSizeListArray.from_arrays(items, dimension)], ["vector"])
        yield Batch(table, Place(file, range(start + row, start + row + len(block))))


def _table_parts(table: pa.Table) -> list[pa.RecordBatch]:
    parts: list[pa.RecordBatch] = table.to_batches(max(1, BATCH_BYTES * len(table) // max(table.nbytes, 1)))
    return parts


def memory_batches(rows: Rows, label: str) -> Iterator[Batch]:
    """Batches from a caller's array, table, or stream of Arrow batches."""
    if isinstance(rows, np.ndarray):
        yield from matrix_batches(rows, label)
        return
    start = 0
    for part in _table_parts(rows) if isinstance(rows, pa.Table) else rows:
        yield Batch(pa.table(part), Place(label, range(start, start + len(part))))
        start += len(part)
