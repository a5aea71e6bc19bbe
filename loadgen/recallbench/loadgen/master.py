"""The process that runs Locust's master for a generator.

It talks to the generator on its standard input. It forks its local workers, as Locust's own `--processes` does, since
importing Locust is most of the time that one takes to start.
"""

# ruff: noqa: E402
import gc
from importlib import metadata

# Importing makes many objects and no garbage.
gc.disable()
# gevent looks for plug-ins 25 times while it patches, and would read every installed package's files each time.
metadata.entry_points = metadata.entry_points().select

import locust  # noqa: F401  Locust must patch the standard library before anything else uses it.

# isort: split
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import NamedTuple, NoReturn

import gevent
from locust.env import Environment
from locust.exception import RPCError
from locust.runners import MasterRunner

from recallbench.base.processes import exit_with_parent, yield_cpu
from recallbench.loadgen.messages import TOKEN_VARIABLE, Message, messages_from, pack
from recallbench.loadgen.relay import Relay
from recallbench.loadgen.worker import work

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "*": "127.0.0.1", "[::]": "[::1]"}
_GRACE_S = 1.0


class _Worker(NamedTuple):
    name: str
    pid: int
    # It learns the master's port from this, and ends when this closes.
    lifeline: socket.socket


def main() -> None:
    gc.freeze()
    gc.enable()
    # The generator reports what goes wrong, in its own words.
    logging.disable()
    generator = socket.socket(fileno=sys.stdin.fileno())
    messages = messages_from(generator)
    if (orders := next(messages, None)) is None:
        return
    host, port, os.environ[TOKEN_VARIABLE] = orders.body["host"], orders.body["port"], orders.body["token"]
    workers: list[_Worker] = []
    for name in orders.body["names"]:
        workers.append(_fork(host, name, [generator, *(worker.lifeline for worker in workers)]))
    exit_with_parent()
    try:
        runner = Environment().create_master_runner(host, port)
    except (Exception, SystemExit) as error:
        # If the port is taken, Locust exits or raises, depending on how ZeroMQ words it.
        why = "the port is in use" if isinstance(error, SystemExit) or "in use" in str(error) else str(error)
        generator.sendall(pack(Message("failed", "", 0, {"why": why})))
        return
    relay = Relay(runner)
    # Relaying pieces can wait, and a sender on the same core cannot.
    yield_cpu()
    hello = pack(Message("hello", "", 0, {"port": runner.server.port}))
    generator.sendall(hello)

    def forward() -> None:
        with suppress(OSError):
            while message := relay.receive(None):
                generator.sendall(pack(message))

    def follow(worker: _Worker) -> None:
        with suppress(OSError):
            worker.lifeline.sendall(hello)
        os.waitpid(worker.pid, 0)
        relay.note(Message("gone", worker.name, 0, {}))

    followers = {worker: gevent.spawn(follow, worker) for worker in workers}
    gevent.signal_handler(signal.SIGTERM, _quit, runner, followers)
    gevent.spawn(forward)
    for message in messages:
        relay.send(message)
    _quit(runner, followers)


def _fork(host: str, name: str, masters_own: list[socket.socket]) -> _Worker:
    ours, theirs = socket.socketpair()
    if pid := os.fork():
        theirs.close()
        return _Worker(name, pid, ours)
    for connection in (ours, *masters_own):
        connection.close()
    for hello in messages_from(theirs):
        work(_LOOPBACK_OF_WILDCARD.get(host, host), hello.body["port"], name, theirs)
    os._exit(0)


def _quit(runner: MasterRunner, followers: dict[_Worker, gevent.Greenlet]) -> NoReturn:
    """Locust's own `quit` waits half a second for statistics that nobody here wants."""
    for worker in followers:
        worker.lifeline.close()
    with suppress(RPCError):
        runner.send_message("quit")
    gevent.joinall(list(followers.values()), _GRACE_S)
    for worker, follower in followers.items():
        if not follower.ready():
            os.kill(worker.pid, signal.SIGKILL)
    # Ending the context waits, this long at most, for the messages to leave.
    context = runner.server.socket.context
    runner.greenlet.kill()
    runner.server.close(linger=300)  # type: ignore[no-untyped-call]
    context.term()
    os._exit(0)


if __name__ == "__main__":
    main()
