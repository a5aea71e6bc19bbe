"""Judgments and answers that were saved elsewhere, read for scoring. Ids are text here; `ids_as` converts them."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recallbench.data.audit import Audit
from recallbench.data.batches import Gathered, first, flags, whole
from recallbench.data.column_types import relist
from recallbench.data.columns import list_pieces, number_column, text_column
from recallbench.data.formats.files import Paths, read_whole
from recallbench.data.ids import first_repeat, id_column, ids_as
from recallbench.data.judgments import gather_judgments

_STATUSES = ("ok", "timeout", "error")


def read_judgments(path: Paths, columns: Mapping[str, str] | None = None) -> pa.Table:
    """`query_id`, `doc_id` and `grade`, from a table or from TREC qrels."""
    return gather_judgments(read_whole("judgments", path, columns).batches, Audit())


def read_results(path: Paths, columns: Mapping[str, str] | None = None) -> pa.Table:
    """`query_id` and `ids`, with `versions` and `status` if given, from a table or from a TREC run."""
    rows = read_whole("results", path, columns)
    rows.require("query_id")
    query_ids = id_column(rows, "query_id").cast(pa.string())
    if "ids" not in rows.names and "doc_id" in rows.names:
        return _ranked(rows, query_ids)
    rows.require("ids")
    if repeat := first_repeat(pa.table({"query_id": query_ids})):
        raise rows.error(repeat[1], f"query {query_ids[repeat[1]].as_py()!r} was answered at {rows.at(repeat[0])} too.")
    ids = _lists(rows, "ids")
    results = {"query_id": query_ids, "ids": ids.fill_null([]) if ids.null_count else ids}
    if "versions" in rows.names:
        results["versions"] = _versions(rows, results["ids"])
    if "status" in rows.names:
        results["status"] = _statuses(rows)
    return pa.table(results)


def _statuses(rows: Gathered) -> pa.ChunkedArray:
    """Many logs give a status only for failures."""
    statuses = pc.utf8_lower(text_column(rows, "status")).fill_null("ok")
    if (row := first(pc.invert(pc.is_in(statuses, pa.array(_STATUSES))))) is not None:
        raise rows.error(row, f"status is {statuses[row].as_py()!r}, and must be ok, timeout or error.")
    return statuses


def _lists(rows: Gathered, name: str) -> pa.ChunkedArray:
    return pa.chunked_array([lists for lists, _ in list_pieces(rows, name)])


def _versions(rows: Gathered, ids: pa.ChunkedArray) -> pa.ListArray:
    lists = whole(_lists(rows, "versions"))
    versions = ids_as(lists.flatten(), pa.int64())
    if (item := first(versions.is_null())) is not None:
        raise rows.error(pc.list_parent_indices(lists)[item].as_py(), "versions must be whole numbers.")
    lengths = pc.list_value_length(lists)
    if (row := first(pc.and_(pc.greater(lengths, 0), pc.not_equal(lengths, pc.list_value_length(ids))))) is not None:
        raise rows.error(row, f"there are {len(ids[row])} ids but {lengths[row]} versions.")
    return relist(lists, versions)


def _ranked(rows: Gathered, query_ids: pa.ChunkedArray) -> pa.Table:
    """A row for each returned document, ordered as trec_eval does: by float32 score, then by id, both descending.

    A table that has ranks or distances is ordered by them first. A request that failed may have a row with no document.
    """
    names = [name for name in ("rank", "distance", "score") if name in rows.names] or ["score"]
    rows.require(names[0])
    statuses = _statuses(rows) if "status" in rows.names else pa.repeat("ok", len(rows))
    columns = {"query_id": query_ids, "id": text_column(rows, "doc_id"), "status": statuses}
    columns |= {name: number_column(rows, name, pa.float64()) for name in names}
    if "versions" in rows.names:
        columns["versions"] = number_column(rows, "versions", pa.int64())
    answered = flags(columns["id"].is_valid())
    if (row := first(~answered & flags(pc.equal(statuses, "ok")) & flags(columns[names[0]].is_valid()))) is not None:
        raise rows.error(row, f"doc_id is empty, but there is a {names[0]}.")
    for name in (name for name in (names[0], "versions") if name in columns):
        if (row := first(answered & flags(columns[name].is_null()))) is not None:
            raise rows.error(row, f"{name} is empty or not a number.")
    if "score" in columns:
        columns["score"] = columns["score"].cast(pa.float32(), safe=False)
    keys = [(name, "descending" if name in ("score", "id") else "ascending") for name in ("query_id", *names, "id")]
    table = pa.table(columns)
    order = pc.sort_indices(table, keys).to_numpy()
    table, answered = table.take(order), answered[order]
    same = flags(pc.equal(table["query_id"][1:], table["query_id"][:-1]))
    if (row := first(same & flags(pc.not_equal(table["status"][1:], table["status"][:-1])))) is not None:
        raise rows.error(int(order[row + 1]), f"the query has another status at {rows.at(int(order[row]))}.")
    starts = np.flatnonzero(np.concatenate([[True], ~same]))
    offsets = np.concatenate([[0], np.cumsum(answered)])[[*starts, -1]].astype(np.int32)
    results = {"query_id": table["query_id"].take(starts)}
    for name, items in (("ids", "id"), ("versions", "versions")):
        if items in columns:
            results[name] = pa.ListArray.from_arrays(offsets, whole(table[items].filter(answered)))
    return pa.table(results | ({"status": table["status"].take(starts)} if "status" in rows.names else {}))
