"""Scores a stored run, streaming over its log."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from recallbench.base.errors import RunFailed
from recallbench.base.progress import SILENT, Advance, Progress
from recallbench.data import Dataset
from recallbench.loadgen import Load, Outcome
from recallbench.records import Run
from recallbench.reference import Eligibility
from recallbench.scoring import validity
from recallbench.scoring.accounting import Account, account_for
from recallbench.scoring.answers import AnswerScorer, Scorer
from recallbench.scoring.batches import batch_rows, in_threads, joined
from recallbench.scoring.churn import ChurnScorer
from recallbench.scoring.freshness import with_writes
from recallbench.scoring.goals import Goal, check_goals, parse_goal
from recallbench.scoring.measures import Measure
from recallbench.scoring.per_query import PerQuery
from recallbench.scoring.policy import Quality, QueryList, is_even
from recallbench.scoring.scores import Repeat, Scores
from recallbench.scoring.slices import make_slices, slice_measures
from recallbench.scoring.tally import StepTally, Tally
from recallbench.scoring.timing import TIME_COLUMNS, TimeLog, Timing, outcomes_of
from recallbench.stats import Floats

_ERRORS_SHOWN = 5
# A service may put a request's id in each message.
_ERRORS_COUNTED = 1000


@dataclass(frozen=True)
class _ScoredTrial:
    account: Account
    tally: Tally
    steps: StepTally
    times: TimeLog
    errors: Counter[str]


def score_run(
    run: Run | Path | str,
    measures: Iterable[Measure | str] = (),
    *,
    dataset: Dataset | Path | str | None = None,
    goals: Iterable[Goal | str] | None = None,
    eligibility: Eligibility | None = None,
    progress: Progress = SILENT,
) -> Scores:
    """`measures` add to the run's own. `goals` replace its own. `dataset` is for one that is open, or has moved.

    `eligibility`, that of the run's queries, saves parsing their filters again.
    """
    run = run if isinstance(run, Run) else Run.open(run)
    manifest, load = run.manifest, run.manifest.workload.load
    checked = [
        parse_goal(goal) if isinstance(goal, str) else goal for goal in (manifest.goals if goals is None else goals)
    ]
    requested = [*manifest.measures, *measures, *(goal.measure for goal in checked if goal.measure)]
    with ThreadPoolExecutor(1) as pool:
        counting = pool.submit(account_for, run)
        run.verify()
        accounts = counting.result()
    if not any(account.rows for account in accounts["load" if load else "unloaded"]):
        raise RunFailed(f"{run.path} has no logged request, so nothing can be scored. Run it again, or for longer.")
    dataset = run.dataset(dataset)
    scorer = (
        ChurnScorer(run, dataset, requested)
        if manifest.workload.writes
        else AnswerScorer(dataset, run.queries, manifest.k, requested, eligibility=eligibility, progress=progress)
    )

    with progress.step("Scoring", sum(account.rows for phase in accounts.values() for account in phase)) as advance:
        unloaded = [_score_trial(account, scorer, {}, advance) for account in accounts["unloaded"]]
        alone = Tally.merged([trial.tally for trial in unloaded]) if unloaded else Tally(scorer)
        baselines = alone.means()
        loaded = [_score_trial(account, scorer, baselines, advance) for account in accounts["load"]]
    trials = loaded if load else unloaded
    closed_loop = load is None or load.closed_loop

    queries = QueryList.of(run.queries)
    quality = Quality(scorer, queries, Tally.merged([trial.tally for trial in loaded]) if load else alone, load)
    per_query = quality.per_query(alone, _blocks(loaded, scorer.measures))
    delivered = per_query.estimates("delivered")
    timing = Timing.of([trial.times for trial in trials], closed_loop=closed_loop)
    unloaded_timing = _timing([trial.times for trial in unloaded if trial.account.rows]) if load else timing
    floor = _timing([_times_alone(account) for account in accounts["floor"] if account.rows])
    requests = quality.requests(sum(trial.account.missing for trial in trials))
    query_counts = quality.query_counts()
    unsent = sum(trial.account.unsent for trial in trials)

    findings = quality.findings()
    for trial in (*loaded, *unloaded):
        findings += validity.check_log(trial.account, lost_rows=int(trial.tally.outcomes[:, Outcome.LOST].sum()))
    findings += validity.check_generator([trial.account for trial in trials], timing, manifest)
    findings += validity.check_settings(manifest, requests, query_counts)
    findings += validity.check_overhead(timing, unloaded_timing, floor, manifest.system.backend)

    started = [trial for trial in trials if trial.account.rows]
    repeats = [Repeat(requests, delivered, timing)]
    if len(trials) > 1:
        repeats = [_repeat(trial, scorer, queries, load) for trial in trials]
    sliced = slice_measures(scorer.measures, requested)
    scores = Scores(
        k=manifest.k,
        split=manifest.workload.split,
        requests=requests,
        queries=query_counts,
        measures=delivered,
        unloaded_measures=per_query.estimates("unloaded") if load else delivered,
        exact_measures=per_query.estimates("exact"),
        successes_only=quality.successes_only(),
        faults=quality.faults(),
        losses=quality.losses(unsent),
        unknown_ids=quality.unknown_ids(),
        errors=dict(sum((trial.errors for trial in trials), Counter[str]()).most_common(_ERRORS_SHOWN)),
        per_query=per_query,
        slices=make_slices(per_query, run.queries, scorer.selectivities, _popularity(queries, per_query, load), sliced),
        findings=tuple(findings),
        criterion=manifest.dataset.criterion,
        test_uses=manifest.test_uses,
        path=run.path,
        manifest=manifest,
        timing=timing,
        unloaded_timing=unloaded_timing,
        floor=floor,
        repeats=tuple(repeats),
        timelines=tuple(trial.times.timeline(trial.steps.means()) for trial in started),
        unsent=unsent,
    )
    if isinstance(scorer, ChurnScorer):
        scores = with_writes(scores, scorer, [trial.account for trial in trials])
    return check_goals(scores, checked)


def _score_trial(
    account: Account, scorer: AnswerScorer | ChurnScorer, unloaded: Mapping[str, Floats], advance: Advance
) -> _ScoredTrial:
    times, tally, errors = _time_log(account), Tally(scorer), Counter[str]()
    steps = StepTally(scorer, times.steps, unloaded)
    tally.unlogged = times.unlogged
    columns = list(dict.fromkeys([*scorer.columns, *TIME_COLUMNS, "error"]))
    batches = joined(account.trial.batches(columns, batch_rows(scorer.k)), batch_rows(scorer.k))
    answers = scorer.for_trial(account, times.steps) if isinstance(scorer, ChurnScorer) else scorer
    for batch, scored in in_threads(lambda batch: answers.score(batch, account.deadline_s), batches):
        step_numbers, latency_ms = times.add(batch, scored.outcomes)
        tally.add(scored, latency_ms)
        steps.add(scored, step_numbers)
        if batch["error"].null_count < len(batch):
            counts = pc.value_counts(batch["error"].drop_null())
            for message, count in zip(*(column.to_pylist() for column in counts.flatten()), strict=True):
                if message and (message in errors or len(errors) < _ERRORS_COUNTED):
                    errors[message] += count
        advance(len(batch))
    times.close()
    return _ScoredTrial(account, tally, steps, times, errors)


def _time_log(account: Account) -> TimeLog:
    return TimeLog(
        rows=account.rows,
        scheduled=account.rows + account.missing,
        unlogged=account.missing + account.unsent,
        duration_s=account.duration_s,
        deadline_s=account.deadline_s,
    )


def _times_alone(account: Account) -> TimeLog:
    times = _time_log(account)
    for batch in account.trial.batches(TIME_COLUMNS):
        times.add(batch, outcomes_of(batch, account.deadline_s))
    times.close()
    return times


def _timing(one_at_a_time: Sequence[TimeLog]) -> Timing | None:
    return Timing.of(one_at_a_time, closed_loop=True) if one_at_a_time else None


def _blocks(trials: Sequence[_ScoredTrial], measures: Sequence[Measure]) -> dict[str, tuple[Floats, Floats]]:
    blocks = {}
    for measure in measures if trials else ():
        excesses, counts = zip(*(trial.steps.blocks(measure.name) for trial in trials), strict=True)
        blocks[measure.name] = np.array(excesses), np.array(counts)
    return blocks


def _repeat(trial: _ScoredTrial, scorer: Scorer, queries: QueryList, load: Load | None) -> Repeat:
    quality = Quality(scorer, queries, trial.tally, load)
    per_query = quality.delivered_only(_blocks([trial] if load else [], scorer.measures))
    timing = Timing.of([trial.times], closed_loop=load is None or load.closed_loop)
    return Repeat(quality.requests(trial.account.missing), per_query.estimates("delivered"), timing)


def _popularity(queries: QueryList, per_query: PerQuery, load: Load | None) -> Floats:
    """The queries' own weights; failing those, how often an uneven load asked each."""
    uneven = load is not None and not is_even(load)
    return per_query.weights if uneven and not np.ptp(queries.weights) else queries.weights
