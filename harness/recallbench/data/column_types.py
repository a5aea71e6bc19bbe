"""The types that filters know, and how any Arrow values become one of them."""

from collections.abc import Callable, Iterable
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc

from recallbench.data import cells
from recallbench.data.batches import Place
from recallbench.data.cells import TIMESTAMP
from recallbench.data.ids import plain_ids

_Hold = Callable[[Iterable[pa.Array]], list[pa.Array]]


def plain_values(values: pa.Array) -> pa.Array | None:
    """A piece in the nearest type that filters know."""
    kind = values.type
    if values.null_count == len(values) and not _is_scalar(kind) and not is_list(kind):
        return pa.nulls(len(values))
    if pa.types.is_dictionary(kind):
        return plain_values(values.dictionary_decode())
    if is_list(kind):
        items = plain_values(values.flatten())
        fits = items is not None and items.type in (pa.int64(), pa.string(), pa.null())
        return relist(values, items) if fits else None
    if kind == pa.uuid():
        return plain_ids(values, Place("", ()), "")
    return _plain_scalars(values) if _is_scalar(kind) else None


def _is_scalar(kind: pa.DataType) -> bool:
    tests = ("integer", "floating", "decimal", "boolean", "timestamp", "date", "string", "large_string", "string_view")
    return any(getattr(pa.types, f"is_{test}")(kind) for test in tests)


def _plain_scalars(values: pa.Array) -> pa.Array:
    kind = values.type
    if pa.types.is_integer(kind):
        return values.cast(pa.int64() if (pc.max(values).as_py() or 0) < 2**63 else pa.string())
    if pa.types.is_decimal(kind):
        # Through text, 0.1 becomes the same double as the 0.1 in a filter.
        text = values.cast(pa.string())
        return cells.read_integers(text) or (text.cast(pa.float64()) if kind.scale else text)
    if pa.types.is_floating(kind):
        reals = (values.cast(pa.string()) if kind == pa.float32() else values).cast(pa.float64())
        return pc.if_else(pc.is_nan(reals), None, reals)
    if pa.types.is_temporal(kind):
        return _timestamps(values)
    return values if pa.types.is_boolean(kind) else values.cast(pa.string())


def _timestamps(values: pa.Array) -> pa.Array:
    """Databases write `infinity` as the largest count that fits. It becomes the last time that a filter can name."""
    if getattr(values.type, "unit", None) != "ns":
        integer = pa.int32() if values.type == pa.date32() else pa.int64()
        low, high = pa.array([datetime.min, datetime.max], TIMESTAMP).cast(values.type, safe=False).view(integer)
        counts = pc.max_element_wise(values.view(integer), low, skip_nulls=False)
        values = pc.min_element_wise(counts, high, skip_nulls=False).view(values.type)
    return values.cast(TIMESTAMP, safe=False)


def unified(pieces: list[pa.Array], hold: _Hold) -> tuple[pa.ChunkedArray, bool]:
    """Pieces as one column, and whether it took turning values into text."""
    if any(pa.types.is_list(piece.type) for piece in pieces):
        pieces = hold(piece if pa.types.is_list(piece.type) else _singletons(piece) for piece in pieces)
        items, mixed = unified([piece.flatten() for piece in pieces], hold)
        kind = pa.int64() if items.type == pa.int64() else pa.string()
        return pa.chunked_array(hold(relist(piece, piece.flatten().cast(kind)) for piece in pieces)), mixed
    kinds = {piece.type for piece in pieces if piece.null_count < len(piece)}
    kinds = kinds or {piece.type for piece in pieces} - {pa.null()} or {pa.string()}
    if kinds == {pa.int64(), pa.float64()}:
        kinds = {pa.float64()}
    mixed = len(kinds) > 1
    kind = pa.string() if mixed else kinds.pop()
    casts = hold(
        piece.cast(kind, safe=False) if piece.null_count < len(piece) else pa.nulls(len(piece), kind)
        for piece in pieces
    )
    return pa.chunked_array(casts, kind), mixed


def _singletons(values: pa.Array) -> pa.ListArray:
    ends = pc.cumulative_sum(values.is_valid().cast(pa.int32()))
    offsets = pa.concat_arrays([pa.array([0], pa.int32()), ends])
    return pa.ListArray.from_arrays(offsets, values.drop_null(), mask=values.is_null())


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def relist(lists: pa.Array, items: pa.Array) -> pa.ListArray:
    """Lists of the same lengths as `lists`, holding `items`."""
    lengths = pc.list_value_length(lists).fill_null(0).cast(pa.int32())
    offsets = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(lengths)])
    return pa.ListArray.from_arrays(offsets, items, mask=lists.is_null())
