"""Judged and repeated ids are found exactly, however their hashes fall."""

from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recallbench.scoring.id_keys import IdWords
from recallbench.scoring.matching import match

SHORT = ["", "a", "b", "doc1", "doc12", "twelve-bytes", "twelve-byteS"]
POOLS = {
    "integers": [-2, 0, 1, 2**32, 2**32 + 1, -(2**63)],
    "short": SHORT,
    "long": [*SHORT, "thirteen-byte", "thirteen-bytE", "é" * 20, "é" * 21],
}


def matched(rows, kind):
    sides = [
        (pa.array([id_ for ids in side for id_ in ids], kind), np.array([len(ids) for ids in side]))
        for side in zip(*rows, strict=True)
    ]
    found = match(*sides[0], *sides[1])
    hits = zip(found.rows.tolist(), found.ranks.tolist(), sides[0][0].take(found.judgments).to_pylist(), strict=True)
    return list(hits), found.duplicates.tolist()


def expected(rows):
    hits = [
        (row, rank, id_)
        for row, (judged, answer) in enumerate(rows)
        for rank, id_ in enumerate(answer, 1)
        if id_ in judged and id_ not in answer[: rank - 1]
    ]
    return hits, [len(answer) - len(set(answer)) for _, answer in rows]


@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
@given(st.data(), st.sampled_from([0, 2**31, 2**32 - 1]))
def test_ids_that_share_a_hash_are_told_apart(pool, data, kept_bits):
    ids = st.sampled_from(pool)
    rows = data.draw(st.lists(st.tuples(st.lists(ids, unique=True), st.lists(ids, max_size=8)), min_size=1, max_size=6))
    hashes = IdWords.hashes
    with patch.object(IdWords, "hashes", lambda words: hashes(words) & np.uint32(kept_bits)):
        assert matched(rows, pa.array(pool).type) == expected(rows)


@pytest.mark.parametrize("most", [300, 40_000])
def test_a_few_queries_may_have_far_more_judgments_than_the_rest(most):
    rng = np.random.default_rng(0)
    rows = [
        (rng.permutation(2 * count)[:count].tolist(), rng.integers(0, 2 * count, rng.integers(20)).tolist())
        for count in rng.permutation([3] * 50 + [most // 4, most, most // 4])
    ]
    assert matched(rows, pa.int64()) == expected(rows)
