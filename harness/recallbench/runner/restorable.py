"""Refuses to write to a target that could not be put back as it was."""

import numpy as np

from recallbench.adapters.transfer import decode_schema
from recallbench.base.errors import BadInput
from recallbench.churn import Changes
from recallbench.data import Dataset
from recallbench.v1.retrieval_pb2 import DescribeResponse


def target_columns(dataset: Dataset, description: DescribeResponse | None) -> list[str]:
    """An upsert clears the attributes that it leaves out, so it carries all that the target has."""
    known = description.attribute_schema if description else b""
    return list((decode_schema(known) if known else dataset.attribute_schema).names)


def row_mismatch(dataset: Dataset, description: DescribeResponse | None) -> str | None:
    """How the service's size differs from the dataset's, if it does. It may count chunks or documents."""
    rows, documents = len(dataset.vectors), len(dataset.documents)
    if description and description.HasField("rows") and description.rows not in (rows, documents):
        return f"holds {description.rows:,} rows and the dataset {rows:,}"
    return None


def require_restorable(dataset: Dataset, changes: Changes, description: DescribeResponse | None) -> None:
    """What is overwritten is put back from the dataset, so the dataset must have all of it."""
    if mismatch := row_mismatch(dataset, description):
        raise BadInput(
            f"The target {mismatch}, so what the writes replace could not be put back. Load the dataset into the "
            "target again, or export the target's corpus."
        )
    columns = target_columns(dataset, description)
    if lost := sorted({*columns} - {*dataset.attribute_schema.names}):
        raise BadInput(
            f"Writes would erase {', '.join(lost)}, which the target has and the dataset lacks. Export the target's "
            "corpus with every attribute."
        )
    if uneven := _uneven_columns(dataset, changes, columns):
        raise BadInput(
            f"The chunks of a document differ in {', '.join(uneven)}, and an upsert gives them all one value, so the "
            "target could not be put back. Use --backend, which writes to an index of the run's own."
        )


def _uneven_columns(dataset: Dataset, changes: Changes, columns: list[str]) -> list[str]:
    """Those in which the chunks of a written document differ."""
    documents = dataset.documents
    if documents.max_chunks == 1:
        return []
    rows = np.flatnonzero(np.isin(documents.of_row, np.append(changes.held_back, documents.ordinals(changes.ids))))
    _, firsts, owners = np.unique(documents.of_row[rows], return_index=True, return_inverse=True)
    table = dataset.attributes(columns)
    return [name for name in columns if not table[name].take(rows).equals(table[name].take(rows[firsts[owners]]))]
