"""The highest offered rate that meets some goals: found by bracketing, then confirmed by repeats."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from recallbench.base.errors import BadInput
from recallbench.base.files import reserved, write_text
from recallbench.base.progress import SILENT, Progress
from recallbench.data import Dataset, open_dataset
from recallbench.runner import Bench, Job, RunSettings, Service, fresh_folder, measure_interleaved
from recallbench.scoring import Scores, parse_goal
from recallbench.studies.bracketing import LEAST_RATE, Starved, Verdict, highest_rate
from recallbench.studies.changes import manifest_of
from recallbench.studies.objectives import BUILD_SUBJECTS
from recallbench.studies.trial_verdict import judge_trial
from recallbench.studies.trials import on_time, require_whole

# A search from 1/s would only waste time, so this rate is free to mean "choose".
ANY_RATE = 1.0

_DURATION_S = 5.0
_WARMUP_S = 1.0
# A trial that expects fewer might log none, and could not be scored.
_FEWEST_REQUESTS = 12
_CONFIRMATIONS = 3
# A confirmation runs up to this many times longer, if a goal needs more requests to be shown.
_MOST_LENGTHENING = 10


@dataclass(frozen=True)
class CapacityTrial:
    rate: float
    confirming: bool
    verdict: Verdict
    reason: str
    scores: Scores

    def to_json(self) -> dict[str, object]:
        run = self.scores.to_json()
        shown = {key: run[key] for key in ("path", "valid", "requests", "measures", "latency_ms", "goals")}
        own = {"rate": self.rate, "confirming": self.confirming, "verdict": self.verdict, "reason": self.reason}
        return own | {"met": self.verdict is Verdict.MET, "answered_rate": self.scores.timing.answered_rate} | shown


@dataclass(frozen=True)
class Capacity:
    # None if no rate was shown to meet the goals.
    rate: float | None
    # What stopped the search from going higher.
    limited_by: Literal["service", "generator", "max_rate"]
    reason: str
    trials: tuple[CapacityTrial, ...]
    unloaded: Scores
    path: Path

    @property
    def confirmation(self) -> Scores | None:
        return self.trials[-1].scores if self.rate else None

    def to_json(self) -> dict[str, object]:
        return {
            "rate": self.rate,
            "limited_by": self.limited_by,
            "reason": self.reason,
            "path": str(self.path),
            "trials": [trial.to_json() for trial in self.trials],
            "unloaded": {"goals": [goal.to_json() for goal in self.unloaded.goals]},
            "confirmation": self.confirmation and self.confirmation.to_json(),
        }


def capacity(
    data: Dataset | Path | str,
    settings: RunSettings,
    out: Path | str | None = None,
    *,
    max_rate: float | None = None,
    precision: float = 0.05,
    progress: Progress = SILENT,
) -> Capacity:
    """`settings.require` holds the goals. The search starts at `settings.rate`, or else at half the unloaded rate.

    Settings that apply only with a rate need one here too: `ANY_RATE` leaves the start to the search.
    """
    start_rate = None if settings.rate == ANY_RATE else settings.rate
    _check(settings, start_rate, max_rate, precision)
    settings = replace(
        settings,
        rate=start_rate or ANY_RATE,
        duration=_DURATION_S if settings.duration is None else settings.duration,
        warmup=_WARMUP_S if settings.warmup is None and settings.cache == "warm" else settings.warmup,
    )
    folder = Path(out) if out else fresh_folder("capacity")
    with reserved(folder), Bench(settings, progress) as bench:
        job = Job.prepare(open_dataset(data), settings)
        with Service(job, progress) as service:
            search = _Search(job, folder, lambda job, path: _measure(bench, service, job, path), progress)
            found = search.run(start_rate, max_rate or math.inf, precision)
    write_text(folder / "capacity.json", json.dumps(found.to_json(), indent=2))
    return found


class _Search:
    def __init__(self, job: Job, folder: Path, measure: Callable[[Job, Path], Scores], progress: Progress) -> None:
        self._job, self._folder, self._measure, self._progress = job, folder, measure, progress
        self._trials: list[CapacityTrial] = []

    def run(self, start_rate: float | None, max_rate: float, precision: float) -> Capacity:
        unloaded = self._measure(self._job.with_load(self._job.settings.unloaded()), self._folder / "unloaded")
        for goal in map(parse_goal, self._job.settings.require):
            # Load can only lower quality. Latency, though, may be better on a service that is kept busy.
            if (goal.measure or goal.subject in BUILD_SUBJECTS) and not (result := goal.check(on_time(unloaded))).met:
                reason = (
                    f"Even unloaded, {manifest_of(unloaded).label} does not meet {result.goal}: {result.reason}. "
                    "`recallbench tune` looks for settings that do."
                )
                return Capacity(None, "service", reason, (), unloaded, self._folder)
        in_turn = unloaded.timing.answered_rate or 2
        start = start_rate or in_turn / 2
        # A batch must fill within the deadline.
        batch, deadline_s = self._job.settings.batch or 1, self._job.settings.deadline_s
        least = max(LEAST_RATE, math.floor((batch - 1) / deadline_s) + 1)
        try:
            rate = highest_rate(
                self._attempt, start=start, most=max_rate, precision=precision, unloaded=in_turn, least=least
            )
        except Starved:
            return Capacity(None, "generator", self._starvation(), tuple(self._trials), unloaded, self._folder)
        above = [trial for trial in self._standing() if trial.rate > (rate or 0) and trial.verdict is not Verdict.MET]
        limit = min(
            above,
            key=lambda trial: (trial.verdict is Verdict.UNPROVEN and not trial.confirming, trial.rate),
            default=None,
        )
        if limit is None:
            return Capacity(
                rate, "max_rate", "No higher rate was allowed.", tuple(self._trials), unloaded, self._folder
            )
        reason = f"At {limit.rate:,.6g}/s: {limit.reason}"
        limited_by: Literal["service", "generator"] = "generator" if limit.verdict is Verdict.GENERATOR else "service"
        return Capacity(rate, limited_by, reason, tuple(self._trials), unloaded, self._folder)

    def _starvation(self) -> str:
        *_, heavy, light = self._trials
        reason = (
            f"The machine is too busy to measure on. The generator fell behind twice at {heavy.rate:,.6g}/s, and again "
            f"at only {light.rate:,.6g}/s: {light.reason}"
        )
        if met := [trial.rate for trial in self._standing() if trial.verdict is Verdict.MET]:
            reason += f" One trial met the goals at {max(met):,.6g}/s, unconfirmed; --rate can start a search there."
        return reason

    def _standing(self) -> list[CapacityTrial]:
        """The last trial at each rate."""
        return list({trial.rate: trial for trial in self._trials}.values())

    def _attempt(self, rate: float, confirming: bool) -> Verdict:
        settings = replace(self._job.settings, rate=rate, seed=self._job.settings.seed + 1_000 * len(self._trials))
        if confirming:
            repeats = settings.repeats if settings.repeats > 1 else _CONFIRMATIONS
            settings = replace(settings, repeats=repeats, duration=self._long_enough(rate, repeats))
        else:
            settings = replace(settings, repeats=1, duration=max(settings.duration_s or 0, _FEWEST_REQUESTS / rate))
        path = self._folder / f"trial-{len(self._trials) + 1:02}"
        scores = self._measure(self._job.with_load(settings, load_only=not confirming), path)
        trial = CapacityTrial(rate, confirming, *judge_trial(scores, confirming=confirming), scores)
        self._trials.append(trial)
        self._progress.say(f"{'Confirming ' * confirming}{rate:,.6g}/s: {trial.reason}")
        return trial.verdict

    def _long_enough(self, rate: float, repeats: int) -> float:
        duration_s = self._job.settings.duration_s or _DURATION_S
        needs = [goal.needed or 0 for trial in self._trials for goal in trial.scores.goals]
        return min(max(duration_s, 1.2 * max(needs, default=0) / (rate * repeats)), _MOST_LENGTHENING * duration_s)


def _measure(bench: Bench, service: Service, job: Job, path: Path) -> Scores:
    [scores] = measure_interleaved(bench, [(service, job, path)])
    require_whole(scores)
    return scores


def _check(settings: RunSettings, start_rate: float | None, max_rate: float | None, precision: float) -> None:
    goals = [parse_goal(text) for text in settings.require]
    if all(goal.subject in (*BUILD_SUBJECTS, "rate") for goal in goals):
        raise BadInput("capacity needs a goal that load can break, such as --require 'p99<=20ms'.")
    if any(goal.subject == "rate" for goal in goals):
        raise BadInput("capacity finds the rate, so a goal cannot name it.")
    if settings.concurrency or settings.trace or settings.mix == "once":
        raise BadInput("capacity offers a rate for a set time. Leave out --concurrency, --trace and --mix once.")
    if not 0.001 <= precision <= 1:
        raise BadInput(f"--precision must be from 0.001 to 1, not {precision:g}.")
    if not all(rate is None or 1 <= rate < math.inf for rate in (start_rate, max_rate)):
        raise BadInput("--rate and --max-rate must be 1 or more.")
