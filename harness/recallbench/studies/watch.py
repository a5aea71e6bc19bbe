"""A canary: a trickle of known queries to a production service, scored as they are answered. It keeps no log."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from prometheus_client import Metric

from recallbench.adapters import AdapterClient
from recallbench.adapters.exposition import counter, gauge
from recallbench.base.errors import BadInput, RecallbenchError, RunFailed
from recallbench.base.progress import SILENT, Progress
from recallbench.loadgen import Generator, Load, Plan
from recallbench.loadgen.mixes import Mix
from recallbench.monitoring import Monitor, Totals
from recallbench.records import with_query_rows
from recallbench.runner import Job, RunSettings, Service
from recallbench.runner.fitness import probe, require_fit
from recallbench.scoring import parse_goal
from recallbench.settings import flag_name
from recallbench.studies.snapshots import Snapshot, files_of

DEFAULT_RATE = 2.0
DEFAULT_METRICS_LISTEN = "127.0.0.1:9464"
MAX_RATE = 1_000.0

_SETTINGS = {
    *("target", "param", "k", "split", "filter", "measure", "require", "rate", "duration", "deadline", "seed"),
    *("transport", "connections", "tls", "tls_ca", "tls_cert", "tls_key", "metrics_listen", "metrics_linger"),
}
_LONGEST_ROUND_S, _SHORTEST_ROUND_S = 30.0, 0.1
# A round makes up for the pause before it, by this factor at most.
_CATCH_UP = 1.25
# Locust's master keeps a count for every second of its life.
_GENERATOR_LIFE_S = 3600.0
_RETRY_S = 5.0
_CALL_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Watched:
    """A canary's whole life."""

    totals: Totals
    refreshes: int
    reference_age_s: float

    def to_json(self) -> dict[str, object]:
        requests = self.totals.requests
        return {
            "requests": {"scheduled": sum(requests.values()), **requests},
            "measures": {name: {"value": mean} for name, mean in self.totals.quality.means.items()},
            "faults": dict(self.totals.quality.faults),
            "refreshes": self.refreshes,
            "reference_age_s": self.reference_age_s,
        }


def watch(data: Path | str, settings: RunSettings, *, refresh_s: float = 30.0, progress: Progress = SILENT) -> Watched:
    """Until Ctrl-C, or for `settings.duration`. `settings.require` sets the goals that alerts hold the figures to.

    Every `refresh_s` it looks whether `data` has been replaced, and at what the target says of itself.
    """
    plain = RunSettings(target="any")
    for name, value in vars(settings).items():
        if name not in _SETTINGS and value != getattr(plain, name):
            raise BadInput(f"{flag_name(name)} does not apply to a canary, which only reads a --target.")
    if wrong := [goal for goal in map(parse_goal, settings.require) if not goal.measure]:
        raise BadInput(f"A canary's goal is on a measure, as in 'ann_recall@10>=0.95', and {wrong[0]} is not.")
    if (settings.rate or 0) > MAX_RATE:
        raise BadInput(f"A canary's --rate is at most {MAX_RATE:,.0f}. For a load test, use `recallbench run`.")
    if not _SHORTEST_ROUND_S <= refresh_s <= 86400:
        raise BadInput("--refresh must be from 100ms to 1d.")
    if settings.rate is None:
        settings = replace(settings, rate=DEFAULT_RATE)
    if settings.metrics_listen is None:
        # Nobody may be scraping an address that nobody asked for.
        settings = replace(settings, metrics_listen=DEFAULT_METRICS_LISTEN, metrics_linger=0)
    return _Canary(Path(data), settings, refresh_s, progress).run()


class _Canary:
    """Sends in rounds. A thread prepares each new dataset meanwhile, so a long reference does not silence it."""

    def __init__(self, data: Path, settings: RunSettings, refresh_s: float, progress: Progress) -> None:
        self._data, self._settings, self._refresh_s, self._progress = data, settings, refresh_s, progress
        self._monitor = Monitor(settings, progress, self._metrics)
        self._random = np.random.default_rng(settings.seed)
        self._in_use: Snapshot | None = None
        self._refreshes = 0
        self._target_rows: int | None = None
        # What is wrong just now, by subject.
        self._troubles: dict[str, str] = {}
        self._ended = threading.Event()
        self._end_s = math.inf

    def run(self) -> Watched:
        with self._monitor:
            self._newest = Snapshot.take(self._data, self._settings, self._monitor, self._progress, None)
            self._endpoint = Service(self._newest.job, SILENT).endpoint
            self._check_target(at_start=True)
            self._progress.say(f"Watching {self._endpoint.address}, at {self._settings.rate:g} requests a second.")
            threading.Thread(target=self._keep_checking, name="canary-checks", daemon=True).start()
            try:
                self._keep_sending()
            except KeyboardInterrupt:
                self._monitor.end_at_once()
            finally:
                self._ended.set()
        return Watched(self._monitor.totals, self._refreshes, (self._in_use or self._newest).age_s)

    def _keep_sending(self) -> None:
        while time.monotonic() < self._end_s:
            try:
                with Generator() as generator:
                    generator.wait_ready()
                    if self._end_s == math.inf and self._settings.duration is not None:
                        self._end_s = time.monotonic() + (self._settings.duration_s or 0)
                    until_s = min(time.monotonic() + _GENERATOR_LIFE_S, self._end_s)
                    while time.monotonic() < until_s:
                        self._send(generator, self._take_newest(), until_s)
            except RunFailed as error:
                self._note("generator", f"The load generator failed, and starts again. {error}")
                time.sleep(_RETRY_S)

    def _take_newest(self) -> Snapshot:
        last, newest = self._in_use, self._newest
        if last is not newest:
            self._in_use, self._order = newest, _query_order(newest.job, self._random)
            self._owed, self._counted_s = 1.0, time.monotonic()
        if last and last is not newest:
            self._refreshes += 1
            self._progress.say(f"Now scoring against the refreshed {self._data}.")
        return newest

    def _send(self, generator: Generator, snapshot: Snapshot, until_s: float) -> None:
        """Rounds, for as long as this snapshot is the newest."""
        rate = self._settings.rate or DEFAULT_RATE
        with self._monitor.trial(snapshot.subject, "load") as observe:
            while snapshot is self._newest and (now_s := time.monotonic()) < until_s:
                round_s = min(self._refresh_s, _LONGEST_ROUND_S, until_s - now_s)
                # Pauses are longest while the service is down, so without this an outage would weigh too little.
                self._owed += rate * (now_s + round_s - self._counted_s)
                self._owed, self._counted_s = min(self._owed, _CATCH_UP * rate * round_s + 1), now_s + round_s
                if count := int(self._owed):
                    self._owed -= count
                    self._round(generator, snapshot.job, count, max(count / round_s, rate), observe)
                time.sleep(max(now_s + round_s - time.monotonic(), 0))

    def _round(
        self, generator: Generator, job: Job, count: int, rate: float, observe: Callable[[pa.Table], None]
    ) -> None:
        chosen = list(islice(self._order, count))
        query_rows = job.requests.query_rows[chosen]
        plan = Plan(
            endpoint=self._endpoint,
            requests=[job.requests.messages[position] for position in chosen],
            load=Load(rate=min(rate, 2 * MAX_RATE), arrivals="constant", mix="once"),
            transport=job.settings.effective_transport,
            connections=job.settings.effective_connections,
            string_ids=job.dataset.string_ids,
            deadline_s=job.settings.deadline_s,
        )
        if generator.run(plan, lambda piece: observe(with_query_rows(piece, query_rows))).interrupted:
            raise KeyboardInterrupt
        self._note("generator", None)

    def _keep_checking(self) -> None:
        while not self._ended.wait(self._refresh_s):
            try:
                self._check_dataset()
                self._note("dataset", None)
            except Exception as error:
                # Whatever is wrong with a new dataset, the old one still serves, and the next may be sound.
                self._note("dataset", f"Keeping the dataset that is in use. {error}")
            self._check_target()

    def _check_dataset(self) -> None:
        last = self._newest
        if files_of(self._data) != last.files:
            self._newest = Snapshot.take(self._data, self._settings, self._monitor, SILENT, last)
            last.give_way_to(self._newest)

    def _check_target(self, *, at_start: bool = False) -> None:
        """The wrong service is refused at the start. Later it is a finding, since its users get it too."""
        job = self._newest.job
        try:
            with AdapterClient(self._endpoint, timeout_s=_CALL_TIMEOUT_S) as client:
                description = client.describe(job.settings.search_params)
                self._target_rows = description.rows if description and description.HasField("rows") else None
                require_fit(job, description)
                if at_start:
                    probe(job, client)
        except RecallbenchError as error:
            if isinstance(error, RunFailed):
                self._target_rows = None
                self._note("reach", f"Requests score 0 until the target answers. {error}")
            elif at_start:
                raise
            else:
                self._note("fit", str(error))
        else:
            if "reach" in self._troubles:
                self._progress.say(f"{self._endpoint.address} answers again.")
            self._note("reach", None)
            self._note("fit", None)

    def _note(self, subject: str, trouble: str | None) -> None:
        """Said once for each spell, so that weeks of one trouble are one line."""
        if trouble is None:
            self._troubles.pop(subject, None)
        elif subject not in self._troubles:
            self._troubles[subject] = trouble
            self._progress.say(trouble)

    def _metrics(self) -> Iterator[Metric]:
        if (snapshot := self._in_use) is None:
            return
        yield gauge("reference_age_seconds", "Since the dataset in use was imported.", snapshot.age_s)
        yield gauge("reference_rows", "Vectors in the dataset in use.", len(snapshot.job.dataset.vectors))
        yield counter("reference_refreshes", "Times that a new dataset was taken into use.", self._refreshes)
        yield gauge("reference_unreadable", "1 while the dataset's folder cannot be used.", "dataset" in self._troubles)
        yield gauge("target_rows", "Vectors that the service says it holds.", self._target_rows)
        meaning = "1 while the service refuses the canary, or differs from the dataset in space, metric or abilities."
        yield gauge("target_mismatch", meaning, "fit" in self._troubles)


def _query_order(job: Job, random: np.random.Generator) -> Iterator[int]:
    """Positions among the job's requests, in the mix of a run, without end."""
    assert job.load
    weights = job.queries.weights[job.requests.query_rows]
    blocks = Mix.parse(job.load.mix).draw(len(weights), weights, random, 1024)
    return (position for block in blocks for position in block.tolist())
