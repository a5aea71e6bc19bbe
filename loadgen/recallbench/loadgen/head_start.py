"""Starts Locust's master, which is slow to import, and can do so before anyone knows what it is to do.

This imports next to nothing, so that a command can call it before it has even read its flags.
"""

import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from recallbench.base.processes import child_module
from recallbench.loadgen.messages import CHILD_ENVIRONMENT


class Master(NamedTuple):
    """It waits for a first message that says where to listen, and which workers to start."""

    process: subprocess.Popen[bytes]
    link: socket.socket
    close: Callable[[], None]


_spare: list[Master] = []


@contextmanager
def head_start() -> Iterator[None]:
    """The first generator to start within the block finds its master under way."""
    _spare.append(take_master())
    try:
        yield
    finally:
        while _spare:
            _spare.pop().close()


def take_master() -> Master:
    if _spare:
        return _spare.pop()
    with ExitStack() as stack:
        ours, theirs = socket.socketpair()
        stack.enter_context(ours)
        with theirs:
            process = stack.enter_context(
                child_module(
                    "recallbench.loadgen.master", env=CHILD_ENVIRONMENT, stdin=theirs.fileno(), own_session=False
                )
            )
        return Master(process, ours, stack.pop_all().close)
