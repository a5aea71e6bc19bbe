"""One stretch of the corpus against every query: the unit of resuming, and of work on a cluster.

Queries are grouped by filter. A group scans only its own rows, so the work falls as a filter narrows. Many small groups
with broad filters would each pay to encode most of the corpus, so those share one scan and a mask.
"""

import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from recallbench.base.progress import Advance
from recallbench.filters import FilterIndex
from recallbench.reference.arrays import Indices, Mask, Scores, Vectors, groups, spans, stable_order
from recallbench.reference.eligibility import Rules, available_us
from recallbench.reference.exact import Ranking
from recallbench.reference.jobs import run_jobs
from recallbench.reference.scan import Tuning
from recallbench.reference.search import Job, Search, Visibility
from recallbench.reference.workers import Workers

# Rough costs, as multiples of a product between one query and one row.
_ENCODING_COST = 64
_MASKED_COST = 1.5
# A job with this many pairs is worth dividing by prediction time.
_PAIRS_WORTH_ERAS = 2**23
# Short vectors count as this long, since each row also needs bounds, indices and a mask.
_SMALLEST_ROW_BYTES = 768


@dataclass(frozen=True)
class Question:
    """Everything about a reference but the corpus."""

    metric: str
    queries: Vectors
    asking: Indices  # the queries that have a vector and an eligible document
    shares: Scores  # of the documents that are eligible, by query; it only guides the plan
    rules: Rules
    chunked: bool
    tuning: Tuning


@dataclass(frozen=True)
class Shard:
    vectors: Vectors
    ordinals: Indices
    attributes: pa.Table
    index: FilterIndex | None = None  # of the attributes, if one is already warm


@dataclass(frozen=True)
class Corpus:
    vectors: Vectors
    ordinals: Indices
    attributes: pa.Table
    index: FilterIndex
    start: int  # the first row still to scan

    def shards(self, shard_bytes: int) -> Iterator[tuple[int, Shard]]:
        """Each shard, after the number of the row at which it ends."""
        row_bytes = max(self.vectors[0].nbytes, _SMALLEST_ROW_BYTES)
        for span in spans(len(self.vectors) - self.start, shard_bytes // row_bytes):
            rows = slice(self.start + span.start, self.start + span.stop)
            index = self.index if rows == slice(0, len(self.vectors)) else None
            yield rows.stop, Shard(np.asarray(self.vectors[rows]), self.ordinals[rows], self.attributes[rows], index)
            # The pages stay in the system's cache while there is room, but no longer count against this process.
            if index is None and isinstance(self.vectors.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
                self.vectors.base.madvise(mmap.MADV_DONTNEED)


def scan_shard(question: Question, shard: Shard, ranking: Ranking, workers: Workers, advance: Advance) -> None:
    """Bring a shard into the ranking. `advance` is told of the progress, in rows."""
    rules, vectors = question.rules, shard.vectors
    rows_per_query = len(vectors) / max(len(question.asking), 1)
    search = Search(
        question.metric, vectors, shard.ordinals, question.chunked, question.queries, rules.exclusions, ranking
    )
    jobs = _Planner(question, shard).jobs()
    run_jobs(search, jobs, workers, question.tuning, lambda queries: advance(queries * rows_per_query))


class _Planner:
    """Divides the queries among jobs, so that each is in exactly one."""

    def __init__(self, question: Question, shard: Shard) -> None:
        self._question, self._rules = question, question.rules
        self._row_count = len(shard.vectors)
        self._index = shard.index or FilterIndex(shard.attributes, len(self._rules.conditions))
        self._available_us = None if self._rules.times_us is None else available_us(shard.attributes)

    def jobs(self) -> Iterator[Job]:
        asking, count = self._question.asking, len(self._rules.conditions)
        numbers = self._rules.condition_of[asking]
        sizes, shares = np.bincount(numbers, minlength=count), np.zeros(count)
        np.maximum.at(shares, numbers, self._question.shares[asking])
        savings = (shares * (_ENCODING_COST + sizes) - _MASKED_COST * sizes).clip(0)
        sharing = (savings > 0)[numbers] & (savings.sum() > _ENCODING_COST)
        alone = asking[~sharing]
        for number, members in groups(numbers[~sharing]):
            condition = self._rules.conditions[number]
            rows = np.arange(self._row_count) if condition is None else self._index.rows(condition)
            yield from self._timed_jobs(alone[members], rows, None)
        if sharing.any():
            # Queries with one filter stay together, so that a block evaluates it once.
            together = asking[sharing][stable_order(numbers[sharing])]
            yield from self._timed_jobs(together, np.arange(self._row_count), self._passing)

    def _timed_jobs(self, query_rows: Indices, rows: Indices, passing: Visibility | None) -> Iterator[Job]:
        job = Job(query_rows, rows, passing)
        available, times = self._available_us, self._rules.times_us
        if available is None or times is None:
            yield job
            return

        def visibility(block: Indices) -> Callable[[Indices], Mask]:
            block_times, passes = times[block], None if passing is None else passing(block)

            def visible(tile: Indices) -> Mask:
                existed = available[tile, None] <= block_times
                return existed if passes is None else existed & passes(tile)

            return visible

        since = available[rows]
        for era in _eras(query_rows, times, since) if job.pairs >= _PAIRS_WORTH_ERAS else [query_rows]:
            existing = replace(job, query_rows=era, rows=rows[since <= times[era].max()])
            all_see_all = not np.any(available[existing.rows] > times[era].min())
            yield existing if all_see_all else replace(existing, visibility=visibility)

    def _passing(self, query_rows: Indices) -> Callable[[Indices], Mask]:
        """Evaluate a block's filters once, into a bit for each row and query."""
        planes = np.zeros((-(-len(query_rows) // 8), self._row_count), np.uint8)
        for number, columns in groups(self._rules.condition_of[query_rows]):
            condition = self._rules.conditions[number]
            passes = np.uint8(1) if condition is None else self._index.mask(condition).view(np.uint8)
            for column in columns.tolist():
                planes[column // 8] |= passes * np.uint8(128 >> column % 8)
        bits = np.ascontiguousarray(planes.T)
        return lambda rows: np.unpackbits(bits.take(rows, axis=0), axis=1, count=len(query_rows)).view(bool)


def _eras(query_rows: Indices, times: Indices, since: Indices) -> Iterator[Indices]:
    """Group queries that see about as many rows, within a factor of two, so that early ones scan few."""
    if len(query_rows) < 8 * _ENCODING_COST:
        return iter([query_rows])
    seen = np.searchsorted(np.sort(since), times[query_rows], side="right")
    halvings = np.log2(len(since) / np.maximum(seen, 1)).astype(np.int64)
    return (query_rows[members] for _, members in groups(halvings))
