"""The screened scan: a quick matrix product rules out nearly every pair, and the few left are scored exactly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recallbench.base.progress import Advance
from recallbench.reference.arrays import Indices, Mask, spans
from recallbench.reference.frame import OutOfRange
from recallbench.reference.integer_product import exact_levels
from recallbench.reference.pilot import in_pilot, pilot_depth
from recallbench.reference.screens import Screen, Segment, make_screen
from recallbench.reference.search import Job, Search, Visibility
from recallbench.reference.selection import cells_reaching, leading_cells
from recallbench.reference.shortlist import Shortlist
from recallbench.reference.workers import Workers

_GOLDEN_RATIO = (1 + 5**0.5) / 2
_ROUND_TILES = 64
_PAIRS_AT_ONCE = 2**19
_BOUND_BYTES_PER_ROW = 64
# Beyond this, an int32 could overflow.
_INT8_DIMENSION = 2**15


@dataclass(frozen=True)
class Tuning:
    """How the work is cut up. No setting changes a result."""

    # Tried in turn until one proves a query's list; after the last, every pair is scored. None: by size and CPU.
    screens: tuple[str, ...] | None = None
    # Whether floors are guessed from a pilot. A query that it misled would be misled again, so no second scan has one.
    piloted: bool = True
    tile_rows: int = 1024
    block_queries: int = 512
    # The largest product that is made whole, with no screen encoded. That needs `screens` to be None.
    narrow_cells: int = 2**21
    segment_bytes: int = 320 * 2**20
    shard_bytes: int = 768 * 2**20


DEFAULT_TUNING = Tuning()


def scan(search: Search, job: Job, workers: Workers, tuning: Tuning, advance: Advance = lambda pairs: None) -> None:
    """Bring the job's rows into the ranking of its queries."""
    if not job.pairs:
        return
    if (indifferent := search.indifferent[job.query_rows]).any():
        tied = replace(job, query_rows=job.query_rows[indifferent])
        _rank_by_id(search, tied, tuning)
        advance(tied.pairs)
        scan(search, replace(job, query_rows=job.query_rows[~indifferent]), workers, tuning, advance)
        return
    names = _choose_screens(search, job) if tuning.screens is None else tuning.screens
    if not names:
        for span in spans(len(job.rows), _PAIRS_AT_ONCE // len(job.query_rows)):
            search.score(*replace(job, rows=job.rows[span]).listed())
        advance(job.pairs)
        return
    finer = replace(tuning, screens=names[1:], piloted=False)
    try:
        screen = make_screen(names[0], search.metric, search.vectors, job.rows, search.queries, job.query_rows)
    except OutOfRange:
        scan(search, job, workers, finer, advance)
        return
    for span in spans(len(job.rows), tuning.segment_bytes // (screen.bytes_per_row + _BOUND_BYTES_PER_ROW)):
        part = replace(job, rows=job.rows[span])
        unproven = _screen_segment(search, part, screen, workers, tuning, advance, last=len(names) == 1)
        scan(search, replace(part, query_rows=unproven), workers, finer)


def _rank_by_id(search: Search, job: Job, tuning: Tuning) -> None:
    """For queries that tie with every row, which no screen can help: go up the ids until every list is full."""
    rows = job.rows[np.argsort(search.ordinals[job.rows], kind="stable")]
    for span in spans(len(job.query_rows), tuning.block_queries):
        query_rows, done = job.query_rows[span], 0
        visible = None if job.visibility is None else job.visibility(query_rows)
        while done < len(rows):
            last = search.ranking.ordinals[query_rows, -1]
            wanting = (last < 0) | (last > search.ordinals[rows[done]])
            if not wanting.any():
                break
            step = rows[done : done + min(max(done, search.ranking.k), _PAIRS_AT_ONCE // len(query_rows))]
            shape = len(step), len(query_rows)
            positions, columns = np.nonzero(
                np.broadcast_to(wanting, shape) if visible is None else visible(step) & wanting
            )
            search.score(query_rows[columns], step[positions])
            done += len(step)


def integers_pay(search: Search, job: Job) -> bool:
    """Whether int8's quicker product outweighs loading onnxruntime, encoding the rows and a longer shortlist."""
    queries, rows, dimension = len(job.query_rows), len(job.rows), search.vectors.shape[1]
    large = queries >= 192 and rows >= 128 * search.ranking.k and rows * dimension >= 2e6
    return large and job.pairs * dimension >= 1e10 and 24 <= dimension <= _INT8_DIMENSION and exact_levels() > 0


def _choose_screens(search: Search, job: Job) -> tuple[str, ...]:
    return ("int8", "float32", "float64") if integers_pay(search, job) else ("float32", "float64")


def _screen_segment(
    search: Search, job: Job, screen: Screen, workers: Workers, tuning: Tuning, advance: Advance, *, last: bool
) -> Indices:
    """Scan rows that fit in memory once encoded, and return the queries that need a finer screen."""
    k, queries = search.ranking.k, len(job.query_rows)
    blocks = [
        job.query_rows[span] for span in workers.shares(queries, min(tuning.block_queries, _PAIRS_AT_ONCE // (2 * k)))
    ]
    # Few queries leave room in the cache for more rows, and a deep list needs more before its floor means anything.
    tile_rows = tuning.tile_rows * max(1, tuning.block_queries // (2 * len(blocks[-1])), min(k // 128, 8))
    sampled = in_pilot(search.ordinals[job.rows]) & tuning.piloted
    rows, pilot = np.concatenate([job.rows[sampled], job.rows[~sampled]]), int(np.count_nonzero(sampled))
    try:
        segment = screen.encode_rows(search.vectors, rows, tile_rows, workers, pilot)
    except OutOfRange:
        advance(job.pairs)
        return job.query_rows
    # When a screen lets more than this through for a query, a finer one is quicker.
    allowance = np.inf if last else len(job.rows) / 32 + 64 * k + 2 * tuning.tile_rows
    sweep = partial(_sweep, search, screen, segment, pilot // tile_rows, job.visibility, allowance, workers, advance)
    return np.concatenate(workers.map(sweep, blocks))


def _sweep(
    search: Search,
    screen: Screen,
    segment: Segment,
    pilot_tiles: int,
    visibility: Visibility | None,
    allowance: float,
    workers: Workers,
    advance: Advance,
    query_rows: Indices,
) -> Indices:
    """Take one block of queries over every tile, in rounds between which their floors rise."""
    try:
        block = screen.encode_queries(search.queries[query_rows])
    except OutOfRange:
        return query_rows
    shortlist = Shortlist(search, query_rows, screen, block, segment)
    visible = None if visibility is None else visibility(query_rows)

    def products(tile: int) -> tuple[NDArray[Any], Mask | None]:
        span = segment.tiles[tile]
        return block.multiply(segment.codes[span]), None if visible is None else visible(segment.rows[span])

    def hand_over(found: Sequence[tuple[int, Indices, NDArray[Any]]], take: Callable[..., None]) -> Indices:
        cells = np.concatenate([cells + tile * segment.tile_rows * len(query_rows) for tile, cells, _ in found])
        positions = cells // len(query_rows)
        columns = cells - positions * len(query_rows)
        take(columns, positions, *block.intervals(segment, positions, columns, np.concatenate([f[2] for f in found])))
        return np.bincount(columns, minlength=len(query_rows))

    # The pilot's tiles come first. In a scattered order the floors rise early, however the corpus is sorted.
    numbers = np.arange(len(segment.tiles))
    order = np.argsort((numbers + 1) * _GOLDEN_RATIO % 1 + (numbers >= pilot_tiles))
    depth = pilot_depth(search.ranking.k) if pilot_tiles else search.ranking.k
    shortlist.follow(depth)
    if np.isneginf(shortlist.floors).any():
        # A few to spare, for exclusions and chunks.
        _, cells = leading_cells(*products(order[0]), depth * 9 // 8 + 2)
        hand_over([(order[0], *cells)], shortlist.seed)
    passed, done = np.zeros(len(query_rows)), 0
    while done < len(order) and np.less(shortlist.floors, np.inf).any():
        workers.check()
        if done == pilot_tiles:
            shortlist.follow(search.ranking.k)
        tiles = order[done : pilot_tiles if done < pilot_tiles else None][: min(max(done // 4, 1), _ROUND_TILES)]
        found, size = [], 0
        for tile, cuts in zip(tiles.tolist(), block.cuts(segment, tiles, shortlist.floors), strict=True):
            found.append((tile, *cells_reaching(*products(tile), cuts)))
            size += len(found[-1][1])
            if size > _PAIRS_AT_ONCE // 4:
                break
        passed += hand_over(found, shortlist.add)
        shortlist.abandon(passed > allowance)
        done += len(found)
        advance(len(found) / len(order) * len(segment.rows) * len(query_rows))
    advance((1 - done / len(order)) * len(segment.rows) * len(query_rows))
    return shortlist.finish()
