"""Whether each trial's log holds every request that it should."""

from dataclasses import dataclass, replace

import numpy as np

from recallbench.loadgen import Load, TrialReport
from recallbench.records import Phase, Run, Trial

# A trial that stops early ends those after it here. The floor is no part of that.
_NAMES: dict[Phase, str] = {"floor": "The floor trial", "load": "The load", "unloaded": "The unloaded pass"}


@dataclass(frozen=True)
class Account:
    # Such as "The load (repeat 2)".
    name: str
    phase: Phase
    # From 0.
    number: int
    trial: Trial
    deadline_s: float
    rows: int
    # Rows whose request has another row already.
    repeated: int
    # Requests known to have fallen due that have no row.
    missing: int
    duration_s: float
    # Requests that were planned, and never fell due because a failing service stopped the run.
    unsent: int = 0
    # It never started because an earlier trial ended the run, and that one says why.
    skipped: bool = False

    @property
    def report(self) -> TrialReport | None:
        return self.trial.report


def deadline_of(run: Run, phase: Phase) -> float:
    workload = run.manifest.workload
    return workload.deadline_s if phase == "load" else workload.unloaded_deadline_s


def account_for(run: Run) -> dict[Phase, list[Account]]:
    """Every planned trial but the warm-ups, which are never scored."""
    accounts: dict[Phase, list[Account]] = {}
    ended, stopped, writes = False, None, run.manifest.workload.writes
    for phase, name in _NAMES.items():
        load = (phase == "load" and run.manifest.workload.load) or Load.once()
        trials, accounts[phase] = run.trials(phase), []
        for number, trial in enumerate(trials):
            which = f"step {writes.search_steps[number]}" if writes and writes.search_steps else f"repeat {number + 1}"
            label = f"{name} ({which})" if len(trials) > 1 else name
            account, report = _count(label, phase, number, trial, load, deadline_of(run, phase)), trial.report
            if ended and report is None and not account.rows:
                account = replace(account, skipped=True, unsent=_planned(run, phase, load, stopped) if stopped else 0)
            elif report and report.stopped_early and phase != "floor":
                stopped = report
                account = replace(account, unsent=max(0, _planned(run, phase, load, report) - report.scheduled))
            if phase != "floor":
                ended |= report is None or bool(report.stopped_early or report.interrupted or report.lost_workers)
            accounts[phase].append(account)
    return accounts


def _count(name: str, phase: Phase, number: int, trial: Trial, load: Load, deadline_s: float) -> Account:
    pieces, last_due_s = [np.empty(0, np.int32)], 0.0
    for batch in trial.batches(["request_id", "due_ns"]):
        numbers = batch["request_id"].to_numpy()
        # Nearly always they fit in half the memory.
        pieces.append(narrow if np.array_equal(narrow := numbers.astype(np.int32), numbers) else numbers)
        last_due_s = max(last_due_s, int(batch["due_ns"].to_numpy().max(initial=0)) / 1e9)
    ids = np.concatenate(pieces)
    # They are nearly in order, which a merge sort makes use of.
    ids.sort(kind="stable")
    repeated = int(np.count_nonzero(ids[1:] == ids[:-1]))
    if trial.report:
        scheduled, duration_s = trial.report.scheduled, max(trial.report.duration_s, last_due_s)
    else:
        # A killed command had not logged the requests in flight, which are the slowest. In an open loop, ids are
        # places in one schedule, so the gaps among them are those requests.
        scheduled, duration_s = int(ids[-1]) + 1 if len(ids) and not load.closed_loop else 0, last_due_s
    missing = max(0, scheduled - len(ids) + repeated)
    return Account(name, phase, number, trial, deadline_s, len(ids), repeated, missing, duration_s)


def _planned(run: Run, phase: Phase, load: Load, stopped: TrialReport) -> int:
    """How many requests a whole trial would have had. For a timed closed loop, at the pace of the one that stopped."""
    if phase == "unloaded" and run.manifest.workload.load:
        return _queries_asked(run)
    planned, sendable = load.expected_requests, int(run.queries.has_vector.sum())
    if planned is None and load.duration_s and stopped.duration_s:
        planned = round(stopped.scheduled * load.duration_s / stopped.duration_s)
    if load.each_query_once:
        return sendable if planned is None else min(planned, sendable)
    return planned or 0


def _queries_asked(run: Run) -> int:
    asked = np.zeros(len(run.queries), np.bool_)
    for trial in run.trials("load"):
        for batch in trial.batches(["query"]):
            asked[batch["query"].to_numpy()] = True
    return int(asked.sum())
