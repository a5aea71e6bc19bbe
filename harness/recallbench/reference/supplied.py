"""Checks the neighbours that came with a dataset against our own."""

from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from recallbench.base.progress import SILENT, Progress
from recallbench.data import Dataset, Finding, open_dataset
from recallbench.reference.arrays import places
from recallbench.reference.eligibility import Eligibility
from recallbench.reference.pairs import pair_scores, tie_tolerances
from recallbench.reference.reference import exact_reference

# Published lists go 100 deep as a rule, and a wrong metric, corpus or numbering shows long before that.
_DEPTH = 100


def cross_check(dataset: Dataset | Path | str, *, progress: Progress = SILENT) -> list[Finding]:
    """Count the queries whose supplied list is not, as a set, an exact list of its length under any order of ties."""
    dataset = open_dataset(dataset)
    supplied = dataset.supplied_reference
    if supplied is None:
        return []
    queries = dataset.queries("all")
    position = pc.index_in(queries.table["id"], value_set=supplied["query_id"].combine_chunks())
    lists = pc.list_slice(supplied["ids"].take(position).combine_chunks(), 0, _DEPTH)
    depths = np.where(queries.has_vector, pc.list_value_length(lists).fill_null(0).to_numpy(), 0).astype(np.int64)
    if not depths.any():
        return []
    eligibility = Eligibility(dataset, queries)
    reference = exact_reference(dataset, queries, int(depths.max()), progress=progress, eligibility=eligibility)

    owners = np.repeat(np.arange(len(queries)), depths)
    theirs = np.full(reference.ordinals.shape, -1)
    theirs[owners, places(depths)] = dataset.documents.ordinals(pc.list_flatten(lists.filter(depths > 0)))
    theirs.sort(axis=1)
    theirs[:, 1:][theirs[:, 1:] == theirs[:, :-1]] = -1  # A repeat is a miss.
    scores = pair_scores(dataset, queries, eligibility, np.arange(len(queries))[:, None], theirs)

    tolerances = np.zeros(len(queries))
    for depth in np.unique(depths[depths > 0]).tolist():
        tolerances[depths == depth] = tie_tolerances(dataset, queries, reference, depth, eligibility)[depths == depth]
    # Rank by rank, a list that differs only by ties scores as well as ours. Past the population, ours is -inf.
    worse = np.sort(scores, axis=1)[:, ::-1] < reference.scores - tolerances[:, None]
    worse &= np.arange(worse.shape[1]) < depths[:, None]
    wrong = np.flatnonzero(worse.any(axis=1) | (np.isfinite(scores).sum(axis=1) < depths))

    checked = f"{np.count_nonzero(depths):,} queries, to depth {depths.max()}"
    if not len(wrong):
        message = f"The supplied neighbours agree with the exact reference, up to ties, for all {checked}."
        return [Finding(code="supplied_reference", count=0, message=message)]
    message = (
        f"The supplied neighbours differ from the exact reference, beyond ties, for {len(wrong):,} of {checked}; "
        f"the first is query {queries.table['id'][int(wrong[0])].as_py()!r}. Recall is measured against the exact "
        f"reference. If most differ, check the metric ({dataset.metric}) and that the corpus is whole and in order."
    )
    return [Finding(code="supplied_reference", count=len(wrong), message=message)]
