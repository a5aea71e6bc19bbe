"""A random sample of the documents, which is scanned first and tells roughly where each query's k-th score will be.

A floor that is the k-th best score so far rises slowly, and lets about k ln(rows / k) pairs through on its way. But few
of a query's best k documents are in the pilot, so a much earlier place among the pilot's is nearly always a floor too.
That holds however the corpus is sorted, chunked or filtered, because a hash of the document decides. Like every floor,
it is checked at the end.
"""

import math

import numpy as np

from recallbench.reference.arrays import Indices, Mask

_ONE_IN = 16
_ODD_MULTIPLIER = np.uint32(0x9E3779B1)


def in_pilot(ordinals: Indices) -> Mask:
    hashes = ordinals.astype(np.uint32)
    for _ in range(2):
        hashes *= _ODD_MULTIPLIER
        hashes ^= hashes >> 15
    return hashes < 2**32 // _ONE_IN


def pilot_depth(k: int) -> int:
    """The pilot holds this many of a query's best k - 1 documents for under one query in a million."""
    expected = k / _ONE_IN
    return min(k, math.ceil(expected + 5 * math.sqrt(expected) + 3))
