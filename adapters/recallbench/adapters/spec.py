"""Everything that says how to run an adapter."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from recallbench.base.errors import BadInput

if TYPE_CHECKING:
    from recallbench.settings import RunSettings

CONNECT_VARIABLE = "RECALLBENCH_CONNECT"

_MAX_THREADS = 1024
_MAX_PROCESSES = 256
_FILES = ("tls_cert", "tls_key", "tls_client_ca")


@dataclass(frozen=True)
class AdapterSpec:
    """A backend, and how to serve it. The bearer token comes from `RECALLBENCH_TOKEN`."""

    backend: str
    build: Mapping[str, str] = field(default_factory=dict)
    connect: str | None = field(default=None, repr=False)  # Backends that connect fall back on RECALLBENCH_CONNECT.
    threads: int | None = None  # Searches at once in each process. None leaves it to the backend.
    processes: int = 1
    listen: str = "127.0.0.1:0"
    allow_writes: bool = False  # Whether clients may call Upsert and Delete.
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None  # Demands client certificates from this authority.
    metrics_listen: str | None = None  # Where Prometheus can scrape it.

    def __post_init__(self) -> None:
        if self.threads is not None and not 1 <= self.threads <= _MAX_THREADS:
            raise BadInput(f"An adapter's threads must be from 1 to {_MAX_THREADS}, not {self.threads}.")
        if not 1 <= self.processes <= _MAX_PROCESSES:
            raise BadInput(f"An adapter's processes must be from 1 to {_MAX_PROCESSES}, not {self.processes}.")

    @classmethod
    def for_run(cls, settings: "RunSettings") -> Self | None:
        """None if the run measures a target."""
        if settings.backend is None:
            return None
        return cls(
            settings.backend,
            settings.build_params,
            settings.connect,
            settings.threads,
            settings.processes or 1,
            allow_writes=settings.writing,
        )

    def connection(self) -> str | None:
        """`connect`, or else the environment's."""
        return self.connect or os.environ.get(CONNECT_VARIABLE) or None

    def to_json(self) -> str:
        """For the adapter's own process. It holds the password, so it goes only through a pipe."""
        return json.dumps({**asdict(self), "build": dict(self.build)}, default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        fields.update({name: Path(fields[name]) for name in _FILES if fields[name]})
        return cls(**fields)
