"""What a filter means: parsed from SQL text and evaluated on a table, once for adapters and reference alike."""

from recallbench.filters.evaluation import evaluate
from recallbench.filters.index import FilterIndex
from recallbench.filters.parsing import parse_filter
from recallbench.filters.tree import check_filter, filter_columns, ordered_columns
from recallbench.filters.values import python_value, quote_column, sql_literal, wire_value
from recallbench.v1.filter_pb2 import Filter

__all__ = [
    "Filter",
    "FilterIndex",
    "check_filter",
    "evaluate",
    "filter_columns",
    "ordered_columns",
    "parse_filter",
    "python_value",
    "quote_column",
    "sql_literal",
    "wire_value",
]
