"""The neighbours that come with a public set, kept so that our own reference can be checked against them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recallbench.base.errors import BadInput
from recallbench.data.audit import Audit
from recallbench.data.batches import flags, take_rows, whole
from recallbench.data.ids import ids_as
from recallbench.data.queries import Queries


@dataclass(frozen=True)
class Neighbours:
    """A list for each query, best first: of row numbers in the source's corpus, or of ids.

    Lists are in the order of the queries, unless `query_ids` says whose each is.
    """

    file: str
    lists: pa.ListArray
    are_rows: bool
    query_ids: pa.Array | None = None


def supplied_reference(given: Neighbours, queries: Queries, row_ids: pa.ChunkedArray, audit: Audit) -> pa.Table | None:
    own_ids = queries.table["id"]
    if given.query_ids is None and len(given.lists) != len(queries):
        raise BadInput(f"{given.file} has neighbours for {len(given.lists):,} queries, but there are {len(queries):,}.")
    query_ids = own_ids if given.query_ids is None else ids_as(given.query_ids, own_ids.type)
    items = given.lists.flatten()
    filled = flags(pc.not_equal(ids_as(items, pa.int64()).fill_null(0), -1)) & flags(items.is_valid())
    items = items.filter(filled)
    if given.are_rows:
        rows = ids_as(items, pa.int64()).fill_null(-1).to_numpy()
        if outside := int(((rows < 0) | (rows >= len(row_ids))).sum()):
            then = f"The corpus has {len(row_ids):,} rows, so they were made for another, and are not used."
            audit.count(
                "supplied_reference_unused", outside, f"Neighbours in {Path(given.file).name} beyond the corpus", then
            )
            return None
        items = take_rows(row_ids, rows)
    owners = pc.list_parent_indices(given.lists).to_numpy()[filled]
    offsets = np.searchsorted(owners, np.arange(len(given.lists) + 1)).astype(np.int32)
    table = pa.table(
        {"query_id": query_ids, "ids": pa.ListArray.from_arrays(offsets, ids_as(whole(items), row_ids.type))}
    )
    return table.filter(pc.is_in(table["query_id"], own_ids))
