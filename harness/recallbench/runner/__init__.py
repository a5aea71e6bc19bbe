"""Starts the processes of a run, feeds the adapter, and keeps the log."""

from recallbench.runner.bench import Bench
from recallbench.runner.job import Job
from recallbench.runner.measurement import Measurement, complete_interleaved, measure_interleaved
from recallbench.runner.room import require_room
from recallbench.runner.running import fresh_folder, run
from recallbench.runner.service import Service
from recallbench.runner.serving import serve
from recallbench.settings import RunSettings

__all__ = [
    "Bench",
    "Job",
    "Measurement",
    "RunSettings",
    "Service",
    "complete_interleaved",
    "fresh_folder",
    "measure_interleaved",
    "require_room",
    "run",
    "serve",
]
