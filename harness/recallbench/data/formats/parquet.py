"""Parquet, read in flat memory however large its row groups are."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from recallbench.base.errors import BadInput
from recallbench.data.batches import BATCH_BYTES, Batch, Place, read_ahead


def read_parquet(path: Path) -> Iterator[Batch]:
    try:
        with (
            pq.ParquetFile(path, memory_map=True, pre_buffer=False, page_checksum_verification=True) as file,
            closing(read_ahead(_decoded(file), 1)) as batches,
        ):
            start = 0
            for rows in batches:
                # Arrow's reader takes text on trust.
                rows.validate(full=True)
                table = pa.Table.from_batches([rows])
                while any(pa.types.is_struct(field.type) for field in table.schema):
                    table = table.flatten()
                yield Batch(table, Place(str(path), range(start, start + len(rows))))
                start += len(rows)
            if start != file.metadata.num_rows:
                raise ValueError(f"it has {start:,} rows, but its footer says {file.metadata.num_rows:,}")
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BadInput(f"{path} is not a whole Parquet file: {error}") from error


def _decoded(file: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    yield from file.iter_batches(_rows_a_batch(file.metadata), columns=columns, use_threads=False)


def _rows_a_batch(metadata: pq.FileMetaData) -> int:
    if not metadata.num_row_groups:
        return 1
    group = max(map(metadata.row_group, range(metadata.num_row_groups)), key=lambda group: group.num_rows)
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return int(max(1, BATCH_BYTES * group.num_rows // max(4 * values, group.total_byte_size, 1)))
