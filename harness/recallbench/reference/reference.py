"""The exact list of each query of a dataset: from the cache, or shard by shard with a checkpoint after each."""

from collections.abc import Generator
from contextlib import closing

import numpy as np
import pyarrow.compute as pc

from recallbench.base.errors import BadInput
from recallbench.base.limits import MAX_K
from recallbench.base.progress import SILENT, Advance, Progress
from recallbench.data import Dataset, Queries
from recallbench.reference.cache import CacheEntry, Reference
from recallbench.reference.eligibility import Eligibility
from recallbench.reference.exact import Ranking
from recallbench.reference.scan import DEFAULT_TUNING, Tuning
from recallbench.reference.shards import Corpus, Question, scan_shard
from recallbench.reference.workers import start_workers


def exact_reference(
    dataset: Dataset,
    queries: Queries,
    k: int,
    *,
    threads: int | None = None,
    progress: Progress = SILENT,
    ray_address: str | None = None,
    eligibility: Eligibility | None = None,
    tuning: Tuning = DEFAULT_TUNING,
) -> Reference:
    """Each query's k best eligible documents. The result depends on none of the keyword arguments.

    With `ray_address`, a Ray cluster scans the shards, each on `threads` threads. Passing `eligibility` saves parsing
    the filters again.
    """
    if not 1 <= k <= MAX_K + 1:  # Scoring looks one place past k.
        raise BadInput(f"k must be from 1 to {MAX_K:,}, not {k:,}.")
    if threads is not None and threads < 1:
        raise BadInput(f"The number of threads must be at least 1, not {threads}.")
    if queries.vectors.shape[1] != dataset.dimension:
        raise BadInput(f"The queries have {queries.vectors.shape[1]} dimensions, and the corpus {dataset.dimension}.")
    entry = CacheEntry(dataset, queries)
    if cached := entry.read(k) or _from_all_queries(dataset, queries, entry, k):
        return cached
    eligibility = eligibility or Eligibility(dataset, queries)
    with entry.locked(progress):
        if cached := entry.read(k):
            return cached
        with progress.step("Computing the exact reference", len(dataset.vectors)) as advance:
            ranking, done = entry.read_checkpoint(k) or (Ranking.empty(len(queries), k), 0)
            if done:
                progress.say(f"Resuming the reference after row {done:,} of {len(dataset.vectors):,}.")
                advance(done)
            corpus = Corpus(dataset.vectors, dataset.documents.of_row, eligibility.attributes, eligibility.index, done)
            question = _question(dataset, queries, eligibility, tuning)
            if ray_address is None:
                scanning = _scan_here(question, corpus, ranking, threads, advance)
            else:
                from recallbench.reference.cluster import scan_on_ray

                scanning = scan_on_ray(ray_address, question, corpus, ranking, threads or 1, advance)
            with closing(scanning):
                for done in scanning:
                    if done < len(dataset.vectors):
                        entry.write_checkpoint(ranking, done)
        reference = Reference(ranking.ordinals, ranking.scores, eligibility.populations)
        entry.write(reference)
    return reference


def _from_all_queries(dataset: Dataset, queries: Queries, entry: CacheEntry, k: int) -> Reference | None:
    """A stored reference for all of the dataset's queries also serves a split or sample of them."""
    everyone = dataset.queries("all")
    if queries is everyone or queries.table["id"].type != everyone.table["id"].type:
        return None
    positions = pc.index_in(queries.table["id"], value_set=everyone.table["id"].combine_chunks())
    if positions.null_count or not entry.serves(everyone, positions.to_numpy()):
        return None
    return CacheEntry(dataset, everyone).read(k, positions.to_numpy())


def _question(dataset: Dataset, queries: Queries, eligibility: Eligibility, tuning: Tuning) -> Question:
    asking = np.flatnonzero(queries.has_vector & (eligibility.populations > 0))
    shares = eligibility.populations / len(dataset.documents)
    chunked = dataset.documents.max_chunks > 1
    return Question(dataset.metric, queries.vectors, asking, shares, eligibility.rules, chunked, tuning)


def _scan_here(
    question: Question, corpus: Corpus, ranking: Ranking, threads: int | None, advance: Advance
) -> Generator[int, None, None]:
    """Improve the ranking shard by shard, yielding how many rows it covers."""
    with start_workers(threads) as workers:
        for end, shard in corpus.shards(question.tuning.shard_bytes):
            scan_shard(question, shard, ranking, workers, advance)
            yield end
