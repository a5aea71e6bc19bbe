"""A run's answers, or its exact lists, as a TREC run that other tools can score."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recallbench.base.errors import BadInput, unknown_name
from recallbench.base.files import require_unused, staged_new_file
from recallbench.base.progress import SILENT, Progress
from recallbench.data import Dataset
from recallbench.records import Phase, Run
from recallbench.scoring.accounting import deadline_of
from recallbench.scoring.answers import AnswerScorer
from recallbench.scoring.batches import batch_rows
from recallbench.scoring.per_query import Stage
from recallbench.scoring.slots import Ints, Mask

# Query rows, which slots are filled, and the ids in those.
_Lists = tuple[Ints, Mask, pa.Array]


def export_trec(
    run: Run,
    path: Path | str,
    stage: Stage = "delivered",
    *,
    dataset: Dataset | Path | str | None = None,
    progress: Progress = SILENT,
) -> int:
    """Write one list for each query, and return how many have a line.

    A query that was asked many times is given by its first request. A failure has no line, which `trec_eval -c` scores
    as 0. A faulty slot keeps its place under a name that nothing is judged by, such as `duplicate:3:doc17`.
    """
    if stage not in ("exact", "unloaded", "delivered"):
        raise unknown_name("list to export", stage, ("exact", "unloaded", "delivered"))
    if run.manifest.workload.writes:
        raise BadInput("A run with writes has no one list for a query, so it cannot be exported. Read its Parquet log.")
    require_unused(Path(path))
    run.verify()
    dataset = run.dataset(dataset)
    k = run.manifest.k
    scorer = AnswerScorer(dataset, run.queries, k, progress=progress)
    phase: Phase = "load" if stage == "delivered" and run.manifest.workload.load else "unloaded"
    query_ids = run.queries.table["id"].combine_chunks().cast(pa.string())
    written = 0
    with staged_new_file(Path(path)) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
        for queries, filled, ids in _exact(scorer, dataset) if stage == "exact" else _first(scorer, run, phase):
            rows, places = np.nonzero(filled)
            # trec_eval ignores the rank and sorts by score, so the scores fall strictly.
            ranks, scores = (pa.array(numbers).cast(pa.string()) for numbers in (places + 1, k - places))
            names = _checked(query_ids.take(queries[rows]), "query", r"\s|^#|^$")
            ids = _checked(ids, "document", r"\s|^$")
            lines = pc.binary_join_element_wise(names, "Q0", ids, ranks, scores, f"recallbench-{stage}\n", " ")
            file.writelines(lines.to_pylist())
            written += int(filled.any(axis=1).sum())
    return written


def _exact(scorer: AnswerScorer, dataset: Dataset) -> Iterator[_Lists]:
    for start in range(0, len(scorer.judged), batch_rows(scorer.k)):
        ordinals = scorer.reference.ordinals[start : start + batch_rows(scorer.k), : scorer.k]
        ids = dataset.documents.ids.take(ordinals[ordinals >= 0]).cast(pa.string())
        yield start + np.arange(len(ordinals)), ordinals >= 0, ids


def _first(scorer: AnswerScorer, run: Run, phase: Phase) -> Iterator[_Lists]:
    done = np.zeros(len(run.queries), np.bool_)
    for trial in run.trials(phase):
        # Rows are logged as they finish, so the first in the log would be the quickest, and seldom a timeout.
        first_ids = np.full(len(done), np.iinfo(np.int64).max)
        for batch in trial.batches(["query", "request_id"]):
            np.minimum.at(first_ids, batch["query"].to_numpy(), batch["request_id"].to_numpy())
        for batch in trial.batches([*scorer.columns, "request_id", "due_ns", "answered_ns"], batch_rows(scorer.k)):
            queries = batch["query"].to_numpy()
            chosen = ~done[queries] & (batch["request_id"].to_numpy() == first_ids[queries])
            if chosen.any():
                done[queries[chosen]] = True
                scored = scorer.score(batch.filter(chosen), deadline_of(run, phase))
                filled, ids = scored.slots.filled, scored.slots.ids.cast(pa.string())
                ranks = pa.array(np.nonzero(filled)[1] + 1).cast(pa.string())
                for fault, found in scored.checked.faults.items():
                    if found.any():
                        renamed = pc.binary_join_element_wise(
                            fault, ranks, pc.replace_substring_regex(ids, r"\s", "_"), ":"
                        )
                        ids = pc.if_else(found[filled], renamed, ids)
                yield scored.queries, filled, ids


def _checked(ids: pa.Array, kind: str, forbidden: str) -> pa.Array:
    if len(unfit := ids.filter(pc.match_substring_regex(ids, forbidden))):
        raise BadInput(
            f"The {kind} id {unfit[0].as_py()!r} cannot go in a TREC run, where spaces separate fields and # starts a "
            "comment. Import the dataset with plainer ids, or read the Parquet log in the run folder."
        )
    return ids
