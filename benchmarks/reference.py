"""The exact reference beside FAISS's flat index: `python -m benchmarks.reference [--row NAME]... [--words PATH]`.

Each side of each row runs in a fresh process, on the same threads. Ours is timed through `exact_reference` with an
empty cache, filters and all. FAISS's index and normalised vectors are made beforehand. In a filtered row neither side
pays for opening the corpus, and both start from the tenant column on disk. Such a row also gives FAISS's time for
`search` alone, the time that NumPy takes only to gather and multiply the rows, which limits any scan built on it, and
the time to read as many rows in order, which limits any scan at all.
"""

import argparse
import json
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
from threadpoolctl import threadpool_info, threadpool_limits

from recallbench.base.files import cache_folder
from recallbench.data import Dataset, Queries, create_dataset
from recallbench.data.hashing import file_hash
from recallbench.filters import parse_filter

QUERIES = 5_000
TENANTS = 1_000
CLUSTERED = {"10kx128": (10_000, 128), "1Mx128": (10**6, 128), "250kx768": (250_000, 768), "10Mx128": (10**7, 128)}
FILTER_ROWS = [f"1Mx128:l2:{k}:{kind}" for kind in ("1%", "tenants") for k in (10, 100)]
PLAIN_ROWS = [
    f"{data}:{metric}:{k}"
    for data in ("words", "1Mx128", "250kx768")
    for metric in ("cosine", "ip", "l2")
    for k in (10, 100)
]
ROWS = [*PLAIN_ROWS, "10kx128:l2:10", *FILTER_ROWS, "scale"]
# A side that is this quick is easily disturbed, so it runs several times, in turn with the others, for a median.
SHORT_S, SHORT_REPEATS = 2.0, 5
SCALE_REPEATS = 3


class Timed(NamedTuple):
    seconds: float
    # For FAISS, the part of that which is not making selectors. For the floor, the time only to read.
    inner_seconds: float
    ids: np.ndarray
    peak_bytes: int = 0


def clustered(rows: int, dimension: int, seed: int) -> Iterator[pa.RecordBatch]:
    """Points around 1,000 Gaussian centres, each with a tenant that is independent of its place."""
    centres = np.random.default_rng(0).standard_normal((1_000, dimension), np.float32)
    rng = np.random.default_rng(seed)
    for start in range(0, rows, 50_000):
        count = min(50_000, rows - start)
        points = centres[rng.integers(0, len(centres), count)] + 0.7 * rng.standard_normal((count, dimension), "f4")
        vectors = pa.FixedSizeListArray.from_arrays(points.ravel(), dimension)
        ids, tenants = np.arange(start, start + count), rng.integers(0, TENANTS, count)
        yield pa.record_batch({"id": ids, "vector": vectors, "tenant": tenants})


def prepare(name: str, words: Path | None) -> Path:
    folder = cache_folder("benchmarks") / f"reference-{name}"
    if folder.exists():
        return folder
    if name != "words":
        rows, dimension = CLUSTERED[name]
        queries = pa.Table.from_batches(clustered(QUERIES, dimension, 2))
        create_dataset(folder, corpus=clustered(rows, dimension, 1), queries=queries, metric="l2", synthetic=True)
    elif words is None:
        sys.exit("The word-vector rows need --words.")
    else:
        vectors = np.load(words)
        queries = vectors[np.random.default_rng(0).choice(len(vectors), QUERIES, replace=False)]
        create_dataset(folder, corpus=vectors, queries=queries, metric="l2")
    return folder


def time_ours(dataset: Dataset, queries: Queries, k: int, kind: str, threads: int) -> Timed:
    from recallbench.reference import exact_reference

    if kind == "1%":
        queries = queries.where(f"tenant < {TENANTS // 100}")
    elif kind == "tenants":
        queries = queries.where(pa.array([f"tenant = {each}" for each in queries.table["tenant"].to_pylist()]))
    if kind:
        parse_filter("id = 0", dataset.attribute_schema)  # Loads the SQL parser, as FAISS too is loaded already.
        # FAISS's index is in memory, so our ids are read and our file's pages mapped.
        _ = dataset.documents, dataset.vectors.reshape(-1)[:: mmap.PAGESIZE // 4].sum()
    started = time.perf_counter()
    reference = exact_reference(dataset, queries, k, threads=threads)
    seconds = time.perf_counter() - started
    return Timed(seconds, seconds, reference.ordinals)


def populations(dataset: Dataset, queries: Queries, kind: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each filter, its queries and its rows."""

    def by_tenant(tenants: np.ndarray) -> list[np.ndarray]:
        order = np.argsort(tenants.astype(np.uint16), kind="stable")  # NumPy's radix sort.
        return np.split(order, np.cumsum(np.bincount(tenants, minlength=TENANTS))[:-1])

    tenants = dataset.attributes(["tenant"])["tenant"].to_numpy()
    if kind == "1%":
        return [(np.arange(len(queries)), np.flatnonzero(tenants < TENANTS // 100))]
    groups = zip(by_tenant(queries.table["tenant"].to_numpy()), by_tenant(tenants), strict=True)
    return [(members, rows) for members, rows in groups if len(members)]


def share_out(work: Callable[..., object], items: list, threads: int) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda first: [work(*item) for item in items[first::threads]], range(threads)))


def time_floor(dataset: Dataset, queries: Queries, k: int, kind: str, threads: int) -> Timed:
    """From ready lists of rows and a corpus in memory to float32 products, with nothing selected or ranked."""
    vectors, groups = np.array(dataset.vectors), populations(dataset, queries, kind)
    passing = vectors[: sum(len(rows) for _, rows in groups)]
    started = time.perf_counter()
    share_out(np.max, [(part,) for part in np.array_split(passing, threads)], threads)
    reading_seconds = time.perf_counter() - started
    if len(groups) == 1:
        groups = [(members, groups[0][1]) for members in np.array_split(groups[0][0], 6 * threads)]

    def multiply(members: np.ndarray, rows: np.ndarray) -> None:
        vectors.take(rows, axis=0) @ np.ascontiguousarray(queries.vectors[members].T)

    with threadpool_limits(1):
        started = time.perf_counter()
        share_out(multiply, groups, threads)
        seconds = time.perf_counter() - started
    return Timed(seconds, reading_seconds, np.empty(0))


def time_faiss(dataset: Dataset, queries: Queries, k: int, kind: str, threads: int, selector: str) -> Timed:
    import faiss

    vectors, asked = dataset.vectors, queries.vectors
    if dataset.metric == "cosine":
        vectors, asked = np.array(vectors), asked.copy()
        faiss.normalize_L2(vectors)
        faiss.normalize_L2(asked)
    index = (faiss.IndexFlatL2 if dataset.metric == "l2" else faiss.IndexFlatIP)(dataset.dimension)
    index.add(vectors)

    def select(rows: np.ndarray) -> object:
        if selector == "array":
            return faiss.SearchParameters(sel=faiss.IDSelectorArray(rows))
        passes = np.zeros(len(vectors), bool)
        passes[rows] = True
        return faiss.SearchParameters(sel=faiss.IDSelectorBitmap(np.packbits(passes, bitorder="little")))

    def search(members: np.ndarray | slice, params: object, own_threads: int = 1) -> None:
        faiss.omp_set_num_threads(own_threads)
        found[members] = index.search(asked[members], k, params=params)[1]

    found = np.empty((len(asked), k), np.int64)
    started = time.perf_counter()
    searches: list[tuple[np.ndarray | slice, object]] = [(slice(None), None)]
    if kind:
        searches = [(members, select(rows)) for members, rows in populations(dataset, queries, kind)]
    searching = time.perf_counter()
    if len(searches) == 1:
        search(*searches[0], threads)
    else:
        # FAISS does not divide so few queries among its threads, so the tenants are shared out for it.
        share_out(search, searches, threads)
    ended = time.perf_counter()
    return Timed(ended - started, ended - searching, found)


def run_side(side: str, folder: Path, row: str, threads: int, out: Path) -> None:
    _, metric, k, kind = f"{row}:".split(":")[:4]
    manifest = Dataset.open(folder).manifest
    dataset = Dataset(folder, manifest.model_copy(update={"metric": metric}))
    arguments = dataset, dataset.queries("all"), int(k), kind, threads
    pa.array([0]).to_numpy()  # Arrow's first conversion imports pandas, if it is installed. Neither side is charged.
    if side == "ours":
        peak_bytes = watch_memory()
        timed = time_ours(*arguments)._replace(peak_bytes=peak_bytes())
    else:
        timed = time_floor(*arguments) if side == "floor" else time_faiss(*arguments, side)
    np.save(out, timed.ids)
    print(json.dumps([timed.seconds, timed.inner_seconds, timed.peak_bytes]))


def watch_memory() -> Callable[[], int]:
    """Gives the most that has been resident since now. The system's own peak would include the parent process's."""
    process, seen = psutil.Process(), [0]

    def watch() -> None:
        while True:
            seen[0] = max(seen[0], process.memory_info().rss)
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    return lambda: seen[0]


def peer_environment() -> dict[str, str]:
    """FAISS's wheel bundles an old OpenBLAS that misjudges new CPUs. Give it the kernel that NumPy's chose."""
    kernel = next((each["architecture"] for each in threadpool_info() if each["internal_api"] == "openblas"), None)
    environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_L2_SIZE"}
    newer = {"Cooperlake": "SkylakeX", "SapphireRapids": "SkylakeX"}  # Their float32 kernels are the same.
    return {"OPENBLAS_CORETYPE": newer.get(kernel, kernel), **environment} if kernel else environment


def measure(side: str, folder: Path, row: str, threads: int) -> Timed:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "ids.npy")
        environment = {
            **(os.environ if side in ("ours", "floor") else peer_environment()),
            "RECALLBENCH_CACHE": scratch,
        }
        command = [sys.executable, "-m", "benchmarks.reference", "--side", side, folder, row, str(threads), out]
        printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
        seconds, inner_seconds, peak_bytes = json.loads(printed)
        return Timed(seconds, inner_seconds, np.load(out), peak_bytes)


def warm(folder: Path) -> None:
    """Bring files into the system's cache, so that whoever runs first is not charged for the disk."""
    for path in filter(Path.is_file, folder.rglob("*")):
        file_hash(path)


def middle(runs: Sequence[Timed]) -> Timed:
    return sorted(runs, key=lambda timed: timed.seconds)[len(runs) // 2]


def compare(row: str, folder: Path, threads: int) -> bool:
    """Print the row, and say whether the lists agree."""
    warm(folder)
    peers = ("array", "bitmap") if row in FILTER_ROWS else ("flat",)
    runs: dict[str, list[Timed]] = {side: [] for side in ("ours", *peers, *(["floor"] if row in FILTER_ROWS else []))}
    for repeat in range(SHORT_REPEATS):
        for side, done in runs.items():
            # With an array, FAISS takes from 1 to 5 s on the same job, so one run could flatter us.
            if not repeat or side == "array" or done[0].seconds < SHORT_S:
                done.append(measure(side, folder, row, threads))
    median = {side: middle(done) for side, done in runs.items()}
    ours, agree = median["ours"], True
    for side in peers:
        peer = median[side]
        shared = np.mean([np.isin(mine, other).mean() for mine, other in zip(ours.ids, peer.ids, strict=True)])
        times = f"{ours.seconds:.2f} s | {peer.seconds:.2f} s ({side}) | {peer.seconds / ours.seconds:.2f}x"
        floor = median.get("floor")
        parts = f"{peer.inner_seconds:.2f} s | {floor.seconds:.2f} s | {floor.inner_seconds:.3f} s" if floor else "| |"
        print(f"| {row} | {times} | {parts} | {shared:.4%} | {ours.peak_bytes / 1e9:.2f} GB |", flush=True)
        # Float32 and the order of ties account for a few ids.
        agree &= bool(shared >= 0.99)
    return agree


def scale(small: Path, large: Path, threads: int) -> None:
    warm(small)
    warm(large)
    sizes = (small, "1Mx128:l2:10"), (large, "10Mx128:l2:10")
    turns = [[measure("ours", folder, row, threads) for folder, row in sizes] for _ in range(SCALE_REPEATS)]
    base, ours = map(middle, zip(*turns, strict=True))
    growth = f"{ours.seconds:.2f} s, {ours.seconds / base.seconds:.1f}x 1M's {base.seconds:.2f} s"
    print(f"| 10Mx128:l2:10 | {growth} | | | | | | | {ours.peak_bytes / 1e9:.2f} GB |", flush=True)


def main() -> None:
    if sys.argv[1:2] == ["--side"]:
        side, folder, row, threads, out = sys.argv[2:]
        run_side(side, Path(folder), row, int(threads), Path(out))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row", action="append", choices=ROWS, metavar="NAME", help=" ".join(ROWS).replace("%", "%%"))
    parser.add_argument("--words", type=Path, help="vocab/vectors of spaCy's en_core_web_lg 3.8.0")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--prepare", action="store_true", help="only make and cache the rows' data")
    options = parser.parse_args()
    # All the data comes first, so that a missing file or a full disk shows before anything is timed.
    names = {row: ["1Mx128", "10Mx128"] if row == "scale" else [row.split(":")[0]] for row in options.row or ROWS}
    folders = {row: [prepare(name, options.words) for name in needed] for row, needed in names.items()}
    if options.prepare:
        return
    header = "| Row | recallbench | FAISS | Speed-up | Its search | NumPy's floor | Reading | Same ids | Our peak RSS |"
    print(f"{header}\n{'|---' * 9}|")
    differing = []
    for row, needed in folders.items():
        if row == "scale":
            scale(*needed, options.threads)
        elif not compare(row, *needed, options.threads):
            differing.append(row)
    if differing:
        sys.exit(f"The lists of {', '.join(differing)} differ from FAISS's by more than rounding explains.")


if __name__ == "__main__":
    main()
