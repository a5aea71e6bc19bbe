"""A command starts processes before it knows that it will need them, and none outlives it."""

import subprocess
import sys

import pytest

from recallbench.base.imports import RESTFUL_BLAS
from recallbench.records import Run
from tests.runner.fixtures import small_dataset
from tests.support import recallbench

# Runs the command, and then lists the children that it started and those that it left.
WATCHED = """
import signal, subprocess, sys
from recallbench.cli.app import main

class Interrupter:
    def find_spec(self, name, *_):
        if name == interrupt_at:
            signal.raise_signal(signal.SIGINT)

interrupt_at, started, start = sys.argv.pop(1), [], subprocess.Popen.__init__
sys.meta_path.insert(0, Interrupter())
signal.signal(signal.SIGINT, signal.default_int_handler)
subprocess.Popen.__init__ = lambda child, *given, **named: started.append(child) or start(child, *given, **named)
try:
    main()
finally:
    print(len(started), sum(child.returncode is None for child in started))
"""


@pytest.mark.parametrize(
    ("interrupt_at", "flags", "code", "message", "started"),
    [
        ("typer", [], 3, "Interrupted.", 1),
        ("recallbench.runner", [], 3, "Interrupted.", 2),
        ("", ["--no-such-flag"], 2, "See --help.", 1),
        ("", [], 2, "missing", 2),
        ("", ["--help"], 0, "", 0),
    ],
)
def test_an_early_end_gives_one_message_and_leaves_no_process(tmp_path, interrupt_at, flags, code, message, started):
    command = [sys.executable, "-c", WATCHED, interrupt_at, "run", "missing", "--backend", "faiss:Flat", *flags]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert ended.returncode == code, ended.stderr
    assert message in ended.stderr and len(ended.stderr.splitlines()) == bool(message)
    assert ended.stdout.splitlines()[-1] == f"{started} 0"


def test_a_plug_in_keeps_its_own_blas_settings_and_the_floor_comes_last(tmp_path):
    data = small_dataset(tmp_path / "data").path
    plug_in = tmp_path / "plug.py"
    plug_in.write_text(
        "import os\n"
        "from recallbench.adapters.backends.faiss import FaissBackend\n"
        f"assert not os.environ.keys() & {set(RESTFUL_BLAS)}\n"
        "class Plain(FaissBackend): pass\n"
    )
    flags = ("--backend", f"{plug_in}:Plain", "--warmup", "0.1s", "--deadline", "1m", "--out", tmp_path / "run")
    recallbench("run", data, *flags, code=(0, 3))
    run = Run.open(tmp_path / "run")
    starts = [run.trials(phase)[0].report.started_at for phase in ("warmup", "unloaded", "floor")]
    assert starts == sorted(starts)
