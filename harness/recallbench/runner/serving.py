"""An adapter that stays up, for other programs to search."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from recallbench.adapters import AdapterClient, AdapterSpec, RunningAdapter, start_adapter
from recallbench.base.errors import BadInput
from recallbench.base.progress import SILENT, Progress
from recallbench.data import Dataset, open_dataset
from recallbench.runner.feeding import feed
from recallbench.v1.retrieval_pb2 import CAPABILITY_FILTERS, CAPABILITY_LOAD


@contextmanager
def serve(
    spec: AdapterSpec, data: Dataset | Path | str | None = None, *, progress: Progress = SILENT
) -> Iterator[RunningAdapter]:
    """Serve a backend for the length of the block, filled with a dataset's corpus if one is given."""
    with start_adapter(spec, wait=False) as adapter:
        dataset = None if data is None else open_dataset(data)
        with AdapterClient(adapter.control) as client:
            description = client.describe()
            assert description is not None
            if dataset and CAPABILITY_LOAD in description.capabilities:
                columns = dataset.attribute_schema.names if CAPABILITY_FILTERS in description.capabilities else []
                feed(client, dataset, columns, progress, writable=spec.allow_writes)
            elif dataset and spec.backend != "null":
                raise BadInput(f"{spec.backend} serves what it already holds, so --data does not apply.")
        yield adapter
