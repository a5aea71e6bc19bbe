"""Whole runs through real processes and sockets."""

import signal
import threading
import time
from datetime import UTC, datetime, timedelta

import numpy as np
import psutil
import pyarrow as pa
import pytest

from recallbench.adapters import AdapterSpec
from recallbench.base.errors import BadInput, RunFailed
from recallbench.data import create_dataset
from recallbench.loadgen import Outcome
from recallbench.records import Run
from recallbench.runner import serve
from recallbench.scoring import score_run
from tests.runner.backends import backend
from tests.runner.fixtures import problems_but_lateness, small_dataset, vector_column


def logged(scores, phase, repeat=0):
    return pa.Table.from_batches(Run.open(scores.path).trials(phase)[repeat].batches()).sort_by("request_id")


@pytest.mark.parametrize("transport", ["stream", "unary"])
@pytest.mark.parametrize("concurrency", [1, 64])
def test_flat_is_exact(measure, small, transport, concurrency):
    scores = measure(small, backend="faiss:Flat", transport=transport, concurrency=concurrency, mix="once")
    assert scores.requests.ok == scores.requests.scheduled == 200
    assert scores.measures["ann_recall_ties@10"].value == 1
    assert scores.unloaded_measures["ann_recall_ties@10"].value == 1
    assert not any(scores.faults.values())


@pytest.mark.parametrize("metric", ["cosine", "ip", "l2"])
def test_flat_is_exact_under_filters_chunks_versions_exclusions_and_time(measure, tmp_path, metric):
    random = np.random.default_rng(3)
    start = datetime(2024, 1, 1, tzinfo=UTC)
    rows = [
        {
            "id": f"{document:03}-{chunk}",
            "doc_id": f"{document:03}",
            "version": version,
            "vector": random.integers(-2, 3, 4).astype(float).tolist(),
            "price": None if document % 7 == 0 else float(document % 50),
            "tags": [f"t{document % 3}", "it's"][: 1 + document % 2],
            "available_at": start + timedelta(days=document),
        }
        for document in range(150)
        for version in range(1, 2 + document % 2)
        for chunk in range(1 + document % 3)
    ]
    filters = [None, "price < 20", "NOT (price >= 10)", "'it''s' IN tags AND price IS NOT NULL", "price > 1000"]
    queries = [
        {
            "id": number,
            "vector": random.integers(-2, 3, 4).astype(float).tolist(),
            "filter": filters[number % 5],
            "exclude": [f"{document:03}" for document in random.integers(150, size=number % 30)],
            "time": None if number % 3 else start + timedelta(days=number),
        }
        for number in range(120)
    ]
    tables = {"corpus": pa.Table.from_pylist(rows), "queries": pa.Table.from_pylist(queries)}
    scores = measure(create_dataset(tmp_path / "data", metric=metric, **tables), backend="faiss:Flat")
    assert scores.measures["ann_recall_ties@10"].value == 1
    assert scores.faults == dict.fromkeys(["unknown", "deleted", "stale", "ineligible", "duplicate", "short"], 0)
    assert scores.queries.empty_population >= 24


def test_a_backend_that_ignores_filters_is_caught(measure, small):
    scores = measure(small, backend=backend("IgnoresFilters"), filter="price < 20")
    assert scores.faults["ineligible"] == pytest.approx(0.8 * 10 * 200, rel=0.1)
    assert scores.measures["ann_recall@10"].value == pytest.approx(0.2, abs=0.05)


def test_a_backend_without_filters_is_refused_before_it_is_filled(measure, small, tmp_path):
    with pytest.raises(BadInput, match="does not offer filters"):
        measure(small, backend=backend("Exact"), filter="price < 20")
    assert not list(tmp_path.iterdir())


def test_a_backend_that_cannot_search_ends_the_run_with_its_own_message(measure, small, tmp_path):
    with pytest.raises(RunFailed, match=r"failed every trial request.*no such thing"):
        measure(small, backend=backend("Broken"))
    assert not list(tmp_path.iterdir())


@pytest.mark.alone
def test_a_frozen_server_loses_a_fifth_of_its_requests_and_the_generator_is_not_blamed(measure, small):
    freezes_s = []
    with serve(AdapterSpec("faiss:Flat"), small) as adapter:
        process, done = psutil.Process(adapter.pid), threading.Event()

        def freeze():
            while not done.wait(1.5):
                process.send_signal(signal.SIGSTOP)
                frozen_s = time.time()
                time.sleep(0.5)
                freezes_s.append((frozen_s, time.time()))
                process.send_signal(signal.SIGCONT)

        freezer = threading.Thread(target=freeze)
        freezer.start()
        try:
            # Constant, so that chance puts no more requests in a freeze than its share. After a thaw gRPC takes
            # 0.15 ms to discard each cancelled call, and the live calls that expire meanwhile add about 2%.
            load = {"rate": 500, "arrivals": "constant", "duration": "8s"}
            scores = measure(small, target=adapter.address, deadline="100ms", **load)
        finally:
            done.set()
            freezer.join()
    log, started_at = logged(scores, "load"), Run.open(scores.path).trials("load")[0].report.started_at
    due_s, answered = started_at.timestamp() + log["due_ns"].to_numpy() / 1e9, log["outcome"].to_numpy() == Outcome.OK
    # Those whose whole deadline fell within a freeze: 0.4 s in every 2 s, less 20 ms at each end for the clocks.
    doomed = np.any([(start + 0.02 < due_s) & (due_s < end - 0.12) for start, end in freezes_s], axis=0)
    assert doomed.mean() > 0.1 and not answered[doomed].any()
    # A stall of the whole machine adds timeouts of its own, and makes the generator late for them.
    late = np.count_nonzero(scores.timing.lateness > 10)
    assert 0.16 * len(log) < scores.requests.timeout < 0.24 * len(log) + late
    assert scores.requests.scheduled == pytest.approx(500 * 8, rel=0.05)
    assert scores.measures["ann_recall@10"].value == pytest.approx(scores.requests.ok / scores.requests.scheduled)
    assert scores.unloaded_measures["ann_recall@10"].value == 1
    assert scores.timing.latency_ms["p90"].value is None
    assert not problems_but_lateness(scores.problems)
    assert late < doomed.sum() / 2


def test_a_tight_deadline_is_the_serving_paths_loss_and_not_the_indexs(measure, tmp_path):
    few = small_dataset(tmp_path / "data", queries=10)
    scores = measure(few, backend=backend("Slow"), param={"ms": 40}, rate=20, duration="0.5s", deadline="20ms")
    assert scores.measures["ann_recall@10"].value == 0
    assert scores.unloaded_measures["ann_recall@10"].value == 1


def test_the_unloaded_pass_asks_only_what_the_load_asked(measure, small):
    scores = measure(small, backend="faiss:Flat", rate=100, duration="0.2s", repeats=2)
    asked = {query for repeat in (0, 1) for query in logged(scores, "load", repeat)["query"].to_pylist()}
    assert sorted(logged(scores, "unloaded")["query"].to_pylist()) == sorted(asked)
    assert scores.queries.not_asked == 200 - len(asked) > 100
    assert scores.unloaded_measures["ann_recall_ties@10"].value == 1


def test_warm_up_does_not_teach_a_cache_the_answers(measure, tmp_path):
    vectors = np.random.default_rng(0).standard_normal((30, 4), np.float32)
    own_rows = create_dataset(tmp_path / "data", corpus=vectors, queries=vectors, metric="l2")
    scores = measure(own_rows, backend=backend("Forgetful"), warmup="0.5s", rate=1000, mix="once")
    assert len(logged(scores, "warmup")) > 400
    assert scores.requests.scheduled == 30
    assert scores.measures["ann_recall@10"].value == 0


@pytest.mark.parametrize(("cache", "second"), [("warm", 1), ("cold", 0)])
def test_a_cold_cache_is_cold_in_every_repeat(measure, small, cache, second):
    scores = measure(small, backend=backend("Forgetful"), cache=cache, repeats=2)
    assert [repeat.measures["ann_recall@10"].value for repeat in scores.repeats] == [0, second]
    assert scores.manifest.setup.cache == cache


def test_a_query_without_a_vector_is_not_sent_and_shifts_no_other(measure, tmp_path):
    vectors = np.random.default_rng(0).standard_normal((40, 4), np.float32)
    queries = pa.table({"id": ["a", "b", "c"], "vector": [None, vectors[5].tolist(), vectors[9].tolist()]})
    dataset = create_dataset(tmp_path / "data", corpus=vectors, queries=queries, metric="l2")
    scores = measure(dataset, backend="faiss:Flat", k=1)
    log = logged(scores, "unloaded").sort_by("query")
    assert (log["query"].to_pylist(), log["ids"].to_pylist()) == ([1, 2], [[5], [9]])
    assert scores.queries.no_vector == 1


def test_a_trace_is_replayed_at_its_speed(measure, small, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("time,query_id\n100.0,7\n101.0,3\n100.5,7\n")
    log = logged(measure(small, backend="faiss:Flat", trace=trace, speed=10), "load")
    assert log["query"].to_pylist() == [7, 7, 3]
    assert log["due_ns"].to_pylist() == [0, 50_000_000, 100_000_000]
    trace.write_text("time,query_id\n0,7\n1,12345\n")
    with pytest.raises(BadInput, match="such as 12345"):
        measure(small, backend="faiss:Flat", trace=trace)


def test_weights_set_the_default_mix(measure, tmp_path):
    vectors = np.random.default_rng(0).standard_normal((40, 4), np.float32)
    queries = pa.table({"id": [0, 1], "vector": vector_column(vectors[:2]), "weight": [9.0, 1.0]})
    dataset = create_dataset(tmp_path / "data", corpus=vectors, queries=queries, metric="l2")
    log = logged(measure(dataset, backend="faiss:Flat", rate=2000, duration="0.5s"), "load")
    assert log["query"].to_numpy().mean() == pytest.approx(0.1, abs=0.03)


def test_a_run_records_what_answered_and_scores_the_same_again(measure, small):
    scores = measure(small, backend="faiss:HNSW8", param={"efSearch": 12}, rate=300, duration="0.5s", split="test")
    run = Run.open(scores.path)
    assert run.manifest.system.search_params["efSearch"] == "12"
    assert run.manifest.system.space_verified
    assert run.manifest.index.rows == 1000
    assert run.manifest.test_uses == small.test_uses() > 0
    assert scores.floor.latency_ms["p50"].value > 0
    assert score_run(run).to_json() == scores.to_json()


def test_a_target_that_holds_something_else_is_refused(measure, small, tmp_path):
    with serve(AdapterSpec("faiss:Flat"), small) as adapter:
        for name, change, cause in [
            ("narrow", {"dimension": 8}, "dimension"),
            ("cosine", {"metric": "cosine"}, "metric"),
            ("other", {"seed": 1}, "embedding space"),
        ]:
            with pytest.raises(BadInput, match=f"The {cause} of"):
                measure(small_dataset(tmp_path / name, **change), target=adapter.address)


def test_a_log_that_cannot_fit_the_disk_is_refused(measure, small):
    with pytest.raises(BadInput, match="The log of this run needs about"):
        measure(small, backend="null", rate=1e6, duration="20d", k=1000)
