"""VectorDBBench's labels, which are joined to the corpus by id, because it may be shuffled."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from recallbench.data.batches import Batch, Gathered, missing_column, take_rows, whole
from recallbench.data.ids import id_column, plain_ids, positions_among
from recallbench.data.ranking import rank
from recallbench.data.scratch import Scratch
from recallbench.data.source import Stream


def with_labels(corpus: Stream, label_batches: Stream, scratch: Scratch) -> Iterator[Batch]:
    """The corpus with the labels' other columns, which are null for an id that has none."""
    labels = Gathered.out_of_memory(label_batches, scratch)
    if not len(labels):
        yield from corpus
        return
    labels.require("id")
    ranking = rank(id_column(labels, "id"), scratch)
    label_rows = ranking.first_rows(scratch)
    table = pa.concat_tables(batch.table for batch in labels.batches).drop_columns("id")
    for batch in corpus:
        if "id" not in batch.table.column_names:
            raise missing_column(batch, "id")
        positions = positions_among(ranking.ids, plain_ids(whole(batch.table["id"]), batch.place, "id"))
        labelled = pa.array(np.arange(len(batch)), mask=positions < 0)
        for name in table.column_names:
            batch = batch.with_column(name, take_rows(table[name], label_rows[positions]).take(labelled))
        yield batch
