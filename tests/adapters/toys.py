"""Small backends for tests: one that is right in everything, and one that does what a query's text says."""

import os
import queue
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from recallbench.adapters import Backend, Capability, Collection, Hits, Param, Rows, Stats, overfetch
from recallbench.adapters.client import search_request
from recallbench.base.errors import BadInput
from recallbench.filters import evaluate
from recallbench.v1.arrays import unit_length
from recallbench.v1.retrieval_pb2 import SearchStreamRequest
from recallbench.v1.retrieval_pb2_grpc import RetrievalServiceStub

COLLECTION = Collection(2, "l2", False, 3, pa.schema([("n", pa.int64())]), space_id="here", writable=True)
ROWS = Rows(pa.array([10, 20, 30]), np.array([1, 2, 3]), np.eye(3, 2, dtype="f4"), pa.table({"n": [1, 2, None]}))


class Scan(Backend):
    capabilities = ~(Capability.TRAINING | Capability.EXPORT | Capability.SHARED)
    search_params = {"effort": Param(int, 4, minimum=1)}  # noqa: RUF012

    def create(self, collection):
        self.collection, self.rows, self.table = collection, [], None

    def add(self, rows):
        values = rows.attributes.to_pylist() or [{}] * len(rows.ids)
        self.rows += zip(rows.ids.to_pylist(), rows.versions.tolist(), rows.vectors, values, strict=True)

    def build(self):
        self.ids, self.versions, self.vectors = (np.array([row[part] for row in self.rows]) for part in range(3))
        self.table = pa.Table.from_pylist([row[3] for row in self.rows], self.collection.attributes)

    def count(self):
        return len(self.rows)

    def costs(self, vector, metric):
        if metric == "l2":
            return ((self.vectors - vector) ** 2).sum(axis=1)
        return -((unit_length(self.vectors) if metric == "cosine" else self.vectors) @ vector)

    def passing(self, filter):
        return evaluate(filter, self.table)

    def search(self, query):
        costs = self.costs(query.vector, self.collection.metric)
        order = np.argsort(costs)
        if query.filter is not None:
            order = order[self.passing(query.filter)[order]]

        def fetch(n):
            return Hits(self.ids[order[:n]], costs[order[:n]], self.versions[order[:n]])

        return overfetch(fetch, query.k, self.collection.max_chunks, query.exclude)

    def upsert(self, document):
        self.rows = [row for row in self.rows if row[0] != document.id]
        self.rows += [(document.id, document.version, vector, document.attributes) for vector in document.vectors]
        self.build()

    def delete(self, id):
        self.rows = [row for row in self.rows if row[0] != id]
        self.build()

    def stats(self, params, k):
        return Stats({"effort": str(params["effort"])}, {"vectors": self.vectors.nbytes}, memory_boundary="vectors")


class Scripted(Backend):
    """Runs the function that `script` has under the query's text. "wait" blocks until `gate` is set."""

    capabilities = Capability.NONE
    threads = 2

    def __init__(self, config, **script):
        super().__init__(config)
        self.gate, self.entered, self.seen = threading.Event(), threading.Event(), []
        self.script = {"": lambda query: Hits([1]), "wait": self.wait, **script}

    def attach(self):
        return Collection(dimension=2, string_ids=self.script.get("string_ids", False))

    def wait(self, query):
        self.entered.set()
        self.gate.wait(30)
        return Hits([2])

    def search(self, query):
        self.seen.append(query)
        return self.script[query.text](query)


class Database(Scan):
    """Keeps its table in a file of the folder `path`, answers with its process's id, and is careless with secrets."""

    capabilities = Capability.LOAD | Capability.SHARED | Capability.FILTERS
    connects = True
    build_params = {"path": Param(str, required=True), "leak": Param(bool, False)}  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.file = Path(self.settings["path"]) / config.name
        self.version = f"at {config.connect}"
        print(f"connecting to {config.connect}", flush=True)
        if self.settings["leak"]:
            raise BadInput(f"cannot reach {config.connect}")

    def create(self, collection):
        super().create(collection)
        self.file.touch()
        self.cleanup.callback(self.file.unlink)

    def join(self, collection):
        assert self.file.exists()
        assert collection == replace(COLLECTION, writable=False)

    def search(self, query):
        if query.text == "crash":
            os.kill(os.getpid(), 9)
        if query.text:
            raise ConnectionError(self.config.connect)
        return Hits([os.getpid()])


def fill(client, **changes):
    client.load(replace(COLLECTION, **changes), None, [ROWS])
    client.build()


def query(request_id=0, text="", timeout_us=0, vector=(1, 0), k=10, **options):
    request = search_request(vector, k, text=text, **options)
    request.request_id, request.timeout_us = request_id, timeout_us
    return request


@contextmanager
def streaming(client):
    """Yield a function that sends a frame, and an iterator of answers."""
    frames = queue.SimpleQueue()
    with client.endpoint.channel() as channel:
        call = RetrievalServiceStub(channel).SearchStream(iter(frames.get, None), 60, client.endpoint.metadata())
        try:
            yield (
                lambda *queries, **fields: frames.put(SearchStreamRequest(queries=queries, **fields)),
                (answer for frame in call for answer in frame.answers),
            )
        finally:
            frames.put(None)
