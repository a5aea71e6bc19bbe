"""The service being measured: an adapter that we start and fill, or a target that is already running."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Self

from recallbench.adapters import AdapterClient, AdapterSpec, RunningAdapter, start_adapter
from recallbench.base.errors import BadInput, RunFailed
from recallbench.base.progress import Progress
from recallbench.records import IndexStats
from recallbench.runner.feeding import feed
from recallbench.runner.fitness import require_fit
from recallbench.runner.job import Job
from recallbench.runner.restorable import require_restorable, target_columns
from recallbench.runner.writing import Writing
from recallbench.v1.channels import Endpoint
from recallbench.v1.index_pb2 import StatsResponse
from recallbench.v1.retrieval_pb2 import CAPABILITY_LOAD, DescribeResponse

_CALL_TIMEOUT_S = 10.0


class Service:
    """One build serves any number of jobs that differ in queries, search parameters or load."""

    def __init__(
        self, job: Job, progress: Progress, columns: Collection[str] = (), started: RunningAdapter | None = None
    ) -> None:
        """`columns` are the attributes that later jobs will filter on, beside those of this one.

        `started` is the job's adapter, if it is starting already. It ends with the service.
        """
        self._job = job
        self._progress = progress
        self._started = started
        self._columns = sorted({*columns, *job.eligibility.columns})
        self._stack = ExitStack()
        self._adapter: RunningAdapter | None = None
        self._client: AdapterClient | None = None
        self._written = False

    def __enter__(self) -> Self:
        """Returns at once, so that other processes can start while the adapter does."""
        if self._started:
            self._adapter, self._started = self._started, None
            self._stack.callback(self._adapter.stop)
        elif spec := AdapterSpec.for_run(self._job.settings):
            self._adapter = self._stack.enter_context(start_adapter(spec, wait=False))
        return self

    def __exit__(self, *exception: object) -> None:
        self._client, self._written = None, False
        self._stack.__exit__(*exception)  # type: ignore[arg-type]

    def stop(self) -> None:
        self.__exit__(None, None, None)

    @property
    def endpoint(self) -> Endpoint:
        if self._adapter:
            return self._adapter.endpoint
        settings = self._job.settings
        assert settings.target is not None
        return Endpoint(settings.target, settings.tls, settings.tls_ca, settings.tls_cert, settings.tls_key)

    @property
    def client(self) -> AdapterClient:
        """The first use fills an adapter, after checking that it can do what the job asks."""
        if self._client is None:
            client = self._stack.enter_context(AdapterClient(self.endpoint, timeout_s=_CALL_TIMEOUT_S))
            description = client.describe(self._job.settings.search_params)
            require_fit(self._job, description)
            if self._adapter and description and CAPABILITY_LOAD in description.capabilities:
                job = self._job
                held_back = job.writes.changes.held_back if job.writes else None
                feed(client, job.dataset, self._columns, self._progress, writable=bool(job.writes), held_back=held_back)
            self._client = client
        return self._client

    def death(self) -> str | None:
        """How the adapter ended, if it has. Unlike a target, it will not come back."""
        return self._adapter.death() if self._adapter else None

    def describe(self, job: Job) -> DescribeResponse | None:
        """What the service says of itself, once it is shown to suit the job."""
        description = self.client.describe(job.settings.search_params)
        require_fit(job, description)
        if job.writes and not self._adapter:
            require_restorable(job.dataset, job.writes.changes, description)
        return description

    def inspect(self, job: Job) -> tuple[IndexStats | None, str | None]:
        """The index's statistics and hash. An adapter raises if it cannot prove that such a search uses its index."""
        try:
            stats = self.client.stats(job.settings.search_params, job.settings.k)
        except BadInput:
            if self._adapter:
                raise
            # A target need not offer IndexService, to this client or at all.
            return None, None
        return _index_stats(stats), stats.index_hash or None

    def hold(self, job: Job, *, fresh: bool = False) -> None:
        """Give an adapter the corpus that the job starts from. After any write, that takes a new index."""

        def start_of(job: Job) -> bytes | None:
            return job.writes.changes.held_back.tobytes() if job.writes else None

        if self._adapter and (fresh or self._written or start_of(job) != start_of(self._job)):
            self._job = job
            self.restart()

    @contextmanager
    def written_by(self, job: Job) -> Iterator[Writing]:
        """A target gets its documents back at the end."""
        assert job.writes is not None
        columns = self._columns if self._adapter else target_columns(job.dataset, self.client.describe())
        writing = Writing(job.dataset, job.writes, self.endpoint, columns, self._progress)
        self._written = True
        with nullcontext() if self._adapter else writing.borrowing_target():
            yield writing

    def restart(self) -> None:
        """A new process with a new index, which has answered no query."""
        self.stop()
        self.__enter__()
        if self.client.describe() is None:
            raise RunFailed("The adapter did not come back after its restart.")


def _index_stats(stats: StatsResponse) -> IndexStats:
    return IndexStats(
        rows=stats.rows if stats.HasField("rows") else None,
        ingest_s=stats.ingest_s if stats.HasField("ingest_s") else None,
        build_s=stats.build_s if stats.HasField("build_s") else None,
        memory_bytes=dict(sorted(stats.memory_bytes.items())),
        total_memory_bytes=stats.total_memory_bytes if stats.HasField("total_memory_bytes") else None,
        memory_boundary=stats.memory_boundary,
        peak_process_bytes=stats.peak_process_bytes if stats.HasField("peak_process_bytes") else None,
        evidence=dict(sorted(stats.evidence.items())),
    )
