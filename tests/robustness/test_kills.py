"""Each long command is killed outright at random moments. No process stays, nothing is lost, and the next one works."""

import random
import shlex
import shutil
import subprocess
import time
from contextlib import suppress

import psutil
import pyarrow.parquet as pq
import pytest

from recallbench.data import Dataset
from recallbench.records import Run
from tests.runner.fixtures import is_gone, running, small_dataset, vector_column, wait_for
from tests.support import ROOT, recallbench

pytestmark = pytest.mark.slow

KILLS = 3
LOAD = "--backend faiss:Flat --warmup 0.1s --duration 0.3s --deadline 10s"
COMMANDS = {
    "import": "import --corpus corpus.parquet --hold-out 50 --metric l2 --out OUT",
    "add-queries": "add-queries data --name OUT --exclude-self --query-count 100",
    "export": f"export {ROOT}/benchmarks/command_inputs.py:Stored --connect corpus.parquet --out OUT",
    "reference": "reference data -k 200 --export OUT.parquet",
    "run": f"run data {LOAD} --rate 200 --out OUT",
    "replay": "replay first --out OUT",
    "score": "score first --export-trec OUT.trec",
    "report": "report first --out OUT.html",
    "tune": f"tune data {LOAD} --rate 200 --require ann_recall@10>=0.5 --out OUT",
    "capacity": f"capacity data {LOAD} --rate 100 --max-rate 100 --require mean<=1s --out OUT",
    "selectivity": f"selectivity data {LOAD} --rate 200 --column price --keep 10% --out OUT",
    "dims": "dims data --dims 4,8 --margin 0.9 --out OUT",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_killed_command_loses_nothing_that_was_finished_and_the_next_one_works(name, seed, tmp_path, monkeypatch):
    monkeypatch.setenv("RECALLBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    data = small_dataset(tmp_path / "data", rows=100_000, queries=400)
    pq.write_table(
        data.attributes(["id", "price"]).append_column("vector", vector_column(data.vectors)), "corpus.parquet"
    )
    recallbench("run", "data", *LOAD.split(), "--rate", 200, "--out", "first", code=(0, 3))

    def arguments(out):
        return shlex.split(COMMANDS[name].replace("OUT", out))

    def finish(out):
        # A busy machine may make the generator late. Nothing else may go wrong.
        done = recallbench(*arguments(out), code=(0, 3))
        assert "Error:" not in done.stderr, done.stderr

    started = time.monotonic()
    finish("whole")
    whole_s, moments = time.monotonic() - started, random.Random(f"{name} {seed}")
    for number in range(KILLS):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        descendants = []
        with running(*arguments(f"killed{number}")) as command, suppress(psutil.Error):
            with suppress(subprocess.TimeoutExpired):
                command.wait(moments.uniform(0.2, 1) * whole_s)
            descendants = psutil.Process(command.pid).children(recursive=True)
        wait_for(lambda left=descendants: all(map(is_gone, left)))
    finish("next")

    assert Dataset.open("data").hashes == data.hashes
    # A manifest appears only in a dataset that is whole, and scores only in a run that is.
    for scores in tmp_path.rglob("scores.json"):
        Run.open(scores.parent).verify()
    for vectors in tmp_path.glob("[!.]*/vectors.npy"):
        assert len(Dataset.open(vectors.parent).vectors) >= 99_950
    for exported in (*tmp_path.glob("killed*.trec"), *tmp_path.glob("killed*.parquet")):
        assert exported.read_bytes() == exported.with_stem("whole").read_bytes()
