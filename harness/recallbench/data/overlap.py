"""The audit's checks that compare one part of a dataset with another."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recallbench.base.errors import BadInput
from recallbench.data.audit import Audit
from recallbench.data.batches import flags
from recallbench.data.fingerprints import fingerprints
from recallbench.data.queries import Queries
from recallbench.data.vector_file import VectorFile


def check_filters(queries: Queries, schema: pa.Schema, at: Callable[[int], str]) -> None:
    filters = queries.table["filter"]
    if filters.null_count == len(filters):
        return
    from recallbench.filters import parse_filter

    for text in pc.unique(filters).drop_null().to_pylist():
        try:
            parse_filter(text, schema)
        except BadInput as error:
            raise BadInput(f"{at(pc.index(filters, text).as_py())}: {error}") from error


def audit_queries(queries: Queries, schema: pa.Schema, audit: Audit) -> None:
    table, ids = queries.table, queries.table["id"]
    if not queries.has_vector.any():
        raise BadInput("No query has a vector, so nothing could be measured.")
    lacking = ids.filter(~queries.has_vector)
    audit.examples("queries_without_vector", lacking, "Queries without a vector", "They score 0 on task measures.")
    zeros = ids.filter(queries.has_vector & ~queries.vectors.any(axis=1))
    audit.examples("zero_queries", zeros, "Queries with a zero vector", "Under cosine and ip, all documents tie.")
    if table["time"].null_count < len(table) and "available_at" not in schema.names:
        audit.note(
            "unused_time", 1, "Queries have a time, but the corpus has no available_at, so it rules out nothing."
        )
    _audit_splits(queries, audit)


def _audit_splits(queries: Queries, audit: Audit) -> None:
    table = queries.table
    validation, test = (flags(pc.equal(table["split"], name)) for name in ("validation", "test"))
    audit.count(
        "unsplit_queries", (~validation & ~test).sum(), "Queries in neither split", "Only --split all asks them."
    )
    for name, mask in (("validation", validation), ("test", test)):
        audit.note(f"no_{name}_queries", int(not mask.any()), f"There are no {name} queries.")
    prints, has_vector = fingerprints(queries.vectors), queries.has_vector
    repeats = has_vector.sum() - len(np.unique(prints[has_vector]))
    audit.count("repeated_queries", repeats, "Queries with the same vector as another", "A cache may answer them.")
    leaked = table["id"].filter(test & has_vector & np.isin(prints, prints[validation & has_vector]))
    then = "Tuning on validation has seen them."
    audit.examples("validation_in_test", leaked, "Test queries with the same vector as a validation query", then)
    groups = pc.unique(table["group"].filter(test).drop_null())
    shared = groups.filter(pc.is_in(groups, table["group"].filter(validation)))
    audit.examples("groups_across_splits", shared, "Groups with queries in both splits", then)


def audit_corpus(corpus: VectorFile, queries: Queries, exclude_self: bool, audit: Audit) -> None:
    repeated, largest = corpus.repeats()
    then = f"The largest set of equal vectors has {largest:,}. They tie, so read ann_recall_ties beside ann_recall."
    audit.count("repeated_vectors", repeated, "Corpus rows with the same vector as another", then)
    if not exclude_self:
        audit_self_matches(corpus, queries, audit)


def audit_self_matches(corpus: VectorFile, queries: Queries, audit: Audit) -> None:
    found = corpus.matches(queries.vectors)[1] & queries.has_vector
    then = "Finding a query's own copy is easy, and flatters recall, unless the query excludes it."
    audit.examples("queries_in_corpus", queries.table["id"].filter(found), "Queries that are in the corpus", then)
