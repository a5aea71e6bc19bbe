"""A column of vectors, in whichever form it was saved, as a checked float32 matrix."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recallbench.data.batches import Batch, Place, check_dimension, first, flags, missing_column, whole
from recallbench.data.cells import without_missing
from recallbench.data.column_types import is_list, relist
from recallbench.v1.arrays import Vectors

_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"


@dataclass(frozen=True)
class Matrix:
    """The vectors of the rows that have one."""

    values: Vectors
    present: NDArray[np.bool_]
    zeros: int


def read_matrix(batch: Batch, dimension: int | None) -> Matrix:
    """The batch's `vector` column. `dimension` is that of the vectors read so far."""
    if "vector" not in batch.table.column_names:
        raise missing_column(batch, "vector")
    lists = _lists(whole(batch.table["vector"]), batch.place)
    lengths = pc.list_value_length(lists)
    lengths = (lengths.fill_null(0) if lists.null_count else lengths).to_numpy()
    present = lengths > 0
    if not present.any():
        return Matrix(np.empty((0, dimension or 0), np.float32), present, 0)
    rows = np.flatnonzero(present)
    if dimension is None:
        dimension = int(lengths[rows[0]])
        check_dimension(dimension, batch.place.at(rows[0]))
    if (row := first(present & (lengths != dimension))) is not None:
        raise batch.place.error(
            row, f"the vector has {lengths[row]:,} dimensions, but the corpus's first vector has {dimension:,}."
        )
    items = lists.flatten()
    if pa.types.is_string(items.type):
        items = _numbers(items, batch.place, rows, dimension)
    if not (pa.types.is_floating(items.type) or pa.types.is_integer(items.type) or pa.types.is_decimal(items.type)):
        raise batch.place.error(rows[0], f"the vector holds {items.type} values, not numbers.")
    with np.errstate(over="ignore", invalid="ignore"):
        values = items.to_numpy(zero_copy_only=False).astype(np.float32, copy=False).reshape(-1, dimension)
        squares = np.vecdot(values, values)
    if (row := first(~np.isfinite(squares))) is not None:
        finite = np.isfinite(values[row]).all()
        problem = "is too long for float32 to hold its squared length" if finite else "holds NaN, null or infinity"
        raise batch.place.error(rows[row], f"the vector {problem}. Repair or remove the row.")
    return Matrix(values, present, int((~values[squares == 0].any(axis=1)).sum()))


def _lists(column: pa.Array, place: Place) -> pa.Array:
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if is_list(column.type):
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), pa.list_(pa.float32()))
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        raise place.error(0, f"vector has the type {column.type}, but must be a list of numbers, or text like [1,2].")
    text = without_missing(pc.utf8_trim(column.cast(pa.string()), "[]{}() \t\r\n"))
    if flags(pc.match_substring(text, ",")).any():
        lists = pc.split_pattern(text, ",")
        return relist(lists, pc.ascii_trim_whitespace(lists.flatten()))
    return pc.ascii_split_whitespace(text)


def _numbers(items: pa.Array, place: Place, rows: NDArray[np.intp], dimension: int) -> pa.Array:
    try:
        return items.cast(pa.float64())
    except pa.ArrowInvalid:
        item = first(pc.invert(pc.match_substring_regex(items, _NUMBER))) or 0
        problem = f"the vector holds {str(items[item])[:40]!r}, which is not a number."
        raise place.error(rows[item // dimension], problem) from None
