"""Scores answers where there is no dataset: task measures alone, and no fault but duplicates."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recallbench.data import ids_as
from recallbench.data.batches import flags, whole
from recallbench.loadgen import Outcome
from recallbench.reference.arrays import places, stable_order
from recallbench.scoring.answers import AnswerValues
from recallbench.scoring.matching import match
from recallbench.scoring.measures import Measure, choose_measures
from recallbench.scoring.policy import QueryList
from recallbench.scoring.slots import Ints, Mask, counted_ids, may_hold_padding
from recallbench.scoring.task_quality import Found, Grading
from recallbench.scoring.timing import outcomes_of
from recallbench.stats import Floats


class JudgmentScorer:
    populations: Ints | None = None

    def __init__(self, judgments: pa.Table, id_type: pa.DataType, k: int, measures: Sequence[Measure | str]) -> None:
        """The queries are those judged. `id_type` is that of the answers' ids, int64 or string."""
        self.k = k
        self.measures = choose_measures(k, True, measures, indexed=False)
        self.queries, self._counts, judgments = _by_query(judgments)
        self.judged: Mask = np.ones(len(self._counts), np.bool_)
        self._starts = np.cumsum(self._counts) - self._counts
        documents = ids_as(judgments["doc_id"], id_type)
        self._pads = not (may_hold_padding(documents) and pc.index(documents, pa.scalar(-1).cast(id_type)).as_py() >= 0)
        self._judgments = pa.record_batch({"document": documents, "grade": whole(judgments["grade"])})

    def score(self, batch: pa.RecordBatch) -> AnswerValues:
        queries, outcomes = batch["query"].to_numpy().astype(np.int64), outcomes_of(batch, None)
        returned, lengths, _ = counted_ids(batch["ids"], outcomes == Outcome.OK, self.k, self._pads)
        counts, rows = self._counts.take(queries), np.arange(len(queries))
        own, owners = self._judgments_of(queries, counts), np.repeat(rows, counts)
        grading = Grading(len(rows), owners, own["grade"].to_numpy())
        if own["document"].null_count:
            # No answer can hold an id that is not of the answers' type. It is expected all the same.
            counts = np.bincount(owners[flags(own["document"].is_valid())], minlength=len(rows))
            own = own.drop_null()
        matches = match(own["document"], counts, returned.cast(own["document"].type), lengths)
        found = Found(rows, lengths, matches.rows, matches.ranks, own["grade"].to_numpy().take(matches.judgments))
        values = grading.values(self.measures, found)
        return AnswerValues(queries, outcomes, values, {"duplicate": matches.duplicates}, lengths)

    def exact_values(self) -> dict[str, Floats]:
        return {}

    def _judgments_of(self, queries: Ints, counts: Ints) -> pa.RecordBatch:
        if (np.diff(queries) == 1).all():
            return self._judgments.slice(self._starts[queries[0]], counts.sum())
        return self._judgments.take(np.repeat(self._starts.take(queries), counts) + places(counts))


def _by_query(judgments: pa.Table) -> tuple[QueryList, Ints, pa.Table]:
    """The distinct queries, how many judgments each has, and the judgments in that order, as they usually come."""
    ids = judgments["query_id"]
    ids = ids_as(ids, pa.int64() if pa.types.is_integer(ids.type) else pa.string())
    starts = np.flatnonzero(np.append(True, flags(pc.not_equal(ids[1:], ids[:-1]))))
    runs, counts = QueryList.of_ids(ids.take(starts)), np.diff(starts, append=len(ids))
    if runs.unit_numbers.max() + 1 == len(starts):
        return runs, counts, judgments
    numbered = runs.ids.dictionary_encode()
    queries = np.repeat(numbered.indices.to_numpy().astype(np.int64), counts)
    return QueryList.of_ids(numbered.dictionary), np.bincount(queries), judgments.take(stable_order(queries))
