"""Locust's processes on this machine: a master and its workers for a generator, or workers for a master elsewhere."""

import subprocess
import uuid
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from recallbench.base.errors import BadInput, RunFailed
from recallbench.base.limits import MAX_WORKERS
from recallbench.base.processes import child_module
from recallbench.loadgen.head_start import take_master
from recallbench.loadgen.messages import (
    CHILD_ENVIRONMENT,
    TOKEN_VARIABLE,
    Message,
    Unpacker,
    pack,
    worker_token,
)
from recallbench.v1.channels import is_loopback

_WORKER = "recallbench.loadgen.worker"
_START_S = 60.0
_SEND_S = 5.0
_SEND_BYTES = 2**20


@dataclass(frozen=True)
class Address:
    """Where a master listens."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.strip().rpartition(":")
        if not (host and port.isascii() and port.isdigit() and int(port) < 2**16):
            raise BadInput(f"{text!r} is not HOST:PORT, such as 127.0.0.1:5557.")
        return cls("127.0.0.1" if host == "localhost" else host, int(port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def require_token(self) -> None:
        if not is_loopback(self.host) and not worker_token():
            raise BadInput(
                f"A master beyond loopback ({self.host}) needs a shared secret. "
                f"Set {TOKEN_VARIABLE} to the same long random text for the master and for every worker."
            )


class Cluster:
    """A master and local workers, started without waiting for them. It is the generator's `Link`."""

    def __init__(self, workers: int, listen: Address, token: str) -> None:
        self._listen = listen
        self._port: int | None = None
        self._unpacker = Unpacker()
        self._inbox: deque[Message] = deque()
        self.names = [uuid.uuid4().hex for _ in range(workers)]
        self._worker_gone = False
        self._master, self._socket, self.close = take_master()
        orders = {"host": listen.host, "port": listen.port, "names": self.names, "token": token}
        # If it has died already, waiting for its address says so.
        with suppress(ConnectionError):
            self.send(Message("hello", "", 0, orders))

    @property
    def whole(self) -> bool:
        return self._master.poll() is None and not self._worker_gone

    def address(self) -> Address:
        """Waits for the master to listen."""
        if self._port is None:
            try:
                first = self.receive(_START_S)
            except ConnectionError:
                first = None
            if first is None:
                raise RunFailed("Locust's master did not start.")
            if first.kind == "failed":
                raise BadInput(f"Cannot listen for workers at {self._listen}: {first.body['why']}.")
            self._port = first.body["port"]
        return Address(self._listen.host, self._port)

    def send(self, message: Message) -> None:
        data = memoryview(pack(message))
        self._socket.settimeout(_SEND_S)
        try:
            # In parts, so that the limit is on a stall and not on a large plan.
            for start in range(0, len(data), _SEND_BYTES):
                self._socket.sendall(data[start : start + _SEND_BYTES])
        except TimeoutError:
            self._master.kill()
            raise ConnectionResetError from None

    def receive(self, timeout_s: float) -> Message | None:
        self._socket.settimeout(timeout_s)
        try:
            while not self._inbox:
                self._inbox += self._unpacker.read(self._socket)
        except TimeoutError:
            return None
        message = self._inbox.popleft()
        self._worker_gone |= message.kind == "gone" and message.user in self.names
        return message


def work_for(master: str, workers: int = 1) -> None:
    """Run workers for a generator elsewhere, until it ends. Raises RunFailed if one ends for another reason."""
    address = Address.parse(master)
    if not address.port:
        raise BadInput("Give the port that the master listens on, not 0.")
    address.require_token()
    if not 1 <= workers <= MAX_WORKERS:
        raise BadInput(f"The number of workers must be from 1 to {MAX_WORKERS}, not {workers}.")
    arguments = [address.host, str(address.port)]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(child_module(_WORKER, arguments, env=CHILD_ENVIRONMENT, stdout=subprocess.PIPE))
            for _ in range(workers)
        ]
        endings = [(process.communicate()[0].decode(), process.returncode) for process in processes]
    for complaint, code in endings:
        if code:
            raise RunFailed(complaint or f"A worker process ended with code {code}.")
