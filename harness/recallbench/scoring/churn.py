"""Scores each answer against the corpus as it stood at that moment."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa

from recallbench.base.errors import BadInput
from recallbench.churn import (
    BEFORE,
    NEVER,
    History,
    MomentLists,
    MomentReference,
    Revisions,
    Shortlists,
    Sightings,
    Windows,
    identify,
)
from recallbench.data import Dataset
from recallbench.loadgen import Outcome
from recallbench.records import Run
from recallbench.scoring.accounting import Account
from recallbench.scoring.answers import ScoredAnswers, fault_counts
from recallbench.scoring.faults import FaultTest, check_slots
from recallbench.scoring.index_quality import ExactLists
from recallbench.scoring.lookup import OrdinalFinder
from recallbench.scoring.measures import Measure, choose_measures, parse_measure
from recallbench.scoring.slots import Ints, Mask, Slots, read_slots
from recallbench.scoring.timing import outcomes_of
from recallbench.scoring.visibility import Observations
from recallbench.scoring.write_log import WriteLog
from recallbench.stats import Floats

# A revision that was replaced sooner than this may never have shown, so its absence says nothing.
_SETTLED_NS = 5 * 10**9


def measures_under_writes(k: int, requested: Iterable[Measure | str]) -> tuple[Measure, ...]:
    measures = [parse_measure(str(measure)) for measure in requested]
    for measure in measures:
        if measure.needs_judgments:
            raise BadInput(f"{measure} needs judgments, which describe the corpus before any write. Leave it out.")
    return choose_measures(k, False, measures)


@dataclass(frozen=True, eq=False, kw_only=True)
class MomentAnswers(ScoredAnswers):
    # Each request's exact top k at its own moment, as revisions, padded with -1.
    exact: Ints


class StepCounts:
    """One trial's answered searches and the slots of their answers, for each step of its timeline."""

    def __init__(self, steps: int) -> None:
        self.answers, self.ambiguous, self.unsettled = np.zeros((3, steps), np.int64)
        self.slots, self.stale, self.deleted = np.zeros((3, steps), np.int64)


@dataclass(eq=False)
class Evidence:
    """What a run's answers show of its writes, beyond their scores."""

    # By query: whether an unsettled write could change its answer in the unloaded pass after the load.
    unsettled_at_end: Mask
    # By the number of a delivered trial.
    counts: dict[int, StepCounts] = field(default_factory=dict)
    # The longest time after a write's acknowledgement at which a search still got what it replaced.
    longest_outdated_ns: int | None = None
    observations: Observations = field(default_factory=Observations)
    lock: threading.Lock = field(default_factory=threading.Lock)


class ChurnScorer:
    """The scorer of a run with writes. Each trial has its own history, so `for_trial` does the scoring."""

    columns = ("query", "worker", "outcome", "ids", "versions")

    def __init__(self, run: Run, dataset: Dataset, measures: Iterable[Measure | str] = ()) -> None:
        assert run.manifest.workload.writes is not None
        self.record, self.k = run.manifest.workload.writes, run.manifest.k
        self.measures = measures_under_writes(self.k, measures)
        self.judged: Mask = np.zeros(len(run.queries), np.bool_)
        self.revisions = Revisions(dataset, run.changes)
        self.shortlists = Shortlists(self.revisions, run.queries, self.k)
        # Revisions that are eligible at any time. A request's own population is in its `ScoredAnswers`.
        self.populations: Ints | None = self.shortlists.eligibility.populations
        self.selectivities = self.shortlists.eligibility.selectivities(self.shortlists.eligibility.populations)
        self.ordinals = OrdinalFinder(self.revisions.documents)
        self.pads = self.revisions.documents.ordinals(pa.array([-1]))[0] < 0
        self.evidence = Evidence(np.zeros(len(run.queries), np.bool_))
        self._run, self._trials = run, run.trials("writes")

    def exact_values(self) -> dict[str, Floats]:
        return {}

    def write_log(self, number: int) -> WriteLog:
        return WriteLog.read(self._trials[number], self._run.changes, self.record, number)

    def documents_by_step(self) -> list[int]:
        """How many there are at each search of a runbook."""
        all_of = self.revisions
        # A delete of a document that is not there changes nothing.
        written = np.flatnonzero(all_of.write_of >= 0)
        growth = all_of.present[written].astype(np.int64) - all_of.present[written - 1]
        by_step = np.bincount(all_of.changes["step"][all_of.write_of[written]], growth, len(self.record.search_steps))
        at_start = len(all_of.dataset.documents) - len(all_of.changes.held_back)
        return [at_start + int(total) for total in np.cumsum(by_step)]

    def for_trial(self, account: Account, steps: int) -> "_TrialScorer":
        """`steps` is the length of the trial's timeline."""
        if self.record.runbook is not None:
            return _TrialScorer(self, self._stepwise_reference, account, steps, 2 * account.number + 1)
        loaded = account.phase == "load"
        log = self.write_log(account.number if loaded else -1)
        unsettled = log.unsettled(self.record.deadline_s)
        history = History(self.revisions, log.earliest_sent_ns, log.acknowledged_ns, unsettled, log.timed_out)
        longest_ns = round((account.deadline_s + self.record.staleness_s + 1) * 1e9) + 2 * int(
            _margins_ns(account).max()
        )
        reference = MomentReference(history, self.shortlists, longest_ns)
        return _TrialScorer(self, reference, account, steps, None if loaded else NEVER // 2)

    @cached_property
    def _stepwise_reference(self) -> MomentReference:
        """A runbook's searches wait for its writes, so only their order matters: writes are even, and searches odd."""
        times = 2 * self._run.changes["step"]
        timed_out = reduce(np.logical_or, (self.write_log(number).timed_out for number in range(len(self._trials))))
        return MomentReference(History(self.revisions, times, times, timed_out, timed_out), self.shortlists, 0)


def _margins_ns(account: Account) -> Ints:
    """By worker, how far its clock may be from the writer's."""
    workers = account.report.workers if account.report else ()
    margins_ns = np.zeros(max((worker.index for worker in workers), default=0) + 1, np.int64)
    for worker in workers:
        margins_ns[worker.index] = worker.clock_uncertainty_ns
    return margins_ns


class _TrialScorer:
    def __init__(
        self, run: ChurnScorer, reference: MomentReference, account: Account, steps: int, moment: int | None
    ) -> None:
        """With a `moment`, no write is sent during the trial, and every request counts as made then."""
        self._run, self._reference, self._account, self._moment = run, reference, account, moment
        self._history, self._margins_ns = reference.history, _margins_ns(account)
        self._staleness_ns = round(run.record.staleness_s * 1e9) if moment is None else 0
        self._restricted = run.shortlists.eligibility.populations < len(run.revisions)
        # The unloaded pass after a load is no part of what was delivered.
        self._counts = StepCounts(steps) if moment is None or run.record.runbook is not None else None
        if self._counts:
            run.evidence.counts[account.number] = self._counts

    def score(self, batch: pa.RecordBatch, deadline_s: float | None = None) -> MomentAnswers:
        run, k = self._run, self._run.k
        queries, outcomes = batch["query"].to_numpy().astype(np.int64), outcomes_of(batch, deadline_s)
        answered = outcomes == Outcome.OK
        slots = read_slots(batch["ids"], batch["versions"], answered, k, run.ordinals, run.pads)
        flight = self._flight(batch, answered)
        windows = Windows(flight.opens_ns - self._staleness_ns, flight.closes_ns)
        told = np.zeros(len(queries), np.bool_) if slots.has_versions is None else slots.has_versions
        versions = slots.keys if slots.versions is None else slots.versions
        seen = identify(self._history, run.shortlists, queries, windows, slots.keys, versions, told)
        checked = check_slots(slots, self._fault_tests(queries, slots, seen, told))
        returned = np.where(checked.valid, seen.revisions, -1)

        lists = self._reference.lists(queries, windows, returned)
        tolerances = {
            cut: run.shortlists.tolerances(queries, lists.revisions[:, cut - 1], lists.scores[:, cut - 1])
            for cut in {measure.cutoff or k for measure in run.measures}
        }
        exact = ExactLists(
            lists.revisions,
            lists.scores,
            lists.populations,
            tolerances,
            lambda rows, revisions: run.shortlists.scores(queries[rows], revisions),
        )
        ranks = exact.ranks(requests := np.arange(len(queries)), returned)
        values = exact.values(run.measures, requests, returned, ranks, checked.valid)
        expected = np.minimum(lists.populations, k)
        faults = fault_counts(checked) | {"short": np.maximum(expected - slots.lengths, 0) * answered}
        scored = MomentAnswers(
            queries,
            outcomes,
            values,
            faults,
            slots.lengths,
            slots,
            checked,
            expected=expected,
            exact=lists.revisions[:, :k],
        )
        with run.evidence.lock:
            if self._counts:
                self._count(self._counts, batch, scored, lists, answered)
            else:
                run.evidence.unsettled_at_end[queries[lists.unsettled & answered]] = True
            if self._moment is None:
                self._observe_index(lists.revisions[answered, :k], np.where(ranks < k, returned, -1))
                self._observe_writes(flight, batch["queue_ns"].to_numpy(), seen, lists, answered, told)
        return scored

    def _flight(self, batch: pa.RecordBatch, answered: Mask) -> Windows:
        """From sending to the answer, on the writer's clock. A failed request needs only the size of its list."""
        if self._moment is not None:
            return Windows(*np.full((2, len(batch)), self._moment))
        due_ns, margins_ns = (
            batch["due_ns"].to_numpy(),
            self._margins_ns.take(batch["worker"].to_numpy(), mode="clip"),
        )
        sent_ns, answered_ns = (
            np.where(answered, batch[name].fill_null(0).to_numpy(), due_ns) for name in ("sent_ns", "answered_ns")
        )
        return Windows(sent_ns - margins_ns, answered_ns + margins_ns)

    def _fault_tests(self, queries: Ints, slots: Slots, seen: Sightings, told: Mask) -> dict[str, FaultTest]:
        def ineligible(valid: Mask) -> Mask:
            found, span = np.zeros(valid.shape, np.bool_), len(self._run.revisions)
            cells = rows, _ = np.nonzero(valid & self._restricted[queries, None])
            if len(rows):
                # A loaded run repeats its queries, so most pairs come many times.
                pairs, pair_of = np.unique(queries[rows] * span + seen.revisions[cells], return_inverse=True)
                found[cells] = ~self._run.shortlists.eligibility.allows(*np.divmod(pairs, span))[pair_of]
            return found

        tests: dict[str, FaultTest] = {"unknown": lambda valid: slots.keys < 0, "deleted": lambda valid: seen.deleted}
        return tests | {"ineligible": ineligible} | ({"stale": lambda valid: seen.stale} if told.any() else {})

    def _count(
        self, counts: StepCounts, batch: pa.RecordBatch, scored: ScoredAnswers, lists: MomentLists, ok: Mask
    ) -> None:
        count = len(counts.answers)
        step_ns = max(self._account.duration_s, 1e-9) / count * 1e9
        steps = (batch["due_ns"].to_numpy() / step_ns).astype(np.int64).clip(0, count - 1)
        for sums, found in (
            (counts.answers, ok),
            (counts.ambiguous, lists.ambiguous & ok),
            (counts.unsettled, lists.unsettled & ok),
            (counts.slots, scored.slots.lengths),
            (counts.stale, scored.faults.get("stale", 0)),
            (counts.deleted, scored.faults["deleted"]),
        ):
            np.add.at(sums, steps, np.asarray(found, np.int64))

    def _observe_index(self, exact: Ints, hits: Ints) -> None:
        all_of = self._run.revisions
        wanted, found = (
            np.count_nonzero(all_of.write_of[all_of.state_of[each[each >= 0]]] < 0) for each in (exact, hits)
        )
        self._run.evidence.observations.settled += (wanted - found, found)

    def _observe_writes(
        self, flight: Windows, queue_ns: Ints, seen: Sightings, lists: MomentLists, ok: Mask, told: Mask
    ) -> None:
        history, all_of, evidence = self._history, self._run.revisions, self._run.evidence
        ages_ns = flight.opens_ns[seen.outdated_rows] - seen.outdated_since_ns
        if (longest_ns := int(ages_ns.max(initial=0))) > (evidence.longest_outdated_ns or 0):
            evidence.longest_outdated_ns = longest_ns

        rows, revisions = map(np.concatenate, zip(*lists.nearby, strict=True))
        states = all_of.state_of[revisions]
        # Without versions, an answer shows a revision only if its document has no other.
        clear = ok[rows] & (told[rows] | (all_of.sole_revision[all_of.document_of[states]] == revisions))
        rows, revisions, states = rows[clear], revisions[clear], states[clear]
        cells = slot_rows, _ = np.nonzero(seen.shown >= 0)
        returned = np.isin(rows * len(all_of) + revisions, slot_rows * len(all_of) + seen.shown[cells])
        during = flight.take(rows)
        # The best guess at when the search read the index.
        middle_ns = np.minimum((during.opens_ns + queue_ns[rows] + during.closes_ns) // 2, during.closes_ns)
        began_ns, ended_ns = history.acknowledged_ns[states], history.end_acknowledged_ns[states]
        new = (began_ns > BEFORE) & history.must_hold(states, during)
        old = (ended_ns < during.opens_ns) & (ended_ns > began_ns + _SETTLED_NS)
        Observations.count(evidence.observations.new, middle_ns[new] - began_ns[new], returned[new])
        Observations.count(evidence.observations.old, middle_ns[old] - ended_ns[old], returned[old])
