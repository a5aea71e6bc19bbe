"""One run in the making. Its steps are apart so that a study can interleave the repeats of several."""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np
import pyarrow as pa

from recallbench.base.errors import BadInput, RecallbenchError, RunFailed
from recallbench.records import IndexStats, Phase, Run, with_query_rows
from recallbench.runner.bench import Bench
from recallbench.runner.fitness import probe
from recallbench.runner.job import Job
from recallbench.runner.provenance import run_manifest
from recallbench.runner.restorable import row_mismatch
from recallbench.runner.room import require_room
from recallbench.runner.service import Service
from recallbench.scoring import Scores, score_run
from recallbench.v1.retrieval_pb2 import DescribeResponse

_LABELS: dict[Phase, str] = {
    "floor": "Measuring the harness's floor",
    "warmup": "Warming up",
    "load": "Sending load",
    "unloaded": "Asking each query once",
}


class Measurement:
    """Call `repeat` for each repeat, then `finish`."""

    def __init__(self, bench: Bench, service: Service, job: Job, out: Path) -> None:
        self._bench, self._service, self._job = bench, service, job
        if "warmup" not in job.planned_trials:
            self._start_floor()
        bench.wait_until_idle()
        service.hold(job)
        description = service.describe(job)
        require_room(job, out, probe(job, service.client))
        manifest = run_manifest(job, out, description, *service.inspect(job), job.planned_trials)
        for caution in _cautions(job, description, manifest.index):
            bench.progress.say(caution)
        self._subject = bench.monitor.prepare(
            job.dataset,
            job.queries,
            job.settings,
            bench.progress,
            index=manifest.index,
            changing=job.settings.writing,
            eligibility=job.eligibility,
        )
        self.run = Run.create(out, manifest, job.queries, job.writes.changes if job.writes else None)
        # By Ctrl-C. Whoever has more runs to make should not start them.
        self.interrupted = False
        self._stopped = False
        self._asked = np.zeros(len(job.queries), np.bool_)

    def repeat(self, number: int) -> None:
        if self._stopped:
            return
        self._service.hold(self._job, fresh=self._job.settings.cache == "cold")
        if self._job.writes:
            self._repeat_with_writes(number)
        else:
            self._warm_up(number)
            self._trial(self._job.measured_phase, number)

    def finish(self) -> Scores:
        self._after_repeats()
        return self.score()

    def score(self) -> Scores:
        job = self._job
        try:
            scores = score_run(
                self.run, dataset=job.dataset, eligibility=job.eligibility, progress=self._bench.progress
            )
        except BadInput as error:
            raise RunFailed(f"{error} The run is in {self.run.path}.") from error
        self.run.save_scores(scores.to_json())
        return scores

    def complete(self) -> Scores:
        self.send()
        return self.score()

    def send(self) -> None:
        """Every trial in turn. After Ctrl-C, what was logged can be scored."""
        try:
            for number in range(self._job.settings.repeats):
                self.repeat(number)
            self._after_repeats()
        except KeyboardInterrupt:
            self.interrupted = True

    def _after_repeats(self) -> None:
        """The unloaded pass follows the load, so that it cannot warm a cache with the scored queries."""
        if not self._job.writes and not self._stopped:
            self._service.hold(self._job)
            self._conclude()
        self._trial("floor", 0)

    def _start_floor(self, _start_ns: int = 0) -> None:
        """While nothing is timed: beside the warm-up if there is one, since a core is then often idle."""
        if "floor" in self._job.planned_trials:
            self._bench.floor()

    def _conclude(self) -> None:
        if self._job.load and self._asked.any():
            self._trial("unloaded", 0)
        if not self._stopped:
            self._inspect_again()

    def _repeat_with_writes(self, number: int) -> None:
        """The last repeat concludes the run at once, while the index is still as its writes left it."""
        job = self._job
        with self._service.written_by(job) as writing:
            if job.settings.runbook:
                self._warm_up(number)
                for search in takewhile(lambda _: not self._stopped, range(job.planned_trials["writes"])):
                    writing.before_search(self.run, search)
                    self._trial(job.measured_phase, search)
            else:
                with writing.beside_load(self.run, number, lambda: self._stopped) as on_start:
                    self._warm_up(number)
                    self._trial("load", number, on_start)
            if number == job.settings.repeats - 1 and not self._stopped:
                writing.settle()
                self._conclude()

    def _warm_up(self, number: int) -> None:
        self._trial("warmup", number, self._start_floor)

    def _trial(self, phase: Phase, number: int, on_start: Callable[[int], None] | None = None) -> None:
        planned = self.run.manifest.planned_trials.get(phase, 0)
        if self._stopped or number >= planned:
            return
        if phase != "warmup":
            self._bench.wait_for_floor()
        endpoint = self._bench.floor().endpoint if phase == "floor" else self._service.endpoint
        # A query that the load never reached is in no figure, and there may be far more of those than it sent.
        job = self._job.asking(self._asked) if phase == "unloaded" and self._job.load else self._job
        query_rows = job.requests_of(phase).query_rows
        writer = self.run.start_trial(phase, number)

        logged = False

        def stop_reason() -> str | None:
            # A trial that had logged nothing could not be scored.
            return self._service.death() if logged and phase != "floor" else None

        def store(piece: pa.Table) -> None:
            nonlocal logged
            piece = with_query_rows(piece, query_rows)
            if phase == "load":
                self._asked[np.asarray(piece["query"])] = True
            writer.add(piece)
            observe(piece)
            logged = True

        label = _LABELS[phase] + (f" ({number + 1} of {planned})" if planned > 1 else "")
        try:
            with self._bench.monitor.trial(self._subject, phase) as observe:
                plan = job.plan(phase, number, endpoint)
                report = self._bench.generator.run(plan, store, self._bench.progress, label, on_start, stop_reason)
            writer.seal(report)
        except OSError as error:
            raise RunFailed(
                f"The log could not be written: {error.strerror}. `recallbench score {self.run.path}` scores the rest."
            ) from error
        self.interrupted = report.interrupted
        self._stopped = bool(report.interrupted or report.lost_workers or (report.stopped_early and phase != "warmup"))

    def _inspect_again(self) -> None:
        if (before := self.run.manifest.index) is None:
            return
        try:
            index, _ = self._service.inspect(self._job)
        except RecallbenchError as error:
            self._bench.progress.say(f"The index's statistics are from before the load. After it: {error}")
            index = before.model_copy(update={"evidence": {**before.evidence, "after_load": f"not proved: {error}"}})
        self.run = self.run.with_final_index(index) if index else self.run


def _cautions(job: Job, description: DescribeResponse | None, index: IndexStats | None) -> Iterator[str]:
    """What changes the meaning of the numbers, but may be just what the user's production service does."""
    if not job.writes and (mismatch := row_mismatch(job.dataset, description)):
        yield (
            f"The service {mismatch}. Answers are scored against the dataset, so rows that differ count as misses or "
            "as unknown. Export or load the data again."
        )
    if index and "caution" in index.evidence:
        yield index.evidence["caution"]


def measure_interleaved(bench: Bench, runs: Sequence[tuple[Service, Job, Path]]) -> list[Scores]:
    """Every run's first repeat, then every run's second, so that a drifting machine favours none of them."""
    return complete_interleaved([Measurement(bench, *run) for run in runs])


def complete_interleaved(measurements: Sequence[Measurement]) -> list[Scores]:
    def stop_if_interrupted(measurement: Measurement) -> None:
        if measurement.interrupted:
            raise RunFailed(f"Interrupted. What was logged is in {measurement.run.path.parent}.")

    for number in range(max((measurement.run.manifest.setup.repeats for measurement in measurements), default=0)):
        for measurement in measurements:
            if number < measurement.run.manifest.setup.repeats:
                measurement.repeat(number)
                stop_if_interrupted(measurement)
    scored = []
    for measurement in measurements:
        scored.append(measurement.finish())
        stop_if_interrupted(measurement)
    return scored
