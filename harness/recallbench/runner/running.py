"""One run, from a dataset to its scores."""

import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

from recallbench.adapters import RunningAdapter
from recallbench.base.files import require_unused
from recallbench.base.progress import SILENT, Progress
from recallbench.data import Dataset, open_dataset
from recallbench.loadgen import Generator
from recallbench.runner.bench import Bench
from recallbench.runner.job import Job
from recallbench.runner.measurement import Measurement
from recallbench.runner.room import require_room
from recallbench.runner.service import Service
from recallbench.scoring import Scores
from recallbench.settings import RunSettings


def run(
    data: Dataset | Path | str,
    settings: RunSettings,
    out: Path | str | None = None,
    *,
    generator: Generator | None = None,
    adapter: RunningAdapter | None = None,
    progress: Progress = SILENT,
) -> Scores:
    """Measure a backend or a target, keep the run in `out` (by default under `runs/`), and score it.

    `generator` and `adapter` are ones already started as `settings` say. They end with the run.
    """
    folder = Path(out) if out else fresh_folder(settings.backend or "target")
    require_unused(folder)
    with Bench(settings, progress, generator) as bench:
        job = Job.prepare(open_dataset(data), settings)
        require_room(job, folder)
        with Service(job, progress, started=adapter) as service:
            measurement = Measurement(bench, service, job, folder)
            measurement.send()
            # Nothing is timed any more, so the processes end, and give up their memory, while the log is scored.
            with ThreadPoolExecutor(2) as aside:
                endings = aside.submit(service.stop), aside.submit(bench.stop)
                scores = measurement.score()
            for ending in endings:
                ending.result()
            return scores


def fresh_folder(label: str) -> Path:
    """A name under `runs/` that sorts by time, and that no other command can have chosen."""
    slug = re.sub(r"[^a-z0-9]+", "-", Path(label).name.lower())[:40].strip("-")
    return Path("runs") / f"{datetime.now():%Y%m%d-%H%M%S}-{slug}-{secrets.token_hex(2)}"
