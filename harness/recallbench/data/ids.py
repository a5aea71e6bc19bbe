"""Ids, which are never retyped: text becomes integers only where printing the integers gives the same text."""

import re
from collections.abc import Iterable
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recallbench.base.errors import BadInput
from recallbench.data.batches import Gathered, Place, first, flags, whole
from recallbench.data.scratch import text_buffers

# One Arrow array holds the ids, and it finds its texts by 32-bit offsets.
MAX_ID_BYTES = 2 * 10**9

_INTEGER = r"^(0|-?[1-9][0-9]{0,18})$"
_ROUNDED = r"^[1-9][.,][0-9]+E\+[12][0-9]$"
_ID_NAME = re.compile(r"(?i:(^|[_ .-])(id|key|sku|pid|docid|docno))$|[a-z](Id|ID)$")
_INT64 = np.iinfo(np.int64)
_EXACT_FLOAT_BITS = {16: 11, 32: 24, 64: 53}


def id_like(names: Iterable[str]) -> list[str]:
    """The columns that are named as ids are."""
    return list(filter(_ID_NAME.search, names))


def ids_as(ids: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array:
    """Ids as int64 or as text, with null for one that cannot be of that type, such as `007` as an integer."""
    ids = whole(ids)
    if pa.types.is_string(kind) or pa.types.is_signed_integer(ids.type):
        return ids.cast(kind)
    text = ids.cast(pa.string())
    digits = pc.if_else(pc.match_substring_regex(text, _INTEGER), text, None)
    if (pc.max(pc.binary_length(digits)).as_py() or 0) < len(str(_INT64.max)):
        return digits.cast(kind)
    wide = digits.cast(pa.decimal128(19))
    limits = pa.array([_INT64.min, _INT64.max]).cast(wide.type)
    return pc.if_else(pc.and_(pc.greater_equal(wide, limits[0]), pc.less_equal(wide, limits[1])), wide, None).cast(kind)


def positions_among(ordered: pa.Array, ids: pa.Array | pa.ChunkedArray) -> NDArray[np.int64]:
    """Where each id is among sorted ones, or -1."""
    ids = ids_as(ids, ordered.type)
    slots = np.minimum(np.array(pc.search_sorted(ordered, ids).fill_null(0), np.int64), len(ordered) - 1)
    return np.where(flags(pc.equal(ordered.take(slots), ids)), slots, -1)


def plain_ids(values: pa.Array, place: Place, name: str) -> pa.Array:
    """A piece of a column of ids as int64 or text."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return plain_ids(values.dictionary_decode(), place, name)
    if pa.types.is_signed_integer(kind) or pa.types.is_null(kind):
        return values.cast(pa.int64())
    if pa.types.is_floating(kind):
        # pandas stores integers with gaps as floats. Past the mantissa, digits have already been lost.
        numbers = values.cast(pa.float64())
        exact = pc.less(pc.abs(numbers), float(2 ** _EXACT_FLOAT_BITS[kind.bit_width]))
        if (row := first(pc.invert(pc.and_(exact, pc.equal(pc.floor(numbers), numbers))))) is not None:
            raise place.error(row, f"{name} is the floating-point number {values[row]}. Save ids as integers or text.")
        return numbers.cast(pa.int64())
    if kind == pa.uuid():
        return pa.array([value and str(value) for value in values.to_pylist()], pa.string())
    if not (pa.types.is_nested(kind) or pa.types.is_boolean(kind)):
        try:
            return values.cast(pa.string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass
    raise place.error(0, f"{name} has the type {kind}, but ids are integers or text.")


def id_column(rows: Gathered, name: str) -> pa.ChunkedArray:
    """A column of ids, none missing: int64 if every one is exactly an integer, and otherwise text."""
    pieces = rows.held(_present_ids(values, place, name) for values, place in rows.pieces(name))
    integers = rows.held(takewhile(lambda ids: not ids.null_count, (ids_as(ids, pa.int64()) for ids in pieces)))
    return pa.chunked_array(integers, pa.int64()) if len(integers) == len(pieces) else text_ids(rows, name, pieces)


def text_ids(rows: Gathered, name: str, pieces: Iterable[pa.Array]) -> pa.ChunkedArray:
    text = pa.chunked_array(rows.held(ids.cast(pa.string()) for ids in pieces), pa.string())
    if (size := sum(pc.sum(pc.binary_length(ids)).as_py() for ids in text.chunks)) > MAX_ID_BYTES:
        raise BadInput(
            f"{rows.batches[0].place.file}: the values of {name} take {size:,} bytes, and the limit for text ids is "
            f"{MAX_ID_BYTES:,}. Use integers or shorter ids."
        )
    return text


def _present_ids(values: pa.Array, place: Place, name: str) -> pa.Array:
    ids = plain_ids(values, place, name)
    missing = pc.equal(ids, "").fill_null(True) if pa.types.is_string(ids.type) else ids.is_null()
    if (row := first(missing)) is not None:
        raise place.error(row, f"{name} is empty. Every row needs one.")
    # Few ids hold a plus, and looking for one is far quicker than the pattern.
    has_plus = pa.types.is_string(ids.type) and ord("+") in text_buffers(ids)[1]
    if has_plus and (row := first(pc.match_substring_regex(ids, _ROUNDED))) is not None:
        problem = f"{name} {ids[row].as_py()!r} is a long id that a spreadsheet has rounded."
        raise place.error(row, f"{problem} Export the data again, with that column as text.")
    return ids


def first_repeat(table: pa.Table) -> tuple[int, int] | None:
    """The first row that equals an earlier one in every column, after that earlier row."""
    keys = [f"key{number}" for number in range(table.num_columns)]
    numbered = table.rename_columns(keys).append_column("row", pa.array(np.arange(len(table))))
    order = pc.sort_indices(numbered, [(key, "ascending") for key in keys])
    ordered = numbered.take(order)
    same = np.ones(max(len(table) - 1, 0), np.bool_)
    for key in keys:
        same &= pc.equal(ordered[key][1:], ordered[key][:-1]).to_numpy()
    if not same.any():
        return None
    rows = ordered["row"].to_numpy()
    pair = rows[1:][same].argmin()
    return int(rows[:-1][same][pair]), int(rows[1:][same][pair])
