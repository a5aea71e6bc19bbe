"""The gRPC methods. They run on the event loop, and leave whatever blocks to threads."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from time import monotonic_ns
from typing import Any, NoReturn, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from recallbench.adapters.server import writes
from recallbench.adapters.server.admission import Admission
from recallbench.adapters.server.answering import Answerer, Observer
from recallbench.adapters.server.dispatch import Dispatcher
from recallbench.adapters.server.index import Index, Stage
from recallbench.adapters.server.job import NEVER_NS
from recallbench.adapters.server.outbox import Outbox, Reply
from recallbench.adapters.server.transit import Transit
from recallbench.adapters.server.wire import STATUS_CODES, RawQueryFrame, RawRequest, Refusal, failure
from recallbench.base.errors import BadInput
from recallbench.v1 import index_pb2, retrieval_pb2

RETRIEVAL_SERVICE = "recallbench.v1.RetrievalService"
INDEX_SERVICE = "recallbench.v1.IndexService"

_MAX_WAITING_CALLS = 10_000
_STOP_WAIT_S = 1.0

Context = grpc.aio.ServicerContext[bytes, bytes]
Result = TypeVar("Result")


class Services:
    """RetrievalService and IndexService over one index. Messages come as bytes, so a bad one gets a clear error."""

    def __init__(self, index: Index, on_built: Callable[[], Awaitable[None]], observe: Observer | None) -> None:
        self._index = index
        self._on_built = on_built
        self._observe = observe
        self._loop = asyncio.get_running_loop()
        self._dispatcher: Dispatcher | None = None
        # Apart, so that a long build or a backlog of writes never delays Describe.
        self._loader = ThreadPoolExecutor(1, "load")
        self._writers = ThreadPoolExecutor(index.backend.threads, "write")
        self._inspectors = ThreadPoolExecutor(2, "inspect")
        self._waiting_calls = 0

    def register(self, server: grpc.aio.Server) -> None:
        index, unary = self._index, self._blocking_method
        methods = {
            RETRIEVAL_SERVICE: {
                "Search": grpc.unary_unary_rpc_method_handler(self._search),
                "SearchStream": grpc.stream_stream_rpc_method_handler(self._search_stream),
                "Describe": unary(
                    retrieval_pb2.DescribeRequest, self._inspectors, lambda ask: index.describe(ask.params)
                ),
            },
            INDEX_SERVICE: {
                "Load": grpc.stream_unary_rpc_method_handler(self._load),
                "Build": grpc.unary_unary_rpc_method_handler(self._build),
                "Upsert": unary(index_pb2.UpsertRequest, self._writers, partial(writes.upsert, index)),
                "Delete": unary(index_pb2.DeleteRequest, self._writers, partial(writes.delete, index)),
                "Stats": unary(index_pb2.StatsRequest, self._inspectors, lambda ask: index.stats(ask.params, ask.k)),
            },
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*item) for item in methods.items()])

    def start_searching(self) -> None:
        index = self._index
        answerer = Answerer(index.backend, index.collection, index.redact, self._observe)
        self._dispatcher = Dispatcher(Admission(index.backend, index.collection), answerer, index.backend.threads)
        index.stage = Stage.READY

    def stop(self) -> None:
        for executor in (self._loader, self._writers, self._inspectors):
            executor.shutdown(wait=False, cancel_futures=True)
        if self._dispatcher:
            self._dispatcher.stop(_STOP_WAIT_S)

    async def _search(self, data: bytes, context: Context) -> bytes:
        reply = Reply(self._loop)
        left_s = context.time_remaining()
        limit_ns = NEVER_NS if left_s is None else monotonic_ns() + int(left_s * 1e9)
        try:
            self._searchable().submit((RawRequest.FromString(data),), len(data), reply, limit_ns)
        except (BadInput, DecodeError) as error:
            await self._abort(context, error)
        try:
            answer, code = await reply.future
        finally:
            reply.listening = False
        if code:
            await context.abort(STATUS_CODES[code], retrieval_pb2.SearchResponse.FromString(answer).failure.message)
        return answer

    async def _search_stream(self, _: object, context: Context) -> None:
        async with self._errors(context):
            dispatcher = self._searchable()
            await context.send_initial_metadata(())
            outbox, transit = Outbox(context.write), Transit()
            try:
                while isinstance(data := await context.read(), bytes):
                    if not outbox.listening:
                        await outbox.room()
                    frame = RawQueryFrame.FromString(data)
                    if queries := frame.queries[:]:
                        outbox.expect(len(queries))
                        delay_ns = transit.delay_ns(frame.sent_ns, monotonic_ns())
                        dispatcher.submit(queries, len(data), outbox, delay_ns=delay_ns)
                await outbox.drain()
            finally:
                outbox.close()

    async def _load(self, _: object, context: Context) -> bytes:
        index = self._index
        created = False

        def take(data: bytes) -> None:
            from recallbench.adapters import transfer

            nonlocal created
            part = index_pb2.LoadRequest.FromString(data)
            kind = part.WhichOneof("part")
            if kind is None or (kind == "header") == created:
                raise BadInput("A load is one header, then any training vectors, then rows.")
            if kind == "header":
                index.create(transfer.decode_header(part.header))
                created = True
            elif kind == "training_vectors":
                index.keep_training(transfer.decode_finite(part.training_vectors, index.collection.dimension))
            else:
                index.add(transfer.decode_rows(part.rows, index.collection))

        def end() -> None:
            if created and index.stage is Stage.LOADING:
                index.stage = Stage.FAILED

        async with self._errors(context):
            try:
                while isinstance(data := await context.read(), bytes):
                    await self._in_thread(self._loader, take, data)
                if not created:
                    raise BadInput("The load was empty. It starts with a header.")
                return index_pb2.LoadResponse(rows=index.end_load()).SerializeToString()
            finally:
                # On the loader's thread, since a cancelled call leaves its last part running there.
                self._loader.submit(end)

    async def _build(self, _: bytes, context: Context) -> bytes:
        async def build() -> None:
            await self._in_thread(self._loader, self._index.build)
            try:
                await self._on_built()
            except BaseException:
                self._index.stage = Stage.FAILED
                raise

        async with self._errors(context):
            self._index.require(Stage.LOADED)
            # A client that gives up must not leave a built index that never serves.
            await asyncio.shield(build())
            return index_pb2.BuildResponse().SerializeToString()

    def _blocking_method(
        self, kind: type[Message], executor: Executor, work: Callable[[Any], Message]
    ) -> "grpc.RpcMethodHandler[bytes, bytes]":
        async def method(data: bytes, context: Context) -> bytes:
            async with self._errors(context):
                return (await self._in_thread(executor, work, kind.FromString(data))).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(method)

    async def _in_thread(self, executor: Executor, work: Callable[..., Result], *arguments: object) -> Result:
        def guarded() -> Result:
            try:
                return work(*arguments)
            except SystemExit as error:
                raise RuntimeError(f"It called sys.exit({error.code!r}).") from None

        if self._waiting_calls >= _MAX_WAITING_CALLS:
            raise Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, "The adapter's queue is full.")
        self._waiting_calls += 1
        try:
            return await self._loop.run_in_executor(executor, guarded)
        finally:
            self._waiting_calls -= 1

    def _searchable(self) -> Dispatcher:
        if self._dispatcher is None:
            raise self._index.refusal()
        return self._dispatcher

    @asynccontextmanager
    async def _errors(self, context: Context) -> AsyncIterator[None]:
        try:
            yield
        except Exception as error:
            await self._abort(context, error)

    async def _abort(self, context: Context, error: Exception) -> NoReturn:
        if isinstance(error, DecodeError):
            error = BadInput(f"The request is not a valid message: {error}")
        status = failure(error, self._index.redact.message(error))
        await context.abort(STATUS_CODES[status.code], status.message)
