"""The load generator and the `null` adapter that gives its floor. Started once, they serve any number of runs."""

from contextlib import ExitStack
from typing import Self

from recallbench.adapters import AdapterSpec, RunningAdapter, start_adapter
from recallbench.base.progress import Progress
from recallbench.loadgen import Generator
from recallbench.monitoring import Monitor
from recallbench.settings import RunSettings


class Bench:
    def __init__(self, settings: RunSettings, progress: Progress, generator: Generator | None = None) -> None:
        """Only the settings of workers and metrics matter. `generator` has those workers, and is taken over."""
        self._settings, self._started = settings, generator
        self.progress = progress
        self._floor: RunningAdapter | None = None

    def __enter__(self) -> Self:
        settings = self._settings
        with ExitStack() as stack:
            # It ends last, since it may wait for a scrape.
            self.monitor = stack.enter_context(Monitor(settings, self.progress))
            self._processes = processes = stack.enter_context(ExitStack())
            if self._started:
                self.generator = processes.push(self._started)
            else:
                self.generator = processes.enter_context(
                    Generator(settings.workers, settings.remote_workers, settings.master_listen)
                )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def stop(self) -> None:
        """End the processes, once there is nothing more to send."""
        self._processes.close()

    def floor(self) -> RunningAdapter:
        """The first call starts it, and returns at once."""
        self._floor = self._floor or self._processes.enter_context(start_adapter(AdapterSpec("null"), wait=False))
        return self._floor

    def wait_until_idle(self) -> None:
        """Processes that are still starting would slow an index build, whose time is a result."""
        self.generator.wait_ready(self.progress)
        self.wait_for_floor()

    def wait_for_floor(self) -> None:
        if self._floor:
            _ = self._floor.address
