"""What PostgreSQL itself shows of a search: its plans, its settings and its sizes."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from recallbench.adapters.backend import Params, Stats
from recallbench.adapters.backends.pgvector.connection import Connection
from recallbench.adapters.backends.pgvector.session import Session, extension_settings
from recallbench.adapters.backends.pgvector.table import Condition, Table, as_binary
from recallbench.base.errors import RunFailed
from recallbench.v1.arrays import Vectors, unit_length

_REACH_LIMIT = 2_000  # Above the greatest hnsw.ef_search.
_BOUNDARY = (
    "The table's and the index's pages on disk, which PostgreSQL must cache to search at full speed. The index holds "
    "its own copy of the vectors. Not the server's resident memory."
)
# With the parts that it has on each partition.
_IS_MEASURED = """
    amname = %(method)s AND (%(only)s::oid IS NULL OR pg_class.oid = %(only)s::oid
        OR pg_class.oid IN (SELECT relid FROM pg_partition_tree(%(only)s::oid)))
"""
_SIZES = f"""
    WITH tables AS (SELECT relid FROM pg_partition_tree(%(table)s::regclass) UNION SELECT %(table)s::regclass)
    SELECT 'table', sum(pg_table_size(relid))::int8 FROM tables
    UNION ALL
    SELECT CASE WHEN {_IS_MEASURED} THEN 'index' ELSE 'other_indexes' END, sum(pg_table_size(indexrelid))::int8
    FROM tables JOIN pg_index ON indrelid = relid JOIN pg_class ON pg_class.oid = indexrelid
    JOIN pg_am ON pg_am.oid = relam
    GROUP BY 1
"""
_DEFINITIONS = f"""
    SELECT pg_get_indexdef(pg_class.oid) FROM pg_class JOIN pg_am ON pg_am.oid = relam
    WHERE relname = %(index)s AND {_IS_MEASURED} AND pg_class.oid IN (
        SELECT indexrelid FROM pg_index
        WHERE indrelid = %(table)s::regclass OR indrelid IN (SELECT relid FROM pg_partition_tree(%(table)s::regclass)))
"""


def prove(
    session: Session, table: Table, method: str, params: Params, k: int, filtered: Sequence[tuple[Condition, int]]
) -> Stats:
    """Explain the prepared statements that searches run. `filtered` has one example of each, with its limit."""
    connection = session.connection
    probe = unit_length(np.random.default_rng(0).standard_normal(table.dimension, dtype=np.float32))
    unfiltered = table.condition(None)
    plan = session.plan(probe, unfiltered, k)
    evidence = {"collection": table.name.strip('"'), "statement": table.statement(unfiltered.sql, k)}
    evidence["plan"], usual = _outline(plan), _scanned_indexes(plan)
    if not table.exact:
        evidence["index"] = _definition(connection, table, method, usual) or _refuse(table, method, plan)
        evidence |= _settings_in_effect(session, table, method, params, probe)
    for number, (condition, limit) in enumerate(filtered, 1):
        plan = session.plan(probe, condition, limit)
        evidence[f"filtered_plan_{number}"] = f"WHERE {condition.sql}: {_outline(plan)}"
        # A filter that the table's constraints rule out, such as IS NULL on a key, reads nothing at all.
        reads = any("Relation Name" in node for node in plan)
        scanned = _scanned_indexes(plan)
        if other := _definition(connection, table, method, [index for index in scanned if index not in usual]):
            evidence["caution"] = (
                f"Under some filters PostgreSQL's planner uses another index, so those searches measure it: {other}."
            )
        elif reads and not table.exact and not _definition(connection, table, method, scanned):
            if params["planner"] == "index":
                _refuse(table, method, plan)
            evidence["caution"] = (
                f"PostgreSQL's planner does not use the {method} index under some filters ({_outline(plan)}), so "
                "those searches say nothing of the index or its parameters. --param planner=index forces it."
            )
    evidence["shared_buffers"] = connection.execute("SHOW shared_buffers").fetchall()[0][0]
    # A view has no size of its own.
    sizes = {part: size for part, size in connection.execute(_SIZES, _measured(table, method)) if size}
    total = sum(sizes.values()) or None
    return Stats(evidence=evidence, memory_bytes=sizes, total_memory_bytes=total, memory_boundary=_BOUNDARY)


def _outline(plan: Sequence[Mapping[str, Any]]) -> str:
    return " > ".join(
        node["Node Type"] + (f" using {node['Index Name']}" if "Index Name" in node else "")
        for node in plan
        if node.get("Parent Relationship") != "InitPlan"
    )


def _scanned_indexes(plan: Sequence[Mapping[str, Any]]) -> list[str]:
    # Only a scan in order of distance has this key.
    return [node["Index Name"] for node in plan if "Order By" in node]


def _definition(connection: Connection, table: Table, method: str, indexes: Sequence[str]) -> str | None:
    """Of the first that is of the kind being measured."""
    for index in indexes:
        for (definition,) in connection.execute(_DEFINITIONS, {"index": index, **_measured(table, method)}):
            return str(definition)
    return None


def _measured(table: Table, method: str) -> dict[str, object]:
    return {"table": table.name, "method": method, "only": table.only_index}


def _refuse(table: Table, method: str, plan: Sequence[Mapping[str, Any]]) -> NoReturn:
    which = f"named {method}" if table.only_index else method
    raise RunFailed(
        f"PostgreSQL's planner does not use the {which} index of {table.name}: {_outline(plan)}. "
        "Use --param planner=index to force an index, or pgvector:exact to measure the scan."
    )


def _settings_in_effect(session: Session, table: Table, method: str, params: Params, probe: Vectors) -> dict[str, str]:
    settings = extension_settings(session.connection, table.extension)
    for name, value in params.items():
        actual = settings.get(f"{method}.{name}")
        if value is not None and actual is not None and type(value)(actual) != value:
            raise RunFailed(f"PostgreSQL has {method}.{name} = {actual}, though it was set to {value}.")
    evidence = {"settings": ", ".join(f"{name}={value}" for name, value in settings.items() if name.startswith(method))}
    # The reach grows with ef_search or probes, which shows that the index obeys them.
    session.configure(Params({**params, "planner": "index"}))
    reached = session.search(table.everything, (as_binary(probe),), _REACH_LIMIT).ntuples
    evidence["reach"] = f"{reached} rows for a search that asks for {_REACH_LIMIT}"
    session.configure(params)
    return evidence
