"""Jobs with so few rows that a query meets them all in one float32 product, and needs no shortlist.

With few queries too, as a tenant has, encoding the rows would cost the most. So they are gathered once and multiplied
as they are stored, and jobs of one shape are stacked, so that a thousand cost few more calls than one.

As in `shortlist`, a query's floor is only a guess: pairs whose upper bound is below it are dropped, and the list is
proven if its k-th exact score then reaches the floor.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from recallbench.base.progress import Advance
from recallbench.reference.arrays import Indices, Mask, Scores, Vectors, gather, spans
from recallbench.reference.frame import CentredQueries, Frame, OutOfRange, unit_scales
from recallbench.reference.screens import make_screen
from recallbench.reference.search import Job, Search
from recallbench.reference.selection import leading_cells
from recallbench.reference.workers import Workers

# So many of a query's best rows are taken to hold one more document.
_ROWS_PER_CHUNKED_DOCUMENT = 4
# Real errors are a small part of the slack, so a floor this many slacks down is nearly always reached.
_MARGIN = 1.125
# Gathered rows are then still in a core's own cache when they are multiplied.
_GATHERED_NUMBERS = 3 * 2**16
# Beside its product, a job holds about this many numbers for each row, and for each place in a list.
_ROW_NUMBERS = 16
_PLACE_NUMBERS = 8


@dataclass(frozen=True)
class _Product:
    """A pair's upper bound is (its cell + the query's `lift`, slack and offset) * the query's unit."""

    cells: Vectors  # [rows, queries]
    visible: Mask | None
    rows: Indices  # [jobs, rows]; each job has an equal share of the queries
    queries: CentredQueries
    row_slack: Scores | float  # the largest among each query's rows
    lift: Scores | float  # the part of that which the cells do not hold


def width_of(search: Search, job: Job) -> int:
    """About how many numbers a product holds for each query."""
    return max(len(job.rows), _PLACE_NUMBERS * search.ranking.k + search.vectors.shape[1])


def scan_blocks(search: Search, job: Job, cells: int, workers: Workers, advance: Advance) -> Job:
    """Encode the rows once, for blocks of queries with `cells` cells each. Return what still needs a full scan."""
    try:
        screen = make_screen("float32", search.metric, search.vectors, job.rows, search.queries, job.query_rows)
        segment = screen.encode_rows(search.vectors, job.rows, len(job.rows), workers)
    except OutOfRange:
        return job
    row_slack = float(segment.slack.max())

    def settle(query_rows: Indices) -> Indices:
        try:
            block = screen.encode_queries(search.queries[query_rows])
        except OutOfRange:
            return query_rows
        visible = None if job.visibility is None else job.visibility(query_rows)(job.rows)
        product = _Product(block.multiply(segment.codes), visible, job.rows[None], block.centred, row_slack, 0.0)
        unproven = query_rows[_settle(search, query_rows, product)]
        advance(len(query_rows) - len(unproven))
        return unproven

    blocks = [job.query_rows[span] for span in workers.shares(len(job.query_rows), cells // width_of(search, job))]
    return replace(job, query_rows=np.concatenate(workers.map(settle, blocks)))


def stacks(search: Search, jobs: Iterable[Job], cells: int) -> Iterator[list[Job]]:
    """Group jobs into stacks of about `cells`, each with one number of queries and like numbers of rows."""
    by_shape = defaultdict(list)
    for job in jobs:
        by_shape[len(job.query_rows), int(2 * math.log2(len(job.rows) + 32))].append(job)
    for (queries, _), alike in sorted(by_shape.items(), reverse=True):
        alike.sort(key=lambda job: len(job.rows))
        numbers = queries * width_of(search, alike[-1]) + _ROW_NUMBERS * len(alike[-1].rows)
        yield from (alike[span] for span in spans(len(alike), cells // numbers))


def scan_stack(search: Search, stack: Sequence[Job]) -> list[Job]:
    """Bring a stack's rows into the ranking, and return what still needs a full scan. No query may be in two jobs."""
    query_rows = np.concatenate([job.query_rows for job in stack])
    try:
        product = _stacked_product(search, stack, query_rows)
    except OutOfRange:
        return list(stack)
    unproven = _settle(search, query_rows, product).reshape(len(stack), -1)
    return [
        replace(stack[number], query_rows=stack[number].query_rows[unproven[number]])
        for number in np.flatnonzero(unproven.any(axis=1)).tolist()
    ]


def _settle(search: Search, query_rows: Indices, product: _Product) -> Mask:
    """Rank the pairs that may reach each query's floor, and say whose list is not proven."""
    k, queries, (jobs, length) = search.ranking.k, product.queries, product.rows.shape
    wanted = k + min(search.exclusions.most(query_rows), 2 * k + 32)
    wanted *= _ROWS_PER_CHUNKED_DOCUMENT if search.chunked else 1
    cuts, cells = leading_cells(product.cells, product.visible, wanted, _MARGIN * (product.row_slack + queries.slack))
    floors = (cuts + (product.lift + queries.slack + queries.offsets)) * queries.units
    floors[cuts == np.finfo(np.float32).min] = -np.inf
    positions = cells.indices // len(query_rows)
    columns = cells.indices - positions * len(query_rows)
    # Where the bound lets much through, as it does far from the centre, a full scan is quicker.
    crowded = np.bincount(columns, minlength=len(query_rows)) > 2 * wanted + length // 32 + 64
    if crowded.any():
        positions, columns = positions[~crowded[columns]], columns[~crowded[columns]]
    search.score(query_rows[columns], product.rows.take(columns // (len(query_rows) // jobs) * length + positions))
    return np.asarray(crowded | (search.ranking.scores[query_rows, -1] < floors))


def _stacked_product(search: Search, stack: Sequence[Job], query_rows: Indices) -> _Product:
    frame = Frame.at_origin(search.metric, search.vectors.shape[1])
    queries = frame.queries(search.queries[query_rows])
    rows, width = _padded_rows(stack), len(stack[0].query_rows)
    codes = queries.vectors.reshape(len(stack), width, -1).mT.astype(np.float32, order="C")
    cells, slack = _multiply(frame, search.vectors, rows, codes)
    visible = np.ones(cells.shape, bool) if any(job.visibility for job in stack) else None
    for number, job in enumerate(stack):
        cells[len(job.rows) :, number] = -np.inf
        if visible is not None and job.visibility:
            visible[: len(job.rows), number] = job.visibility(job.query_rows)(job.rows)
    shape, slack = (len(cells), -1), np.repeat(slack, width)
    return _Product(
        cells.reshape(shape), None if visible is None else visible.reshape(shape), rows, queries, slack, slack
    )


def _padded_rows(stack: Sequence[Job]) -> Indices:
    """[jobs, rows]. A job with fewer repeats its last."""
    rows = np.empty((len(stack), max(len(job.rows) for job in stack)), np.int64)
    for padded, job in zip(rows, stack, strict=True):
        padded[: len(job.rows)], padded[len(job.rows) :] = job.rows, job.rows[-1]
    return rows


def _multiply(frame: Frame, vectors: Vectors, rows: Indices, codes: Vectors) -> tuple[Vectors, Scores]:
    """q.x + bias as [rows, jobs, queries], and the largest slack of each job's rows."""
    raw = np.empty((rows.shape[1], len(codes), codes.shape[2]), np.float32)
    squares = np.empty(rows.shape, np.float32)
    rows_at_once = max(_GATHERED_NUMBERS // vectors.shape[1], 2 * codes.shape[2])
    with np.errstate(all="ignore"):
        for jobs in spans(len(rows), rows_at_once // rows.shape[1]):
            for span in spans(rows.shape[1], rows_at_once):
                gathered = gather(vectors, rows[jobs, span])
                np.vecdot(gathered, gathered, out=squares[jobs, span])
                np.matmul(gathered, codes[jobs], out=raw[span, jobs].swapaxes(0, 1))
    if frame.metric == "cosine":
        raw *= unit_scales(vectors, rows, squares).T[:, :, None]
        return raw, frame.row_slack(np.ones(len(rows)))
    slack = frame.row_slack(frame.lengths(squares.max(axis=1).astype(np.float64)))
    if frame.metric == "l2":
        raw -= (squares / 2).T[:, :, None]
    return raw, slack
