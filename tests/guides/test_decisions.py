"""The guides that start from files, as written but for shorter loads."""

import json
from pathlib import Path

import numpy as np
import pytest

from recallbench.adapters.testing import check_backend
from recallbench.base.errors import BadInput
from recallbench.data import Dataset
from tests.guides.pages import blocks, commands, follow, follow_json
from tests.guides.shop import Shop
from tests.support import ROOT

IMPORT, TUNE = commands("guides/cheapest-index.md")
NO_WARMUP = ("--warmup", 0)
# Tight clusters of ten, which IVF keeps whole however it is trained. So no confirmation rests on luck.
TENS = {"products": 2560, "clusters": 256, "rank": 48, "spread": 0.05}


def imported(**shape):
    shop = Shop.made_up(**shape).save()
    follow(IMPORT)
    return shop


def recall(scores):
    return scores["measures"]["ann_recall@10"]


def test_the_cheapest_index_is_the_quantised_one_and_the_test_queries_confirm_it():
    imported(searches=500, **TENS)
    found = follow_json(TUNE, *NO_WARMUP, "--rate", 1000, "--duration", "0.5s")
    assert found["confirmed"] and found["selected"]["backend"] == "faiss:IVF128,SQ8"
    assert recall(found["test"])["low"] >= 0.95
    qualified = [each for each in found["candidates"] if all(goal["met"] for goal in each["goals"])]
    assert "HNSW16" in str(qualified)


def test_capacity_confirms_the_highest_rate_allowed_and_the_report_shows_it():
    imported(searches=200, **TENS)
    capacity, report = commands("guides/peak-traffic.md")
    found = follow_json(capacity, *NO_WARMUP, "--rate", 200, "--max-rate", 400, "--duration", "0.4s")
    assert (found["rate"], found["limited_by"]) == (400, "max_rate")
    assert [(trial["rate"], trial["confirming"]) for trial in found["trials"]] == [(200, 0), (400, 0), (400, 1)]
    assert "400" in follow_json(report)["answer"]


def test_the_gate_fails_a_release_that_loses_recall_and_says_so_for_the_pull_request():
    # With no clusters to guide it, a narrower search loses far more than the margin.
    imported(products=2000, searches=120, rank=200, clusters=1, spread=100)
    run, replay, compare = commands("guides/release-gate.md")
    before, after = recall(follow_json(run, *NO_WARMUP)), recall(follow_json(replay))
    gate = follow_json(compare, code=1)
    assert gate["verdict"] == "worse"
    assert gate["difference"]["value"] == pytest.approx(after["value"] - before["value"])
    comment = Path("comment.md").read_text()
    assert comment.startswith("### Gate FAILED") and "efSearch: 64 -> 32" in comment


def test_the_smallest_width_that_holds_the_vectors_is_chosen():
    Shop.made_up(products=1000, searches=1200, rank=100, clusters=1, spread=100).save()
    import_, dims = commands("guides/smaller-dimension.md")
    follow(import_)
    record = follow_json(dims)
    assert (record["selected"]["dim"], record["selected"]["storage"]) == (128, "int8")
    assert record["confirmation"]["confirmed"]
    # The clicks are the vectors' own neighbours, which centring can only disturb.
    assert Dataset.open("runs/dims/datasets/svd-128-int8").dimension == 128


def test_the_adapter_fits_in_40_lines_passes_its_checks_and_finds_what_it_scans():
    [source] = blocks("guides/adapter.md", "python")
    assert source == (ROOT / "examples" / "numpy_backend.py").read_text() and len(source.splitlines()) <= 40
    Path("mine.py").write_text(source)
    shop = imported(products=400, searches=100, rank=16, clusters=1, spread=100)
    check, run = commands("guides/adapter.md")
    assert "0 failed" in follow(check, "--exact")
    assert len(check_backend("mine.py:NumpyBackend", exact=True)) == 3
    scores = follow_json(run, *NO_WARMUP, "--split", "all", "--deadline", "60s")
    assert recall(scores)["value"] == pytest.approx(np.mean(shop.nearest() < 200))


def test_check_names_the_metric_of_an_adapter_that_does_not_normalise():
    [source] = blocks("guides/adapter.md", "python")
    Path("mine.py").write_text(source.replace("unit_length(vectors)", "vectors"))
    check, _ = commands("guides/adapter.md")
    assert "It ranks by ip" in str(follow_json(check, code=1))
    with pytest.raises(BadInput, match="or --backend, such as"):
        follow([word for word in check if word != "--backend"])


def test_fresh_queries_become_a_dataset_of_their_own():
    imported(products=100, searches=20, rank=16, clusters=1, spread=100)
    Path("shop").rename("DATA")
    np.save("march.npy", np.random.default_rng(1).standard_normal((30, 272), np.float32))
    [add_queries] = commands("tuning.md")
    follow(add_queries)
    assert len(Dataset.open("DATA/query-sets/march").queries("all")) == 30


def test_the_example_study_makes_eight_runs_on_two_frontiers():
    [study] = blocks("studies.md", "toml")
    assert study == (ROOT / "examples" / "study.toml").read_text()
    imported(products=700, searches=60, rank=16, clusters=1, spread=100)
    Path("shop").rename("DATA")
    quick = study.replace('"5s"', '"0.1s"').replace("repeats = 3", "warmup = 0").replace('"100ms"', '"60s"')
    Path("study.toml").write_text(quick)
    [run] = commands("studies.md")
    assert "its own frontier" in follow(run)
    results = json.loads(Path("runs/study/results.json").read_text())
    assert (len(results["runs"]), results["failures"], {run["group"] for run in results["runs"]}) == (8, {}, {0, 1})
    with pytest.raises(BadInput, match="does not apply"):
        follow(run, "--rate", 5)
