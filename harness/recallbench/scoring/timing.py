"""Latency, send lag and rates, from the raw times in a request log."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recallbench.loadgen import Outcome
from recallbench.loadgen.trial import LATE_NS
from recallbench.scoring.slots import Ints
from recallbench.stats import BLOCKS, Estimate, Floats, Samples, Timings, share_over_time

Outcomes = NDArray[np.uint8]

TIME_COLUMNS = ("due_ns", "sent_ns", "answered_ns", "blocked_ns", "queue_ns", "backend_ns", "outcome")
LATENCY_STATISTICS = ("p50", "p90", "p99", "p99.9", "max", "mean")
# No request that left sooner than this is late, whatever the latency.
LATE_MS = LATE_NS / 1e6

_SERIES = ("latency", "without_lag", "send_lag", "queue", "backend")
_HISTOGRAM_BINS_PER_DECADE = 10


def outcomes_of(batch: pa.RecordBatch, deadline_s: float | None) -> Outcomes:
    """The logged outcomes, except that an answer after the deadline is a timeout."""
    outcomes: Outcomes = batch["outcome"].to_numpy()
    if deadline_s is None:
        return outcomes
    in_time = _since_due(batch, "answered_ns") <= round(deadline_s * 1e9)
    return np.where((outcomes == Outcome.OK) & ~in_time, np.uint8(Outcome.TIMEOUT), outcomes)


def statistic(samples: Samples, name: str) -> Estimate:
    """`max`, `mean`, or a percentile such as `p99.9`."""
    if name in ("max", "mean"):
        return samples.maximum() if name == "max" else samples.mean()
    return samples.percentile(float(name[1:]))


@dataclass(frozen=True, eq=False)
class Timing:
    """Samples are in milliseconds."""

    latency: Samples
    # What latency would have been if the generator had never been late.
    without_lag: Samples
    send_lag: Samples
    # Empty if the service reported none.
    queue: Samples
    backend: Samples
    # The generator's own part of the send lag, where that is over LATE_MS.
    lateness: Timings
    failure_share: Estimate
    offered_rate: float | None
    answered_rate: float | None
    # A closed loop sends only when a slot is free, so its latency leaves out the queueing that users would meet.
    includes_queueing: bool | None

    @classmethod
    def unknown(cls) -> Self:
        none = Samples([])
        return cls(none, none, none, none, none, np.empty(0, np.float32), Estimate(), None, None, None)

    @classmethod
    def of(cls, logs: Sequence["TimeLog"], *, closed_loop: bool) -> Self:
        series = {name: Samples([log.blocks(name) for log in logs]) for name in _SERIES}
        for name in ("queue", "backend"):
            if not series[name].slowest_success():
                series[name] = Samples([])
        by_block = np.array([log.outcomes.reshape(BLOCKS, -1, len(Outcome)).sum(axis=1) for log in logs])
        by_block[:, -1, Outcome.LOST] += [log.unlogged for log in logs]
        requests, answered = by_block.sum(axis=2), by_block[:, :, Outcome.OK]
        duration_s = sum(log.duration_s for log in logs)
        # A service that is still working off its backlog after the load has ended did not keep up with it.
        answering_s = sum(max(log.duration_s, log.last_answer_s) for log in logs)
        return cls(
            **series,
            lateness=np.concatenate([part for log in logs for part in log.lateness]),
            failure_share=share_over_time(requests - answered, requests),
            offered_rate=sum(log.scheduled for log in logs) / duration_s if duration_s else None,
            answered_rate=int(answered.sum()) / answering_s if duration_s else None,
            includes_queueing=not closed_loop,
        )

    @cached_property
    def latency_ms(self) -> Mapping[str, Estimate]:
        return {name: statistic(self.latency, name) for name in LATENCY_STATISTICS}

    @cached_property
    def send_lag_ms(self) -> Mapping[str, Estimate]:
        return _brief(self.send_lag)

    @cached_property
    def queue_ms(self) -> Mapping[str, Estimate]:
        return _brief(self.queue)

    @cached_property
    def backend_ms(self) -> Mapping[str, Estimate]:
        return _brief(self.backend)

    def histogram(self) -> dict[str, object]:
        """Successes by latency, in bins of equal ratio that include their upper edge, and the failures beyond them."""
        edges: list[float] = []
        counts: list[int] = []
        if (slowest := self.latency.slowest_success()) is not None:
            ends = np.log10(np.maximum([self.latency.minimum() or 0, slowest], 1e-3)) * _HISTOGRAM_BINS_PER_DECADE
            steps = range(math.floor(ends[0]) - 1, math.ceil(ends[1]) + 2)
            edges = [float(f"{10 ** (step / _HISTOGRAM_BINS_PER_DECADE):.3g}") for step in steps]
            # The first bin takes whatever is under a microsecond too.
            counts = self.latency.counts_between(np.array([-1, *edges[1:]], np.float32)).tolist()
        return {"edges_ms": edges, "counts": counts, "failed": self.latency.failures}

    def to_json(self) -> dict[str, object]:
        tables = {name: getattr(self, name) for name in ("latency_ms", "send_lag_ms", "queue_ms", "backend_ms")}
        return {
            **{name: {key: figure.to_json() for key, figure in table.items()} for name, table in tables.items()},
            "latency_includes_queueing": self.includes_queueing,
            "failure_share": self.failure_share.to_json(),
            "rate": {"offered": self.offered_rate, "answered": self.answered_rate},
        }


@dataclass(frozen=True)
class Timeline:
    """One trial in equal steps, by the time that requests were due. None is a step with no figure, or "failed"."""

    step_s: float
    offered_rate: list[float]
    answered_rate: list[float]
    timeout_rate: list[float]
    # Errors, and dropped and lost requests.
    other_failure_rate: list[float]
    p50_ms: list[float | None]
    p99_ms: list[float | None]
    measures: Mapping[str, list[float | None]]

    def to_json(self) -> dict[str, object]:
        return asdict(self)


class TimeLog:
    """Gathers one trial's times, by the step of the timeline in which each request was due."""

    def __init__(self, *, rows: int, scheduled: int, unlogged: int, duration_s: float, deadline_s: float) -> None:
        """`unlogged` requests have no row, and count as failures at the end."""
        self.scheduled, self.unlogged, self.duration_s = scheduled, unlogged, duration_s
        self.last_answer_s = 0.0
        self.steps = BLOCKS * min(10, max(1, rows // (BLOCKS * 20)))
        self.outcomes = np.zeros((self.steps, len(Outcome)), np.int64)
        self.lateness: list[Timings] = [np.empty(0, np.float32)]
        self._deadline_ns = round(deadline_s * 1e9)
        self._step_s = max(duration_s, 1e-9) / self.steps
        self._parts: dict[tuple[str, int], list[Timings]] = defaultdict(list)
        self._blocks: dict[str, list[Timings]] = {name: [] for name in _SERIES}
        self._step_percentiles: list[list[float | None]] = [[], []]

    def add(self, batch: pa.RecordBatch, outcomes: Outcomes) -> tuple[Ints, Timings]:
        """Returns each request's step, and its latency."""
        due_ns, failed = batch["due_ns"].to_numpy(), outcomes != Outcome.OK
        steps = (due_ns / (self._step_s * 1e9)).astype(np.int64).clip(0, self.steps - 1)
        cells = np.bincount(steps * len(Outcome) + outcomes, minlength=self.outcomes.size).reshape(self.outcomes.shape)
        self.outcomes += cells
        answered = _since_due(batch, "answered_ns")
        self.last_answer_s = max(self.last_answer_s, float((answered + due_ns)[~failed].max(initial=0)) / 1e9)
        series = self._series(batch, answered, outcomes)
        order = np.argsort(steps.astype(np.uint8), kind="stable")
        sizes = cells.sum(axis=1)
        ends = np.cumsum(sizes)
        for step in np.flatnonzero(sizes).tolist():
            rows = order[ends[step] - sizes[step] : ends[step]]
            for name, samples in series.items():
                self._parts[name, step].append(samples.take(rows))
        return steps, series["latency"]

    def close(self) -> None:
        for step in range(self.steps):
            latency = np.concatenate([np.empty(0, np.float32), *self._parts["latency", step]])
            for percentiles, share in zip(self._step_percentiles, (0.5, 0.99), strict=True):
                place = math.ceil(share * len(latency)) - 1
                value = float(np.partition(latency, place)[place]) if len(latency) else math.inf
                percentiles.append(round(value, 4) if math.isfinite(value) else None)
        for name in _SERIES:
            self._parts[name, self.steps - 1].append(np.full(self.unlogged, np.inf, np.float32))
        # In order of time, as the parts were made, so that each block reuses the memory of the one before.
        for steps in np.arange(self.steps).reshape(BLOCKS, -1).tolist():
            for name in _SERIES:
                parts = [part for step in steps for part in self._parts.pop((name, step), [])]
                self._blocks[name].append(np.concatenate([np.empty(0, np.float32), *parts]))

    def blocks(self, series: str) -> list[Timings]:
        return self._blocks[series]

    def timeline(self, measures: Mapping[str, list[float | None]]) -> Timeline:
        offered = self.outcomes.sum(axis=1)
        answered, timeouts = self.outcomes[:, Outcome.OK], self.outcomes[:, Outcome.TIMEOUT]
        counts = np.array([offered, answered, timeouts, offered - answered - timeouts])
        offered_rate, answered_rate, timeout_rate, other_rate = (counts / self._step_s).round(3).tolist()
        p50_ms, p99_ms = self._step_percentiles
        return Timeline(self._step_s, offered_rate, answered_rate, timeout_rate, other_rate, p50_ms, p99_ms, measures)

    def _series(self, batch: pa.RecordBatch, answered: Floats, outcomes: Outcomes) -> dict[str, Timings]:
        failed, timed_out = outcomes != Outcome.OK, outcomes == Outcome.TIMEOUT
        lag = _since_due(batch, "sent_ns")
        never_left = np.isnan(lag)
        # A request that expired before it could leave had waited for the whole deadline.
        waited, ended = lag.copy(), answered.copy()
        waited[never_left] = ended[never_left] = timed_out[never_left] * self._deadline_ns
        own_lag = np.maximum(waited - batch["blocked_ns"].to_numpy(), 0)
        self.lateness.append(_milliseconds(own_lag[own_lag > LATE_NS]))
        without_lag = ended - own_lag
        # With no lag, a timeout would have been in time if its answer came soon enough, or if lag was most of its wait.
        excused = timed_out & (
            (never_left & (without_lag <= self._deadline_ns / 2))
            | (~never_left & (without_lag <= self._deadline_ns) & (answered > self._deadline_ns))
        )
        return {
            "latency": _milliseconds(answered, failed),
            "without_lag": _milliseconds(without_lag, failed & ~excused),
            "send_lag": _milliseconds(lag, never_left),
            "queue": _milliseconds(batch["queue_ns"].to_numpy(), failed),
            "backend": _milliseconds(batch["backend_ns"].to_numpy(), failed),
        }


def _since_due(batch: pa.RecordBatch, column: str) -> Floats:
    """Nanoseconds; NaN where the time is null."""
    return np.asarray(pc.subtract(batch[column], batch["due_ns"]).to_numpy(zero_copy_only=False), np.float64)


def _milliseconds(nanoseconds: Floats, failed: NDArray[np.bool_] | None = None) -> Timings:
    milliseconds = (nanoseconds / 1e6).astype(np.float32)
    milliseconds[milliseconds < 0] = 0
    if failed is not None:
        milliseconds[failed] = np.inf
    return milliseconds


def _brief(samples: Samples) -> dict[str, Estimate]:
    return {name: statistic(samples, name) for name in ("p50", "p99", "max")}
