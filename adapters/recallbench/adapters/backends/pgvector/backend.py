"""The pgvector backend: its parameters, and its life from connecting to dropping what it made."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

import psycopg
import pyarrow as pa
from psycopg.pq.abc import PGresult

from recallbench.adapters.backend import (
    Capability,
    Collection,
    Config,
    Document,
    Hits,
    Id,
    Param,
    Params,
    Query,
    Rows,
    SplitBackend,
    Stats,
)
from recallbench.adapters.backends.pgvector import existing
from recallbench.adapters.backends.pgvector.connection import (
    Connection,
    borrowed,
    connect,
    disconnect,
    parse_address,
    reported,
)
from recallbench.adapters.backends.pgvector.evidence import prove
from recallbench.adapters.backends.pgvector.owned import OwnedTable, default_lists
from recallbench.adapters.backends.pgvector.session import Session, extension_settings, read_hits
from recallbench.adapters.backends.pgvector.table import Condition, Table, as_binary
from recallbench.adapters.backends.pool import Pool
from recallbench.adapters.overfetch import overfetch
from recallbench.base.errors import BadInput, RunFailed

# The parameters, the WHERE clause, the vector and the clause's values, and k.
Request = tuple[Params, str, tuple[bytes, ...], int]

_MAX_CACHED_FILTERS = 4096
_MAX_EXPLAINED_FILTERS = 8
_ALWAYS = Capability.FILTERS | Capability.EXCLUSIONS | Capability.CHUNKS | Capability.SHARED

_STORAGE = {"type": Param(str, "vector", choices=("vector", "halfvec"))}
_BUILDING = {**_STORAGE, "maintenance_work_mem": Param(str), "workers": Param(int, minimum=0, maximum=1024)}
_BUILD_PARAMS = {
    "hnsw": {
        "m": Param(int, 16, minimum=2, maximum=100),
        "ef_construction": Param(int, 64, minimum=4, maximum=1000),
        **_BUILDING,
    },
    "ivfflat": {"lists": Param(int, minimum=1, maximum=32768), **_BUILDING},
    "exact": _STORAGE,
}
_ATTACH_PARAMS = {
    "table": Param(str),
    "id": Param(str),
    "vector": Param(str),
    "version": Param(str),
    "partial": Param(str),
    "metric": Param(str, choices=("cosine", "ip", "l2")),
}
_PLANNER = Param(str, "index", choices=("index", "auto"))
# The first of each is its effort parameter.
_SEARCH_PARAMS: dict[str, dict[str, Param]] = {
    "hnsw": {
        "ef_search": Param(int, 40, minimum=1, maximum=1000),
        "iterative_scan": Param(str, "off", choices=("off", "strict_order", "relaxed_order")),
        "max_scan_tuples": Param(int, minimum=1),
        "scan_mem_multiplier": Param(int, minimum=1, maximum=1000),
        "planner": _PLANNER,
    },
    "ivfflat": {
        "probes": Param(int, 1, minimum=1, maximum=32768),
        "iterative_scan": Param(str, "off", choices=("off", "relaxed_order")),
        "max_probes": Param(int, minimum=1, maximum=32768),
        "planner": _PLANNER,
    },
    "exact": {},
}


class PgvectorBackend(SplitBackend):
    specs = tuple(_BUILD_PARAMS)
    connects = True
    threads = 16

    _table: Table
    _owned: OwnedTable

    def __init__(self, config: Config) -> None:
        attached = "table" in config.build
        self.build_params = _ATTACH_PARAMS if attached else _BUILD_PARAMS.get(config.spec or "hnsw", {})
        super().__init__(config)
        if attached:
            versions = Capability.VERSIONS if self.settings["version"] else Capability.NONE
            self.capabilities = _ALWAYS | Capability.EXPORT | versions
        else:
            self.capabilities = _ALWAYS | Capability.LOAD | Capability.WRITES | Capability.VERSIONS
        if self.settings.get("ef_construction", 0) < 2 * self.settings.get("m", 0):
            raise BadInput("pgvector needs ef_construction to be at least twice m.")
        self._declare(self.spec)
        self._address = parse_address(config.connect)
        self._connections = Pool(partial(connect, self._address, read_only=attached), disconnect)
        self._sessions = Pool(self._open_session, lambda session: disconnect(session.connection))
        self.cleanup.callback(self._disconnect)
        self._conditions: dict[bytes, Condition] = {}
        # The latest forms, so that those of a run's first probes are explained whatever was searched before it.
        self._filtered: OrderedDict[str, tuple[Condition, int]] = OrderedDict()
        self._build_notices: list[str] = []

    def create(self, collection: Collection) -> None:
        with borrowed(self._connections) as connection:
            # It stays afterwards: by then other tables may depend on it.
            with suppress(psycopg.errors.UniqueViolation):
                connection.execute("CREATE EXTENSION IF NOT EXISTS vector")
            self._own(connection, collection)
            self._owned.create(connection)
        self.cleanup.callback(self._drop)

    def add(self, rows: Rows) -> None:
        with borrowed(self._connections) as connection:
            self._owned.add(connection, rows)

    def build(self) -> None:
        with borrowed(self._connections) as connection:
            self._build_notices = self._owned.build(connection)
        self._sessions.fill(self.threads)

    def count(self) -> int:
        with borrowed(self._connections) as connection:
            return int(connection.execute(f"SELECT count(*) FROM {self._table.name}").fetchall()[0][0])

    def join(self, collection: Collection) -> None:
        with borrowed(self._connections) as connection:
            self._own(connection, collection)
        self._sessions.fill(self.threads)

    def attach(self) -> Collection:
        with borrowed(self._connections) as connection:
            extension = self._find_extension(connection)
            self._table, collection, method = existing.inspect(connection, extension, self.config.spec, self.settings)
            in_effect = extension_settings(connection, extension)
        self._declare(method)
        # What is not asked for stays as the application gets it: the database's own settings, and its planner's choice.
        in_effect[f"{method}.planner"] = "auto"
        self.search_params = {
            name: dataclasses.replace(param, default=param.kind(in_effect[f"{method}.{name}"]))
            for name, param in self.search_params.items()
            if f"{method}.{name}" in in_effect
        }
        self._max_chunks = collection.max_chunks
        self._sessions.fill(self.threads)
        return collection

    def export(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with borrowed(self._connections) as connection:
            yield from existing.read_rows(connection, self._table, columns)

    def encode(self, query: Query) -> Request:
        vector, k, params, _, _, filter_key, exclude, _ = query
        condition = self._conditions.get(filter_key) or self._translate(query)
        if exclude:
            condition = self._table.excluding(condition, exclude)
        if exclude or filter_key:
            self._filtered.pop(condition.sql, None)
            self._filtered[condition.sql] = condition, k
            if len(self._filtered) > _MAX_EXPLAINED_FILTERS:
                self._filtered.popitem(last=False)
        return params, condition.sql, (as_binary(vector), *condition.values), k

    def exchange(self, request: Request, timeout_s: float | None) -> PGresult | Hits:
        params, condition, values, k = request
        session = self._sessions.take()
        try:
            if params is not session.params:
                session.configure(params)
            session.limit_time(timeout_s)
            if self._max_chunks == 1:
                reply: PGresult | Hits = session.search(condition, values, k)
            else:
                reply = self._search_chunks(session, condition, values, k)
        except BaseException as error:
            self._fail(session, error)
        self._sessions.give_back(session)
        return reply

    def decode(self, reply: PGresult | Hits) -> Hits:
        return reply if isinstance(reply, Hits) else read_hits(reply)

    def stats(self, params: Params, k: int) -> Stats:
        session = self._sessions.take()
        try:
            session.configure(params)
            session.limit_time(None)
            stats = prove(session, self._table, self.spec, params, k, list(self._filtered.values()))
        except BaseException as error:
            self._fail(session, error)
        self._sessions.give_back(session)
        notices = {"build_notices": "; ".join(self._build_notices)} if self._build_notices else {}
        return dataclasses.replace(stats, evidence={**stats.evidence, **notices})

    def upsert(self, document: Document) -> None:
        with borrowed(self._connections) as connection:
            self._owned.replace(connection, document.id, document)

    def delete(self, id: Id) -> None:
        with borrowed(self._connections) as connection:
            self._owned.replace(connection, id, None)

    def _declare(self, method: str) -> None:
        self.spec = method
        self.label = f"pgvector:{method}"
        self.search_params = _SEARCH_PARAMS[method]
        self.effort_param = next(iter(self.search_params), "")

    def _find_extension(self, connection: Connection) -> str:
        """The schema that pgvector is installed in, which need not be on the search path."""
        found = connection.execute(
            "SELECT extnamespace::regnamespace::text, extversion, current_setting('server_version') "
            "FROM pg_extension WHERE extname = 'vector'"
        ).fetchone()
        if found is None:
            raise BadInput("This database does not have the pgvector extension. Check the database in --connect.")
        self.version = f"pgvector {found[1]}, PostgreSQL {found[2]}"
        return str(found[0])

    def _own(self, connection: Connection, collection: Collection) -> None:
        if self.spec == "ivfflat" and self.settings["lists"] is None:
            self.settings = Params({**self.settings, "lists": default_lists(collection.rows or 0)})
        extension = self._find_extension(connection)
        self._owned = OwnedTable(self.config.name, extension, collection, self.spec, self.settings)
        self._table = self._owned.table
        self._max_chunks = collection.max_chunks

    def _search_chunks(self, session: Session, condition: str, values: tuple[bytes, ...], k: int) -> Hits:
        return overfetch(lambda rows: read_hits(session.search(condition, values, rows)), k, self._max_chunks)

    def _translate(self, query: Query) -> Condition:
        if len(self._conditions) >= _MAX_CACHED_FILTERS:
            self._conditions.clear()
        condition = self._conditions[query.filter_key] = self._table.condition(query.filter)
        return condition

    def _open_session(self) -> Session:
        return Session(connect(self._address, read_only=True), self._table, self.spec)

    def _fail(self, session: Session, error: BaseException) -> NoReturn:
        if isinstance(error, psycopg.Error):
            error = reported(error, session.connection)
        if session.connection.closed:
            self._sessions.discard(session)
            self._sessions.discard_idle()
            self._connections.discard_idle()
        else:
            self._sessions.give_back(session)
        raise error from None

    def _disconnect(self) -> None:
        self._sessions.close()
        self._connections.close()

    def _drop(self) -> None:
        self._disconnect()
        try:
            with borrowed(self._connections) as connection:
                self._owned.drop(connection)
        except (OSError, RunFailed) as error:
            raise RunFailed(f"The table {self.config.name} is left behind, so drop it by hand. {error}") from None
