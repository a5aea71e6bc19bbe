"""Scores answers that were logged elsewhere, with or without a dataset."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recallbench.base.errors import BadInput, unknown_name
from recallbench.base.limits import MAX_K
from recallbench.base.progress import SILENT, Progress
from recallbench.data import Dataset, Queries, ids_as, open_dataset
from recallbench.loadgen import Outcome
from recallbench.scoring.answers import AnswerScorer, Scorer, rows_of
from recallbench.scoring.batches import even_batch_rows, in_threads, joined
from recallbench.scoring.findings import Blame, Finding
from recallbench.scoring.judged_answers import JudgmentScorer
from recallbench.scoring.measures import Measure
from recallbench.scoring.policy import Quality, QueryList
from recallbench.scoring.scores import Scores
from recallbench.scoring.slices import Slice, make_slices, slice_measures
from recallbench.scoring.slots import Ints, Mask
from recallbench.scoring.tally import Tally

_STATUSES = {"ok": Outcome.OK, "timeout": Outcome.TIMEOUT, "error": Outcome.ERROR}


def score_results(
    results: pa.Table,
    *,
    dataset: Dataset | Path | str | None = None,
    judgments: pa.Table | None = None,
    k: int | None = None,
    split: str = "all",
    measures: Iterable[Measure | str] = (),
    progress: Progress = SILENT,
) -> Scores:
    """Score tables from `read_results` and `read_judgments`. Using test queries is noted in the dataset's ledger.

    The queries are the dataset's split or, without a dataset, the judged ones. One that has no row counts as lost.
    """
    k, requested = _depth(results, k), list(measures)
    dataset = None if dataset is None else open_dataset(dataset)
    scorer: Scorer
    if dataset is not None:
        queries = dataset.queries(split)
        listed = QueryList.of(queries)
        rows = _match_queries(results, listed, f"the dataset's{'' if split == 'all' else f' {split}'} queries")
        if judgments is not None and not (rows_of(judgments["query_id"], listed.ids) >= 0).any():
            raise BadInput(
                _mismatch("The judgments name none of the dataset's queries", judgments["query_id"], listed.ids)
            )
        scorer = AnswerScorer(dataset, queries, k, requested, judgments=judgments, progress=progress)
    elif judgments is not None and len(judgments):
        if split != "all":
            raise BadInput("A split belongs to a dataset. Name one, or leave the split out.")
        integers = pa.types.is_integer(results["ids"].type.value_type)
        scorer = JudgmentScorer(judgments, pa.int64() if integers else pa.string(), k, requested)
        listed = scorer.queries
        rows = _match_queries(results, listed, "the judged queries")
    else:
        raise BadInput("There is nothing to score the results against. Name a dataset, or give --judgments.")

    sendable = (rows >= 0) & listed.has_vector[rows]
    absent = np.flatnonzero(listed.has_vector & (np.bincount(rows[sendable], minlength=len(listed.ids)) == 0))
    if not listed.has_vector.any():
        raise BadInput("None of these queries has a vector, so nothing can be scored.")
    tally = Tally(scorer)
    requests = int(sendable.sum()) + len(absent)
    with progress.step("Scoring", requests) as advance:
        batches = _batches(results, np.where(sendable, rows, -1), absent, even_batch_rows(k, requests))
        for batch, scored in in_threads(scorer.score, batches):
            tally.add(scored)
            advance(len(batch))
    if dataset is not None and tally.slots and tally.faults["unknown"] == tally.slots:
        returned = pc.list_flatten(results["ids"])
        raise BadInput(_mismatch("No id in the results is in the dataset", returned, dataset.documents.ids))

    quality = Quality(scorer, listed, tally)
    per_query = quality.per_query(None, {})
    slices: tuple[Slice, ...] = ()
    test_uses = None
    if dataset is not None and isinstance(scorer, AnswerScorer):
        slices = make_slices(
            per_query, queries, scorer.selectivities, listed.weights, slice_measures(scorer.measures, requested)
        )
        test_uses = _note_test_use(dataset, queries, rows[sendable])
    return Scores(
        k=k,
        split=split if dataset else None,
        requests=quality.requests(),
        queries=quality.query_counts(),
        measures=per_query.estimates("delivered"),
        unloaded_measures={},
        exact_measures=per_query.estimates("exact"),
        successes_only=quality.successes_only(),
        faults=quality.faults(),
        losses=quality.losses(),
        unknown_ids=quality.unknown_ids(),
        errors={},
        per_query=per_query,
        slices=slices,
        findings=(*quality.findings(), *_mismatches(len(absent), rows, sendable, with_dataset=dataset is not None)),
        criterion=dataset.manifest.criterion if dataset and judgments is None else None,
        test_uses=test_uses,
    )


def _depth(results: pa.Table, k: int | None) -> int:
    if not len(results):
        raise BadInput("The results hold no answer.")
    if k is None:
        k = pc.max(pc.list_value_length(results["ids"])).as_py()
        if not k:
            raise BadInput("Every list in the results is empty, so they do not say what k is. Give -k.")
    if not 1 <= k <= MAX_K:
        raise BadInput(f"k must be from 1 to {MAX_K:,}, not {k:,}. Set it with -k.")
    return k


def _match_queries(results: pa.Table, queries: QueryList, described: str) -> Ints:
    if results["query_id"].equals(pa.chunked_array([queries.ids])):
        return np.arange(len(results))
    rows = rows_of(results["query_id"], queries.ids)
    if not (rows >= 0).any():
        raise BadInput(_mismatch(f"The results answer none of {described}", results["query_id"], queries.ids))
    return rows


def _mismatch(problem: str, given: pa.ChunkedArray, known: pa.Array) -> str:
    given_ones, known_ones = (", ".join(map(repr, ids[:3].to_pylist())) for ids in (given, known))
    return f"{problem}: it has ids such as {given_ones}, against {known_ones}. Check that they belong together."


def _batches(results: pa.Table, rows: Ints, absent: Ints, size: int) -> Iterator[pa.RecordBatch]:
    """The results as a request log, less those whose row among the queries is -1."""
    versions = (
        results["versions"] if "versions" in results.column_names else pa.nulls(len(results), pa.list_(pa.int64()))
    )
    log = pa.table({"query": rows, "outcome": _outcomes(results), "ids": results["ids"], "versions": versions})
    wanted = (batch.filter(pc.greater_equal(batch["query"], 0)) for batch in log.to_batches(size))
    for batch in joined(log.to_batches(size) if (rows >= 0).all() else wanted, size):
        ids = batch["ids"]
        kind = pa.int64() if pa.types.is_integer(ids.type.value_type) else pa.string()
        yield batch.set_column(2, "ids", ids.cast(pa.list_(kind)))
    for start in range(0, len(absent), size):
        queries = absent[start : start + size]
        nothing = pa.nulls(len(queries), pa.list_(pa.int64()))
        outcomes = np.full(len(queries), Outcome.LOST, np.uint8)
        yield pa.record_batch({"query": queries, "outcome": outcomes, "ids": nothing, "versions": nothing})


def _outcomes(results: pa.Table) -> pa.Array:
    if "status" not in results.column_names:
        return pa.array(np.full(len(results), Outcome.OK, np.uint8))
    statuses = ids_as(results["status"], pa.string()).fill_null("ok")
    numbers = pc.index_in(statuses, pa.array(_STATUSES))
    if numbers.null_count:
        raise unknown_name("status", statuses.filter(numbers.is_null())[0].as_py(), _STATUSES)
    return pa.array(np.array(list(_STATUSES.values()), np.uint8)).take(numbers)


def _mismatches(absent: int, rows: Ints, sendable: Mask, with_dataset: bool) -> Iterator[Finding]:
    if absent:
        remedy = "If they were never meant to be asked, choose a --split." if with_dataset else "They count as lost."
        yield Finding("absent_queries", Blame.SETUP, f"Queries that the results lack score 0: {absent:,}.", remedy)
    if strangers := int((rows < 0).sum()):
        outside = "are not in this split of the dataset" if with_dataset else "have no judgments"
        message = f"Answers whose queries {outside} are left out: {strangers:,}."
        yield Finding("other_queries", Blame.SETUP, message, "If that is a surprise, check the query ids.")
    if vectorless := int(((rows >= 0) & ~sendable).sum()):
        message = f"Answers to queries that have no vector are left out, and those queries score 0: {vectorless:,}."
        yield Finding("no_vector", Blame.SETUP, message, "To score them too, give --judgments and no dataset.")


def _note_test_use(dataset: Dataset, queries: Queries, answered: Ints) -> int | None:
    if not pc.any(pc.equal(queries.table["split"].take(answered), "test")).as_py():
        return None
    return dataset.note_test_use("score --results")
