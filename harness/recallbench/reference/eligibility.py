"""Which documents each query may be answered with: its filter, its prediction time and its exclusions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recallbench.base.errors import BadInput
from recallbench.base.quantities import format_bytes
from recallbench.data import Dataset, Queries
from recallbench.data.cells import holds_unsorted_dates
from recallbench.filters import Filter, FilterIndex, filter_columns, ordered_columns, parse_filter
from recallbench.reference.arrays import Indices, Mask, Scores, groups, places, run_starts
from recallbench.reference.search import NO_EXCLUSIONS, Exclusions
from recallbench.v1 import filter_pb2

AVAILABLE_AT = "available_at"
# A row with no `available_at` has always existed, and a query with no time sees every row.
_ALWAYS = np.iinfo(np.int64).min
_LATEST = np.iinfo(np.int64).max
# Arrow's offsets into one array of strings have 31 bits.
_MOST_TEXT_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Rules:
    """What the queries ask of a row, apart from any dataset, so that it can travel to another machine.

    Times are kept apart from filters so that queries which differ only in their time still share their work.
    """

    conditions: list[Filter | None]  # the distinct filters
    condition_of: Indices  # by query
    times_us: Indices | None  # by query; None if time rules nothing out
    exclusions: Exclusions


def available_us(attributes: pa.Table) -> Indices:
    return _microseconds(attributes[AVAILABLE_AT], _ALWAYS)


def _microseconds(times: pa.ChunkedArray, null: int) -> Indices:
    return np.asarray(times.cast(pa.int64()).fill_null(null).to_numpy())


class Eligibility:
    """The one place that says who may be returned. Filters and times test rows; a document passes if any row does."""

    def __init__(self, dataset: Dataset, queries: Queries) -> None:
        self._dataset = dataset
        conditions, condition_of = _parse_conditions(queries.table, dataset.attribute_schema)
        times = queries.table["time"]
        timed = AVAILABLE_AT in dataset.attribute_schema.names and times.null_count < len(times)
        times_us = _microseconds(times, _LATEST) if timed else None
        self.rules = Rules(conditions, condition_of, times_us, _exclusions(dataset, queries))

    @cached_property
    def filters(self) -> list[Filter | None]:
        """Each query's filter and prediction time as one condition: what goes on the wire."""
        filters = [self.rules.conditions[index] for index in self.rules.condition_of.tolist()]
        if self.rules.times_us is None:
            return filters
        return [_as_of(*each) for each in zip(filters, self.rules.times_us.tolist(), strict=True)]

    @cached_property
    def columns(self) -> set[str]:
        """The attributes that `filters` name."""
        named = (filter_columns(condition) for condition in self.rules.conditions if condition is not None)
        return set[str]().union(*named, [] if self.rules.times_us is None else [AVAILABLE_AT])

    @cached_property
    def attributes(self) -> pa.Table:
        """Those attributes, by row."""
        table = self._dataset.attributes(sorted(self.columns))
        for name, column in zip(table.column_names, table.columns, strict=True):
            item_type = column.type.value_type if pa.types.is_list(column.type) else column.type
            if pa.types.is_string(item_type) and column.nbytes > _MOST_TEXT_BYTES:
                raise BadInput(
                    f"A filter names {name!r}, which holds {format_bytes(column.nbytes)} of text, and the limit is "
                    f"{format_bytes(_MOST_TEXT_BYTES)}. Filter on a shorter column, such as a code or a number."
                )
            conditions = (condition for condition in self.rules.conditions if condition is not None)
            if holds_unsorted_dates(column) and any(name in ordered_columns(each) for each in conditions):
                raise BadInput(
                    f"A filter tests the order of {name!r}, which holds dates as text that does not sort by time. "
                    "Import them as YYYY-MM-DD, with an empty cell where there is none."
                )
        return table.combine_chunks()

    @cached_property
    def index(self) -> FilterIndex:
        return FilterIndex(self.attributes, len(self.rules.conditions))

    @cached_property
    def populations(self) -> Indices:
        """How many documents are eligible for each query."""
        rules = self.rules
        counts = np.full(len(rules.condition_of), len(self._dataset.documents.ids), np.int64)
        if self.columns:
            for number, members in groups(rules.condition_of):
                counts[members] = self._count_documents(rules.conditions[number], members)
        query_rows, ordinals = np.divmod(rules.exclusions.keys, rules.exclusions.documents)
        otherwise_eligible = np.unique(self._passing_rows(query_rows, ordinals)[0])
        return counts - np.bincount(query_rows[otherwise_eligible], minlength=len(counts))

    def selectivities(self, populations: Indices) -> Scores:
        """Each query's population as a share of the documents, or 1 if no filter or time is in effect.

        A stored reference has the populations, which saves counting them again.
        """
        rules = self.rules
        filtered = np.array([condition is not None for condition in rules.conditions], bool)[rules.condition_of]
        if rules.times_us is not None:
            filtered |= rules.times_us != _LATEST
        return np.where(filtered, populations / len(self._dataset.documents), 1.0)

    def allows(self, query_rows: Indices, ordinals: Indices) -> Mask:
        """Whether each document is eligible for its query. The arrays broadcast; a negative ordinal is not eligible."""
        query_rows, ordinals = np.broadcast_arrays(np.asarray(query_rows, np.int64), np.asarray(ordinals, np.int64))
        if not self.columns:
            return (ordinals >= 0) & ~self.rules.exclusions.hold(query_rows, ordinals)
        allowed = np.zeros(ordinals.shape, bool)
        allowed.flat[self.eligible_rows(query_rows.ravel(), ordinals.ravel())[0]] = True
        return allowed

    def eligible_rows(self, query_rows: Indices, ordinals: Indices) -> tuple[Indices, Indices]:
        """The rows through which each pair's document is eligible, as (position of the pair, row)."""
        kept = np.flatnonzero((ordinals >= 0) & ~self.rules.exclusions.hold(query_rows, ordinals))
        pairs, rows = self._passing_rows(query_rows[kept], ordinals[kept])
        return kept[pairs], rows

    def _passing_rows(self, query_rows: Indices, ordinals: Indices) -> tuple[Indices, Indices]:
        pairs, rows = self._rows_of(ordinals)
        if self.rules.times_us is not None:
            existed = self._available_us[rows] <= self.rules.times_us[query_rows[pairs]]
            pairs, rows = pairs[existed], rows[existed]
        passes = np.ones(len(rows), bool)
        if any(condition is not None for condition in self.rules.conditions):
            for number, members in groups(self.rules.condition_of[query_rows[pairs]]):
                condition = self.rules.conditions[number]
                if condition is not None:
                    passes[members] = self.index.mask(condition, rows[members])
        return pairs[passes], rows[passes]

    def _rows_of(self, ordinals: Indices) -> tuple[Indices, Indices]:
        if not len(ordinals):
            return ordinals, ordinals
        if self._dataset.documents.max_chunks == 1:
            return np.arange(len(ordinals)), self._rows_by_ordinal[ordinals]
        starts = self._first_chunks[ordinals]
        counts = self._first_chunks[ordinals + 1] - starts
        pairs = np.repeat(np.arange(len(ordinals)), counts)
        return pairs, self._rows_by_ordinal[starts[pairs] + places(counts)]

    def _count_documents(self, condition: Filter | None, members: Indices) -> Indices | int:
        """How many documents have a row that passes, as of each member query's time."""
        documents = self._dataset.documents
        if condition is not None and documents.max_chunks == 1 and self.rules.times_us is None:
            return self.index.count(condition)
        rows = np.arange(len(self.attributes)) if condition is None else self.index.rows(condition)
        since = None if self.rules.times_us is None else self._available_us[rows]
        if documents.max_chunks > 1:
            ordinals = documents.of_row[rows]
            order = np.argsort(ordinals)
            rows = np.flatnonzero(run_starts(ordinals[order]))
            since = None if since is None else np.minimum.reduceat(since[order], rows)
        if since is None or self.rules.times_us is None:
            return len(rows)
        times = self.rules.times_us[members]
        if len(members) == 1:
            return int(np.count_nonzero(since <= times[0]))
        return np.searchsorted(np.sort(since), times, side="right")

    @cached_property
    def _available_us(self) -> Indices:
        return available_us(self.attributes)

    @cached_property
    def _rows_by_ordinal(self) -> Indices:
        return np.argsort(self._dataset.documents.of_row)

    @cached_property
    def _first_chunks(self) -> Indices:
        return np.concatenate([[0], np.cumsum(np.bincount(self._dataset.documents.of_row))])


def _parse_conditions(queries: pa.Table, schema: pa.Schema) -> tuple[list[Filter | None], Indices]:
    texts = queries["filter"].fill_null("").combine_chunks().dictionary_encode()
    condition_of = texts.indices.to_numpy().astype(np.int64)
    conditions: list[Filter | None] = []
    for text in texts.dictionary.to_pylist():
        try:
            conditions.append(parse_filter(text, schema) if text.strip() else None)
        except BadInput as error:
            first = int(np.argmax(condition_of == len(conditions)))
            raise BadInput(f"Query {queries['id'][first].as_py()!r}: {error}") from None
    return conditions, condition_of


def _exclusions(dataset: Dataset, queries: Queries) -> Exclusions:
    documents = len(dataset.documents.ids)
    lists = queries.table["exclude"].combine_chunks()
    if lists.null_count == len(lists):
        return NO_EXCLUSIONS
    ordinals = dataset.documents.ordinals(pc.list_flatten(lists))
    query_rows = pc.list_parent_indices(lists).to_numpy().astype(np.int64)
    return Exclusions(np.unique((query_rows * documents + ordinals)[ordinals >= 0]), documents)


def _as_of(condition: Filter | None, time_us: int) -> Filter | None:
    if time_us == _LATEST:
        return condition
    existed = Filter()
    existed.any_of.filters.add().is_null.column = AVAILABLE_AT
    comparison = existed.any_of.filters.add().comparison
    comparison.column = AVAILABLE_AT
    comparison.operator = filter_pb2.OPERATOR_LESS_OR_EQUAL
    comparison.value.timestamp_us = time_us
    return existed if condition is None else Filter(all_of=filter_pb2.Operands(filters=[condition, existed]))
