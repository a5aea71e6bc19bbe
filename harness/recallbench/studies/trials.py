"""The runs that one search makes on validation queries, and the cheapest of them that meets the goals."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from recallbench.base.errors import RunFailed
from recallbench.runner import Bench, Job, RunSettings, Service, measure_interleaved
from recallbench.scoring import Scores, parse_goal
from recallbench.studies.builds import MOST_INTERLEAVED
from recallbench.studies.changes import manifest_of, memory_boundary
from recallbench.studies.objectives import BUILD_SUBJECTS, Objective, parse_objective
from recallbench.studies.study_folder import set_aside

_LATENESS = ("send_lag", "goal_send_lag", "write_lag")
_ATTEMPTS = 3
_LEAST_PROBE_DEADLINE_S = 5.0


@dataclass(frozen=True, eq=False)
class Trial:
    settings: RunSettings
    scores: Scores

    @property
    def label(self) -> str:
        return label_of(self.settings)

    @property
    def met(self) -> bool:
        return self.scores.valid and self.scores.goals_met

    @property
    def shortfall(self) -> str:
        """Why it does not qualify."""
        if self.scores.problems:
            return f"the run is invalid: {self.scores.problems[0].message.rstrip('.')}"
        return "; ".join(f"{goal.goal} is not met: {goal.reason}" for goal in self.scores.goals if not goal.met)


class Trials:
    def __init__(self, bench: Bench, job: Job, folder: Path, objective: Objective) -> None:
        """`job` holds the validation queries."""
        self._bench, self._job, self._folder = bench, job, folder
        self.objective = objective
        self.goals = [parse_goal(text) for text in job.settings.require]
        self.candidates: list[Trial] = []
        self.probes: list[Trial] = []

    @property
    def best(self) -> Trial | None:
        return min((trial for trial in self.candidates if trial.met), key=self.cost, default=None)

    @property
    def leaders(self) -> list[Trial]:
        """The best of each kind of cost. There are several only if memory is the cost, and covers unlike things."""
        ranked = sorted((trial for trial in self.candidates if trial.met), key=self.cost)
        leaders: dict[str | None, Trial] = {}
        for trial in ranked:
            if (kind := self._kind(trial.scores)) is not None:
                leaders.setdefault(kind, trial)
        return list(leaders.values()) or ranked[:1]

    def unjudged_rivals(self, chosen: Trial) -> list[Trial]:
        """Candidates that might have been cheaper, had the generator kept up. Lateness moves only loaded figures."""
        late = (trial for trial in self.candidates if not trial.scores.valid)
        return [trial for trial in late if not self._is_ruled_out(trial, chosen)]

    def to_beat(self, scores: Scores) -> Trial | None:
        """The best of those that this run's cost can be ranked against."""
        kind = self._kind(scores)
        return next((trial for trial in self.leaders if kind in (None, self._kind(trial.scores))), None)

    def cost(self, trial: Trial) -> tuple[float, float]:
        """Lower is cheaper. Of those that tie, as one build's do on memory, the quicker."""
        value, median = self.objective.estimate(trial.scores).value, trial.scores.timing.latency_ms["p50"].value
        return math.inf if value is None else value, math.inf if median is None else median

    def measure(self, service: Service, sweep: Sequence[RunSettings]) -> list[Trial]:
        """Whole runs, under the load that was asked for."""
        made = len(self.candidates)
        for start in range(0, len(sweep), MOST_INTERLEAVED):
            runs = [
                (service, self._prepared(settings), self._folder / f"validation-{made + start + number:02}")
                for number, settings in enumerate(sweep[start : start + MOST_INTERLEAVED], 1)
            ]
            for run, scores in zip(runs, measure_interleaved(self._bench, runs), strict=True):
                trial = Trial(run[1].settings, until_valid(self._bench, *run, scores))
                self.candidates.append(trial)
                self._bench.progress.say(f"{trial.label}: {trial.shortfall or 'every goal is met'}.")
        return self.candidates[made:]

    def probe(self, service: Service, settings: RunSettings) -> Trial:
        """Each query once, with no warm-up or floor: the quality that the index gives when no load takes any away."""
        quick = replace(
            settings.unloaded(),
            warmup=0,
            cache="warm",
            deadline=max(settings.deadline_s, _LEAST_PROBE_DEADLINE_S),
            measure=[*settings.measure, *(goal.subject for goal in self.goals if goal.measure)],
            require=(),
        )
        path = self._folder / "probes" / f"{len(self.probes) + 1:02}"
        [scores] = measure_interleaved(self._bench, [(service, replace(self._prepared(quick), load_only=True), path)])
        require_whole(scores)
        self.probes.append(Trial(settings, scores))
        self._bench.progress.say(f"Probed {label_of(settings)}: {self.quality_of(scores)}.")
        return self.probes[-1]

    def quality_of(self, scores: Scores) -> str:
        """The measures that the goals name, in words."""
        measures = map(parse_objective, dict.fromkeys(goal.subject for goal in self.goals if goal.measure))
        return ", ".join(f"{one.name} {one.show(one.estimate(scores))}" for one in measures)

    def _is_ruled_out(self, late: Trial, chosen: Trial) -> bool:
        scores = on_time(late.scores)
        if self.objective.name in BUILD_SUBJECTS and self.cost(late)[0] >= self.cost(chosen)[0]:
            return self._kind(scores) in (None, self._kind(chosen.scores))
        unloaded = scores.unloaded_measures or scores.measures
        if any((unloaded[goal.subject].value or 0) < goal.threshold for goal in self.goals if goal.subject in unloaded):
            return True
        return any(not goal.check(scores).met for goal in self.goals if goal.subject in BUILD_SUBJECTS)

    def _kind(self, scores: Scores) -> str | None:
        return memory_boundary(manifest_of(scores)) if self.objective.name == "memory" else None

    def _prepared(self, settings: RunSettings) -> Job:
        return Job.prepare(self._job.dataset, settings, self._job.queries)


def until_valid(bench: Bench, service: Service, job: Job, path: Path, scores: Scores | None = None) -> Scores:
    """A run in which the generator fell behind says nothing of the service, so it is made again. A miss never is."""
    for _ in range(_ATTEMPTS - (scores is not None)):
        if scores is not None:
            require_whole(scores)
            if scores.valid:
                break
            bench.progress.say(f"{scores.problems[0].message} Measuring again.")
            set_aside(path)
        [scores] = measure_interleaved(bench, [(service, job, path)])
    assert scores is not None
    return scores


def label_of(settings: RunSettings) -> str:
    parameters = (
        f"{name}={value}" for part in (settings.build_params, settings.search_params) for name, value in part.items()
    )
    # Reports quote this, so it names a plug-in without the folders that it is in.
    service = re.sub(r"^[^:]*/(?=[^/:]+\.py:)", "", str(settings.backend or settings.target))
    return " ".join([service, *parameters])


def on_time(scores: Scores) -> Scores:
    """As if the generator had not been late, which has no bearing on unloaded quality, or on an index's size."""
    return replace(scores, findings=tuple(found for found in scores.findings if found.check not in _LATENESS))


def require_whole(scores: Scores) -> None:
    if broken := on_time(scores).problems:
        raise RunFailed(f"{broken[0]} What was logged is in {scores.path}.")
