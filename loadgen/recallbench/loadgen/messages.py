"""What the generator's processes say to each other."""

import hashlib
import hmac
import os
import socket
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgpack

# The type of Locust's custom messages in each direction.
TO_USER, FROM_USER = "recallbench_to_user", "recallbench_from_user"
# Both ends must agree on the messages, and on the schedule that a seed gives.
PROTOCOL_VERSION = 1
TOKEN_VARIABLE = "RECALLBENCH_WORKER_TOKEN"
_READ_BYTES = 2**18
# For every process of the generator. With glibc's defaults each large frame or piece is given fresh pages, and
# faulting them in costs more than filling them.
CHILD_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
    "MALLOC_TOP_PAD_": str(16 * 2**20),
    "OPENBLAS_NUM_THREADS": "1",
    # pydantic would read every installed package's files in search of them.
    "PYDANTIC_DISABLE_PLUGINS": "1",
    "GRPC_VERBOSITY": "NONE",
}

Kind = Literal[
    # To a user, in a trial's order.
    "refused", "prepare", "ping", "start", "ack", "stop", "abandon",
    # From a user. Its sender says `hello`, `ready`, `journal`, `done` and `failed`.
    "hello", "ready", "pong", "journal", "piece", "done", "failed", "gone",
]  # fmt: skip


class Message(NamedTuple):
    kind: Kind
    # The Locust user that it is to or from. The master's own messages have "".
    user: str
    trial: int
    body: dict[str, Any]


def pack(message: Message) -> bytes:
    packed: bytes = msgpack.packb(message)
    return packed


class Unpacker:
    """Cuts a byte stream into messages."""

    def __init__(self) -> None:
        self._unpacker = msgpack.Unpacker(max_buffer_size=0)

    def feed(self, data: bytes) -> list[Message]:
        self._unpacker.feed(data)
        return [Message(*fields) for fields in self._unpacker]

    def read(self, connection: socket.socket) -> list[Message]:
        """What one read completes. Raises ConnectionError at the end of the stream."""
        if not (data := connection.recv(_READ_BYTES)):
            raise ConnectionResetError
        return self.feed(data)


def messages_from(connection: socket.socket) -> Iterator[Message]:
    """Until the other end closes or dies."""
    unpacker = Unpacker()
    try:
        while True:
            yield from unpacker.read(connection)
    except ConnectionError:
        return


def worker_token() -> str:
    return os.environ.get(TOKEN_VARIABLE, "")


def proof(token: str, speaker: Literal["master", "worker"], user: str) -> str:
    """Shows that the speaker holds the token, for one user's random name, without revealing it."""
    return hmac.new(token.encode(), f"{speaker} {user}".encode(), hashlib.sha256).hexdigest()


def proves(body: dict[str, Any], token: str, speaker: Literal["master", "worker"], user: str) -> bool:
    return hmac.compare_digest(str(body.get("proof")).encode(), proof(token, speaker, user).encode())
