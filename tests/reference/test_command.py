import numpy as np
import pyarrow.parquet as pq
import pytest

from recallbench.base.errors import BadInput
from recallbench.data import create_dataset
from recallbench.reference import exact_reference, export_reference
from recallbench.reference.cache import CacheEntry
from tests.support import recallbench, recallbench_json


def test_the_export_has_ids_and_distances_without_padding(tmp_path):
    corpus, queries = np.float32([[9, 9], [3, 4], [0, 0], [0, 1]]), np.float32([[0, 0]])
    dataset = create_dataset(tmp_path / "data", corpus=corpus, queries=queries, metric="l2")
    out = tmp_path / "exact.parquet"
    summary = recallbench_json("reference", dataset.path, "-k", 5, "--filter", "id > 0", "--export", out)
    assert pq.read_table(out).to_pylist() == [{"query_id": 0, "ids": [2, 3, 1], "scores": [0, 1, 5]}]
    assert summary["queries"] == {"total": 1, "no_vector": 0, "empty_population": 0, "fewer_than_k": 1}
    assert "already exists" in recallbench("reference", dataset.path, "--export", out, code=2).stderr


def test_an_export_never_replaces_a_file_that_appeared_meanwhile(dataset, tmp_path):
    queries, out = dataset.queries("all"), tmp_path / "exact.parquet"
    out.write_text("mine")
    with pytest.raises(BadInput, match="already exists"):
        export_reference(dataset, queries, exact_reference(dataset, queries, 3), str(out))
    assert out.read_text() == "mine"


def test_a_split_is_stored_as_deep_as_scoring_needs(dataset):
    test = dataset.queries("test")
    assert f"{len(test)} queries" in recallbench("reference", dataset.path, "-k", 3, "--split", "test").stdout
    assert CacheEntry(dataset, test).read(4) is not None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-k", 0], "-k"),
        (["--threads", 0], "threads"),
        (["--filter", "m < 3"], "'m'"),
        (["--export", "x.csv"], "Parquet"),
    ],
)
def test_bad_flags_are_refused_by_name(dataset, flags, cause):
    assert cause in recallbench("reference", dataset.path, *flags, code=2).stderr
