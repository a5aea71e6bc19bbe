"""Which of a file's columns is which: by the standard name in any case, a well-known alias, or the user's mapping."""

import re
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recallbench.base.errors import BadInput, unknown_name
from recallbench.data.batches import Batch, whole

Table = Literal["corpus", "queries", "training", "judgments", "results", "trace"]

_VECTOR: dict[str, tuple[str, ...]] = {"vector": ("embedding", "embeddings", "emb", "vec", "values")}
_PAIR = {
    "query_id": ("qid", "queryid", "query", "topic", "question_id", "topic_id"),
    "doc_id": ("corpus_id", "docid", "docno", "document_id", "doc", "pid", "passage_id"),
}
_STANDARD: dict[Table, dict[str, tuple[str, ...]]] = {
    "corpus": {
        "id": ("_id", "_id.$oid"),
        **_VECTOR,
        **dict.fromkeys(("doc_id", "version", "available_at", "title", "text"), ()),
    },
    "queries": {
        "id": ("_id", "query_id", "qid"),
        **_VECTOR,
        "filter": ("filters", "where"),
        "exclude": ("excludes", "excluded", "exclusions", "exclude_ids", "excluded_ids"),
        **dict.fromkeys(("text", "time", "group", "weight", "split"), ()),
    },
    "training": _VECTOR,
    "trace": {"query_id": _PAIR["query_id"], "time": ("timestamp", "time_s", "seconds")},
    "judgments": {**_PAIR, "grade": ("relevance", "rel", "score", "label", "rating")},
    "results": {
        **_PAIR,
        "ids": ("doc_ids", "result_ids", "neighbors", "neighbours", "neighbors_id"),
        "versions": ("version",),
        **dict.fromkeys(("status", "score", "distance", "rank"), ()),
    },
}
# These name the document only where nothing more explicit does.
_ITEM_IDS = ("item_id", "product_id", "sku")
_NUMBERED = re.compile(r"(\D*)(\d{1,9})", re.ASCII)
_DIMENSION = re.compile(r"(?i)(dim|emb|embedding|vec|vector)[_ .-]?\d{1,9}", re.ASCII)
_BARE_DIMENSION = re.compile(r"(?i)([devx]_?)?\d{1,9}", re.ASCII)


class Naming:
    """The user's mapping, from `NAME` or `TABLE.NAME` to a column of their files, and which entries found one."""

    def __init__(self, columns: Mapping[str, str] | None = None) -> None:
        self._columns = dict(columns or {})
        self._seen: dict[str, None] = {}
        self._used: set[str] = set()

    def is_known(self, table: Table, name: str) -> bool:
        standard = _STANDARD[table]
        known = {*standard, *(alias for aliases in standard.values() for alias in aliases)}
        if "vector" in standard and _DIMENSION.fullmatch(name):
            return True
        return folded(name) in known or any(_matches(name, source) for _, _, source in self._entries(table))

    def apply(self, table: Table, batch: Batch) -> Batch:
        names = batch.table.column_names
        if len(set(names)) < len(names):
            repeated = next(name for name in names if names.count(name) > 1)
            raise BadInput(f"{batch.place.file} has two columns named {repeated!r}. Rename or remove one.")
        self._seen |= dict.fromkeys(names)
        renames: dict[str, str] = {}
        for key, target, source in self._entries(table):
            found = [source] if source in names else [name for name in names if _matches(name, source)]
            if found:
                self._used.add(key)
                if found[0] in renames or target in renames.values():
                    continue
                if len(found) > 1 and target == "vector":
                    batch = _joined(batch, found)
                renames[found[0]] = target
        for target in _STANDARD[table]:
            if target not in renames.values() and (found := _candidates(table, target, batch, renames)):
                renames[found[0]] = target
        for target, spellings in self._shared_ids(table).items():
            found = [name for name in names if name not in renames and folded(name) in spellings]
            if len(found) == 1 and not {target, "ids" if target == "doc_id" else target} & set(renames.values()):
                renames[found[0]] = target
        # A column whose name another was mapped to is kept, under a name that cannot be mistaken for it.
        displaced = {name: f"source_{name}" for name in renames.values()}
        return batch.renamed(displaced | renames)

    def require_all_used(self) -> None:
        for key, source in self._columns.items():
            if key not in self._used:
                raise BadInput(f"--column {key}={source} matches nothing. {unknown_name('column', source, self._seen)}")

    def _shared_ids(self, table: Table) -> dict[str, list[str]]:
        """Ids go by the same name in every file, so a mapping for one table serves those that refer to it."""

        def mapped(other: Table, *targets: str) -> list[str]:
            return [folded(source) for _, target, source in self._entries(other) if target in targets]

        if table in ("judgments", "results"):
            return {"doc_id": [*mapped("corpus", "id", "doc_id"), *_ITEM_IDS], "query_id": mapped("queries", "id")}
        return {"id": mapped("judgments", "query_id")} if table == "queries" else {}

    def _entries(self, table: Table) -> list[tuple[str, str, str]]:
        """(key, target, source) of each entry that applies. A bare standard name applies where it is standard.

        Of two that want one column or one name, the first wins: that for this very table, and then that for `id`.
        """
        entries = []
        for key, source in self._columns.items():
            prefix, _, name = key.partition(".")
            if prefix in _STANDARD and name:
                applies = prefix == table
            else:
                name = key
                applies = name in _STANDARD[table] or not any(name in standard for standard in _STANDARD.values())
            if applies:
                entries.append((key, name, source))
        return sorted(entries, key=lambda entry: (entry[0] == entry[1], entry[1] != "id"))


def with_dimensions_joined(batch: Batch) -> Batch:
    """If there is no vector column, make one of columns that are numbered as dimensions are: dim_0, dim_1 and so on."""
    names = batch.table.column_names
    if "vector" in names:
        return batch
    found = list(filter(_DIMENSION.fullmatch, names)) or list(filter(_BARE_DIMENSION.fullmatch, names))
    numbers = sorted(_numbers(found) or ())
    if len(numbers) < 2 or numbers[0] > 1 or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        return batch
    joined = _joined(batch, found)
    return replace(joined, table=joined.table.rename_columns({found[0]: "vector"}))


def is_vector_part(name: str) -> bool:
    return bool(name == "vector" or _DIMENSION.fullmatch(name) or _BARE_DIMENSION.fullmatch(name))


def _numbers(names: list[str]) -> list[int] | None:
    """The numbers that end the names, if nothing else tells them apart."""
    parts = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    alike = len(parts) == len(names) and len({part[1] for part in parts}) == 1
    return [int(part[2]) for part in parts] if alike else None


def folded(name: str) -> str:
    return re.sub(r"[ -]", "_", name.strip().lower())


def _matches(name: str, source: str) -> bool:
    return folded(name) == folded(source) or fnmatchcase(name, source)


def _candidates(table: Table, target: str, batch: Batch, taken: Mapping[str, str]) -> list[str]:
    free = [name for name in batch.table.column_names if name not in taken]
    found = (
        [name for name in free if name == target]
        or [name for name in free if folded(name) == target]
        or [name for name in free if folded(name) in _STANDARD[table][target]]
    )
    if len(found) > 1:
        raise BadInput(f"{batch.place.file}: any of {found} could be {target}. Choose with --column {target}=NAME.")
    return found


def _joined(batch: Batch, names: list[str]) -> Batch:
    """A column for each dimension, by number or else in the file's order, as one column under the first one's name."""
    # Tools that sort keys put dim_10 before dim_2.
    columns = [whole(batch.table[names[at]]) for at in np.argsort(_numbers(names) or range(len(names)), kind="stable")]
    if any(pa.types.is_nested(column.type) for column in columns):
        raise BadInput(f"{batch.place.file}: --column vector matches several columns of lists, {names}. Name one.")
    if any(pa.types.is_string(column.type) for column in columns):
        columns = [pc.replace_substring(column.cast(pa.string()), ",", ".") for column in columns]
    elif len({column.type for column in columns}) > 1:
        columns = [column.cast(pa.float64(), safe=False) for column in columns]
    by_row = np.arange(len(batch) * len(names)).reshape(len(names), -1).T.ravel()
    vectors = pa.FixedSizeListArray.from_arrays(pa.concat_arrays(columns).take(by_row), len(names))
    return replace(batch, table=batch.table.drop_columns(names)).with_column(names[0], vectors)
