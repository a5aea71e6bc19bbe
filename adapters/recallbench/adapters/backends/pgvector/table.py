"""A table of vectors, and the search statement for it. Names are quoted, and every value is a bound parameter."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
from psycopg.adapt import PyFormat, Transformer

from recallbench.base.errors import BadInput, unknown_name
from recallbench.filters import Filter, python_value
from recallbench.v1 import filter_pb2
from recallbench.v1.arrays import Metric, Vectors

SQL_TYPES = {
    pa.int64(): "int8",
    pa.float64(): "float8",
    pa.string(): "text",
    pa.bool_(): "bool",
    pa.timestamp("us", "UTC"): "timestamptz",
    pa.list_(pa.int64()): "int8[]",
    pa.list_(pa.string()): "text[]",
}
_OPERATORS: dict[Metric, str] = {"cosine": "<=>", "ip": "<#>", "l2": "<->"}
_SYMBOLS = {
    filter_pb2.OPERATOR_EQUAL: "=",
    filter_pb2.OPERATOR_NOT_EQUAL: "<>",
    filter_pb2.OPERATOR_LESS: "<",
    filter_pb2.OPERATOR_LESS_OR_EQUAL: "<=",
    filter_pb2.OPERATOR_GREATER: ">",
    filter_pb2.OPERATOR_GREATER_OR_EQUAL: ">=",
}
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def quote(*names: str) -> str:
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def as_text(value: Any) -> bytes:
    """A parameter in PostgreSQL's text format."""
    # libpq would take the text as ending there.
    if any(isinstance(each, str) and "\0" in each for each in (value if isinstance(value, list) else [value])):
        raise BadInput("PostgreSQL cannot hold text with a NUL character.")
    return bytes(Transformer().get_dumper(value, PyFormat.TEXT).dump(value) or b"")


def as_binary(vector: Vectors, component: str = ">f4") -> bytes:
    """A vector in pgvector's binary format, or with `>f2` a halfvec."""
    return (len(vector) << 16).to_bytes(4) + vector.astype(component).tobytes()


@dataclass(frozen=True)
class Column:
    """An expression whose SQL type is the one that SQL_TYPES gives for `type`, or compares as that does."""

    sql: str
    type: pa.DataType
    uuid_sql: str | None = None  # The column itself, if it is a uuid: a test of its text could use no index on it.


class Condition(NamedTuple):
    """A WHERE clause whose parameters start at $2, and their values as text."""

    sql: str
    values: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class Table:
    name: str  # Every name here is ready to put in a statement.
    extension: str  # The schema that pgvector is installed in.
    id: Column
    vector: str
    ordered: str  # What the index is on: the vector column, or a cast of it.
    ordered_type: str  # vector or halfvec
    dimension: int
    operator_metric: Metric
    exact: bool
    normalises: bool = False  # Whether the rows are unit vectors, and so the query must become one.
    version: str | None = None
    attributes: Mapping[str, Column] = field(default_factory=dict)
    everything: str = "true"  # The condition that every searchable row meets.
    only_index: int | None = None  # The OID of the partial index that the user named.

    def statement(self, condition: str, limit: int) -> str:
        operator = f"OPERATOR({self.extension}.{_OPERATORS[self.operator_metric]})"
        query = f"$1::{self.extension}.vector"
        if self.normalises or self.ordered_type != "vector":
            # As a subquery it is computed once, and not for each row of a scan.
            query = f"{self.extension}.l2_normalize({query})" if self.normalises else query
            query = f"(SELECT {query}::{self.extension}.{self.ordered_type})"
        distance = f"{self.ordered} {operator} {query}"
        if self.exact:
            # No index can serve either form. pgvector's cosine distance from a zero vector is NaN; ours is 1.
            cosine = self.operator_metric == "cosine"
            distance = f"COALESCE(NULLIF({distance}, 'NaN'), 1)" if cosine else f"({distance}) + 0"
        version = f", {self.version}::int8" if self.version else ""
        # The limit is not a parameter, because PostgreSQL would then plan every execution anew.
        return (
            f"SELECT {self.id.sql}::{SQL_TYPES[self.id.type]}, {distance}{version} "
            f"FROM {self.name} WHERE {condition} ORDER BY 2 LIMIT {limit:d}"
        )

    def condition(self, filter: Filter | None) -> Condition:
        if filter is None:
            return Condition(self.everything)
        values: list[bytes] = []
        return Condition(f"{self.everything} AND {self._translate(filter, values)}", tuple(values))

    def excluding(self, condition: Condition, ids: Sequence[Any]) -> Condition:
        test = f"{self.id.sql} <> ALL(${len(condition.values) + 2}::{SQL_TYPES[self.id.type]}[])"
        return Condition(f"{condition.sql} AND {test}", (*condition.values, as_text(list(ids))))

    def _translate(self, filter: Filter, values: list[bytes]) -> str:
        kind = filter.WhichOneof("kind") or ""
        node = getattr(filter, kind)
        if kind == "negation":
            return f"NOT ({self._translate(node, values)})"
        if kind in ("all_of", "any_of"):
            word = " AND " if kind == "all_of" else " OR "
            return f"({word.join([self._translate(part, values) for part in node.filters])})"
        if node.column not in self.attributes:
            raise unknown_name("column", node.column, self.attributes)
        column = self.attributes[node.column]
        if kind == "is_null":
            return f"{column.sql} IS NULL"
        constants = [python_value(value) for value in (node.values if kind == "one_of" else [node.value])]
        values.append(as_text(constants[0] if kind == "comparison" else constants))
        symbol = _SYMBOLS[node.operator] if kind == "comparison" else kind
        return _test(column, symbol, constants, f"${len(values) + 1}")


def _test(column: Column, symbol: str, constants: Sequence[Any], parameter: str) -> str:
    left, sql_type = column.sql, SQL_TYPES[column.type]
    if symbol == "contains":
        # `= ANY` would be unknown, not false, for a list with a null item.
        return f"{left} @> {parameter}::{sql_type}"
    if symbol in ("=", "<>", "one_of"):
        if column.uuid_sql and all(_UUID.fullmatch(constant) for constant in constants):
            left, sql_type = column.uuid_sql, "uuid"
    elif sql_type == "text":
        left += ' COLLATE "C"'
    if symbol == "one_of":
        return f"{left} = ANY({parameter}::{sql_type}[])"
    return f"{left} {symbol} {parameter}::{sql_type}"
