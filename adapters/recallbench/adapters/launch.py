"""Starts an adapter in a process of its own, which ends with the block and with its parent."""

import json
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import IO

from recallbench.adapters.redaction import Redactor
from recallbench.adapters.spec import AdapterSpec
from recallbench.base.errors import BadInput, RunFailed
from recallbench.base.imports import RESTFUL_BLAS
from recallbench.base.processes import child_module
from recallbench.v1.channels import Endpoint

# Long enough to drop a large table.
STOP_GRACE_S = 15.0

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


@dataclass(frozen=True)
class Orders:
    """What an adapter's process reads from standard input, since a command line is public."""

    spec: str = field(repr=False)
    private_socket: str | None = None
    # The rest is for a further process, which opens what the first has built.
    collection_name: str = ""
    header: str = ""
    seconds: Mapping[str, float] = field(default_factory=dict)
    # The inherited file in which the processes keep their metrics, and this one's row.
    meter: tuple[int, int] | None = None


class AdapterProcess:
    """One process that is starting or serving."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self._killed = False

    def wait_for_address(self) -> str:
        report = self._report
        if "error" in report:
            raise (BadInput if report["bad_input"] else RunFailed)(report["error"])
        return report["address"]

    def wait_for_metrics_address(self) -> str | None:
        self.wait_for_address()
        return self._report.get("metrics_address")

    def stop(self) -> bool:
        """End it, and say whether it had crashed."""
        self.process.terminate()
        # A stopped process would otherwise sit out the whole grace period, and then drop nothing.
        self.process.send_signal(signal.SIGCONT)
        try:
            return self.process.wait(STOP_GRACE_S) not in (0, 1, -signal.SIGTERM) and not self._killed
        except subprocess.TimeoutExpired:
            self._killed = True
            self.process.kill()
            return False

    def death(self) -> str:
        code = self.process.wait()
        if code >= 0:
            return f"The adapter's process ended with exit code {code}."
        hint = " The machine may have run out of memory." if code == -signal.SIGKILL else ""
        return f"The adapter's process was ended by signal {-code} ({signal.strsignal(-code)}).{hint}"

    @cached_property
    def _report(self) -> Mapping[str, str]:
        assert self.process.stdout
        line = self.process.stdout.readline()
        return json.loads(line) if line else {"error": self.death(), "bad_input": ""}


class RunningAdapter:
    """An adapter. Asking for its address waits until it listens, and raises its message if it could not start."""

    def __init__(self, first: AdapterProcess, spec: AdapterSpec, private_socket: str | None) -> None:
        self.pid = first.process.pid
        self._first = first
        self._spec = spec
        self._private_socket = private_socket

    @property
    def address(self) -> str:
        """Where it listens, with the port filled in."""
        return self._first.wait_for_address()

    @property
    def metrics_address(self) -> str | None:
        """Where it serves metrics, if its spec asks for them."""
        return self._first.wait_for_metrics_address()

    @property
    def endpoint(self) -> Endpoint:
        """For clients on this machine. Under TLS, they add their own files to it."""
        host, _, port = self.address.rpartition(":")
        return Endpoint(f"{_LOOPBACK_OF_WILDCARD.get(host, host)}:{port}", tls=self._spec.tls_cert is not None)

    @property
    def control(self) -> Endpoint:
        """For the process that started it, to feed it. It needs no certificate, even under TLS."""
        endpoint = self.endpoint
        return Endpoint(f"unix:{self._private_socket}") if self._private_socket else endpoint

    def death(self) -> str | None:
        """How its process ended, or None while it lives. Any thread may ask."""
        return None if self._first.process.poll() is None else self._first.death()

    def stop(self) -> None:
        """End it before the block that started it does."""
        self._first.stop()

    def wait(self) -> None:
        """Block while it serves. Raises `RunFailed` if it ends in any other way than by being asked to."""
        if self._first.process.wait():
            raise RunFailed(self._first.death())


@contextmanager
def start_adapter(spec: AdapterSpec, *, wait: bool = True) -> Iterator[RunningAdapter]:
    """Serve `spec` for the length of the block. Without `wait`, the block starts before the adapter listens."""
    with ExitStack() as stack:
        private_socket = None
        if spec.tls_cert:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="recallbench-", ignore_cleanup_errors=True))
            private_socket = f"{folder}/feed"
        first = stack.enter_context(adapter_process(Orders(spec.to_json(), private_socket)))
        if wait:
            first.wait_for_address()
        try:
            yield RunningAdapter(first, spec, private_socket)
        except RunFailed as error:
            # To its client, a crash is only a closed socket.
            if first.stop() and first.death() not in str(error):
                raise RunFailed(f"{first.death()} {error}") from None
            raise


@contextmanager
def adapter_process(orders: Orders) -> Iterator[AdapterProcess]:
    spec = AdapterSpec.from_json(orders.spec)
    redact = Redactor(spec.connection())
    pipe, inherited = subprocess.PIPE, orders.meter[:1] if orders.meter else ()
    with child_module(
        "recallbench.adapters.server",
        env=RESTFUL_BLAS if is_lean(spec) else None,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        pass_fds=inherited,
        grace_s=STOP_GRACE_S,
    ) as child:
        assert child.stdin and child.stderr
        # The relay owns this pipe, so that it can read the last words after the process has ended.
        log, child.stderr = child.stderr, None
        relay = threading.Thread(target=_relay, args=(log, redact), name="adapter-log", daemon=True)
        relay.start()
        with suppress(BrokenPipeError), child.stdin:
            child.stdin.write(json.dumps(asdict(orders)).encode())
        adapter = AdapterProcess(child)
        try:
            yield adapter
        finally:
            adapter.stop()
            relay.join(1.0)


def is_lean(spec: AdapterSpec) -> bool:
    """Whether the backend is known to use neither pandas nor NumPy's BLAS. A plug-in or a store's client may."""
    return spec.backend.partition(":")[0] in ("null", "faiss", "hnswlib", "usearch", "pgvector", "redis", "http")


def _relay(log: IO[bytes], redact: Redactor) -> None:
    """Database clients log their connection strings, and some do so from C, so the whole stream is filtered."""
    with log:
        for line in log:
            with suppress(OSError, ValueError):
                sys.stderr.write(redact(line.decode(errors="replace")))
