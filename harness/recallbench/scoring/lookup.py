"""Where a document stands in a query's list: the look-up behind both index and task measures."""

import threading
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recallbench.data import Documents
from recallbench.reference.arrays import places, stable_order
from recallbench.scoring.id_keys import spread, text_keys
from recallbench.scoring.slots import Ints

_BUCKETS_AN_ENTRY = 6
# Up to this length, comparing with every document of a list is quicker than hashing.
_SHORT_LIST = 32
# Look-ups, as a share of the documents.
_TABLE_PAYS_AT = 0.25


def index_lists(lists: Ints, ordinals: Ints, list_count: int) -> "ListScan | ListIndex":
    """List `lists[i]` holds `ordinals[i]`, which is its entry i + 1. No ordinal is negative."""
    counts = np.bincount(lists, minlength=list_count)
    scanned = counts.max(initial=0) <= _SHORT_LIST and ordinals.max(initial=0) < 2**31
    return (ListScan if scanned else ListIndex)(lists, ordinals, counts)


class ListScan:
    """Short lists, with the look-ups of `ListIndex`. Rows lie along the last axis, where NumPy is quickest."""

    def __init__(self, lists: Ints, ordinals: Ints, counts: Ints) -> None:
        order = stable_order(lists)
        lists, columns, longest = lists.take(order), places(counts), int(counts.max(initial=0))
        # An unknown id or an empty slot is -1, and must not match padding.
        self._held = np.full((longest, len(counts)), -2, np.int32)
        self._held[columns, lists] = ordinals.take(order)
        self._entries = np.zeros((len(counts), longest + 1), np.int64)
        self._entries[lists, columns + 1] = order + 1

    def places(self, lists: Ints, ordinals: Ints) -> NDArray[np.uint8]:
        """Each ordinal's place in its row's list, from 1, or 0."""
        wanted = ordinals.astype(np.int32).T.copy()
        found = (wanted == self._held.take(lists, axis=1)[:, None]).view(np.uint8)
        found *= np.arange(1, len(found) + 1, dtype=np.uint8)[:, None, None]
        return np.ascontiguousarray(found.max(axis=0, initial=0).T)

    def matches(self, lists: Ints, ordinals: Ints) -> tuple[Ints, Ints]:
        found = self.places(lists, ordinals)
        slots = np.flatnonzero(found > 0)
        return slots, self._entries[lists.take(slots // found.shape[1]), found.take(slots)]


class ListIndex:
    """A chained hash table for many lists, so that a look-up costs the same at any k. Entries are numbered from 1.

    A list's buckets lie together, so the slots of one answer read memory that is already in the cache. Lists may share
    buckets, but each starts at its own, so one key of two lists never falls in the same bucket.
    """

    def __init__(self, lists: Ints, keys: Ints, counts: Ints) -> None:
        sizes = _BUCKETS_AN_ENTRY * counts + 1
        bits = int(sizes.max(initial=1)).bit_length()
        self._shift = np.uint64(64 - bits)
        self._starts = np.cumsum(sizes) - sizes
        # Entry 0 ends a chain.
        self._keys = np.append(0, keys)
        self._first = np.zeros(self._starts.max(initial=0) + 2**bits, np.int32)
        self._next = np.zeros(len(keys) + 1, np.int32)
        buckets, waiting = self._buckets(lists, keys[:, None]), np.arange(1, len(keys) + 1, dtype=np.int32)
        # Of the entries that want one bucket, one wins it in each round and links to the winner before it.
        self._first[buckets] = waiting
        while len(lost := np.flatnonzero(self._first.take(buckets) != waiting)):
            buckets, waiting = buckets.take(lost), waiting.take(lost)
            self._next[waiting] = self._first.take(buckets)
            self._first[buckets] = waiting

    def find(self, lists: Ints, keys: Ints) -> Ints:
        """For [rows] lists and [rows, width] keys, each key's entry in its row's list, or 0."""
        return self._follow(self._firsts(lists, keys).astype(np.int64), keys.ravel()).reshape(keys.shape)

    def matches(self, lists: Ints, keys: Ints) -> tuple[Ints, Ints]:
        """`find` for keys that are mostly absent: the flat positions of those present, and their entries."""
        firsts = self._firsts(lists, keys)
        slots = np.flatnonzero(firsts > 0)
        entries = self._follow(firsts.take(slots).astype(np.int64), keys.take(slots))
        present = np.flatnonzero(entries > 0)
        return slots.take(present), entries.take(present)

    def _firsts(self, lists: Ints, keys: Ints) -> NDArray[np.int32]:
        # No bucket is out of range, and this mode is the quickest.
        return self._first.take(self._buckets(lists, keys), mode="wrap")

    def _follow(self, entries: Ints, wanted: Ints) -> Ints:
        """Move each entry along its chain to the wanted key, or to the end."""
        searching = np.flatnonzero(self._keys.take(entries, mode="wrap") != wanted)
        while len(searching):
            entries[searching] = following = self._next.take(entries.take(searching)).astype(np.int64)
            going = np.flatnonzero(following > 0)
            searching = searching.take(going)
            searching = searching.compress(self._keys.take(following.take(going)) != wanted.take(searching))
        return entries

    def _buckets(self, lists: Ints, keys: Ints) -> Ints:
        hashes = spread(keys)
        hashes >>= self._shift
        buckets = hashes.view(np.int64)
        buckets += self._starts.take(lists)[:, None]
        return buckets.ravel()


class OrdinalFinder:
    """`Documents.ordinals`, which for text ids gives way to a table of their hashes once that pays for itself."""

    def __init__(self, documents: Documents) -> None:
        self._documents = documents
        self._asked = 0
        self._lock = threading.Lock()

    def __call__(self, ids: pa.Array) -> Ints:
        if pa.types.is_string(self._documents.ids.type) and pa.types.is_string(ids.type):
            with self._lock:
                self._asked += len(ids)
                index = self._index if self._asked > _TABLE_PAYS_AT * len(self._documents) else None
            if index:
                return index.find(np.zeros(1, np.int64), text_keys(ids)[None]).ravel() - 1
        return self._documents.ordinals(ids)

    @cached_property
    def _index(self) -> ListIndex | None:
        """None in the rare case that two of the ids have one hash."""
        keys = text_keys(self._documents.ids)
        index = ListIndex(np.zeros(len(keys), np.int64), keys, np.array([len(keys)]))
        entries = index.find(np.zeros(1, np.int64), keys[None]).ravel()
        return index if np.array_equal(entries - 1, np.arange(len(keys))) else None
