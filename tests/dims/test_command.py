import subprocess
import sys
from pathlib import Path

import pytest

from recallbench.base.errors import BadInput
from recallbench.base.progress import SILENT
from recallbench.data import Dataset, import_dataset
from recallbench.report.dims import dims_report
from recallbench.runner import Job, RunSettings, Service
from recallbench.studies.dims import DimsRecord
from recallbench.v1.retrieval_pb2 import SearchRequest
from tests.support import ROOT, public_data, recallbench, recallbench_json


def test_scifact_gives_the_known_figures(tmp_path):
    vectors = public_data("scifact-minilm")
    files = {"corpus": vectors / "corpus.npy", "queries": vectors / "queries.npy"}
    data = import_dataset(tmp_path / "data", public_data("scifact"), metric="cosine", **files)
    flags = ("--dims", "32,64,128,256", "--method", "pca,truncate", "--split", "test")
    found = recallbench_json("dims", data.path, *flags, cwd=tmp_path)
    known = {"truncate": [0.3371, 0.4841, 0.6016, 0.6349], "pca": [0.4530, 0.5404, 0.6107, 0.6370]}
    for method, figures in known.items():
        rows = [row for row in found["candidates"] if row["method"] == method]
        assert [row["exact_measures"]["nDCG@10"]["value"] for row in rows] == pytest.approx(figures, abs=0.002)
        assert [row["vector_bytes"] for row in rows] == [5183 * dim * 4 for dim in (32, 64, 128, 256)]
    assert DimsRecord.load(tmp_path / found["path"]).to_json() == found
    assert data.test_uses() == 1

    # Centring loses here, so with no --method it is tried without. These are from NumPy's uncentred eigenvectors.
    found = recallbench_json("dims", data.path, "--dims", "128,256", "--split", "test", cwd=tmp_path, code=1)
    figures = [row["exact_measures"]["nDCG@10"]["value"] for row in found["candidates"] if row["method"] == "svd"]
    assert figures == pytest.approx([0.6356, 0.6437], abs=0.002)
    # Its 300 test queries are too few to confirm a loss under 0.01.
    assert (found["selection"]["name"], found["confirmation"]["verdict"]) == ("svd-256", "undecided")


def test_candidates_go_through_a_backend_under_load(world, data, tmp_path):
    part = world.mapped(lambda rows: rows[:, :4]).save(tmp_path / "part", items=slice(150))
    load = ("--backend", "faiss:Flat", "--rate", 200, "--duration", "0.3s", "--warmup", 0, "--deadline", "10s")
    flags = ("--trained", part.path, "--filter", "shelf < 3", "--out", tmp_path / "out")
    # A busy machine can make the generator late, and so the run invalid.
    found = recallbench_json("dims", data.path, *flags, *load, code=(0, 3))
    for row, (rows, dim) in zip([*found["candidates"], found["baseline"]], [(150, 4), (200, 16)], strict=True):
        run = row["serving"]
        assert run["ann_recall"]["value"] == 1
        assert run["measures"]["nDCG@10"]["value"] == pytest.approx(run["exact_measures"]["nDCG@10"]["value"])
        assert run["memory_bytes"] >= run["float32_bytes"] == rows * dim * 4
        assert run["latency_ms"]["p50"]["value"] > 0
    assert "Through the backend" in (tmp_path / "out/report.html").read_text()
    assert data.test_uses() == 0


def test_a_width_that_the_backend_refuses_loses_no_other_result(data, dims):
    record = dims(data, dims=[5], run={"backend": "faiss:PQ2x4", "warmup": 0})
    assert record.candidates[0].serving_error and not record.valid
    assert 0 < record.baseline.serving.ann_recall.value < 1


def test_queries_of_one_space_are_refused_by_an_index_of_another_at_equal_dimension(data, dims):
    records = [dims(data, dims=[8], method=[method], margin=0.5) for method in ("pca", "truncate")]
    datasets = [Dataset.open(Path(record.path) / record.selected.dataset) for record in records]
    own, other = (Job.prepare(dataset, RunSettings(backend="faiss:Flat")) for dataset in datasets)
    with Service(own, SILENT) as service:
        service.client.search(SearchRequest.FromString(own.requests.messages[0]))
        with pytest.raises(BadInput, match="embedding space"):
            service.describe(other)
        with pytest.raises(BadInput, match="embedding space"):
            service.client.search(SearchRequest.FromString(other.requests.messages[0]))


def test_a_selection_that_is_not_confirmed_exits_with_1(world, data, tmp_path):
    overfitted = world.save(tmp_path / "seed, first", queries=slice(None, None, 2))
    done = recallbench("dims", data.path, "--trained", overfitted.path, "--margin", 0.05, cwd=tmp_path, code=1)
    assert "NOT confirmed on 300 test queries" in done.stdout


def test_users_text_stays_text_in_the_report(world, dims, tmp_path):
    text = "</script><img src=x>"
    data = world.save(tmp_path / "data", columns={"text": [text] * 600, text: [text, "b", "c"] * 200}, criterion=text)
    dims_report(dims(data, dims=[2], data_cutoff=text), str(tmp_path / "report.html"))
    page = (tmp_path / "report.html").read_text()
    assert "<img src=x>" not in page and "&lt;img src=x&gt;" in page


def test_the_baskets_example_runs_and_shows_head_tail_and_unseen_items(tmp_path):
    pytest.importorskip("gensim")
    source = public_data("online-retail") / "online_retail.csv.gz"
    small = ["--widths", "2", "16", "--seeds", "2", "--epochs", "6", "--cutoff", "2011-04-01"]
    script = [sys.executable, ROOT / "examples/baskets/prepare.py", source, "baskets", *small]
    command = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.split()
    found = recallbench_json(*command[1:], cwd=tmp_path)
    baseline, protocol = found["baseline"], found["protocol"]
    scores = {part["value"]: part["score"]["value"] for part in baseline["slices"]}
    assert scores["head"] > scores["tail"] > scores["unseen"] == 0
    assert [row["validation"]["verdict"] for row in found["candidates"]] == ["beyond", "beyond"]
    assert baseline["coverage"]["queries"] < 1 and 0 < baseline["stability"]["neighbour_overlap"]["value"] < 1
    assert protocol["criterion"].startswith("Complements") and protocol["data_cutoff"] == "2011-04-01"
    assert protocol["queries_with_exclusions"] == protocol["queries"]
