"""Each column's one type, settled over the whole table, so that it cannot depend on where batches end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress, takewhile

import pyarrow as pa
import pyarrow.compute as pc

from recallbench.data import cells
from recallbench.data.audit import Audit
from recallbench.data.batches import Batch, Gathered, Place, first, flags
from recallbench.data.cells import SPELLING, TIMESTAMP
from recallbench.data.column_types import is_list, plain_values, relist, unified
from recallbench.data.ids import plain_ids

_Reader = Callable[[pa.Array], pa.Array | None]


def attribute_column(rows: Gathered, name: str, audit: Audit) -> pa.ChunkedArray | None:
    """A column in one of the types that filters know, or None, with a finding, if it has no such type."""
    spellings = _spellings(rows, name)
    if (pieces := _all_read(rows, (plain_values(values) for values, _ in rows.pieces(name)))) is None:
        audit.note("unsupported_column", 1, f"Column {name!r} has a type that filters cannot test, and was left out.")
        return None
    column, mixed = unified(pieces, rows.held)
    if mixed or "mixed" in spellings:
        audit.note("mixed_types", 1, f"Column {name!r} holds values of several types, and is stored as text.")
    elif pa.types.is_string(column.type) and spellings and column.null_count < len(column):
        _require_clear_decimals(rows, name)
        column = _typed(rows, name, column, spellings)
        if pa.types.is_string(column.type) and "json" not in spellings:
            _note_stray_text(rows, name, column, audit)
    return column


def text_column(rows: Gathered, name: str) -> pa.ChunkedArray:
    """A column of labels or text, with null where it is empty."""
    pieces = [plain_ids(values, place, name).cast(pa.string()) for values, place in rows.pieces(name)]
    text = pa.chunked_array(pieces, pa.string())
    return pc.if_else(pc.equal(pc.utf8_trim_whitespace(text), ""), None, text)


def number_column(rows: Gathered, name: str, kind: pa.DataType) -> pa.ChunkedArray:
    """A column that must hold int64 or float64."""
    _require_clear_decimals(rows, name)

    def read(values: pa.Array, decimal_comma: bool) -> pa.Array | None:
        if pa.types.is_string(values.type):
            text = cells.without_missing(values)
            values = cells.read_integers(text) or cells.read_reals(text, decimal_comma)
        if values is None or values.type not in (pa.int64(), pa.float64(), pa.null()):
            return None
        try:
            return values.cast(kind)
        except pa.ArrowInvalid:
            return None

    return _required(rows, name, read, kind, "a whole number" if kind == pa.int64() else "a number")


def time_column(rows: Gathered, name: str) -> pa.ChunkedArray:
    """A column that must hold times."""
    if _spellings(rows, name):
        column = attribute_column(rows, name, Audit())
        if column is not None and column.type == TIMESTAMP:
            return column

    def read(values: pa.Array, decimal_comma: bool) -> pa.Array | None:
        if pa.types.is_string(values.type):
            return cells.read_iso_times(cells.without_missing(values))
        return values.cast(TIMESTAMP) if values.type in (TIMESTAMP, pa.null()) else None

    return _required(rows, name, read, TIMESTAMP, "a time such as 2024-03-31 or 2024-03-31T12:00:00Z")


def list_pieces(rows: Gathered, name: str) -> Iterator[tuple[pa.ListArray, Place]]:
    """A column of lists of ids or versions, with items as text. A lone value is a list of one."""
    for values, place in rows.pieces(name):
        if is_list(values.type):
            lists = values
        else:
            texts = plain_ids(values, place, name).cast(pa.string()).to_pylist()
            lists = cells.python_column(name, [_id_list(text, place, row) for row, text in enumerate(texts)])[1]
        if pa.types.is_null(lists.type):
            yield lists.cast(pa.list_(pa.string())), place
            continue
        item_place = Place(place.file, _ItemNumbers(place, lists), place.unit)
        yield relist(lists, plain_ids(lists.flatten(), item_place, name).cast(pa.string())), place


class _ItemNumbers(Sequence[int]):
    """The row of each item of some lists, worked out only when an error needs it."""

    def __init__(self, place: Place, lists: pa.Array) -> None:
        self._place, self._lists = place, lists

    def __len__(self) -> int:
        return len(self._lists.flatten())

    def __getitem__(self, index: int) -> int:  # type: ignore[override]
        return self._place.numbers[int(pc.list_parent_indices(self._lists)[index].as_py())]


def _id_list(text: str | None, place: Place, row: int) -> list[object] | None:
    text = (text or "").strip()
    if text in ("set()", "NULL", "\\N"):
        return None
    if not text.startswith(("[", "{")):
        if any(separator in text for separator in ",;| "):
            raise place.error(row, f'{text[:60]!r} could be one id or several. Write a list, such as ["a", "b"].')
        return [text] if text else None
    if (items := cells.read_list(text)) is None:
        raise place.error(row, f'{text[:60]!r} is not a list, such as [1, 2] or ["a", "b"].')
    return items


def _all_read(rows: Gathered, pieces: Iterable[pa.Array | None]) -> list[pa.Array] | None:
    """A piece for each batch, or None as soon as one cannot be read."""
    done = rows.held(takewhile(lambda piece: piece is not None, pieces))
    return done if len(done) == len(rows.batches) else None


def _required(
    rows: Gathered, name: str, read_any: Callable[..., pa.Array | None], kind: pa.DataType, expected: str
) -> pa.ChunkedArray:
    def checked(original: pa.Array, place: Place, decimal_comma: bool) -> pa.Array:
        values, read = plain_values(original), partial(read_any, decimal_comma=decimal_comma)
        if values is None or (piece := read(values)) is None:
            row = 0 if values is None else _first_unreadable(values, read)
            shown = str((original if values is None else values)[row].as_py())[:60]
            raise place.error(
                row,
                f"{name} is {shown!r}, which is not {expected}.",
            )
        return piece

    pieces = zip(rows.pieces(name), _decimal_commas(rows, name), strict=True)
    return pa.chunked_array(rows.held(checked(*piece, comma) for piece, comma in pieces), kind)


def _first_unreadable(values: pa.Array, read: _Reader) -> int:
    if len(values) == 1 or (not pa.types.is_string(values.type) and read(values[:0]) is None):
        return first(values.is_valid()) or 0
    half = len(values) // 2
    if read(values[:half]) is None:
        return _first_unreadable(values[:half], read)
    return half + _first_unreadable(values[half:], read)


def _require_clear_decimals(rows: Gathered, name: str) -> None:
    """Refuse a number such as 1.200, whose mark could set thousands apart, unless others show it to be decimal."""
    if not any(commas := _decimal_commas(rows, name)):
        return
    pieces = list(compress(rows.pieces(name), commas))
    text = pa.chunked_array([values for values, _ in pieces], pa.string())
    if not cells.all_match(text, r"^(-?[\d.,]+|\D*)$"):
        return
    for mark, other in (".,", ",."):
        unclear = rf"^-?[1-9]\d{{0,2}}[{mark}]\d{{3}}$"
        decimal = pc.and_not(
            pc.match_substring_regex(text, rf"^[^.,]*[{mark}]\d+$"), pc.match_substring_regex(text, unclear)
        )
        if pc.any(decimal).as_py() and not pc.any(pc.match_substring(text, other)).as_py():
            continue
        for values, place in pieces:
            if (row := first(pc.match_substring_regex(values, unclear))) is not None:
                problem = (
                    f"{name} is {values[row].as_py()!r}, whose mark could be a decimal one or set thousands apart."
                )
                raise place.error(
                    row, f"{problem} Save the file with commas between cells, and with decimal points only."
                )


def _note_stray_text(rows: Gathered, name: str, text: pa.ChunkedArray, audit: Audit) -> None:
    """Point to the cell that kept a column of numbers or dates from being one."""
    pattern = rf"^(-?\d+([.,]\d\d?|\.\d+)?|\d{{4}}[-/]\d\d[-/]\d\d([ T].*)?)$|{cells.UNSORTED_DATE}"
    if not flags(pc.match_substring_regex(cells.leading_values(text), pattern)).any():
        return
    plain = pa.chunked_array([pc.match_substring_regex(cells.without_missing(piece), pattern) for piece in text.chunks])
    if (pc.mean(plain).as_py() or 0) >= 0.3 and (row := pc.index(plain, False).as_py()) >= 0:
        cause = f"{rows.at(row, folders=False)} has {text[row].as_py()[:40]!r}"
    elif cells.holds_unsorted_dates(text):
        cause = "no one order of day, month and four-digit year fits them all"
    else:
        return
    audit.note("mixed_types", 1, f"Column {name!r} holds numbers or dates, but is stored as text: {cause}.")


def _spellings(rows: Gathered, name: str) -> set[str]:
    return {_spelling(batch, name) for batch in rows.batches} - {""}


def _decimal_commas(rows: Gathered, name: str) -> list[bool]:
    """By batch, since shards may be saved in different ways."""
    return [_spelling(batch, name) == "european_cells" for batch in rows.batches]


def _spelling(batch: Batch, name: str) -> str:
    metadata = batch.table.field(name).metadata if name in batch.table.column_names else None
    return str((metadata or {}).get(SPELLING, b"").decode())


def _typed(rows: Gathered, name: str, text: pa.ChunkedArray, spellings: set[str]) -> pa.ChunkedArray:
    """Text as the first type that all of it can be read as."""
    is_json = spellings == {"json"}
    reals = partial(cells.read_reals, decimal_comma=True)
    readers: list[_Reader] = [] if is_json else [cells.read_integers, reals, cells.read_booleans, _read_lists]
    readers.append(cells.read_iso_times)
    # Most text is no other type, and its first values show that without a pass over all of it.
    sample = cells.leading_values(text)
    readers = [read for read in readers if read(sample) is not None]
    local_time = not is_json and cells.all_match(sample, cells.LOCAL_TIME)
    if not (readers or local_time):
        return text
    values = pa.chunked_array(rows.held(map(cells.without_missing, text.chunks)))
    if values.null_count == len(values):
        return text
    for read in readers:
        if read is reals:
            pieces = _all_read(rows, map(cells.read_reals, values.chunks, _decimal_commas(rows, name)))
        else:
            pieces = _all_read(rows, map(read, values.chunks))
        if pieces is not None:
            return unified(pieces, rows.held)[0]
    times = _local_times(rows, name, values) if local_time else None
    return text if times is None else times


def _local_times(rows: Gathered, name: str, text: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Times as spreadsheets write them, if the whole column can be read in just one way."""
    readings = list(filter(None, (_all_read(rows, map(read, text.chunks)) for read in cells.local_time_readers())))
    if not readings:
        return None
    for batch, piece, one, other in zip(rows.batches, text.chunks, readings[0], readings[-1], strict=True):
        if (row := first(pc.not_equal(one, other))) is not None:
            problem = f"{name} is {piece[row].as_py()!r}, which could be day/month or month/day."
            raise batch.place.error(row, f"{problem} Write dates as YYYY-MM-DD.")
    return pa.chunked_array(readings[0], TIMESTAMP)


def _read_lists(text: pa.Array) -> pa.Array | None:
    if not cells.all_match(text, r"(?s)^[\[{].*[\]}]$"):
        return None
    lists = [cell and cells.read_list(cell) for cell in text.to_pylist()]
    return plain_values(cells.python_column("", lists)[1]) if lists.count(None) == text.null_count else None
