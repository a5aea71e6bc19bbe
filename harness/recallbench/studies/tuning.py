"""The cheapest configuration that meets some goals: chosen on validation queries, and confirmed on test queries."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from recallbench.base.errors import BadInput
from recallbench.base.files import reserved, write_text
from recallbench.base.progress import SILENT, Progress
from recallbench.data import Dataset, open_dataset
from recallbench.runner import Bench, Job, RunSettings, Service, fresh_folder
from recallbench.scoring import Blame, Scores, parse_goal
from recallbench.studies.builds import bench_for, has_room_for_another
from recallbench.studies.candidates import Sweeps, candidates
from recallbench.studies.changes import manifest_of, memory_boundary
from recallbench.studies.effort_search import EffortSearch
from recallbench.studies.frontier import Point, frontier
from recallbench.studies.objectives import Objective, parse_objective
from recallbench.studies.trials import Trial, Trials, label_of, until_valid

MAX_REBUILDS = 100


@dataclass(frozen=True)
class Tuning:
    path: Path
    objective: Objective
    # The cheapest candidate to meet the goals; or, if their memory covers unlike things, the cheapest of each kind.
    leaders: tuple[Trial, ...]
    # On test queries: the index that was selected, then each rebuild of it. They stop at the first miss.
    confirmations: tuple[Trial, ...]
    # Whole runs on validation queries, and each one's place among the others.
    candidates: tuple[Trial, ...]
    points: tuple[Point, ...]
    # Unloaded passes that only guided the search.
    probes: tuple[Trial, ...]
    notes: tuple[str, ...]
    # Candidates whose runs were invalid, and that may be cheaper than the one selected.
    unjudged: tuple[Trial, ...]

    @property
    def selected(self) -> Trial | None:
        return self.leaders[0] if len(self.leaders) == 1 else None

    @property
    def confirmed(self) -> bool:
        return bool(self.confirmations) and all(trial.met for trial in self.confirmations)

    @property
    def valid(self) -> bool:
        """False if the answer rests on an invalid run."""
        if self.confirmed:
            return not self.unjudged
        return all(trial.scores.valid for trial in self.confirmations or self.candidates)

    @property
    def answer(self) -> str:
        if len(self.leaders) > 1:
            each = "; ".join(f"{trial.label} ({self._cost(trial)})" for trial in self.leaders)
            return (
                "None is selected, and the test queries were not used: the memory of those that meet the goals covers "
                f"different things, so it cannot be ranked. The cheapest of each kind: {each}. Tune one kind at a time."
            )
        if self.selected is None:
            nearest = min(self.candidates, key=_distance)
            return (
                "No configuration was shown to meet the goals, so the test queries were not used. "
                f"The nearest is {nearest.label}, where {nearest.shortfall}."
            )
        known = self.objective.estimate(self.selected.scores).value is not None and not self.unjudged
        chosen = f"{self.selected.label} {'is the cheapest to meet' if known else 'meets'} the goals"
        chosen += f" on validation queries ({self._cost(self.selected)})"
        rebuilds = len(self.confirmations) - 1
        if self.confirmed:
            builds = f", on each of {rebuilds + 1} builds" if rebuilds else ""
            rivals = ", ".join(trial.label for trial in self.unjudged)
            doubt = f" But {rivals} may be cheaper, and could not be judged: the generator fell behind." * bool(rivals)
            return f"{chosen}, and the test queries confirm it{builds}.{doubt}"
        where = f" on rebuild {rebuilds}" if rebuilds else ""
        return f"{chosen}, but its confirmation on test queries failed{where}: {self.confirmations[-1].shortfall}."

    def to_json(self) -> dict[str, object]:
        tests = [trial.scores.to_json() for trial in self.confirmations]
        points = [point.to_json() | {"goals": [goal.to_json() for goal in point.scores.goals]} for point in self.points]
        return {
            "answer": self.answer,
            "confirmed": self.confirmed,
            "valid": self.valid,
            "path": str(self.path),
            "minimize": self.objective.name,
            "selected": self.selected and _configuration(self.selected.settings),
            "unranked": [] if self.selected else [_configuration(trial.settings) for trial in self.leaders],
            "validation": self.selected and self.selected.scores.to_json(),
            "test": tests[0] if tests else None,
            "rebuilds": tests[1:],
            "frontier": [point for point in points if point["on_frontier"]],
            "candidates": points,
            "probes": [_probe_json(probe) for probe in self.probes],
            "notes": list(self.notes),
        }

    def _cost(self, trial: Trial) -> str:
        return f"{self.objective.name} {self.objective.show(self.objective.estimate(trial.scores))}"


def tune(
    data: Dataset | Path | str,
    settings: RunSettings,
    out: Path | str | None = None,
    *,
    backends: Sequence[str] = (),
    sweeps: Sweeps | None = None,
    minimize: str = "p50",
    rebuilds: int = 0,
    bench: Bench | None = None,
    progress: Progress = SILENT,
) -> Tuning:
    """`settings.require` holds the goals, and `backends` take the place of `settings.backend`.

    `sweeps` gives values for search or build parameters. An effort parameter that has none is searched for.
    """
    objective, dataset = parse_objective(minimize), open_dataset(data)
    _check(dataset, settings, objective, rebuilds)
    folder = Path(out) if out else fresh_folder("tune")
    with reserved(folder), bench_for(settings, bench, progress) as started, ExitStack() as holder:
        job, test = (Job.prepare(dataset, replace(settings, split=split)) for split in ("validation", "test"))
        columns = job.eligibility.columns | test.eligibility.columns
        with progress.step("Checking every configuration"):
            builds = candidates(job, backends, sweeps or {})
        trials, ruled_out = Trials(started, job, folder, objective), []
        # The service of the best candidate so far stays up, if memory allows, so that it need not be built again.
        kept: Service | None = None
        for build in builds:
            if kept and not has_room_for_another(dataset):
                holder.close()
                kept = None
            with ExitStack() as stack:
                leader = trials.best
                progress.say(f"Building {label_of(replace(build[0], param={}))}.")
                started.wait_until_idle()
                service = stack.enter_context(Service(job.with_load(build[0]), progress, columns))
                ruled_out += _search(trials, service, build, _queries_asked(test))
                if trials.best is not leader:
                    holder.close()
                    holder.push(stack.pop_all())
                    kept = service
        confirmations = []
        if len(leaders := trials.leaders) == 1:
            test = Job.prepare(dataset, replace(leaders[0].settings, split="test"), test.queries)
            kept = kept or holder.enter_context(Service(test, progress, columns))
            confirmations = list(_confirm(started, kept, test, folder, rebuilds))
    found = _result(folder, trials, confirmations, ruled_out)
    write_text(folder / "tune.json", json.dumps(found.to_json(), indent=2))
    return found


def _search(trials: Trials, service: Service, build: Sequence[RunSettings], test_queries: int) -> list[str]:
    described = service.client.describe(build[0].search_params)
    effort = described.effort_param if described else ""
    if not effort or effort in build[0].param:
        trials.measure(service, build)
        return []
    if not any(goal.measure for goal in trials.goals):
        trials.measure(service, build)
        return [f"{label_of(build[0])}: with no goal on quality the least {effort} would win, so it keeps its default."]
    reasons = [EffortSearch(trials, service, settings, effort, test_queries).run() for settings in build]
    return [reason for reason in reasons if reason]


def _queries_asked(job: Job) -> int:
    """A light load reaches only some of the queries."""
    expected = job.load and job.load.expected_requests
    return min(len(job.queries), expected * job.settings.repeats) if expected else len(job.queries)


def _confirm(bench: Bench, service: Service, job: Job, folder: Path, rebuilds: int) -> Iterator[Trial]:
    bench.progress.say(f"Confirming {label_of(job.settings)} on the test queries.")
    for number in range(rebuilds + 1):
        if number:
            service.restart()
        trial = Trial(
            job.settings, until_valid(bench, service, job, folder / (f"test-rebuild-{number}" if number else "test"))
        )
        yield trial
        if not trial.met:
            return


def _result(folder: Path, trials: Trials, confirmations: Sequence[Trial], ruled_out: Sequence[str]) -> Tuning:
    runs = [trial.scores for trial in trials.candidates]
    quality = [goal.subject for goal in trials.goals if goal.measure] or [next(iter(runs[0].measures))]
    placed = frontier(runs, dict.fromkeys([*quality, *(goal.subject for goal in trials.goals), trials.objective.name]))
    points = tuple(replace(point, label=trial.label) for point, trial in zip(placed, trials.candidates, strict=True))
    notes = (*ruled_out, *_cautions(trials, confirmations))
    return Tuning(
        path=folder,
        objective=trials.objective,
        leaders=tuple(trials.leaders),
        confirmations=tuple(confirmations),
        candidates=tuple(trials.candidates),
        points=points,
        probes=tuple(trials.probes),
        notes=notes,
        unjudged=tuple(trials.unjudged_rivals(trials.leaders[0])) if confirmations else (),
    )


def _cautions(trials: Trials, confirmations: Sequence[Trial]) -> Iterator[str]:
    if len(leaders := trials.leaders) != 1:
        yield from (f"The memory of {one.label} covers: {memory_boundary(manifest_of(one.scores))}" for one in leaders)
        return
    best = leaders[0]
    objective, name = trials.objective, trials.objective.name
    own = objective.estimate(best.scores)
    for trial in trials.candidates:
        other = objective.estimate(trial.scores)
        if not trial.scores.valid:
            yield f"{trial.label} could not be judged, as {trial.shortfall}."
        elif trial.met and other.value is None:
            yield f"{trial.label} meets the goals, but has no {name}, so it ranks last."
        elif trial.met and trial is not best and objective.is_latency and (other.low or 0) <= (own.high or 1e300):
            yield f"{trial.label} also meets the goals, and its {name} ({objective.show(other)}) is within noise."
    hashes = {trial.scores.manifest.system.index_hash for trial in confirmations if trial.scores.manifest}
    if len(confirmations) > 1 and len(hashes) == 1 and None not in hashes:
        yield "Every build gave the same index, so the rebuilds show nothing of how builds vary."
    if confirmations[-1].scores.valid and not confirmations[-1].met:
        yield _after_a_miss(confirmations[-1].scores)
    if earlier := (confirmations[-1].scores.test_uses or 0) - len(confirmations):
        yield (
            f"The test queries have been used {earlier:,} other time{'s' * (earlier > 1)}. Each choice made after "
            "seeing them weakens their confirmation; `recallbench add-queries` adds fresh ones."
        )


def _after_a_miss(test: Scores) -> str:
    counts = test.queries
    if counts.not_asked and all(goal.met or goal.blame is Blame.SETUP for goal in test.goals):
        asked = f"{counts.distinct:,} of the {counts.total:,} test queries"
        remedy = f"The load asked only {asked}: tune again with a longer --duration"
    else:
        remedy = "Tune again for stricter goals, which leaves more room"
    return f"{remedy}. These test queries have now been seen, so `recallbench add-queries` first."


def _distance(trial: Trial) -> tuple[bool, int, float]:
    """How far a candidate is from qualifying: by the goals that it misses, then by how much, relative to each."""
    misses = [
        abs(result.bound / (parse_goal(result.goal).threshold or 1e-9) - 1) if result.bound is not None else 1e300
        for result in trial.scores.goals
        if not result.met
    ]
    return not trial.scores.valid, len(misses), max(misses, default=0)


def _configuration(settings: RunSettings) -> dict[str, object]:
    return {
        "backend": settings.backend or settings.target,
        "params": settings.search_params,
        "build": settings.build_params,
    }


def _probe_json(probe: Trial) -> dict[str, object]:
    measures = {name: estimate.to_json() for name, estimate in probe.scores.measures.items()}
    return _configuration(probe.settings) | {"path": str(probe.scores.path), "measures": measures}


def _check(dataset: Dataset, settings: RunSettings, objective: Objective, rebuilds: int) -> None:
    if not settings.require:
        raise BadInput("tune needs a goal, such as --require 'ann_recall@10>=0.95'.")
    if objective.higher_is_better:
        raise BadInput(f"--minimize takes a cost, such as p50, p99, memory or build_time, not {objective.name}.")
    if settings.split != "validation":
        raise BadInput("tune chooses on validation queries and confirms on test queries, so --split does not apply.")
    if settings.trace:
        raise BadInput("A trace names its own queries, and tune asks two sets. Describe the load with --rate instead.")
    if not 0 <= rebuilds <= MAX_REBUILDS:
        raise BadInput(f"--rebuilds must be from 0 to {MAX_REBUILDS}, not {rebuilds}.")
    if rebuilds and settings.target:
        raise BadInput("--rebuilds applies only with --backend.")
    if not (dataset.manifest.counts.validation and dataset.manifest.counts.test):
        raise BadInput(
            f"tune needs validation and test queries, and {dataset.manifest.name} has only one kind. "
            "Import them without a split column, or add a set with `recallbench add-queries`."
        )
