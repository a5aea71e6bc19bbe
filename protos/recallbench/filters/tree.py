"""The filter tree: its limits, and the checks for one that came over the wire."""

import math
from collections.abc import Iterator, Sequence

import pyarrow as pa

from recallbench.base.errors import BadInput
from recallbench.filters.columns import Column
from recallbench.filters.values import python_value
from recallbench.v1 import filter_pb2
from recallbench.v1.filter_pb2 import Filter, Value

MAX_CONDITIONS = 10_000
# Protobuf parsers stop at 100 nested messages, and a level of AND or OR takes two.
MAX_DEPTH = 32
# Leaves room in one gRPC message for the rest of the query.
MAX_BYTES = 3 * 2**20
# A tree may exceed the limits on text by this much, because the harness adds a test of prediction time to it.
_SPARE_NODES, _SPARE_BYTES = 8, 1024

_OPERATORS = set(filter_pb2.Operator.values()) - {filter_pb2.OPERATOR_UNSPECIFIED}
_EQUALITIES = {filter_pb2.OPERATOR_EQUAL, filter_pb2.OPERATOR_NOT_EQUAL}


def filter_columns(filter: Filter) -> set[str]:
    return {getattr(leaf, kind).column for kind, leaf in _leaves(filter)}


def ordered_columns(filter: Filter) -> set[str]:
    """The columns that are tested for coming before or after a value."""
    comparisons = (leaf.comparison for kind, leaf in _leaves(filter) if kind == "comparison")
    return {test.column for test in comparisons if test.operator not in _EQUALITIES}


def check_filter(filter: Filter, schema: pa.Schema) -> None:
    """Refuse a tree that is malformed, too large, or wrong for these columns."""
    check_bytes(filter, _SPARE_BYTES)
    for count, (kind, leaf) in enumerate(_leaves(filter), 1):
        if count > MAX_CONDITIONS + _SPARE_NODES:
            raise too_many_conditions()
        test = getattr(leaf, kind)
        column = Column.find(schema, test.column)
        if kind == "comparison" and test.operator not in _OPERATORS:
            raise BadInput(f"The filter's comparison on {column.name!r} has no valid operator.")
        if kind != "is_null":
            _check_values(column.expect_list(kind == "contains"), test.values if kind == "one_of" else [test.value])


def check_bytes(filter: Filter, spare: int = 0) -> None:
    if filter.ByteSize() > MAX_BYTES + spare:
        raise BadInput(f"A filter may take {MAX_BYTES >> 20} MiB on the wire. Store a long list as an attribute.")


def too_many_conditions() -> BadInput:
    return BadInput(f"A filter may hold {MAX_CONDITIONS:,} conditions. Write a run of equalities as one IN (...).")


def too_deep() -> BadInput:
    return BadInput(f"A filter may nest AND within OR {MAX_DEPTH} levels deep. Flatten it.")


def _leaves(filter: Filter) -> Iterator[tuple[str, Filter]]:
    pending = [(filter, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH + _SPARE_NODES:
            raise too_deep()
        kind = node.WhichOneof("kind")
        if kind is None:
            raise BadInput("The filter holds an empty condition.")
        if kind == "negation":
            pending.append((node.negation, depth + 1))
        elif kind in ("all_of", "any_of"):
            operands = getattr(node, kind).filters
            if not operands:
                raise BadInput(f"The filter holds an {kind} with no conditions.")
            pending.extend((operand, depth + 1) for operand in operands)
        else:
            yield kind, node


def _check_values(column: Column, values: Sequence[Value]) -> None:
    if not values:
        raise BadInput(f"The filter's one_of on {column.name!r} has no values.")
    for value in values:
        kind = value.WhichOneof("kind")
        if kind != column.kind:
            raise BadInput(
                f"Column {column.name!r} holds {column.contents}, so the filter's value for it must be "
                f"{column.kind}, not {kind or 'null'}."
            )
        if kind == "real" and math.isnan(value.real):
            raise BadInput(f"The filter compares {column.name!r} with NaN. Test for a missing value with is_null.")
        if kind == "timestamp_us":
            python_value(value)  # Refuses a year that no backend can spell.
