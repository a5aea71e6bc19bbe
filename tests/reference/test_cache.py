import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from recallbench.data import Queries, create_dataset
from recallbench.reference import Tuning, exact_reference
from recallbench.reference.cache import CacheEntry
from recallbench.reference.shards import scan_shard
from tests.reference.oracle import assert_same_bytes, column

KILLED_IN_THE_THIRD_SHARD = """
import itertools, os, sys
from recallbench.data import Dataset
from recallbench.reference import Tuning, exact_reference, reference
scan, count = reference.scan_shard, itertools.count(1)
reference.scan_shard = lambda *given: os.kill(os.getpid(), 9) if next(count) == 3 else scan(*given)
dataset = Dataset.open(sys.argv[1])
exact_reference(dataset, dataset.queries("all"), 5, tuning=Tuning(shard_bytes=500 * 768))
"""


@pytest.fixture
def scanned(monkeypatch):
    """The rows in each shard that was scanned."""
    sizes = []

    def scan(question, shard, *rest):
        sizes.append(len(shard.vectors))
        scan_shard(question, shard, *rest)

    monkeypatch.setattr("recallbench.reference.reference.scan_shard", scan)
    return sizes


def test_a_stored_reference_serves_a_smaller_k_and_any_split(dataset, scanned):
    queries, test = dataset.queries("all"), dataset.queries("test")
    deep = exact_reference(dataset, queries, 20)
    assert_same_bytes(exact_reference(dataset, queries, 5), (deep.ordinals[:, :5], deep.scores[:, :5]))
    in_test = queries.table["split"].to_numpy() == "test"
    assert_same_bytes(exact_reference(dataset, test, 20), (deep.ordinals[in_test], deep.scores[in_test]))
    np.testing.assert_array_equal(exact_reference(dataset, test, 1).populations, deep.populations[in_test])
    assert len(scanned) == 1
    assert exact_reference(dataset, queries, 21).ordinals.shape == (40, 21)
    assert len(scanned) == 2


def test_other_queries_are_never_served_from_the_cache(dataset, scanned):
    queries = dataset.queries("all")
    other_exclusions = queries.with_column("exclude", pa.array([["d1"]] * 40, queries.table["exclude"].type))
    for each in queries, queries.where("n > 1"), other_exclusions, Queries(queries.table, -queries.vectors):
        exact_reference(dataset, each, 5)
    assert len(scanned) == 4


def test_any_change_to_the_corpus_is_another_entry(tmp_path):
    changes = [
        {},
        {"id": [1, 3]},
        {"doc_id": [5, 5]},
        {"doc_id": [5, 6]},
        {"n": [1, 0]},
        {"vector": column([[2], [1]])},
    ]
    folders = set()
    for number, (change, metric) in enumerate([*((each, "l2") for each in changes), ({}, "ip"), ({}, "l2")]):
        corpus = pa.table({"id": [1, 2], "vector": column([[1], [2]]), "n": [0, 1], **change})
        dataset = create_dataset(tmp_path / str(number), corpus=corpus, queries=np.float32([[3]]), metric=metric)
        folders.add(CacheEntry(dataset, dataset.queries("all")).folder)
    assert len(folders) == len(changes) + 1


def test_two_at_once_compute_it_once(dataset, scanned, monkeypatch):
    # Neither asks for the lock until both have found the cache empty.
    both_missed, locked = threading.Barrier(2), CacheEntry.locked

    def meet_then_lock(*given):
        both_missed.wait(120)
        return locked(*given)

    monkeypatch.setattr(CacheEntry, "locked", meet_then_lock)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: exact_reference(dataset, dataset.queries("all"), 5), range(2))
    assert_same_bytes(first, (second.ordinals, second.scores))
    assert len(scanned) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:900],
        lambda data: data[:900] + b"junk" + data[904:],
        lambda data: data.replace(b"'<i8'", b"'<i1'", 1),
    ],
    ids=["cut short", "in an array", "in a header"],
)
def test_a_damaged_file_is_computed_again(dataset, damage):
    queries = dataset.queries("all")
    first = exact_reference(dataset, queries, 100)
    path = CacheEntry(dataset, queries).folder / "reference.npz"
    path.write_bytes(damage(path.read_bytes()))
    assert_same_bytes(exact_reference(dataset, queries, 100), (first.ordinals, first.scores))


def test_a_killed_command_resumes_after_its_last_shard(dataset, scanned):
    assert subprocess.run([sys.executable, "-c", KILLED_IN_THE_THIRD_SHARD, dataset.path]).returncode == -9
    queries = dataset.queries("all")
    resumed = exact_reference(dataset, queries, 5, tuning=Tuning(shard_bytes=1000 * 768))
    assert scanned == [1000, 1000]
    assert {path.name for path in CacheEntry(dataset, queries).folder.iterdir()} <= {"lock", "reference.npz"}
    whole = exact_reference(dataset, queries, 6)
    assert_same_bytes(resumed, (whole.ordinals[:, :5], whole.scores[:, :5]))
