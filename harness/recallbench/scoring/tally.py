"""Running sums by query, so that a log of any length is scored in the memory of one batch."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from recallbench.loadgen import Outcome
from recallbench.reference.arrays import run_starts
from recallbench.scoring.answers import AnswerValues, Scorer
from recallbench.scoring.faults import FAULTS, SLOT_FAULTS
from recallbench.scoring.slots import Ints
from recallbench.stats import BLOCKS, Floats, Timings


class Tally:
    """The scored requests of one trial, or of several."""

    def __init__(self, scorer: Scorer) -> None:
        count = len(scorer.judged)
        self._scorer = scorer
        self.outcomes = np.zeros((count, len(Outcome)), np.int64)
        # Those of them made at a moment when writes had left the query nothing eligible.
        self.apart = np.zeros(self.outcomes.shape, np.int64)
        self.sums = {measure.name: np.zeros(count) for measure in scorer.measures}
        self.latency_sums_ms = np.zeros(count)
        self.faults: dict[str, int] = {}
        self.slots = 0
        # By fault: how much of their exact lists it cost each query's requests.
        self.lost_results = {fault: np.zeros(count) for fault in FAULTS}
        # How much more each query would have found if every unknown id were right.
        self.unknown_results = np.zeros(count)
        # Requests that count as failures though no row says which query they were.
        self.unlogged = 0

    @classmethod
    def merged(cls, tallies: Sequence[Self]) -> Self:
        if len(tallies) == 1:
            return tallies[0]
        total = cls(tallies[0]._scorer)
        for tally in tallies:
            for name in ("outcomes", "apart", "latency_sums_ms", "unknown_results", "slots", "unlogged"):
                setattr(total, name, getattr(total, name) + getattr(tally, name))
            for name in ("sums", "lost_results", "faults"):
                sums = getattr(total, name)
                sums |= {key: sums.get(key, 0) + part for key, part in getattr(tally, name).items()}
        return total

    @property
    def requests(self) -> Ints:
        return np.asarray(np.einsum("ij->i", self.outcomes))

    @property
    def graded(self) -> Ints:
        """The outcomes that the sums are over."""
        return self.outcomes - self.apart

    @property
    def graded_requests(self) -> Ints:
        return self.requests - np.einsum("ij->i", self.apart) if self.apart.any() else self.requests

    @property
    def logged_share(self) -> float:
        logged = int(self.outcomes.sum())
        return logged / max(1, logged + self.unlogged)

    def add(self, scored: AnswerValues, latency_ms: Timings | None = None) -> None:
        np.add.at(self.outcomes.reshape(-1), scored.queries * len(Outcome) + scored.outcomes, 1)
        graded = slice(None) if scored.expected is None else scored.expected > 0
        if scored.expected is not None:
            np.add.at(self.apart, (scored.queries[scored.expected == 0], scored.outcomes[scored.expected == 0]), 1)
        for name, sums in self.sums.items():
            np.add.at(sums, scored.queries[graded], scored.values[name][graded])
        if latency_ms is not None:
            np.add.at(self.latency_sums_ms, scored.queries, latency_ms.astype(np.float64))
        self.slots += int(scored.lengths.sum())
        found = {
            fault: int(np.count_nonzero(counts) if fault == "short" else counts.sum())
            for fault, counts in scored.faults.items()
        }
        self.faults |= {fault: self.faults.get(fault, 0) + count for fault, count in found.items()}
        if self._scorer.populations is not None and any(found.values()):
            self._blame_faults(scored, [fault for fault in (*SLOT_FAULTS, "short") if found.get(fault)])

    def per_request(self, sums: Floats) -> Floats:
        """Each query's mean, with the unlogged requests spread over all as zeros. NaN for a query not asked."""
        requests = self.graded_requests
        return sums / np.where(requests > 0, requests, np.nan) * self.logged_share

    def means(self) -> dict[str, Floats]:
        return dict(zip(self.sums, self.per_request(np.array(list(self.sums.values()))), strict=True))

    def _blame_faults(self, scored: AnswerValues, faults: Sequence[str]) -> None:
        assert self._scorer.populations is not None
        k = self._scorer.k
        expected = (
            np.minimum(self._scorer.populations[scored.queries], k) if scored.expected is None else scored.expected
        )
        rows = np.flatnonzero((sum(scored.faults[fault] for fault in faults) > 0) & (expected > 0))
        queries, expected = scored.queries[rows], expected[rows]
        if "unknown" in faults:
            missed = np.rint(expected * (1 - scored.values[f"ann_recall@{k}"][rows]))
            np.add.at(self.unknown_results, queries, np.minimum(scored.faults["unknown"][rows], missed) / expected)
        # Where few documents are eligible, an answer can hold more faults than it has missed results.
        unexplained = np.rint(expected * (1 - scored.values[f"ann_recall_ties@{k}"][rows]))
        for fault in faults:
            cost = np.minimum(scored.faults[fault][rows], unexplained)
            np.add.at(self.lost_results[fault], queries, cost / expected)
            unexplained -= cost


class StepTally:
    """One trial's values by step of time: for the timeline, and for how much they vary from block to block."""

    def __init__(self, scorer: Scorer, steps: int, unloaded: Mapping[str, Floats]) -> None:
        self._steps = steps
        # Taking off what each query scores unloaded leaves what time did to it. Otherwise the luck of which queries
        # fell in which block, which the query interval already covers, would be counted again.
        self._baselines = {name: np.nan_to_num(values) for name, values in unloaded.items()}
        self._sums = {measure.name: np.zeros((3, steps)) for measure in scorer.measures}

    def add(self, scored: AnswerValues, steps: Ints) -> None:
        # A log is nearly in order of time, and adding up each run of one step is far quicker than binning its rows.
        runs = np.flatnonzero(run_starts(steps))

        def by_step(values: Floats) -> Floats:
            return np.asarray(np.bincount(steps[runs], np.add.reduceat(values, runs), self._steps), np.float64)

        all_requests = by_step(np.ones(len(steps)))
        for name, (counts, sums, excesses) in self._sums.items():
            values = scored.values[name]
            excess = values - self._baselines[name].take(scored.queries) if name in self._baselines else values
            counts += all_requests
            if (absent := np.isnan(values)).any():
                counts -= by_step(absent.astype(np.float64))
                values, excess = np.where(absent, 0, values), np.where(absent, 0, excess)
            sums += by_step(values)
            excesses += by_step(excess)

    def blocks(self, measure: str) -> tuple[Floats, Floats]:
        counts, _, excesses = self._sums[measure].reshape(3, BLOCKS, -1).sum(axis=2)
        return excesses, counts

    def means(self) -> dict[str, list[float | None]]:
        return {
            name: [round(total / count, 6) if count else None for count, total in zip(*sums[:2].tolist(), strict=True)]
            for name, sums in self._sums.items()
        }
