"""Logical documents, numbered by their rank in id order, so that "the lower id" is "the lower ordinal"."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recallbench.data.ids import ids_as, positions_among

# Integer ids get a direct table if it is at most this many times longer than they are.
_SPARSEST_TABLE = 8
# With fewer look-ups than this share of the documents, searching beats building a hash table.
_SEARCH_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Documents:
    ids: pa.Array
    of_row: NDArray[np.int64]
    max_chunks: int
    versions: NDArray[np.int64]
    versioned: bool

    def __len__(self) -> int:
        return len(self.ids)

    def ordinals(self, ids: pa.Array | pa.ChunkedArray) -> NDArray[np.int64]:
        """The ordinal of each id, given as integers or as text, and -1 for one that is unknown or null."""
        ids = ids_as(ids, self.ids.type)
        if self._span is not None:
            # As unsigned numbers, ids below the lowest wrap round to beyond the highest.
            offsets = (ids.fill_null(0) if ids.null_count else ids).to_numpy() - self.ids[0].as_py()
            offsets[offsets.view(np.uint64) >= self._span] = -1
            if ids.null_count:
                offsets[ids.is_null().to_numpy(zero_copy_only=False)] = -1
            return np.asarray(offsets if self._span == len(self) else self._table.take(offsets), np.int64)
        if len(ids) > _SEARCH_SHARE * len(self):
            return np.array(pc.index_in(ids, self.ids).fill_null(-1), np.int64)
        return self.search(ids)

    def search(self, ids: pa.Array | pa.ChunkedArray) -> NDArray[np.int64]:
        """`ordinals` by binary search, which needs no table as large as the corpus."""
        return positions_among(self.ids, ids)

    @cached_property
    def _span(self) -> int | None:
        """How many integers the ids range over, if they are dense enough for a table."""
        if not pa.types.is_integer(self.ids.type):
            return None
        span: int = self.ids[-1].as_py() - self.ids[0].as_py() + 1
        return span if span <= _SPARSEST_TABLE * len(self) else None

    @cached_property
    def _table(self) -> NDArray[np.signedinteger]:
        """Ordinals by offset from the lowest id, and -1 at the end. A narrow type keeps more of it in the cache."""
        offsets = self.ids.to_numpy() - self.ids[0].as_py()
        table = np.full(offsets[-1] + 2, -1, np.min_scalar_type(-len(self)))
        table[offsets] = np.arange(len(self))
        return table
