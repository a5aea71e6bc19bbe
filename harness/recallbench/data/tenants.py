"""Attributes and filters for measuring filtered search on data that brings none of its own."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recallbench.base.errors import BadInput, unknown_name
from recallbench.data.batches import take_rows
from recallbench.data.corpus import Corpus
from recallbench.data.queries import Queries
from recallbench.data.scratch import Scratch, steps
from recallbench.data.seeded import TENANT_COLUMN, UNIFORM_COLUMN, generator
from recallbench.data.settings import Settings


def seeded_attributes(corpus: Corpus, settings: Settings) -> pa.Table:
    """The corpus's table with the made-up columns asked for. A document's chunks share their values."""
    table, scratch = corpus.table, corpus.scratch
    added: dict[str, NDArray[Any]] = {}
    if settings.seeded_attributes:
        added[UNIFORM_COLUMN] = generator(settings.seed, "uniform").random(
            out=scratch.zeros(len(corpus.documents), np.float64)
        )
    if settings.tenants:
        added[TENANT_COLUMN] = tenants = scratch.numbers(len(corpus.documents))
        generator(settings.seed, "tenants").shuffle(tenants)
        tenants %= settings.tenants
    for name, values in added.items():
        if name in table.column_names:
            raise BadInput(f"The corpus already has a column {name!r}. Rename it, or do without seeded attributes.")
        pieces = (pa.array(values[corpus.documents.of_row[rows]]) for rows in steps(len(table)))
        table = table.append_column(name, pa.chunked_array(scratch.arrays(pieces)))
    return table


def with_tenant_filters(queries: Queries, attributes: pa.Table, settings: Settings, scratch: Scratch) -> Queries:
    """Confine each query to a tenant: its own, if queries have that column, or else a random row's."""
    name = TENANT_COLUMN if settings.tenants else settings.tenant_column
    if name is None:
        return queries
    from recallbench.filters import quote_column, sql_literal

    if name not in attributes.column_names:
        raise unknown_name("--tenant-column", name, attributes.column_names)
    if name not in queries.slice_columns:
        column = attributes[name]
        known = pa.chunked_array(scratch.arrays(piece.drop_null() for piece in column.chunks), column.type)
        if not len(known) or pa.types.is_list(known.type) or name in queries.table.column_names:
            raise BadInput(f"Column {name!r} cannot name tenants: it needs one value a row, and a name of its own.")
        drawn = take_rows(known, generator(settings.seed, "query tenants").integers(len(known), size=len(queries)))
        queries = queries.with_column(name, drawn)
    tenants = queries.table[name]
    if tenants.null_count:
        raise BadInput(f"{tenants.null_count:,} queries have no value for --tenant-column {name}.")
    if pa.types.is_string(attributes[name].type):
        tenants = tenants.cast(pa.string())
    return queries.where(pa.array([f"{quote_column(name)} = {sql_literal(value)}" for value in tenants.to_pylist()]))
