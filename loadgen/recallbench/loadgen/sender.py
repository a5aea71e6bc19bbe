"""The sender process. It keeps connections between trials, and obeys the Locust user on its standard input."""

import asyncio
import gc
import os
import selectors
import socket
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from recallbench.base.processes import exit_with_parent
from recallbench.loadgen.channel import Channel
from recallbench.loadgen.journal import Journal
from recallbench.loadgen.messages import Kind, Message, Unpacker, pack
from recallbench.loadgen.pacer import Pacer
from recallbench.loadgen.plan import Plan
from recallbench.loadgen.schedule import Share
from recallbench.v1.channels import Endpoint
from recallbench.v1.retrieval_pb2 import SearchRequest

_CONNECT_S = 3.0
# Journals that the user has not yet read. Past this, sending pauses.
_BACKLOG_BYTES = 64 * 2**20


class Sender(asyncio.Protocol):
    def __init__(self) -> None:
        self._unpacker = Unpacker()
        self._endpoint: Endpoint | None = None
        self._channels: list[Channel] = []
        self._trial: asyncio.Task[None] | None = None
        self._pacer: Pacer | None = None
        self._backed_up = False
        self._number = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.WriteTransport)
        self._user = transport
        transport.set_write_buffer_limits(_BACKLOG_BYTES)
        asyncio.get_running_loop().set_exception_handler(self._crash)
        self._say("hello", 0, {})

    def connection_lost(self, exc: Exception | None) -> None:
        # There is nobody left to report to.
        os._exit(0)

    def pause_writing(self) -> None:
        self._backed_up = True

    def resume_writing(self) -> None:
        self._backed_up = False

    def data_received(self, data: bytes) -> None:
        for message in self._unpacker.feed(data):
            if message.kind in ("prepare", "abandon") and self._trial:
                self._trial.cancel()
            if message.kind == "prepare":
                self._start: asyncio.Future[int] = asyncio.get_running_loop().create_future()
                self._trial = asyncio.create_task(self._try(message, self._start, self._trial))
            elif message.kind == "start":
                self._start.set_result(message.body["start_ns"])
            elif message.kind == "stop" and self._pacer:
                self._pacer.stop(message.body["grace_s"])

    def _crash(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """An error in a callback would otherwise pass for a silent service."""
        if self._trial and self._trial.cancel():
            self._say("failed", self._number, {"why": repr(context.get("exception") or context["message"])})

    async def _try(self, order: Message, start: asyncio.Future[int], earlier: asyncio.Task[None] | None) -> None:
        self._number = order.trial
        if earlier:
            await asyncio.wait([earlier])
        try:
            plan = Plan.from_bytes(order.body.pop("plan"))
            self._choose_channels(plan)
            async with asyncio.TaskGroup() as tasks:
                keepers = [tasks.create_task(channel.keep_open()) for channel in self._channels]
                await self._run(plan, order, start)
                for keeper in keepers:
                    keeper.cancel()
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            self._say("failed", order.trial, {"why": f"{type(cause).__name__}: {cause}"})

    async def _run(self, plan: Plan, order: Message, start: asyncio.Future[int]) -> None:
        def deliver(journal: Journal) -> None:
            self._say("journal", order.trial, journal.to_body())

        connected = await self._connect()
        share = Share(order.body["index"], order.body["workers"], plan.load.batch)
        self._pacer = pacer = Pacer(plan, share, self._channels, deliver, lambda: self._backed_up)
        try:
            k = max(SearchRequest.FromString(request).k for request in plan.requests)
            # Now, so that no collection during the trial walks the plan, or what the last trial left.
            gc.collect()
            facts = {"connected": connected, "k": k, "string_ids": plan.string_ids, "deadline_s": plan.deadline_s}
            self._say("ready", order.trial, facts)
            self._say("done", order.trial, asdict(await pacer.run(await start)))
        finally:
            pacer.close()

    def _choose_channels(self, plan: Plan) -> None:
        """Those of the last trial, if they still serve."""
        if plan.endpoint != self._endpoint or plan.connections != len(self._channels):
            tls = plan.endpoint.tls_context()
            for channel in self._channels:
                channel.close()
            self._channels = [Channel(plan.endpoint, tls) for _ in range(plan.connections)]
            self._endpoint = plan.endpoint

    async def _connect(self) -> bool:
        """Wait for an attempt on every channel. Say whether the service can be reached."""
        changed = asyncio.Event()
        for channel in self._channels:
            channel.failure, channel.changed = "", changed.set
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONNECT_S):
                while not all(channel.connection or channel.failure for channel in self._channels):
                    changed.clear()
                    await changed.wait()
        return any(channel.connection for channel in self._channels)

    def _say(self, kind: Kind, trial: int, body: dict[str, Any]) -> None:
        self._user.write(pack(Message(kind, "", trial, body)))


def main() -> None:
    exit_with_parent()
    # Linux otherwise lets every timer run 50 us late.
    with suppress(OSError):
        Path("/proc/self/timerslack_ns").write_text("1000")
    # Collections then look only at what trials allocate.
    gc.freeze()
    gc.set_threshold(20_000)
    # select() takes microseconds, where epoll, and so uvloop, rounds every wait up to a millisecond.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    asyncio.set_event_loop(loop)
    loop.run_until_complete(loop.connect_accepted_socket(Sender, socket.socket(fileno=sys.stdin.fileno())))
    loop.run_forever()


if __name__ == "__main__":
    main()
