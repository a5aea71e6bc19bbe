"""Finished and half-finished references, stored under a hash of everything they depend on."""

import hashlib
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

from recallbench.base.files import cache_folder, staged_file, sweep
from recallbench.base.progress import Progress
from recallbench.data import Dataset, Queries
from recallbench.data.hashing import table_hash
from recallbench.reference.arrays import Indices, Scores
from recallbench.reference.exact import Ranking

# Raise this with any change to the stored arrays, to the bits of a score, or to which rows a filter's text lets pass.
_FORMAT_VERSION = 1
_RULES = ["filter", "exclude", "time"]


@dataclass(frozen=True, eq=False)
class Reference:
    """Row i is query i's exact list. A query with no vector has a population, but no list."""

    ordinals: Indices  # [queries, k]; -1 pads
    scores: Scores  # [queries, k]; higher is better: cosine, dot product or minus squared distance; -inf pads
    populations: Indices

    def select(self, query_rows: Indices | slice, k: int) -> "Reference":
        lists = np.ascontiguousarray(self.ordinals[query_rows, :k]), np.ascontiguousarray(self.scores[query_rows, :k])
        return Reference(*lists, self.populations[query_rows])


class CacheEntry:
    """One folder. Files appear by rename, so a reader needs no lock and a killed writer leaves nothing half-written."""

    def __init__(self, dataset: Dataset, queries: Queries) -> None:
        self._queries = queries
        rules = queries.table.select(_RULES)
        hashes = dataset.hashes
        parts = _FORMAT_VERSION, dataset.metric, hashes.ids, hashes.vectors, hashes.attributes
        key = hashlib.sha256(repr((*parts, queries.vector_hash, table_hash(rules))).encode()).hexdigest()
        self.folder = cache_folder("references") / key
        self._finished = self.folder / "reference.npz"

    def serves(self, queries: Queries, query_rows: Indices) -> bool:
        """Whether some of other queries ask just what this entry's do."""
        own, columns = self._queries, [*_RULES, "has_vector"]
        same_rules = own.table.select(columns).equals(queries.table.select(columns).take(query_rows))
        return bool(same_rules) and np.array_equal(own.vectors, queries.vectors[query_rows])

    def read(self, k: int, query_rows: Indices | None = None) -> Reference | None:
        """The reference, if one at least k deep is stored."""
        stored = _read(self._finished, "ordinals", "scores", "populations")
        if stored is None or stored["ordinals"].shape[1] < k:
            return None
        return Reference(**stored).select(slice(None) if query_rows is None else query_rows, k)

    @contextmanager
    def locked(self, progress: Progress) -> Iterator[None]:
        """Be the only writer. The system frees the lock of a process that is killed."""
        self.folder.mkdir(exist_ok=True)
        lock = filelock.FileLock(self.folder / "lock")
        try:
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            with progress.step("Waiting for another command that is computing this reference"):
                held = lock.acquire()
        with held:
            sweep(self.folder)
            yield

    def write(self, reference: Reference) -> None:
        _write(self._finished, **vars(reference))
        self._checkpoint(reference.ordinals.shape[1]).unlink(missing_ok=True)

    def read_checkpoint(self, k: int) -> tuple[Ranking, int] | None:
        """A ranking of the first rows, and how many rows that is."""
        stored = _read(self._checkpoint(k), "ordinals", "scores", "rows")
        return None if stored is None else (Ranking(stored["ordinals"], stored["scores"]), int(stored["rows"]))

    def write_checkpoint(self, ranking: Ranking, rows: int) -> None:
        _write(self._checkpoint(ranking.k), **vars(ranking), rows=rows)

    def _checkpoint(self, k: int) -> Path:
        return self.folder / f"checkpoint-{k}.npz"


def _read(path: Path, *names: str) -> dict[str, NDArray[Any]] | None:
    """The arrays, or None if the file is absent or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = {}
            for name in names:
                with archive.open(f"{name}.npy") as member:
                    arrays[name] = np.lib.format.read_array(member)
                    member.read()  # The checksum is tested at the end, which a damaged header may stop short of.
            return arrays
    except Exception:  # Damage to an archive's directory can raise nearly anything.
        return None


def _write(path: Path, **arrays: Any) -> None:
    with staged_file(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)
