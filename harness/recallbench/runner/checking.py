"""The conformance suite, against a running server, or a backend that is started for it."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from recallbench.adapters import AdapterClient, AdapterSpec
from recallbench.adapters.conformance import Corpus, Report, check_server, sample_corpus
from recallbench.base.errors import BadInput, unknown_name
from recallbench.base.progress import SILENT, Progress
from recallbench.data import Dataset, open_dataset
from recallbench.runner.serving import serve
from recallbench.v1.arrays import WIRE_METRICS
from recallbench.v1.channels import Endpoint
from recallbench.v1.retrieval_pb2 import CAPABILITY_LOAD


def check(
    server: Endpoint | AdapterSpec,
    data: Dataset | Path | str | None = None,
    *,
    write: bool = False,
    metric: str | None = None,
    dimension: int | None = None,
    params: Mapping[str, str] | None = None,
    exact: bool = False,
    progress: Progress = SILENT,
) -> Report:
    """Check that a server keeps the protocol, as `recallbench check` does. It only reads, unless told to `write`.

    A spec is served for the purpose, and filled with `data` or else the sample, unless it attaches to what exists.
    """
    if data and write:
        raise BadInput("--write loads a sample of its own. Give either --data or --write.")
    metrics = {str(name): name for name in WIRE_METRICS}
    if metric is not None and metric not in metrics:
        raise unknown_name("metric", metric, metrics)
    with ExitStack() as stack:
        if isinstance(server, AdapterSpec):
            server = stack.enter_context(serve(replace(server, allow_writes=not data), data, progress=progress)).control
            write = write or (not data and _takes_a_load(server))
        if metric is not None and not write:
            raise BadInput(
                "--metric is the metric of the sample that --write loads. With --data, the dataset's applies."
            )
        corpus = _corpus_of(data) if data else None
        if write:
            corpus = sample_corpus(metrics[metric or "cosine"], chunks=True)
        return check_server(
            server, corpus=corpus, write=write, dimension=dimension, params=params, exact=exact, progress=progress
        )


def _takes_a_load(endpoint: Endpoint) -> bool:
    with AdapterClient(endpoint) as client:
        description = client.describe()
    return description is not None and CAPABILITY_LOAD in description.capabilities


def _corpus_of(data: Dataset | Path | str) -> Corpus:
    dataset = open_dataset(data)
    documents = dataset.documents
    return Corpus(
        metric=dataset.metric,
        vectors=dataset.vectors,
        ids=documents.ids,
        of_row=documents.of_row,
        versions=documents.versions if documents.versioned else None,
        attributes=dataset.attributes(dataset.attribute_schema.names),
        space_id=dataset.space_id,
    )
