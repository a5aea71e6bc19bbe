"""Small datasets, and a served adapter."""

import subprocess
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pyarrow as pa

from recallbench.data import create_dataset
from tests.support import command_line


def vector_column(vectors):
    return pa.FixedSizeListArray.from_arrays(np.asarray(vectors, np.float32).ravel(), vectors.shape[1])


def small_dataset(out, *, rows=1_000, queries=200, dimension=16, metric="l2", seed=0):
    random = np.random.default_rng(seed)
    corpus = pa.table(
        {
            "id": np.arange(rows) * 7 + 3,
            "vector": vector_column(random.standard_normal((rows, dimension))),
            "price": random.uniform(0, 100, rows),
        }
    )
    vectors = random.standard_normal((queries, dimension), np.float32)
    return create_dataset(out, corpus=corpus, queries=vectors, metric=metric)


@contextmanager
def running(*arguments, **options):
    """The command in the background. It is killed at the end of the block, if it has not ended."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command_line(*arguments), stdout=pipe, stderr=pipe, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, timeout_s=60, process=None):
    """If only `process` can bring the condition about, its end is a failure at once."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        assert process is None or process.poll() is None, f"{process.args[0]} exited with {process.returncode}"
        time.sleep(0.05)
    return result


def problems_but_lateness(problems):
    """A busy machine can always make the generator late."""
    return [problem for problem in problems if "through the generator's own fault" not in str(problem)]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
