"""How fast answers are scored. Run `python -m benchmarks.scoring [--part task|log|intervals]`."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.reference import warm
from recallbench.data import create_dataset
from recallbench.loadgen import Load, Outcome, TrialReport, log_schema
from recallbench.records import Run
from recallbench.reference import exact_reference
from recallbench.scoring import score_results, score_run
from recallbench.stats import Units, bounded_mean
from tests.scoring.runs import start_run

TASK_MEASURES = {"nDCG@10": "ndcg_cut_10", "AP": "map", "RR": "recip_rank", "R@100": "recall_100", "P@10": "P_10"}
# Name: requests, k, documents, queries, and whether ids are text.
LOGS = {
    "integers": (10_000_000, 10, 1_000_000, 10_000, False),
    "text": (2_000_000, 10, 1_000_000, 10_000, True),
    "deep": (100_000, 1000, 100_000, 1000, False),
    "small": (300, 10, 5000, 300, True),
}
PIECE_SLOTS = 1_000_000


def best_of(count, work):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def as_text(numbers):
    return pc.binary_join_element_wise("doc", pa.array(numbers).cast(pa.string()), "")


def as_lists(flat, width, mask=None):
    lengths = np.full(len(flat) // width if mask is None else len(mask), width) * (True if mask is None else ~mask)
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, flat, mask=None if mask is None else pa.array(mask))


def task(queries=50_000, depth=100, judged=20):
    """Each tool starts from its own form in memory, and ends with every query's values. Ours adds four measures,
    a check for duplicates, and intervals.
    """
    import pytrec_eval

    rng = np.random.default_rng(0)
    # Distinct documents out of a million for each query. Half of those judged are in the answer.
    pool = (
        rng.integers(0, 10**6, (queries, 1)) + rng.integers(1, 5000, (queries, depth + judged // 2)).cumsum(1)
    ) % 10**6
    answers, judged_documents = rng.permuted(pool[:, :depth], axis=1), pool[:, -judged:]
    grades = rng.integers(0, 4, (queries, judged))
    names = [f"q{number}" for number in range(queries)]
    text_answers, text_judged = (as_lists(as_text(ids.ravel()), ids.shape[1]) for ids in (answers, judged_documents))
    scores = [float(depth - rank) for rank in range(depth)]
    run = {name: dict(zip(ids, scores, strict=True)) for name, ids in zip(names, text_answers.to_pylist(), strict=True)}
    qrels = {
        name: dict(zip(ids, own, strict=True))
        for name, ids, own in zip(names, text_judged.to_pylist(), grades.tolist(), strict=True)
    }
    work = {"pytrec_eval": lambda: pytrec_eval.RelevanceEvaluator(qrels, TASK_MEASURES.values()).evaluate(run)}
    for label, lists, documents in (
        ("text", text_answers, text_judged.flatten()),
        ("integer", as_lists(pa.array(answers.ravel()), depth), judged_documents.ravel()),
    ):
        results = pa.table({"query_id": names, "ids": lists})
        query_ids = results["query_id"].take(np.repeat(np.arange(queries), judged))
        judgments = pa.table({"query_id": query_ids, "doc_id": documents, "grade": grades.ravel()})
        work[f"`score_results`, {label} ids"] = partial(
            score_results, results, judgments=judgments, measures=TASK_MEASURES
        )
    theirs, *ours = (each() for each in work.values())
    for scores in ours:
        for name, trec_name in TASK_MEASURES.items():
            np.testing.assert_allclose(scores.per_query.delivered[name], [theirs[query][trec_name] for query in names])
    work["Of which intervals"] = partial(ours[0].per_query.estimates, "delivered")
    # The tools take turns, so that a slow spell of the machine falls on all of them.
    peer_s, *ours_s, intervals_s = np.median(
        [[best_of(1, each)[0] for each in work.values()] for _ in range(5)], axis=0
    )
    print("| Five task measures, 50,000 answers of 100 | Median of 5 | Against pytrec_eval | Without intervals |")
    print(f"|---|---|---|---|\n| pytrec_eval | {peer_s:.2f} s | | |")
    for label, seconds in zip(list(work)[1:-1], ours_s, strict=True):
        print(f"| {label} | {seconds:.3f} s | {peer_s / seconds:.1f}x | {peer_s / (seconds - intervals_s):.1f}x |")


def write_run(folder, requests, k, documents, queries, text):
    """No two answers are alike: a tenth of the slots hold a random document, and one request in 100 times out."""
    rng = np.random.default_rng(0)
    ids = as_text(np.arange(documents)) if text else pa.array(np.arange(documents))
    corpus = pa.table(
        {"id": ids, "vector": pa.FixedSizeListArray.from_arrays(rng.random(documents * 4, np.float32), 4)}
    )
    judgments = {"query_id": np.repeat(np.arange(queries), 5), "doc_id": ids.take(np.arange(queries * 5) % documents)}
    vectors = rng.random((queries, 4), np.float32)
    dataset = create_dataset(
        folder / "data", corpus=corpus, queries=vectors, judgments=pa.table(judgments), metric="l2"
    )
    exact = exact_reference(dataset, dataset.queries("all"), k + 1).ordinals[:, :k]
    load = Load(rate=requests / 100, duration_s=100)
    run = start_run(folder, dataset, {"load": 1, "unloaded": 1}, k=k, load=load)
    for phase, count in (("load", requests), ("unloaded", queries)):
        writer = run.start_trial(phase, 0)
        for start in range(0, count, PIECE_SLOTS // k):
            numbers = np.arange(start, min(count, start + PIECE_SLOTS // k))
            failed, due_ns = rng.random(len(numbers)) < 0.01, numbers * (10**11 // count)
            ordinals = exact[numbers[~failed] % queries]
            ordinals = np.where(rng.random(ordinals.shape) < 0.1, rng.integers(0, documents, ordinals.shape), ordinals)
            queue_ns, backend_ns, lag_ns = rng.exponential(2e5, (3, len(numbers))).astype(np.int64)
            columns = {
                "request_id": numbers,
                "query": numbers % queries,
                "worker": 0 * numbers,
                "due_ns": due_ns,
                "sent_ns": due_ns + lag_ns,
                "answered_ns": pa.array(due_ns + lag_ns + queue_ns + backend_ns, mask=failed),
                "blocked_ns": 0 * numbers,
                "outcome": failed * Outcome.TIMEOUT,
                "ids": as_lists(dataset.documents.ids.take(ordinals.ravel()), k, failed),
                "queue_ns": queue_ns,
                "backend_ns": backend_ns,
            }
            columns |= dict.fromkeys(("error", "scores", "versions"), pa.nulls(len(numbers)))
            schema = log_schema(string_ids=text)
            writer.add(pa.table(columns).select(schema.names).cast(schema))
        writer.seal(TrialReport(scheduled=count, logged=count, duration_s=100, started_at=datetime.now(UTC)))


def score_stored(path):
    """In a process of its own, so that the peak memory is the scorer's."""
    run = Run.open(path)
    seconds, _ = best_of(1, lambda: score_run(run).to_json())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([seconds, peak]))


def log(names, folder):
    """From the files to the JSON, with seven measures and the reference and the files cached."""
    print("| Log | Time | Requests/s | Peak memory |\n|---|---|---|---|")
    for name in names:
        requests, k, documents, _, text = LOGS[name]
        command = [sys.executable, "-m", "benchmarks.scoring", "--folder", str(folder), "--logs", name, "--part"]
        if not (folder / name / "run0").exists():
            subprocess.run([*command, "write"], check=True)
        warm(folder / name)
        seconds, peak = json.loads(subprocess.run([*command, "score"], check=True, stdout=subprocess.PIPE).stdout)
        label = f"{requests:,} requests, k = {k:,}, {documents:,} {'text' if text else 'integer'} ids"
        print(f"| {label} | {seconds:.2f} s | {requests / seconds:,.0f} | {peak / 1e9:.2f} GB |")


def intervals():
    print("| Betting interval | Time |\n|---|---|")
    for count in (1000, 100_000):
        units = Units(np.random.default_rng(0).binomial(10, 0.95, count) / 10, np.ones(count))
        print(f"| {count:,} queries | {best_of(5, lambda units=units: bounded_mean(units))[0] * 1e3:.2f} ms |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--part", choices=["task", "log", "intervals", "write", "score"], help="write and score are the halves of log"
    )
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    parser.add_argument("--folder", type=Path, help="keep the logs here, and use those already there")
    options = parser.parse_args()
    if options.part == "write":
        for name in options.logs:
            write_run(options.folder / name, *LOGS[name])
    if options.part == "score":
        score_stored(options.folder / options.logs[0] / "run0")
    # The logs come first, since a child's peak memory starts at its parent's.
    if options.part in (None, "log"):
        with tempfile.TemporaryDirectory() as scratch:
            log(options.logs, options.folder or Path(scratch))
    if options.part in (None, "task"):
        task()
    if options.part in (None, "intervals"):
        intervals()


if __name__ == "__main__":
    main()
