"""A dataset folder, opened for reading. Each part is read when it is first used."""

import json
import secrets
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recallbench.base.errors import BadInput, unknown_name
from recallbench.base.files import write_text
from recallbench.data import manifest as stored
from recallbench.data.batches import whole
from recallbench.data.documents import Documents
from recallbench.data.hashing import require_unchanged
from recallbench.data.manifest import Finding, Manifest
from recallbench.data.queries import Queries, Split, read_table
from recallbench.v1.arrays import Vectors


class Dataset:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self.metric = manifest.metric
        self.dimension = manifest.dimension
        self.space_id = manifest.space.id
        self.string_ids = manifest.string_ids
        self.hashes = manifest.hashes
        self._parent = None if manifest.query_set is None else _open_parent(path, manifest)

    @classmethod
    def open(cls, path: str | Path) -> "Dataset":
        """Open a dataset, refusing one in a newer format or with files that changed since import."""
        folder = Path(path).absolute()
        manifest = Manifest.load(folder)
        require_unchanged(folder, manifest.files)
        return cls(folder, manifest)

    @property
    def parent(self) -> "Dataset":
        """The dataset that holds the corpus: this one, unless it is a set of queries that was added to another."""
        return self._parent or self

    @cached_property
    def vectors(self) -> Vectors:
        vectors: Vectors = np.load(self.parent.path / stored.VECTORS, mmap_mode="r")
        return vectors

    @cached_property
    def training(self) -> Vectors | None:
        return np.load(self.parent.path / stored.TRAINING, mmap_mode="r") if self.hashes.training else None

    @cached_property
    def attribute_schema(self) -> pa.Schema:
        return pq.read_schema(self.parent.path / stored.ATTRIBUTES)

    def attributes(self, columns: Sequence[str]) -> pa.Table:
        """Some of the filterable columns, in row order. With none, the table still has the right length."""
        names = self.attribute_schema.names
        for name in columns:
            if name not in names:
                raise unknown_name("attribute", name, names)
        wanted = list(dict.fromkeys(columns))
        with pq.ParquetFile(self.parent.path / stored.ATTRIBUTES) as file:
            return file.read(wanted) if wanted else pa.table({"": pa.nulls(file.metadata.num_rows)}).select([])

    @cached_property
    def documents(self) -> Documents:
        table = read_table(self.parent.path / stored.DOCUMENTS)
        in_id_order = stored.ROW_DOCUMENTS not in self.parent.manifest.files
        versioned = self.manifest.versioned
        return Documents(
            ids=whole(table["id"]),
            of_row=np.arange(len(table)) if in_id_order else np.load(self.parent.path / stored.ROW_DOCUMENTS),
            max_chunks=self.manifest.counts.max_chunks,
            versions=table["version"].to_numpy() if versioned else np.ones(len(table), np.int64),
            versioned=versioned,
        )

    @cached_property
    def judgments(self) -> pa.Table | None:
        """`query_id`, `doc_id` and `grade`. Some may name documents that have no vector."""
        return self._optional_table(stored.JUDGMENTS)

    @cached_property
    def supplied_reference(self) -> pa.Table | None:
        """The neighbours that came with the source, as `query_id` and `ids`: a cross-check, never the reference."""
        return self._optional_table(stored.SUPPLIED_REFERENCE)

    def queries(self, split: Split | str, where: str | None = None) -> Queries:
        """`where` is added to each query's own filter."""
        if where is not None:
            from recallbench.filters import parse_filter

            # Alone, so that an error in it is not blamed on a query.
            parse_filter(where, self.attribute_schema)
            return self.queries(split).where(where)
        if split not in get_args(Split):
            raise unknown_name("split", split, get_args(Split))
        if split == "all":
            return self._all_queries
        chosen = self._all_queries.take(np.asarray(self._all_queries.table["split"].to_numpy() == split))
        if not len(chosen):
            counts = self.manifest.counts
            other = "test" if counts.test else "validation" if counts.validation else "all"
            raise BadInput(f"{self.manifest.name} has no {split} queries. Use --split {other}.")
        return chosen

    def note_test_use(self, what: str) -> int:
        """Add a measurement on test queries to the ledger, and return how many it now holds."""
        now = datetime.now(UTC)
        # A file for each entry needs no lock, on any file system.
        entry = self.path / stored.LEDGER / f"{now:%Y%m%dT%H%M%S}-{secrets.token_hex(8)}.json"
        write_text(entry, json.dumps({"time": now.isoformat(), "what": what}) + "\n")
        return self.test_uses()

    def test_uses(self) -> int:
        return sum(1 for _ in (self.path / stored.LEDGER).glob("[!.]*.json"))

    def record(self, findings: Iterable[Finding]) -> None:
        """Add the findings of a later check to the audit, in place of earlier ones with the same codes."""
        added = tuple(findings)
        codes = {finding.code for finding in added}
        kept = tuple(finding for finding in self.manifest.findings if finding.code not in codes)
        self.manifest = self.manifest.model_copy(update={"findings": kept + added})
        self.manifest.save(self.path)

    @cached_property
    def _all_queries(self) -> Queries:
        return Queries.load(self.path)

    def _optional_table(self, name: str) -> pa.Table | None:
        return read_table(self.path / name) if name in self.manifest.files else None


def open_dataset(data: Dataset | Path | str) -> Dataset:
    return data if isinstance(data, Dataset) else Dataset.open(data)


def _open_parent(path: Path, manifest: Manifest) -> Dataset:
    folder = path.resolve().parent.parent
    parent = Dataset.open(folder) if (folder / stored.MANIFEST).is_file() else None
    if parent is None or parent.hashes.model_copy(update={"judgments": manifest.hashes.judgments}) != manifest.hashes:
        raise BadInput(
            f"{path} is a set of queries, and must be in {stored.QUERY_SETS}/ of the dataset it was added to."
        )
    return parent
