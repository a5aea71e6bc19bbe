"""The pairs that may still make a query's list, for one block of queries against one segment of rows.

Each query has a floor, and a pair is dropped only when its upper bound is strictly below it. The floor is the k-th
exact score already ranked, or a guess at the next one: the k-th best likely score among distinct documents, or an
earlier one among the pilot's. At the end the survivors are scored exactly. If the k-th exact score then reaches the
floor, every dropped pair is strictly worse than k documents, and the list is right, ties included. If not, the query is
scanned again by a finer screen.
"""

from typing import NamedTuple

import numpy as np

from recallbench.reference.arrays import Indices, Mask, Scores, cached_spans, gather, groups, rectangles
from recallbench.reference.exact import Ranking
from recallbench.reference.screens import Block, IntegerScreen, Screen, Segment
from recallbench.reference.search import Search

# Past this many pairs the shortlist is scored and emptied, so that massive ties cannot fill the memory.
_CAPACITY = 2**21


class _Pairs(NamedTuple):
    columns: Indices
    positions: Indices
    likely: Scores
    uppers: Scores

    def where(self, mask: Mask) -> "_Pairs":
        kept = np.flatnonzero(mask)
        return _Pairs(self.columns[kept], self.positions[kept], self.likely[kept], self.uppers[kept])


class Shortlist:
    """Queries are named by their column in the block, and rows by their position in the segment."""

    def __init__(self, search: Search, query_rows: Indices, screen: Screen, block: Block, segment: Segment) -> None:
        self._search, self._query_rows = search, query_rows
        self._screen, self._block, self._segment = screen, block, segment
        self._held: list[_Pairs] = []
        self.floors = self._ranked_floors()
        self._leaders = Ranking.empty(len(query_rows), 0)

    def follow(self, depth: int) -> None:
        """From now on, the last of each query's `depth` likeliest documents sets its floor. Depths may only grow."""
        leaders, self._leaders = self._leaders, Ranking.empty(len(self._query_rows), depth)
        self._leaders.ordinals[:, : leaders.k], self._leaders.scores[:, : leaders.k] = leaders.ordinals, leaders.scores

    def seed(self, columns: Indices, positions: Indices, estimates: Scores, radii: Scores) -> None:
        """Raise the floors with pairs that will be added later."""
        self.add(columns, positions, estimates, radii)
        self._held.clear()
        self._leaders = Ranking.empty(len(self._query_rows), self._leaders.k)

    def add(self, columns: Indices, positions: Indices, estimates: Scores, radii: Scores) -> None:
        pairs = _Pairs(columns, positions, estimates - self._screen.likely_error * radii, estimates + radii)
        if len(self._search.exclusions.keys):
            pairs = pairs.where(~self._search.exclusions.hold(self._query_rows[columns], self._ordinals(positions)))
        self._raise_floors(pairs.where(pairs.likely > self.floors[pairs.columns]))
        self._held.append(self._reaching(pairs))
        if self._size() > _CAPACITY:
            self._held = [self._reaching(piece) for piece in self._held]
            if self._size() > _CAPACITY // 2:
                self._score_held()

    def abandon(self, hopeless: Mask) -> None:
        self.floors[hopeless] = np.inf

    def finish(self) -> Indices:
        """Rank the survivors, and return the queries whose lists are not yet proven."""
        self._score_held()
        return self._query_rows[self._ranked_floors() < self.floors]

    def _score_held(self) -> None:
        if not self._held:
            return
        pairs = _Pairs(*map(np.concatenate, zip(*map(self._reaching, self._held), strict=True)))
        self._held = []
        if isinstance(self._screen, IntegerScreen):
            # The likely winners go first. Their exact scores raise the floors for the rest.
            winning = pairs.likely >= self.floors[pairs.columns]
            self._score(pairs.where(winning))
            pairs = self._refine(self._reaching(pairs.where(~winning)))
        self._score(pairs)

    def _score(self, pairs: _Pairs) -> None:
        self._search.score(self._query_rows[pairs.columns], self._segment.rows[pairs.positions])
        self.floors = np.maximum(self.floors, self._ranked_floors())

    def _refine(self, pairs: _Pairs) -> _Pairs:
        """Thin out int8's survivors in float32, which is several times quicker than scoring them.

        To save centring each row again, q.x is taken as scale * (q.row) - q.c. The row is at most n + |c| long once
        scaled, so this adds at most g(u) p (n + |c|) to the slack of `frame`.
        """
        frame, centred, segment = self._screen.frame, self._block.centred, self._segment
        columns, positions = pairs.columns, pairs.positions
        rows, queries = segment.rows[positions], centred.vectors.astype(np.float32)
        products = np.empty(len(rows), np.float32)
        with np.errstate(all="ignore"):
            for column, members in groups(columns):
                for span in cached_spans(len(members), queries.shape[1]):
                    products[members[span]] = gather(self._search.vectors, rows[members[span]]) @ queries[column]
            estimates = products * segment.scales[positions] + segment.biases[positions]
        estimates += (centred.offsets - centred.vectors @ frame.row_centre)[columns]
        radii = frame.rounding() * centred.lengths[columns] * (segment.lengths[positions] + frame.centre_length)
        radii += segment.slack[positions] + centred.slack[columns]
        uppers = np.where(np.isfinite(estimates), (estimates + radii) * centred.units[columns], np.inf)
        return self._reaching(pairs._replace(uppers=uppers))

    def _raise_floors(self, pairs: _Pairs) -> None:
        """The leaders are each query's likeliest documents, and the last of them sets its floor."""
        leaders = self._leaders
        if self._search.chunked:
            leaders.offer(pairs.columns, self._ordinals(pairs.positions), pairs.likely)
        else:
            # Every pair is another document, so the scores are enough, in any order that has the lowest last.
            likely = np.append(pairs.likely, -np.inf)
            for columns, positions in rectangles(pairs.columns):
                scores = np.hstack([leaders.scores[columns], likely.take(positions)])
                scores.partition(-leaders.k)
                leaders.scores[columns] = scores[:, : -leaders.k - 1 : -1]
        self.floors = np.maximum(self.floors, leaders.scores[:, -1])

    def _reaching(self, pairs: _Pairs) -> _Pairs:
        return pairs.where(pairs.uppers >= self.floors[pairs.columns])

    def _ordinals(self, positions: Indices) -> Indices:
        return self._search.ordinals[self._segment.rows[positions]]

    def _ranked_floors(self) -> Scores:
        return np.asarray(self._search.ranking.scores[self._query_rows, -1])

    def _size(self) -> int:
        return sum(len(piece.columns) for piece in self._held)
