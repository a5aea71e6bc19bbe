"""The time and memory of each command and of its Python function, on an input and on one ten times as large.

python -m benchmarks.commands [--part help|overhead|queries|wide] [--only STEP]... [--all-functions]

A child's peak memory starts at its parent's, so this process imports nothing heavy.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from recallbench.cli.dispatch import COMMANDS

RECALLBENCH = (sys.executable, "-m", "recallbench")
INPUTS = Path(__file__).with_name("command_inputs.py")
REPEATS = 3


@dataclass(frozen=True)
class Step:
    """A command, and the call that does the same. Both run in a folder that earlier steps have filled."""

    name: str
    command: str
    # What `call` imports from `recallbench`, such as "data.import_dataset".
    imports: str
    call: str
    needs: tuple[str, ...] = ("import",)


@dataclass(frozen=True)
class Part:
    title: str
    # By column heading: rows, dimension, queries, and whether each has a filter.
    sizes: dict[str, tuple[int, int, int, bool]]
    k: int
    steps: tuple[str, ...]


_FLAT = "--backend faiss:Flat -k {k} --warmup 0"
_SETTINGS = "RunSettings(backend='faiss:Flat', k={k}, warmup=0"
_RUN = ("import", "run")
STEPS = (
    Step(
        "import",
        "import --corpus ../corpus.parquet --queries ../queries.parquet --judgments ../queries-judgments.parquet "
        "--metric cosine --out data",
        "data.import_dataset",
        "import_dataset('data', corpus='../corpus.parquet', queries='../queries.parquet', "
        "judgments='../queries-judgments.parquet', metric='cosine')",
        (),
    ),
    Step(
        "add-queries",
        "add-queries data --name more --queries ../more.parquet --judgments ../more-judgments.parquet",
        "data.add_queries",
        "add_queries('data', 'more', '../more.parquet', judgments='../more-judgments.parquet')",
    ),
    Step(
        "export",
        "export '{inputs}:Stored' --connect ../corpus.parquet --attribute price --out exported",
        "runner.export.export_dataset",
        "export_dataset('{inputs}:Stored', 'exported', connect='../corpus.parquet', attributes=['price'])",
        (),
    ),
    Step(
        "reference",
        "reference data -k {k} --export exact.parquet",
        "data.Dataset reference.exact_reference reference.export_reference",
        "data = Dataset.open('data'); queries = data.queries('all'); export_reference(data, queries, "
        "exact_reference(data, queries, {k} + 1).select(slice(None), {k}), Path('exact.parquet'))",
    ),
    Step(
        "run",
        f"run data {_FLAT} --out run",
        "runner.run runner.RunSettings",
        f"run('data', {_SETTINGS}), 'run')",
    ),
    Step("score", "score run", "records.Run scoring.score_run", "score_run(Run.open('run'))", _RUN),
    Step(
        "score --results",
        "score data --results exact.parquet",
        "data.Dataset data.read_results scoring.score_results",
        "score_results(read_results('exact.parquet'), dataset=Dataset.open('data'))",
        ("import", "reference"),
    ),
    Step("replay", "replay run --out again", "studies.replay.replay", "replay('run', 'again')", _RUN),
    Step("compare", "compare run run", "studies.comparison.compare_runs", "compare_runs('run', 'run')", _RUN),
    Step("report", "report run", "report.report", "report('run')", _RUN),
    Step(
        "dims",
        "dims data --dims 16 -k {k} --out dims",
        "studies.dims.compare_dimensions studies.dims.DimsSettings",
        "compare_dimensions('data', DimsSettings(dims=[16], k={k}), 'dims')",
    ),
    Step(
        "selectivity",
        f"selectivity data {_FLAT} --column price --keep 10% --out kept",
        "studies.selectivity.selectivity_sweep runner.RunSettings",
        f"selectivity_sweep('data', {_SETTINGS}), 'kept', column='price', shares=[0.1])",
    ),
    Step(
        "tune",
        f"tune data {_FLAT} --require ann_recall@{{k}}>=0.5 --out tuned",
        "studies.tuning.tune runner.RunSettings",
        f"tune('data', {_SETTINGS}, require=['ann_recall@{{k}}>=0.5']), 'tuned')",
    ),
    Step(
        "capacity",
        f"capacity data {_FLAT} --require mean<=1s --rate 20 --max-rate 20 --duration 0.2s --out capacity",
        "studies.capacity.capacity runner.RunSettings",
        f"capacity('data', {_SETTINGS}, require=['mean<=1s'], rate=20, duration=0.2), 'capacity', max_rate=20)",
    ),
    Step(
        "check",
        "check {address} --data data",
        "runner.checking.check v1.channels.Endpoint",
        "check(Endpoint('{address}'), 'data')",
    ),
    Step(
        "watch",
        "watch data --target {address} -k {k} --duration 1s --metrics-listen 127.0.0.1:0 --metrics-linger 0s",
        "studies.watch.watch runner.RunSettings",
        "watch('data', RunSettings(target='{address}', k={k}, rate=2, duration=1, "
        "metrics_listen='127.0.0.1:0', metrics_linger=0))",
    ),
)
_OF_BOTH = (
    "import",
    "reference",
    "run",
    "score",
    "score --results",
    "report",
    "dims",
    "replay",
    "selectivity",
    "tune",
    "capacity",
    "watch",
)
PARTS = {
    "queries": Part(
        "2,000 x 32, k = 10, a different filter for each query",
        {"10,000 queries": (2_000, 32, 10_000, True), "100,000 queries": (2_000, 32, 100_000, True)},
        10,
        (*_OF_BOTH, "add-queries", "compare"),
    ),
    "wide": Part(
        "1,536 dimensions, k = 1,000, 100 queries",
        {"2,000 documents": (2_000, 1536, 100, False), "20,000 documents": (20_000, 1536, 100, False)},
        1000,
        (*_OF_BOTH, "export", "check"),
    ),
}


@dataclass(frozen=True)
class Cost:
    seconds: float
    # Of the largest process, be it the command or one that it started.
    peak_bytes: int
    output: str

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.peak_bytes / 1e6:,.0f} MB"


def cost_of(arguments, folder):
    """A goal that is missed, or a run that is invalid, has cost its time all the same."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as messages:
        started = time.perf_counter()
        process = subprocess.Popen(arguments, cwd=folder, env=_environment(folder), stdout=output, stderr=messages)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        for file in (output, messages):
            file.seek(0)
        if not (printed := output.read()):
            sys.exit(f"{shlex.join(arguments)} failed:\n{messages.read()}")
        return Cost(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), printed)


def command_cost(step, folder, **values):
    return cost_of([*RECALLBENCH, *shlex.split(step.command.format(**values))], folder)


def function_cost(step, folder, **values):
    """The call alone, in a fresh process that has imported it."""
    lines = [
        "import time; from pathlib import Path",
        *("from recallbench.{} import {}".format(*name.rsplit(".", 1)) for name in step.imports.split()),
        f"started = time.perf_counter(); {step.call.format(**values)}; print(time.perf_counter() - started)",
    ]
    cost = cost_of([sys.executable, "-c", "\n".join(lines)], folder)
    return Cost(float(cost.output), cost.peak_bytes, "")


@contextmanager
def inputs(size):
    """Two folders beside the input files, so that a command and its function each start with an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, INPUTS, scratch, *(str(int(number)) for number in size)], check=True)
        folders = [Path(scratch, name) for name in ("command", "function")]
        for folder in folders:
            folder.mkdir()
        yield folders


@contextmanager
def served(folder):
    """Yields the address of the folder's dataset, and the seconds that `serve` took to print it."""
    arguments, started = [*RECALLBENCH, "serve", "faiss:Flat", "--data", "data"], time.perf_counter()
    with subprocess.Popen(
        arguments, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            yield server.stdout.readline().strip(), time.perf_counter() - started
        finally:
            server.terminate()


def _environment(folder):
    return {**os.environ, "RECALLBENCH_CACHE": str(folder / "cache")}


def time_steps(part, only, all_functions):
    wanted = [step for step in STEPS if step.name in part.steps and (not only or step.name in only)]
    steps = [step for step in STEPS if any(step is one or step.name in one.needs for one in wanted)]
    cells, headings = {}, [part.title]
    for number, (heading, size) in enumerate(part.sizes.items()):
        functions = all_functions or not number
        headings += [heading, *["From Python"] * functions]
        with inputs(size) as (for_commands, for_functions), ExitStack() as stack:
            values = {"k": part.k, "inputs": INPUTS}
            for step in steps:
                if "{address}" in step.command and "address" not in values:
                    values["address"], seconds = stack.enter_context(served(for_commands))
                    cells.setdefault("serve", []).extend([f"{seconds:.1f} s", *[""] * functions])
                row = cells.setdefault(step.name, [])
                row.append(command_cost(step, for_commands, **values))
                if functions:
                    row.append(function_cost(step, for_functions, **values))
                print(f"{step.name}:", *row, sep="  ", file=sys.stderr)
    _table(headings)
    for name, row in cells.items():
        _row([f"`{name}`", *row])


def time_help():
    seconds = {
        name: statistics.median(cost_of([*RECALLBENCH, *name.split(), "--help"], Path()).seconds for _ in range(3))
        for name in ("", *COMMANDS)
    }
    _table(["`--help`", "Time"])
    _row(["By itself", f"{seconds.pop(''):.2f} s"])
    _row([f"Of each of the {len(seconds)} commands", f"{min(seconds.values()):.2f} to {max(seconds.values()):.2f} s"])


def time_overhead():
    """What a run adds to its warm-up, its load and unloaded pass, and the loading and building of its index."""
    _table(["5,000 x 384, 500 queries", "The command", "Requests and index", "Added"])
    with inputs((5_000, 384, 1_000, False)) as (folder, _):
        command_cost(STEPS[0], folder)
        for label, load in (("Unloaded", []), ("500 requests/s", ["--rate", "500", "--duration", "1s"])):
            runs = []
            for _ in range(REPEATS):
                flags = ["--backend", "faiss:HNSW32", "--warmup", "0.5s", *load, "--json"]
                cost = cost_of([*RECALLBENCH, "run", "data", *flags], folder)
                own_s = _own_seconds(folder / json.loads(cost.output)["path"])
                runs.append((cost.seconds - own_s, cost.seconds, own_s))
            added_s, seconds, own_s = statistics.median_low(runs)
            spread = f"{min(runs)[0]:.2f} to {max(runs)[0]:.2f}"
            _row([label, f"{seconds:.2f} s", f"{own_s:.2f} s", f"{added_s:.2f} s ({spread})"])


def _own_seconds(run):
    index = json.loads((run / "index.json").read_text())
    trials = (json.loads(file.read_text()) for file in run.glob("log/*/trial.json") if file.parent.name != "floor-1")
    return index["ingest_s"] + index["build_s"] + sum(trial["report"]["duration_s"] for trial in trials)


def _table(headings):
    print()
    _row(headings)
    print("|---" * len(headings) + "|")


def _row(cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", choices=["help", "overhead", *PARTS])
    parser.add_argument("--only", action="append", choices=[step.name for step in STEPS], help="and what it needs")
    parser.add_argument("--all-functions", action="store_true", help="time the functions on the larger input too")
    options = parser.parse_args()
    for name, measure in (("help", time_help), ("overhead", time_overhead)):
        if options.part == name or not (options.part or options.only):
            measure()
    for name, part in PARTS.items():
        if options.part in (None, name):
            time_steps(part, options.only, options.all_functions)


if __name__ == "__main__":
    main()
