"""The one scorer: a batch of the request log in, each request's values and faults out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recallbench.base.limits import MAX_K
from recallbench.base.progress import SILENT, Progress
from recallbench.data import Dataset, Queries, ids_as
from recallbench.data.batches import flags
from recallbench.loadgen import Outcome
from recallbench.reference import Eligibility, exact_reference, pair_scores, tie_tolerances
from recallbench.reference.arrays import spans
from recallbench.scoring.batches import batch_rows
from recallbench.scoring.faults import CheckedSlots, FaultTest, check_slots
from recallbench.scoring.index_quality import ExactLists, Ranks
from recallbench.scoring.lookup import OrdinalFinder
from recallbench.scoring.measures import Measure, choose_measures
from recallbench.scoring.slots import Ints, Mask, Slots, count_by_row, read_slots
from recallbench.scoring.task_quality import Judgments
from recallbench.scoring.timing import Outcomes, outcomes_of
from recallbench.stats import Floats


@dataclass(frozen=True, eq=False)
class AnswerValues:
    """Arrays have an element for each request."""

    queries: Ints
    outcomes: Outcomes
    # By measure name. 0 for a failure, and NaN where the measure does not apply to the query.
    values: Mapping[str, Floats]
    # How many slots have each fault; for `short`, how many are missing. A fault that was not checked is left out.
    faults: Mapping[str, Ints]
    # How many slots are filled.
    lengths: Ints
    # The length of each request's exact list, where writes make it differ between requests for one query.
    expected: Ints | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class ScoredAnswers(AnswerValues):
    slots: Slots
    checked: CheckedSlots


class Scorer(Protocol):
    """What tallies and the policy need to know of a scorer. Arrays follow the query list."""

    k: int
    measures: tuple[Measure, ...]
    judged: Mask
    populations: Ints | None

    def exact_values(self) -> dict[str, Floats]: ...


class AnswerScorer:
    """Scores answers against a dataset that does not change."""

    def __init__(
        self,
        dataset: Dataset,
        queries: Queries,
        k: int,
        measures: Iterable[Measure | str] = (),
        *,
        judgments: pa.Table | None = None,
        eligibility: Eligibility | None = None,
        progress: Progress = SILENT,
    ) -> None:
        """`measures` add to the defaults. `judgments` replace the dataset's. `eligibility` saves parsing filters."""
        self.k, self._documents = k, dataset.documents
        # The log's columns that `score` reads. A dataset without versions cannot say which is current.
        self.columns = ["query", "outcome", "ids", *(["versions"] if self._documents.versioned else [])]
        self._eligibility = eligibility = eligibility or Eligibility(dataset, queries)
        judgments = dataset.judgments if judgments is None else judgments
        judgments = judgments and _of_queries(judgments, queries)
        requested = list(measures)
        # A measure that cannot be given is refused before the reference is computed.
        cutoffs = {
            each.cutoff or k for each in choose_measures(k, bool(judgments), requested) if not each.needs_judgments
        }

        # The one place beyond k shows whether anything outside a list can tie with its end.
        depth = min(k + 1, MAX_K)
        self.reference = reference = exact_reference(
            dataset, queries, depth, eligibility=eligibility, progress=progress
        )
        self.populations: Ints | None = reference.populations
        self.selectivities = eligibility.selectivities(reference.populations)
        self._exact = ExactLists(
            reference.ordinals,
            reference.scores,
            np.where(queries.has_vector, reference.populations, 0),
            {cutoff: tie_tolerances(dataset, queries, reference, cutoff, eligibility) for cutoff in cutoffs},
            lambda rows, ordinals: pair_scores(dataset, queries, eligibility, rows, ordinals),
        )
        self._ordinals = OrdinalFinder(self._documents)
        self._pads = self._documents.ordinals(pa.array([-1]))[0] < 0
        self._restricted = reference.populations < len(self._documents)

        self._judgments = self._expected(judgments, queries) if judgments else None
        self.judged: Mask = self._judgments.judged if self._judgments else np.zeros(len(queries), np.bool_)
        self.measures = choose_measures(k, bool(self.judged.any()), requested)
        self._index_measures = [measure for measure in self.measures if not measure.needs_judgments]
        self._task_measures = [measure for measure in self.measures if measure.needs_judgments]

    def score(self, batch: pa.RecordBatch, deadline_s: float | None = None) -> ScoredAnswers:
        """`query` is the row in the query list. With a deadline, the batch needs `due_ns` and `answered_ns` too."""
        queries, outcomes = batch["query"].to_numpy().astype(np.int64), outcomes_of(batch, deadline_s)
        answered = outcomes == Outcome.OK
        versions = batch["versions"] if "versions" in self.columns else None
        slots = read_slots(batch["ids"], versions, answered, self.k, self._ordinals, self._pads)
        ranks = self._exact.ranks(queries, slots.keys)
        checked = check_slots(slots, self._fault_tests(queries, slots, ranks))
        values = self._exact.values(self._index_measures, queries, slots.keys, ranks, checked.valid)
        if self._judgments and self._task_measures:
            values |= self._judgments.values(self._task_measures, queries, slots.keys, checked.valid, slots.lengths)
        missing = np.maximum(np.minimum(self._exact.populations[queries], self.k) - slots.lengths, 0) * answered
        faults = fault_counts(checked) | {"deleted": np.zeros_like(missing), "short": missing}
        return ScoredAnswers(queries, outcomes, values, faults, slots.lengths, slots, checked)

    def exact_values(self) -> dict[str, Floats]:
        """The task measures of each query's exact list."""
        if not self._judgments or not self._task_measures:
            return {}
        parts = []
        for start in range(0, len(self.judged), batch_rows(self.k)):
            ordinals = np.ascontiguousarray(self.reference.ordinals[start : start + batch_rows(self.k), : self.k])
            queries, filled = start + np.arange(len(ordinals)), ordinals >= 0
            parts.append(self._judgments.values(self._task_measures, queries, ordinals, filled, count_by_row(filled)))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _expected(self, judgments: pa.Table, queries: Queries) -> Judgments:
        """Less the documents that a query's filter, time or exclusions rule out."""
        rows, ordinals = judgments["row"].to_numpy(), self._documents.ordinals(judgments["doc_id"])
        # Whatever is in the exact list is eligible, and a filter that serves one query is dear to test.
        doubtful = np.flatnonzero(self._restricted[rows] & (ordinals >= 0))
        pieces = (doubtful[span] for span in spans(len(doubtful), batch_rows(self.k)))
        listed = [(self.reference.ordinals[rows[each]] == ordinals[each, None]).any(axis=1) for each in pieces]
        doubtful = doubtful[~np.concatenate([np.empty(0, np.bool_), *listed])]
        expected = np.ones(len(rows), np.bool_)
        if len(doubtful):
            expected[doubtful] = self._eligibility.allows(rows[doubtful], ordinals[doubtful])
        # A document with no vector has no attributes for a filter to test, so only an exclusion can rule it out.
        absent = np.flatnonzero(ordinals < 0)
        expected[absent] = ~_excluded(queries, rows[absent], judgments["doc_id"].take(absent))
        return Judgments(len(queries), rows[expected], ordinals[expected], judgments["grade"].to_numpy()[expected])

    def _fault_tests(self, queries: Ints, slots: Slots, ranks: Ranks) -> dict[str, FaultTest]:
        def ineligible(valid: Mask) -> Mask:
            found = np.zeros(valid.shape, np.bool_)
            if (restricted := self._restricted[queries]).any():
                # Whatever is in the exact list is eligible, and that is most of a good answer.
                doubtful = np.flatnonzero(valid & ~self._exact.holds(ranks) & restricted[:, None])
                allowed = self._eligibility.allows(queries[doubtful // valid.shape[1]], slots.keys.ravel()[doubtful])
                found.flat[doubtful[~allowed]] = True
            return found

        tests: dict[str, FaultTest] = {"unknown": lambda valid: slots.keys < 0, "ineligible": ineligible}
        if (has_versions := slots.has_versions) is not None and has_versions.any():
            current = self._documents.versions.take(slots.keys)
            tests["stale"] = lambda valid: (slots.versions != current) & has_versions[:, None]
        return tests


def rows_of(query_ids: pa.ChunkedArray, known: pa.Array | pa.ChunkedArray) -> Ints:
    """Each id's row among the known ones, read as their type, or -1."""
    rows: Ints = pc.index_in(ids_as(query_ids, known.type), ids_as(known, known.type)).fill_null(-1).to_numpy()
    return rows.astype(np.int64)


def _of_queries(judgments: pa.Table, queries: Queries) -> pa.Table:
    """The judgments of these queries, each with its query's `row`."""
    rows = rows_of(judgments["query_id"], queries.table["id"])
    return judgments.select(["doc_id", "grade"]).append_column("row", pa.array(rows)).filter(rows >= 0)


def _excluded(queries: Queries, rows: Ints, ids: pa.ChunkedArray) -> Mask:
    lists = queries.table["exclude"].combine_chunks()
    if not len(rows) or lists.null_count == len(lists):
        return np.zeros(len(rows), np.bool_)

    def pairs(queries: pa.Array, documents: pa.Array) -> pa.Array:
        return pc.binary_join_element_wise(queries.cast(pa.string()), documents.cast(pa.string()), " ")

    excluded = pairs(pc.list_parent_indices(lists), lists.flatten())
    return flags(pc.is_in(pairs(pa.array(rows), ids.combine_chunks()), excluded))


def fault_counts(checked: CheckedSlots) -> dict[str, Ints]:
    none = np.zeros(len(checked.valid), np.int64)
    return {fault: count_by_row(found) if found.any() else none for fault, found in checked.faults.items()}
