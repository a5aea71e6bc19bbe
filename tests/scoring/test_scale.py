"""Logs of many batches, where threads, hash tables and long lists come into play."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recallbench.base.limits import MAX_K
from recallbench.loadgen import Load
from recallbench.scoring import score_run
from recallbench.scoring.faults import check_slots
from recallbench.scoring.lookup import ListIndex, ListScan
from recallbench.scoring.slots import Slots
from tests.scoring.runs import line_dataset, make_run, request, timeout


@pytest.mark.parametrize(("name", "most_indexed"), [(int, 0), ("document-{}".format, 10**6)])
def test_long_lists_in_many_batches_score_as_sets_say(tmp_path, monkeypatch, name, most_indexed):
    monkeypatch.setattr("recallbench.scoring.index_quality._MOST_INDEXED", most_indexed)
    monkeypatch.setattr("recallbench.scoring.batches._SLOTS_AT_ONCE", 2**17)
    rng, k = np.random.default_rng(0), 1000
    dataset = line_dataset(tmp_path, 1500, queries=3, corpus={"id": [name(number) for number in range(1500)]})
    names = [name(number) for number in range(1600)]
    answers = rng.integers(0, 1600, (1400, k)).tolist()
    log = [request(row % 3, [names[number] for number in answer]) for row, answer in enumerate(answers)] + [
        timeout(0)
    ] * 100
    scores = score_run(make_run(tmp_path, dataset, log, k=k, load=Load(rate=1000, duration_s=1), report={"pieces": 20}))
    found = sum(len({number for number in answer if number < k}) for answer in answers)
    known = [[number for number in answer if number < 1500] for answer in answers]
    assert scores.measures["ann_recall@1000"].value == pytest.approx(found / k / len(log))
    assert scores.faults["unknown"] == len(answers) * k - sum(map(len, known))
    assert scores.faults["duplicate"] == sum(len(answer) - len(set(answer)) for answer in known)


@given(
    st.lists(
        st.lists(
            st.tuples(st.sampled_from([-2, -1, 0, 2**32, 2**33, 2**32 - 1]), st.booleans()), min_size=6, max_size=6
        ),
        min_size=1,
    )
)
def test_keys_that_share_their_low_half_are_not_duplicates(rows):
    keys, faulty = np.array(rows)[:, :, 0].copy(), np.array(rows)[:, :, 1] == 1
    checked = check_slots(Slots(keys, np.full(len(rows), 6), pa.array([])), {"stale": lambda valid: faulty})
    expected = [[not bad and (key, False) in row[:place] for place, (key, bad) in enumerate(row)] for row in rows]
    assert checked.faults["duplicate"].tolist() == expected


@pytest.mark.parametrize("kind", [ListScan, ListIndex])
@given(st.lists(st.lists(st.integers(0, 40), unique=True, max_size=30), min_size=1, max_size=8))
def test_a_document_is_found_in_its_own_list_alone(kind, held):
    entries = sorted((ordinal, row) for row, ordinals in enumerate(held) for ordinal in ordinals)
    ordinals, lists = np.array(entries, np.int64).reshape(-1, 2).T.copy()
    index = kind(lists, ordinals, np.bincount(lists, minlength=len(held)))
    slots, found = index.matches(np.arange(len(held)), np.tile(np.arange(-1, 41), (len(held), 1)))
    assert [(slot % 42 - 1, slot // 42) for slot in slots[np.argsort(found)]] == entries


def test_ties_are_found_at_the_largest_k(tmp_path):
    dataset = line_dataset(tmp_path, [1] * (MAX_K + 1))
    scores = score_run(make_run(tmp_path, dataset, [request(0, list(range(1, MAX_K + 1)))], k=MAX_K))
    assert [scores.measures[f"{name}@{MAX_K}"].value for name in ("ann_recall", "ann_recall_ties")] == [
        1 - 1 / MAX_K,
        1,
    ]
