"""Values from text files, where a cell's type is not written down."""

import ast
import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache, partial
from itertools import takewhile
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from recallbench.data.ids import ids_as

# How a column of text was written: as cells of CSV, with or without a decimal comma; as JSON strings, which may be
# times; or as JSON values of several types. Text without this mark is text.
Spelling = Literal["cells", "european_cells", "json", "mixed"]
SPELLING = b"recallbench.spelling"
TIMESTAMP = pa.timestamp("us", "UTC")
LOCAL_TIME = (
    r"^(?P<day>\d{1,4}[-/. ]\w{1,9}[-/. ]\d{1,4}|[A-Za-z]{3,9} \d\d?, \d{4})"
    r"(?P<clock>(?: \d\d?:[\d:]+(?: [APap][Mm])?)?)$"
)
# The day or the month comes first, so as text these do not sort by time. Unlike `LOCAL_TIME`, it fits few codes.
UNSORTED_DATE = (
    r"^(\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{4}|\d\d?/\d\d?/\d\d|\d\d?-[A-Za-z]{3}-\d\d"
    r"|[A-Za-z]{3,9} \d\d?, \d{4})([ T].*)?$"
)

_Parser = Callable[[str], int | None]
_MISSING = ["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n"]
_TRUE, _FALSE = ["true", "t", "yes"], ["false", "f", "no"]
# A leading zero marks a code, and past 15 digits a whole number would be rounded.
_REAL = r"(?i)^[-+]?((0|[1-9]\d{0,14})|((0|[1-9]\d*)\.\d*|\.\d+)(e[-+]?\d+)?|\d(e[-+]?\d+)|inf|infinity)$"
_ISO_REWRITES = [
    (r"^(\d{4})[/.](\d\d)[/.](\d\d)", r"\1-\2-\3"),
    (r"^(\d{4}-\d\d-\d\d)$", r"\1T00:00"),
    (r"(\.\d{6})\d+", r"\1"),
    (r" ?(UTC|GMT)$", "Z"),
    (r" ([-+]\d\d(:?\d\d)?)$", r"\1"),
    (r"([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)$", r"\1Z"),
]
_DAYS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%d-%b-%Y"),
    *("%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
]
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++\.?+|None"""
# NumPy prints an array with no commas, and each of its scalars inside its type's name.
_PRINTED_ITEM = re.compile(rf"(?:np\.\w++\()?+({_ITEM})\)?+")
_PRINTED_LIST = re.compile(rf"[\[{{]\s*+(?:{_PRINTED_ITEM.pattern}(?:[\s,]++|(?=[\]}}])))*+[\]}}]")
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]


def text_field(name: str, spelling: Spelling) -> pa.Field:
    return pa.field(name, pa.string(), metadata={SPELLING: spelling})


def python_column(name: str, values: Sequence[Any]) -> tuple[pa.Field, pa.Array]:
    """JSON values as a column. Several types become text, marked as mixed; beside lists, a value is a list of one."""
    kinds = set(map(type, values)) - {type(None)}
    if list in kinds:
        lists = [value if value is None or isinstance(value, list) else [value] for value in values]
        _, items = python_column(name, [item for value in lists for item in value or ()])
        offsets = pc.cumulative_sum(pa.array([0, *(len(value or ()) for value in lists)], pa.int32()))
        column = pa.ListArray.from_arrays(offsets, items, mask=pa.array([value is None for value in lists]))
        return pa.field(name, column.type), column
    if kinds == {str}:
        return text_field(name, "json"), pa.array(values, pa.string())
    if kinds <= {int, float} or kinds == {bool}:
        try:
            column = pa.array(values)
            return pa.field(name, column.type), column
        except (OverflowError, pa.ArrowInvalid):
            pass
    texts = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
    return text_field(name, "mixed"), pa.array(texts, pa.string())


def without_missing(text: pa.Array) -> pa.Array:
    """Trimmed cells, with null for the usual spellings of "no value"."""
    trimmed = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.utf8_lower(trimmed), pa.array(_MISSING)), None, trimmed)


def all_match(text: pa.Array, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(text, pattern)).as_py() is not False


def leading_values(text: pa.ChunkedArray) -> pa.Array:
    """A sample that is quick to test: some rows from the first that is not null."""
    start = max(pc.index(text.is_valid(), True).as_py(), 0) if text.null_count else 0
    return without_missing(text[start : start + 100].combine_chunks())


def holds_unsorted_dates(column: pa.ChunkedArray) -> bool:
    if not pa.types.is_string(column.type):
        return False
    return (pc.mean(pc.match_substring_regex(leading_values(column), UNSORTED_DATE)).as_py() or 0) >= 0.5


def read_integers(text: pa.Array) -> pa.Array | None:
    integers = ids_as(text, pa.int64())
    return integers if integers.null_count == text.null_count else None


def read_reals(text: pa.Array, decimal_comma: bool = False) -> pa.Array | None:
    if decimal_comma:
        text = pc.replace_substring(text, ",", ".")
    return text.cast(pa.float64()) if all_match(text, _REAL) else None


def read_booleans(text: pa.Array) -> pa.Array | None:
    lower = pc.utf8_lower(text)
    if not all_match(lower, f"^({'|'.join(_TRUE + _FALSE)})$"):
        return None
    return pc.if_else(lower.is_valid(), pc.is_in(lower, pa.array(_TRUE)), None)


def read_iso_times(text: pa.Array) -> pa.Array | None:
    """Times that start with the year. Without a zone they are in UTC."""
    if not all_match(text, r"^\d{4}[-/.]\d\d[-/.]\d\d"):
        return None
    for pattern, replacement in _ISO_REWRITES:
        text = pc.replace_substring_regex(text, pattern, replacement)
    try:
        return text.cast(TIMESTAMP)
    except pa.ArrowInvalid:
        return None


def local_time_readers() -> Iterator[Callable[[pa.Array], pa.Array | None]]:
    """A reader for each way in which spreadsheets write times.

    Days and clocks are parsed apart and remembered, since a column has few of each however many times it holds.
    """
    read_clock = cache(partial(_microseconds, _CLOCKS, datetime(1900, 1, 1)))
    for day in _DAYS:
        yield partial(_read_local_times, cache(partial(_microseconds, [day], datetime(1970, 1, 1))), read_clock)


def _read_local_times(read_day: _Parser, read_clock: _Parser, text: pa.Array) -> pa.Array | None:
    parts, counts = pc.extract_regex(text, LOCAL_TIME), []
    if parts.null_count > text.null_count:
        return None
    for part, read in zip(parts.flatten(), (read_day, read_clock), strict=True):
        numbered = part.dictionary_encode()
        values = list(takewhile(lambda value: value is not None, map(read, numbered.dictionary.to_pylist())))
        if len(values) < len(numbered.dictionary):
            return None
        counts.append(pa.array(values, pa.int64()).take(numbered.indices))
    return pc.add(*counts).cast(TIMESTAMP)


def _microseconds(spellings: Sequence[str], origin: datetime, text: str) -> int | None:
    for spelling in spellings:
        with suppress(ValueError):
            return (datetime.strptime(text, spelling) - origin) // timedelta(microseconds=1)
    return None


def read_list(text: str) -> list[Any] | None:
    """A list as JSON, Python, NumPy or PostgreSQL write one into a cell."""
    if text.startswith("{") and text.endswith("}") and not text.startswith(("{'", "{np.")) and '":' not in text:
        cells = next(csv.reader([text[1:-1].replace("\n", " ")], escapechar="\\", skipinitialspace=True), [])
        return [int(cell) if re.fullmatch("0|-?[1-9][0-9]{0,17}", cell) else cell for cell in cells]
    for parse in (from_json, _python_list):
        try:
            items = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(items, list) and all(item is None or isinstance(item, int | float | str) for item in items):
            return items
    return None


def _python_list(text: str) -> Any:
    return ast.literal_eval(f"[{','.join(_PRINTED_ITEM.findall(text))}]") if _PRINTED_LIST.fullmatch(text) else None
