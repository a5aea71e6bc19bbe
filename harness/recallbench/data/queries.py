"""A list of queries, as a dataset and a run both store it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from recallbench.base.errors import BadInput
from recallbench.base.files import staged_file
from recallbench.data.hashing import table_hash
from recallbench.v1.arrays import Vectors

Split = Literal["validation", "test", "all"]

STANDARD_COLUMNS = ("id", "has_vector", "text", "filter", "exclude", "time", "group", "weight", "split")
QUERY_TABLE = "queries.parquet"
QUERY_VECTORS = "query_vectors.npy"


@dataclass(frozen=True, eq=False)
class Queries:
    """`table` has the standard columns, then slice columns. `vectors` is zero where a query has none."""

    table: pa.Table
    vectors: Vectors

    def __len__(self) -> int:
        return len(self.vectors)

    @cached_property
    def has_vector(self) -> NDArray[np.bool_]:
        return np.asarray(self.table["has_vector"].to_numpy(), np.bool_)

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        return np.nan_to_num(np.asarray(self.table["weight"].to_numpy(), np.float64), nan=1.0)

    @property
    def slice_columns(self) -> list[str]:
        return [name for name in self.table.column_names if name not in STANDARD_COLUMNS]

    @cached_property
    def list_hash(self) -> str:
        """Covers all but the vectors and which queries have one, so two embeddings of one list share it."""
        return table_hash(self.table.drop_columns("has_vector"))

    @cached_property
    def vector_hash(self) -> str:
        digest = hashlib.sha256(f"{self.vectors.shape}".encode())
        digest.update(self.has_vector.tobytes())
        digest.update(np.ascontiguousarray(self.vectors).reshape(-1).data)
        return digest.hexdigest()

    def take(self, rows: ArrayLike) -> "Queries":
        """Some of the queries, by row number or by mask."""
        chosen = np.asarray(rows)
        chosen = np.flatnonzero(chosen) if chosen.dtype == np.bool_ else chosen.astype(np.int64)
        return Queries(self.table.take(chosen), self.vectors[chosen])

    def where(self, filter_text: str | pa.Array) -> "Queries":
        """The same queries with a condition, or a condition each, added to their filters."""
        own = self.table["filter"]
        # The line breaks end any `--` comment, which would otherwise swallow the rest.
        both = pc.binary_join_element_wise("(", own, "\n) AND (", filter_text, "\n)", "")
        return self.with_column("filter", pc.coalesce(both, own, filter_text))

    def with_column(self, name: str, values: pa.Array | pa.ChunkedArray) -> "Queries":
        """The same queries with a column replaced or added."""
        if name not in self.table.column_names:
            return Queries(self.table.append_column(name, values), self.vectors)
        return Queries(self.table.set_column(self.table.column_names.index(name), name, values), self.vectors)

    def save(self, folder: Path) -> None:
        with staged_file(folder / QUERY_VECTORS) as scratch, scratch.open("wb") as file:
            np.save(file, self.vectors, allow_pickle=False)
        with staged_file(folder / QUERY_TABLE) as scratch:
            write_table(self.table, scratch)

    @classmethod
    def load(cls, folder: Path) -> "Queries":
        try:
            table, vectors = read_table(folder / QUERY_TABLE), np.load(folder / QUERY_VECTORS, allow_pickle=False)
            table.select(STANDARD_COLUMNS).validate(full=True)
        # On damaged bytes these readers raise nearly every kind of error.
        except Exception as error:
            raise BadInput(f"The queries in {folder} are missing or damaged: {error}") from error
        return cls(table, vectors)


def write_table(table: pa.Table, path: Path) -> None:
    # Ids are all different and small beside vectors, so a dictionary or compression would only cost time.
    packed = [f"{field.name}.list.item" if pa.types.is_list(field.type) else field.name for field in table.schema]
    packed = [name for name in packed if name != "id"]
    pq.write_table(
        table,
        path,
        # Naming list items as Arrow does gives back the very types that were written.
        use_compliant_nested_type=False,
        use_dictionary=packed,
        compression=dict.fromkeys(packed, "snappy"),
        row_group_size=2**17,
        write_statistics=False,
    )


def read_table(path: Path) -> pa.Table:
    """`pq.read_table` would import `pyarrow.dataset`, which takes longer than most of these files take to read."""
    with pq.ParquetFile(path) as file:
        return file.read()
