import numpy as np
import pyarrow as pa
import pytest

from recallbench.data import create_dataset
from recallbench.reference import cross_check


@pytest.fixture
def line(tmp_path):
    """From the first query, documents 1 and 2 are tied."""
    corpus, queries = np.float32([[1], [2], [-2], [3], [9]]), np.float32([[0], [10]])
    return create_dataset(tmp_path, corpus=corpus, queries=queries, metric="l2")


@pytest.mark.parametrize(
    ("first", "wrong"),
    [([0, 1], 0), ([0, 2], 0), ([1, 0], 0), ([], 0), ([1, 2], 1), ([0, 3], 1), ([0, 0], 1), ([0, 77], 1)],
)
def test_only_a_difference_beyond_ties_counts(line, first, wrong):
    line.supplied_reference = pa.table({"query_id": [1, 0], "ids": [[4, 3, 1], first]})
    assert [finding.count for finding in cross_check(line)] == [wrong]


def test_nothing_is_found_without_a_supplied_reference(line):
    assert cross_check(line) == cross_check(str(line.path)) == []
