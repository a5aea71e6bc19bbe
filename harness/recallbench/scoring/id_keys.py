"""Ids as machine words, which are quick to hash and to compare."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recallbench.data.batches import flags
from recallbench.reference.arrays import spans
from recallbench.scoring.slots import Ints, Mask
from recallbench.stats import scramble

Words = NDArray[np.uint64]
ShortHashes = NDArray[np.uint32]

_ODD = np.uint64(0x9E3779B97F4A7C15)
# Few enough to stay in the cache over several passes.
_IDS_AT_ONCE = 2**17
# Arrow's view of a string is two words: its length and first 4 bytes, then the rest if it has no more than 12.
_VIEW_HEAD_BYTES, _VIEW_BYTES = 4, 12
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


class IdWords:
    """One word for each integer, or two for each text."""

    def __init__(self, ids: pa.Array) -> None:
        self._ids = ids
        if pa.types.is_integer(ids.type):
            self._words, self._whole = np.asarray(ids.to_numpy(), np.int64).view(np.uint64)[:, None], True
        else:
            self._words, self._whole = _text_words(ids)

    def hashes(self) -> ShortHashes:
        hashes = np.empty(len(self._words), np.uint32)
        for span in spans(len(hashes), _IDS_AT_ONCE):
            hashes[span] = short_hashes(*self._words[span].T)
        return hashes

    def same(self, own: Ints, other: "IdWords", others: Ints) -> Mask:
        """Whether the ids at these positions equal the other's at those."""
        if not (self._whole and other._whole):
            return flags(pc.equal(self._ids.take(own), other._ids.take(others)))
        equal = self._words.take(own, axis=0) == other._words.take(others, axis=0)
        return np.asarray(equal[:, 0] & equal[:, -1])


def spread(keys: Ints | Words) -> Words:
    """The quickest of hashes. Only its high bits are good."""
    return keys.view(np.uint64) * _ODD


def short_hashes(keys: Ints | Words, *further_words: Words) -> ShortHashes:
    """32 bits, of which the high ones are best: enough to say which ids are worth comparing."""
    hashes = spread(keys)
    for words in further_words:
        hashes += words
        hashes *= _ODD
    return hashes.view(np.uint32)[..., int(np.little_endian) :: 2]


def text_keys(ids: pa.Array) -> Ints:
    """64 good bits. They set the order of queries in an interval, so a change here would move every bound."""
    keys = np.empty(len(ids), np.uint64)
    for span in spans(len(ids), _IDS_AT_ONCE):
        hashes, (heads, tails) = keys[span], _text_words(ids[span])[0].T
        hashes[:] = heads
        scramble(hashes)
        scramble(hashes)
        hashes ^= tails
        scramble(hashes)
    return keys.view(np.int64)


def _text_words(ids: pa.Array) -> tuple[Words, bool]:
    """[ids, 2], and whether that is the whole of every id. A long one's second word is a hash of the rest of it."""
    if not len(ids):
        return np.empty((0, 2), np.uint64), True
    _, offset_bytes, text_bytes = ids.buffers()
    offsets = np.frombuffer(offset_bytes, np.int32, len(ids) + 1, 4 * ids.offset)
    # Casting a slice would also make a view for each string that comes before it.
    own = pa.StringArray.from_buffers(len(ids), pa.py_buffer(offsets), text_bytes)
    # The system's allocator has memory ready from NumPy's arrays. Arrow's own would take fresh pages on each thread.
    _, view_bytes, *long_texts = own.cast(pa.string_view(), memory_pool=pa.system_memory_pool()).buffers()
    words = np.frombuffer(view_bytes, np.uint64, 2 * len(ids)).reshape(-1, 2)
    if not long_texts or not len(long := np.flatnonzero((lengths := np.diff(offsets)) > _VIEW_BYTES)):
        return words, True
    text = np.append(np.frombuffer(text_bytes, np.uint8)[offsets[0] : offsets[-1]], np.zeros(8, np.uint8))
    # The eight bytes that start at each position.
    eights = np.ndarray(len(text) - 7, np.uint64, text, strides=(1,))
    starts = offsets.take(long).astype(np.int64) + (_VIEW_HEAD_BYTES - int(offsets[0]))
    left, tails = lengths.take(long).astype(np.int64) - _VIEW_HEAD_BYTES, words[:, 1]
    for span in spans(len(long), _IDS_AT_ONCE):
        tails[long[span]] = _hash_stretches(eights, starts[span], left[span])
    return words, False


def _hash_stretches(words: Words, starts: Ints, left: Ints) -> Words:
    hashes = np.empty(len(starts), np.uint64)
    rows, states = np.arange(len(starts)), np.zeros(len(starts), np.uint64)
    while len(rows):
        ending = left.min() <= 8
        states ^= words[starts] & _LOW_BYTES.take(left, mode="clip") if ending else words[starts]
        scramble(states)
        scramble(states)
        starts += 8
        left -= 8
        if ending:
            hashes[rows] = states
            longer = np.flatnonzero(left > 0)
            rows, states, starts, left = rows[longer], states[longer], starts[longer], left[longer]
    return hashes
