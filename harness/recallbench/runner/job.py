"""A run's settings, resolved against its dataset. Whatever can be refused before an index is built is refused here."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from recallbench.base.errors import BadInput
from recallbench.data import Dataset, Queries
from recallbench.loadgen import Load, Plan, Trace
from recallbench.loadgen.plan import FAILING_LIMIT_S
from recallbench.records import Phase
from recallbench.reference import Eligibility
from recallbench.runner.requests import Requests, floor_requests, search_requests, warmup_requests
from recallbench.runner.traces import read_trace
from recallbench.runner.write_plan import WritePlan, plan_writes
from recallbench.scoring import choose_measures, measures_under_writes, parse_goal
from recallbench.settings import RunSettings
from recallbench.v1.channels import Endpoint

_LEAST_UNLOADED_DEADLINE_S = 5.0


@dataclass(frozen=True, eq=False)
class Job:
    dataset: Dataset
    settings: RunSettings
    queries: Queries
    eligibility: Eligibility
    requests: Requests
    # None for an unloaded run.
    load: Load | None
    trace: Trace | None
    # A step of a search leaves out the floor, and the unloaded pass after a load, which would not change.
    load_only: bool = False
    # For a replay: the run's own writes, in place of those that the settings would make.
    recorded_writes: WritePlan | None = None

    @classmethod
    def prepare(cls, dataset: Dataset, settings: RunSettings, queries: Queries | None = None) -> Self:
        """`queries` replaces the split's, for a replay."""
        goal_measures = [goal.subject for goal in map(parse_goal, settings.require) if goal.measure]
        if settings.writing:
            measures_under_writes(settings.k, [*settings.measure, *goal_measures])
        choose_measures(settings.k, dataset.judgments is not None, [*settings.measure, *goal_measures])
        if queries is None:
            queries = dataset.queries(settings.split, settings.filter)
        eligibility = Eligibility(dataset, queries)
        if not eligibility.populations[queries.has_vector].any() and queries.has_vector.any():
            raise BadInput("No document passes the filter of any query, so nothing could be scored.")
        requests = search_requests(dataset, queries, eligibility, settings.k, settings.search_params)
        trace = read_trace(settings.trace, queries, requests, settings.speed) if settings.trace else None
        job = cls(dataset, settings, queries, eligibility, requests, _load(settings, queries, trace), trace)
        job.plan(job.measured_phase, 0, Endpoint("unchecked"))
        _ = job.writes
        return job

    def with_load(self, settings: RunSettings, *, load_only: bool = False) -> Self:
        """The same requests, under settings that differ only in how they are offered."""
        return replace(self, settings=settings, load=_load(settings, self.queries, self.trace), load_only=load_only)

    def asking(self, chosen: NDArray[np.bool_]) -> Self:
        """The same job, sending only some of its queries."""
        return replace(self, requests=self.requests.among(chosen))

    @property
    def measured_phase(self) -> Phase:
        return "load" if self.load else "unloaded"

    @property
    def planned_trials(self) -> dict[Phase, int]:
        repeats = self.settings.repeats
        planned: dict[Phase, int] = {
            "warmup": repeats if self.settings.warmup_s and self.warmup.messages else 0,
            "load": repeats if self.load else 0,
            "unloaded": int(not self.load_only) if self.load else repeats,
            # Remote workers cannot reach an adapter on this machine's loopback.
            "floor": 0 if self.settings.remote_workers or self.load_only else 1,
        }
        if self.writes and (searches := len(self.writes.record.search_steps)):
            planned |= {"unloaded": 0, self.measured_phase: searches, "writes": searches}
        elif self.writes:
            planned["writes"] = repeats
        return {phase: count for phase, count in planned.items() if count}

    @property
    def unloaded_deadline_s(self) -> float:
        return max(self.settings.deadline_s, _LEAST_UNLOADED_DEADLINE_S if self.load else 0)

    @property
    def uses_test_queries(self) -> bool:
        return bool(pc.any(pc.equal(self.queries.table["split"], "test")).as_py())

    @cached_property
    def writes(self) -> WritePlan | None:
        return self.recorded_writes or plan_writes(self.dataset, self.settings, self.load, self.eligibility.columns)

    @cached_property
    def warmup(self) -> Requests:
        return warmup_requests(self.dataset, self.queries, self.requests, self.settings.seed)

    @cached_property
    def floor(self) -> Requests:
        return floor_requests(self.requests)

    def requests_of(self, phase: Phase) -> Requests:
        if phase == "floor":
            return self.floor
        return self.warmup if phase == "warmup" else self.requests

    def plan(self, phase: Phase, repeat: int, endpoint: Endpoint) -> Plan:
        settings = self.settings
        load = self._warmup_load() if phase == "warmup" else self.load if phase == "load" and self.load else Load.once()
        return Plan(
            endpoint=endpoint,
            requests=self.requests_of(phase).messages,
            load=load,
            transport=settings.effective_transport,
            connections=settings.effective_connections,
            weights=self.queries.weights[self.requests.query_rows] if load.mix == "weighted" else None,
            trace=self.trace if phase == "load" else None,
            string_ids=self.dataset.string_ids and phase != "floor",
            deadline_s=settings.deadline_s if phase in ("warmup", "load") else self.unloaded_deadline_s,
            seed=settings.seed + repeat,
            # A production service needs protecting.
            stop_after_failing_s=FAILING_LIMIT_S if settings.target and not settings.keep_going else None,
        )

    def _warmup_load(self) -> Load:
        load, duration_s = self.load or Load.once(), self.settings.warmup_s
        if load.closed_loop:
            return Load(concurrency=load.concurrency, batch=load.batch, duration_s=duration_s)
        span_s = load.duration_s or (load.trace and load.trace.span_s)
        mean_rate = load.expected_requests / span_s if span_s and load.expected_requests else load.peak_rate
        # A trace may be a few requests in a moment; its mean rate then says nothing of what the service can take.
        rate = min(mean_rate or 1.0, load.peak_rate or 1.0)
        return Load(rate=rate, batch=load.batch, max_in_flight=load.max_in_flight, duration_s=duration_s)


def _load(settings: RunSettings, queries: Queries, trace: Trace | None) -> Load | None:
    if not settings.loaded:
        return None
    weighted = trace is None and queries.table["weight"].null_count < len(queries)
    return Load(
        rate=settings.rate,
        concurrency=settings.concurrency,
        trace=trace.summary() if trace else None,
        arrivals=settings.arrivals or "poisson",
        mix=settings.mix or ("weighted" if weighted else "shuffled"),
        duration_s=settings.duration_s,
        batch=1 if settings.batch is None else settings.batch,
        max_in_flight=settings.max_in_flight,
    )
