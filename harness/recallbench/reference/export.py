"""A reference in the users' own ids, for other tools."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recallbench.base.files import staged_new_file
from recallbench.data import Dataset, Queries
from recallbench.reference.arrays import spans
from recallbench.reference.cache import Reference

_SLOTS_AT_ONCE = 2**21


def export_reference(dataset: Dataset, queries: Queries, reference: Reference, path: Path | str) -> None:
    """Write `query_id`, `ids` and `scores` as Parquet, best first and without padding.

    A score is the metric's own value: the cosine, the dot product, or the Euclidean distance, which rises along a list.
    """
    ids = dataset.documents.ids
    columns = {"query_id": queries.table["id"].type, "ids": pa.list_(ids.type), "scores": pa.list_(pa.float64())}
    schema = pa.schema(columns, metadata={"metric": dataset.metric})
    with staged_new_file(Path(path)) as scratch, pq.ParquetWriter(scratch, schema) as writer:
        for span in spans(len(queries), _SLOTS_AT_ONCE // reference.ordinals.shape[1]):
            filled = reference.ordinals[span] >= 0
            offsets = pa.array(np.append(0, np.cumsum(filled.sum(axis=1))), pa.int32())
            scores = reference.scores[span][filled]
            items = (
                ids.take(reference.ordinals[span][filled]),
                np.sqrt(abs(scores)) if dataset.metric == "l2" else scores,
            )
            lists = [pa.ListArray.from_arrays(offsets, each) for each in items]
            writer.write_table(pa.table([queries.table["id"][span], *lists], schema=schema))
