"""A table that is already there: what the catalogue says of it, and its rows."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recallbench.adapters.backend import Collection, Params
from recallbench.adapters.backends.pgvector.connection import Connection
from recallbench.adapters.backends.pgvector.table import SQL_TYPES, Column, Table, quote
from recallbench.base.errors import BadInput, unknown_name
from recallbench.v1.arrays import Metric

_BATCH_BYTES = 16 * 2**20
_VECTOR_TYPES = ("vector", "halfvec")
_METRICS: dict[str, Metric] = {"cosine": "cosine", "ip": "ip", "l2": "l2"}

# A domain is read as its base type.
_COLUMNS = """
    SELECT attname, CASE WHEN base.typtype = 'e' THEN 'enum' ELSE base.typname END, greatest(atttypmod, own.typtypmod),
           attnotnull, coalesce(collisdeterministic, true),
           EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisunique AND indisvalid AND indpred IS NULL
                   AND indnkeyatts = 1 AND indkey[0] = attnum)
    FROM pg_attribute
    JOIN pg_type own ON own.oid = atttypid
    JOIN pg_type base ON base.oid = coalesce(nullif(own.typbasetype, 0), own.oid)
    LEFT JOIN pg_collation ON pg_collation.oid = attcollation
    WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""
_INDEXES = """
    SELECT indexrelid, relname, amname, opcname, pg_get_indexdef(indexrelid, 1, false), pg_get_expr(indpred, indrelid)
    FROM pg_index
    JOIN pg_class ON pg_class.oid = indexrelid
    JOIN pg_opclass ON pg_opclass.oid = indclass[0]
    JOIN pg_am ON pg_am.oid = opcmethod
    JOIN pg_attribute ON attrelid = indrelid AND attname = %s
    WHERE indrelid = %s::regclass AND indisvalid AND amname IN ('hnsw', 'ivfflat')
      AND EXISTS (SELECT FROM pg_depend WHERE objid = indexrelid AND refobjid = indrelid AND refobjsubid = attnum)
    ORDER BY indexrelid
"""


@dataclass(frozen=True)
class _Declared:
    name: str
    type: str
    modifier: int
    required: bool
    deterministic: bool  # Whether texts are equal only if their bytes are.
    unique: bool


@dataclass(frozen=True)
class _Index:
    method: str
    type: str
    metric: Metric
    expression: str
    predicate: str | None  # That of a partial index.
    oid: int | None = None


def inspect(connection: Connection, extension: str, method: str, settings: Params) -> tuple[Table, Collection, str]:
    """The table, what it holds, and its index's method. `method` is empty if the user left that open."""
    name = _relation(connection, settings["table"])
    declared = {row[0]: _Declared(*row) for row in connection.execute(_COLUMNS, (name,))}
    keys = [each for each in declared.values() if each.unique and each.required]
    key = _pick("id", settings["id"] or ("id" if "id" in declared else None), declared, keys)
    vector = _pick("vector", settings["vector"], declared, [d for d in declared.values() if d.type in _VECTOR_TYPES])
    if vector.type not in _VECTOR_TYPES:
        raise BadInput(f"The column {vector.name!r} is of type {vector.type}. pgvector needs vector or halfvec.")
    index = _index(connection, name, vector, method, settings["metric"], settings["partial"])
    id = _column(key)
    if id is None or id.type not in (pa.int64(), pa.string()):
        id = Column(f"{quote(key.name)}::text", pa.string())
    version = _version(_pick("version", settings["version"], declared, [])) if settings["version"] else None

    # Rows without an id or a vector cannot be answers.
    present = [f"{quote(each.name)} IS NOT NULL" for each in (key, vector) if not each.required]
    everything = " AND ".join(present + ([f"({index.predicate})"] if index.predicate else [])) or "true"
    rows, max_chunks = _count(connection, name, key, everything)
    if not rows:
        among = f" among the rows of its partial index, where {index.predicate}" if settings["partial"] else ""
        raise BadInput(f"{name} has no vectors that this role can see{among}.")
    first = f"SELECT {extension}.vector_dims({quote(vector.name)}) FROM {name} WHERE {everything} LIMIT 1"
    dimension = vector.modifier if vector.modifier > 0 else connection.execute(first).fetchall()[0][0]
    attributes = {each.name: column for each in declared.values() if (column := _column(each))} | {"id": id}
    table = Table(
        name=name,
        extension=extension,
        id=id,
        vector=quote(vector.name),
        ordered=index.expression,
        ordered_type=index.type,
        dimension=dimension,
        operator_metric=index.metric,
        exact=index.method == "exact",
        version=version,
        attributes=attributes,
        everything=everything,
        only_index=index.oid if settings["partial"] else None,
    )
    collection = Collection(
        dimension=dimension,
        metric=index.metric,
        string_ids=id.type == pa.string(),
        rows=rows,
        attributes=pa.schema({name: column.type for name, column in attributes.items()}),
        max_chunks=max_chunks,
    )
    return table, collection, index.method


def read_rows(connection: Connection, table: Table, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """One statement, so one snapshot, however the table changes meanwhile."""
    others = {"id": table.id} | ({"version": Column(table.version, pa.int64())} if table.version else {})
    others |= {name: table.attributes[name] for name in columns}
    selected = ", ".join(_exported(column) for column in others.values())
    select = f"SELECT {table.vector}::{table.extension}.vector, {selected} FROM {table.name} WHERE {table.everything}"
    # One float's width of header comes before the values.
    width = table.dimension + 1
    with connection.cursor().copy(f"COPY ({select}) TO STDOUT (FORMAT BINARY)") as copy:
        copy.set_types(["bytea", *(SQL_TYPES[column.type] for column in others.values())])
        rows = copy.rows()
        while batch := list(itertools.islice(rows, _BATCH_BYTES // (4 * width))):
            encoded, *values = zip(*batch, strict=True)
            if any(len(each) != 4 * width for each in encoded):
                raise BadInput(f"The vectors of {table.name} differ in length. Attach a view that keeps one length.")
            vectors = np.frombuffer(b"".join(encoded), ">f4").reshape(-1, width)[:, 1:].astype(np.float32)
            arrays = {name: pa.array(each, others[name].type) for name, each in zip(others, values, strict=True)}
            vector = pa.FixedSizeListArray.from_arrays(vectors.ravel(), table.dimension)
            yield pa.record_batch({"id": arrays.pop("id"), "vector": vector, **arrays})


def _exported(column: Column) -> str:
    value = f"{column.sql}::{SQL_TYPES[column.type]}"
    if not pa.types.is_timestamp(column.type):
        return value
    # Infinite times become the furthest that a dataset holds.
    return f"CASE WHEN {value} IS NOT NULL THEN least(greatest({value}, '0001-01-02'), '9999-12-30') END"


def _relation(connection: Connection, name: str) -> str:
    """`name` as SQL reads it (`shop.items`), or else exactly as it is spelt (`Items`)."""
    found = connection.execute(
        "SELECT oid::regclass::text FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm') AND %s::text IN "
        "(oid::regclass::text, relnamespace::regnamespace::text || '.' || quote_ident(relname), "
        " relnamespace::regnamespace::text || '.' || relname, "
        " CASE WHEN pg_table_is_visible(oid) THEN relname::text END)",
        (name,),
    ).fetchone()
    if found:
        return str(found[0])
    candidates = connection.execute(
        "SELECT DISTINCT attrelid::regclass::text FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid "
        "JOIN pg_type ON pg_type.oid = atttypid WHERE relkind IN ('r', 'p', 'v', 'm') AND typname = ANY(%s)",
        (list(_VECTOR_TYPES),),
    )
    raise unknown_name("table", name, [row[0] for row in candidates])


def _pick(role: str, name: str | None, declared: Mapping[str, _Declared], likely: Sequence[_Declared]) -> _Declared:
    if name is None and len(likely) == 1:
        return likely[0]
    if name is None:
        raise BadInput(f"Name the table's {role} column with --build {role}=COLUMN. It has: {', '.join(declared)}.")
    if name not in declared:
        raise unknown_name(f"{role} column", name, declared)
    return declared[name]


def _version(column: _Declared) -> str:
    if column.type not in ("int2", "int4", "int8") or not column.required:
        raise BadInput(f"The version column {column.name!r} must be an integer that is NOT NULL.")
    return quote(column.name)


def _indexes(
    connection: Connection, table: str, vector: _Declared, partial: str | None
) -> tuple[list[_Index], list[str]]:
    """The vector indexes that a search could use, and why it could not use each of the others."""
    column = f"({re.escape(vector.name)}|{re.escape(quote(vector.name))})"
    found = connection.execute(_INDEXES, (vector.name, table)).fetchall()
    partials = [name for _, name, *_, predicate in found if predicate]
    if partial and partial not in partials:
        raise unknown_name("partial index", partial, partials)
    usable, obstacles = [], []
    for oid, name, method, operators, expression, predicate in found:
        if partial not in (None, name):
            continue
        kind = re.fullmatch(r"(vector|halfvec)_(cosine|ip|l2)_ops", operators)
        # An index on any other expression, such as l2_normalize(v), ranks other vectors than those that are exported.
        if not (kind and re.fullmatch(rf"\(*{column}\)*(::[^(]+(\(\d+\))?\)*)?", expression)):
            obstacles.append(
                f"The index {name} ranks {expression} by {operators}, which this adapter cannot search. To measure "
                "it, put your own query behind --target."
            )
        elif predicate and not partial and not re.fullmatch(rf"\({column} IS NOT NULL\)", predicate):
            obstacles.append(
                f"The index {name} has only rows WHERE {predicate}. Measure it with --build partial={name}."
            )
        else:
            usable.append(_Index(method, kind[1], _METRICS[kind[2]], f"({expression})", predicate, oid))
    return usable, obstacles


def _index(
    connection: Connection, table: str, vector: _Declared, method: str, metric: Metric | None, partial: str | None
) -> _Index:
    indexes, obstacles = _indexes(connection, table, vector, partial)
    fitting = [each for each in indexes if method in ("", "exact", each.method) and metric in (None, each.metric)]
    listing = ", ".join(f"{each.method} for {each.metric}" for each in indexes) or "none"
    if method == "exact" and (fitting or not partial):
        metrics = {metric} if metric else {each.metric for each in fitting}
        if len(metrics) != 1:
            raise BadInput(f"Name the metric with --build metric=cosine, ip or l2. The indexes of {table}: {listing}.")
        predicate = indexes[0].predicate if partial else None
        return _Index("exact", vector.type, metrics.pop(), quote(vector.name), predicate)
    if not fitting:
        raise BadInput(
            f"{table} has no such index on the whole of {vector.name!r} (it has: {listing}). "
            f"{''.join(f'{obstacle} ' for obstacle in obstacles)}"
            "To scan or export it without an index, use pgvector:exact with --build metric=cosine, ip or l2."
        )
    if len({(each.method, each.metric) for each in fitting}) > 1:
        raise BadInput(f"{table} has several indexes: {listing}. Choose with pgvector:METHOD and --build metric=.")
    return fitting[0]


def _count(connection: Connection, table: str, key: _Declared, everything: str) -> tuple[int, int]:
    """The rows, and the most that share an id."""
    counted = f"SELECT count(*) AS rows FROM {table} WHERE {everything}"
    if key.unique:
        return connection.execute(counted).fetchall()[0][0], 1
    grouped = f"SELECT sum(rows)::int8, max(rows) FROM ({counted} GROUP BY {quote(key.name)}) AS documents"
    rows, most = connection.execute(grouped).fetchall()[0]
    return rows, most


def _column(declared: _Declared) -> Column | None:
    """The column as an attribute, if it has a type that filters know."""
    name, kind = quote(declared.name), declared.type
    if kind in ("int2", "int4", "int8"):
        return Column(name, pa.int64())
    if kind in ("float4", "float8", "numeric"):
        # Through text, a float4 that shows as 0.1 equals 0.1. Datasets hold NaN as null.
        return Column(f"NULLIF({name}{'::text' * (kind == 'float4')}::float8, 'NaN')", pa.float64())
    if kind in ("text", "varchar", "bpchar", "citext", "uuid", "enum"):
        text = f"{name}::text" if declared.deterministic else f'({name}::text COLLATE "C")'
        return Column(text, pa.string(), uuid_sql=name if kind == "uuid" else None)
    if kind == "bool":
        return Column(name, pa.bool_())
    if kind in ("timestamptz", "timestamp", "date"):
        return Column(name, pa.timestamp("us", "UTC"))
    if kind in ("_int2", "_int4", "_int8"):
        return Column(f"{name}::int8[]", pa.list_(pa.int64()))
    if kind in ("_text", "_varchar", "_uuid"):
        return Column(f"{name}::text[]", pa.list_(pa.string()))
    return None
