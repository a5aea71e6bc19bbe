"""Client CPU per request on a saturated pgvector, against VectorDBBench's client on the same table and index.

    python -m benchmarks.pgvector_client --vectors WORDS.npy --peer-python VENV/bin/python [--keep DIR] [--part PART]

VENV has `vectordb-bench[pgvector]`. PostgreSQL's programs must be on PATH. With --keep, the table is built once.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import psycopg
import pyarrow as pa
import pyarrow.compute as pc

from recallbench.adapters import AdapterClient, AdapterSpec, start_adapter
from recallbench.adapters.backends.pgvector.table import as_binary
from recallbench.adapters.client import search_request
from recallbench.loadgen import Generator, Load, Outcome, Plan
from recallbench.v1.arrays import Vectors
from tests.backends.postgres import running_postgres

TABLE = "words"
ROWS, QUERIES, K, EF_SEARCH = 50_000, 1_000, 10, 40
OURS, PEER, FLOOR = "recallbench", "VectorDBBench", "libpq alone"


@dataclass(frozen=True)
class Trial:
    client: str
    connections: int
    concurrency: int
    rate: float
    cpu_s: float  # For each request: the sender and the adapter, or the peer's searching processes.
    adapter_cpu_s: float = 0.0
    other_cpu_s: float = 0.0  # Locust's processes, and this one, which receives the log.


def ask_peer(python: Path, url: str, vectors: Vectors, **job: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder) / "vectors.npy", vectors)
        job |= {"url": url, "table": TABLE, "vectors": "vectors.npy", "k": K, "ef_search": EF_SEARCH}
        done = subprocess.run(
            [python.absolute(), "-P", Path(__file__).with_name("pgvector_peer.py").absolute()],
            input=json.dumps(job).encode(),
            stdout=subprocess.PIPE,
            cwd=folder,
            env={**os.environ, "LOG_LEVEL": "ERROR"},
            check=True,
        )
    return json.loads(done.stdout.splitlines()[-1])


def peer_trials(python: Path, url: str, queries: Vectors, concurrencies: Sequence[int], seconds: float) -> list[Trial]:
    results = ask_peer(python, url, queries, concurrencies=concurrencies, seconds=seconds)
    return [Trial(PEER, int(count), int(count), **result) for count, result in results.items()]


def floor_trial(url: str, queries: Vectors, connections: int, seconds: float) -> Trial:
    """What no client can avoid: a prepared statement on vectors that are encoded already, with nothing parsed."""
    encoded = [(as_binary(query),) for query in queries]
    statement = f"SELECT id FROM {TABLE} ORDER BY embedding <=> $1::vector LIMIT {K}".encode()

    def ask(_: int) -> int:
        with psycopg.connect(url, autocommit=True, options=f"-c hnsw.ef_search={EF_SEARCH}") as connection:
            libpq, count, end_s = connection.pgconn, 0, time.monotonic() + seconds
            libpq.prepare(b"search", statement)
            while time.monotonic() < end_s:
                if not libpq.exec_prepared(b"search", encoded[count % len(encoded)], (1,), 1).ntuples:
                    raise SystemExit("Some requests failed.")
                count += 1
            return count

    before_s = time.process_time()
    with ThreadPoolExecutor(connections) as pool:
        answers = sum(pool.map(ask, range(connections)))
    return Trial(FLOOR, connections, connections, answers / seconds, (time.process_time() - before_s) / answers)


def cpu_s(processes: Sequence[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def our_trials(
    url: str, queries: Vectors, connections: int, concurrencies: Sequence[int], seconds: float
) -> Iterator[Trial]:
    requests = [search_request(query, K, params={"ef_search": str(EF_SEARCH)}).SerializeToString() for query in queries]
    spec = AdapterSpec("pgvector:hnsw", {"table": TABLE}, url, threads=connections)
    with Generator() as generator, start_adapter(spec) as adapter:
        with AdapterClient(adapter.endpoint) as client:
            client.stats({"ef_search": str(EF_SEARCH)}, K)

        def run(concurrency: int, duration_s: float) -> tuple[Any, int, float]:
            pieces: list[pa.Table] = []
            load = Load(concurrency=concurrency, duration_s=duration_s)
            report = generator.run(Plan(endpoint=adapter.endpoint, requests=requests, load=load), pieces.append)
            log = pa.concat_tables(pieces)
            if not pc.all(pc.equal(log["outcome"], Outcome.OK)).as_py():
                raise SystemExit("Some requests failed.")
            return report, len(log), pc.max(log["answered_ns"]).as_py() / 1e9

        run(max(concurrencies), 0.3)
        this = psutil.Process()
        everything = [this, *(each for each in this.children(recursive=True) if "postgres" not in each.name())]
        server = [psutil.Process(adapter.pid)]
        for concurrency in concurrencies:
            adapter_s, all_s = -cpu_s(server), -cpu_s(everything)
            report, answers, elapsed_s = run(concurrency, seconds)
            adapter_s, all_s = adapter_s + cpu_s(server), all_s + cpu_s(everything)
            timed_s = adapter_s + report.workers[0].cpu_s
            costs = (each / answers for each in (timed_s, adapter_s, all_s - timed_s))
            yield Trial(OURS, connections, concurrency, answers / elapsed_s, *costs)


def show(trials: Sequence[Trial]) -> None:
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.client, trial.connections, trial.concurrency].append(trial)
    print("| Client | Connections | In flight | Answers/s | CPU µs a request | Of which adapter | Locust and log |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for (client, connections, concurrency), group in sorted(groups.items()):
        rate, *costs = (
            statistics.median(getattr(trial, name) for trial in group)
            for name in ("rate", "cpu_s", "adapter_cpu_s", "other_cpu_s")
        )
        cells = " | ".join(f"{1e6 * cost:.0f}" if cost else "" for cost in costs)
        print(f"| {client} | {connections} | {concurrency} | {rate:,.0f} | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vectors", type=Path, required=True)
    parser.add_argument("--peer-python", type=Path, required=True)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--part", choices=("build", "ours", "peer"))
    parser.add_argument("--connections", type=int, nargs="+", default=[2, 4])
    parser.add_argument(
        "--in-flight", type=int, nargs="+", default=[4, 64, 256], help="ours; the peer has one a connection"
    )
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()

    words = np.load(options.vectors, mmap_mode="r")
    sample = words[np.random.default_rng(0).choice(len(words), ROWS + QUERIES, replace=False)]
    corpus, queries = sample[:ROWS], sample[ROWS:]
    with running_postgres(options.keep, shared_buffers="1GB", maintenance_work_mem="1GB") as server:
        if server.sql("SELECT to_regclass('pgvector_index')") == [(None,)]:
            ask_peer(options.peer_python, server.url, corpus)
            server.sql("VACUUM ANALYZE")
        server.sql("CREATE EXTENSION IF NOT EXISTS pg_prewarm")
        server.sql("SELECT pg_prewarm(%s), pg_prewarm('pgvector_index')", (TABLE,))
        trials: list[Trial] = []
        for _ in range(options.repeats):
            if options.part in (None, "ours"):
                for connections in options.connections:
                    trials += our_trials(server.url, queries, connections, options.in_flight, options.seconds)
                    trials.append(floor_trial(server.url, queries, connections, options.seconds))
            if options.part in (None, "peer"):
                trials += peer_trials(options.peer_python, server.url, queries, options.connections, options.seconds)
    show(trials)


if __name__ == "__main__":
    main()
