"""The index's short cuts, against plain evaluation."""

from itertools import product

import numpy as np
import pyarrow as pa
import pytest

from recallbench.filters import FilterIndex, evaluate, parse_filter
from recallbench.v1.filter_pb2 import Filter


def random_test(rng, distinct):
    number = rng.integers(-1, distinct + 1)
    several = ", ".join(map(str, rng.integers(0, distinct, rng.choice([2, 30]))))
    symbol = rng.choice(["=", "<>", "<", "<=", ">", ">="])
    tests = [
        f"n {symbol} {number}",
        f"text {symbol} 't{number}'",
        f"x {symbol} {number % 3 - 1}.0",
        f"{number} IN tags",
    ]
    return str(
        rng.choice(
            [
                *tests,
                f"n IN ({several})",
                f"n NOT IN ({several})",
                "n IS NULL",
                f"n BETWEEN {number} AND {rng.integers(distinct)}",
            ]
        )
    )


# Around 255, the ranks need another byte.
@pytest.mark.parametrize("distinct", [3, 255, 256])
@pytest.mark.parametrize("expected_filters", [0, 1_000])
def test_rows_counts_and_masks_are_those_of_a_scan(distinct, expected_filters):
    rng = np.random.default_rng(distinct)
    numbers = rng.permutation(2_000) % distinct
    columns = {"n": numbers, "text": np.char.add("t", numbers.astype(str)), "x": rng.choice([-1, -0.0, 0.0], 2_000)}
    table = pa.table({name: pa.array(values, mask=rng.random(2_000) < 0.1) for name, values in columns.items()})
    table = table.append_column("tags", pa.array(rng.integers(0, distinct, (2_000, 2)).tolist()))
    index = FilterIndex(table, expected_filters)
    for _ in range(100):
        shape = rng.choice(["{}", "{} AND {}", "{} OR {}", "({} OR {}) AND NOT {}"])
        tree = parse_filter(shape.format(*(random_test(rng, distinct) for _ in range(3))), table.schema)
        passes, some = evaluate(tree, table), rng.integers(0, 2_000, rng.choice([0, 20, 3_000]))
        assert index.rows(tree).tolist() == np.flatnonzero(passes).tolist()
        for _ in ("before the count", "after it"):
            assert (index.mask(tree) == passes).all()
            assert (index.mask(tree, some) == passes[some]).all()
            assert index.count(tree) == passes.sum()


@pytest.mark.parametrize(
    ("values", "bounds"),
    [
        (pa.array([-(2**63), -1, 2**53, 2**53 + 1, 2**63 - 1]), [-(2**63), 0, 2**53 + 1, 2**63 - 1]),
        (pa.array([-np.inf, -0.0, 0.0, 0.1, np.inf]), ["-1e308", "0.0", "0.1", "1e308"]),
        (pa.array(["", "a", "a\0", "\uffff", "😀"]), ["''", "'a'", "'\uffff'", "'😀'"]),
        (pa.array([-1, 0, 1, 10**15], pa.timestamp("us", "UTC")), ["'1969-01-01'", "'1970-01-01'", "'2100-01-01'"]),
        (pa.array([False, True]), ["FALSE", "TRUE"]),
        (pa.array([None], pa.string()), ["'a'", "'b'"]),
    ],
    ids=["integers", "reals", "text", "timestamps", "booleans", "only nulls"],
)
def test_empty_reversed_and_extreme_ranges_are_those_of_a_scan(values, bounds):
    # With so many nulls, any range is narrow enough to be looked up.
    table = pa.table({"x": pa.concat_arrays([pa.nulls(400, values.type), values[::-1]])})
    index, rows = FilterIndex(table, 1_000), np.arange(395, len(table))
    for low, high, shape in product(bounds, bounds, ["x BETWEEN {} AND {}", "x > {} AND x < {}", "x < {} OR x >= {}"]):
        tree = parse_filter(shape.format(low, high), table.schema)
        passes = evaluate(tree, table)
        assert (index.rows(tree).tolist(), index.count(tree)) == (np.flatnonzero(passes).tolist(), passes.sum())
        assert (index.mask(tree, rows) == passes[rows]).all()


@pytest.mark.parametrize("lowest", [-(2**63), -3, 2**63 - 5_000])
@pytest.mark.parametrize("spread", [1, 255, 256, 4_095, 4_096, 5_000])
def test_integers_with_no_nulls_and_with_gaps_give_the_rows_of_a_scan(lowest, spread):
    offsets = np.append(np.random.default_rng(spread).integers(0, spread, 9_000) // 2 * 2, [spread - 1, 0])
    table = pa.table({"x": lowest + offsets})
    index = FilterIndex(table, 1_000)
    for offset, symbol in product([0, 1, spread // 2, spread - 1], ["=", "<>", "<", "<=", ">", ">="]):
        tree = parse_filter(f"x {symbol} {lowest + offset}", table.schema)
        passes = evaluate(tree, table)
        assert index.count(tree) == passes.sum()
        assert np.array_equal(index.rows(tree), np.flatnonzero(passes))
        assert np.array_equal(index.mask(tree), passes)


def test_a_value_that_is_listed_twice_counts_its_rows_once():
    tree = Filter(one_of={"column": "x", "values": [{"real": 0.0}, {"real": -0.0}]})
    assert FilterIndex(pa.table({"x": [0.0, -0.0, 1.0]}), 1_000).count(tree) == 2


@pytest.mark.parametrize("operator", ["=", "<>", "<", "<=", ">", ">="])
@pytest.mark.parametrize("constant", [0, 1, 3, 4])
def test_nan_is_unequal_to_everything_whether_or_not_its_column_is_sorted(operator, constant):
    numbers = [3.0, np.nan, 1.0, None, 2.0, -np.nan]
    table = pa.table({"x": numbers})
    condition = parse_filter(f"x {operator} {constant}", table.schema)
    holds = {"=": np.equal, "<>": np.not_equal, "<": np.less, "<=": np.less_equal, ">": np.greater}
    test = holds.get(operator, np.greater_equal)
    passing = [row for row, number in enumerate(numbers) if number is not None and test(number, constant)]
    assert [FilterIndex(table, filters).rows(condition).tolist() for filters in (0, 1_000)] == [passing, passing]
