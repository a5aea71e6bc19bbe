"""Short stand-ins for vectors, by which equal rows are found."""

import hashlib
from functools import cache

import numpy as np
from numpy.typing import NDArray

from recallbench.v1.arrays import Vectors

_TAGGED_COLUMNS = 8


def fingerprints(vectors: Vectors) -> NDArray[np.uint64]:
    """64 bits a row, equal for equal rows. Integer arithmetic gives the same bits wherever a row falls in a block."""
    # A product keeps only the low bits of a change in high ones, so the sign and exponent are read as the low byte.
    # Adding 0 turns -0.0 into 0.0.
    words = np.add(vectors, np.float32(0), order="C").view(">u4")
    prints: NDArray[np.uint64] = np.einsum("ij,j->i", words, _multipliers(words.shape[1]))
    return prints


def tags(vectors: Vectors) -> NDArray[np.uint32]:
    """From a few columns alone, so unequal rows may share one. In most data that is rare, and few rows need a print."""
    middle = vectors.shape[1] // 2
    return (fingerprints(vectors[:, middle : middle + _TAGGED_COLUMNS]) >> 32).astype(np.uint32)


@cache
def _multipliers(dimension: int) -> NDArray[np.uint64]:
    return np.frombuffer(hashlib.shake_128(b"fingerprints").digest(8 * dimension), np.uint64) | np.uint64(1)
