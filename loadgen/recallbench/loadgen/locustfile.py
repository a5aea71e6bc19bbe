"""For the stock command: `locust -f LOCUSTFILE --plan FILE`, alone or as master and workers.

Each user is one sender, and together they run the plan once. The plan sets the load, whatever the number of users.
"""

from locust import events

# isort: split
import logging
from argparse import ArgumentParser
from contextlib import ExitStack
from pathlib import Path

import gevent
import pyarrow as pa
import pyarrow.parquet
from locust.env import Environment
from locust.runners import LocalRunner, MasterRunner, WorkerRunner

from recallbench.base.errors import BadInput, RecallbenchError, RunFailed
from recallbench.base.files import reserved, staged_file, write_text
from recallbench.base.limits import MAX_WORKERS
from recallbench.base.progress import Progress
from recallbench.loadgen.cluster import Address
from recallbench.loadgen.coordinator import Coordinator
from recallbench.loadgen.messages import worker_token
from recallbench.loadgen.plan import Plan
from recallbench.loadgen.relay import Relay
from recallbench.loadgen.roster import Roster
from recallbench.loadgen.user import SearchUser

__all__ = ["SearchUser"]

_JOIN_S = 60.0
_log = logging.getLogger("recallbench")


class _Logged(Progress):
    def say(self, message: str) -> None:
        _log.warning(message)


class _Tests:
    """Runs the plan each time that Locust has spawned its users."""

    def __init__(self, environment: Environment, runner: MasterRunner | LocalRunner) -> None:
        assert environment.parsed_options
        self._environment, self._runner, self._options = environment, runner, environment.parsed_options
        # The web UI lets its visitors edit custom options, and they must not get to name files.
        self._plan_path, self._log_folder = self._options.plan, self._options.request_log
        if not self._plan_path:
            raise BadInput("Give a plan file with --plan.")
        self._plan = Plan.open(Path(self._plan_path))
        if self._log_folder:
            # Its first file comes only with a trial, which the web UI may start hours from now.
            holder = ExitStack()
            holder.enter_context(reserved(Path(self._log_folder)))
            environment.events.quit.add_listener(lambda **_: holder.close())  # type: ignore[no-untyped-call]
        if isinstance(runner, MasterRunner):
            Address.parse(f"{runner.master_bind_host}:{runner.master_bind_port}").require_token()
        self._roster = Roster(Relay(runner), worker_token(), (), MAX_WORKERS)
        self._trial: gevent.Greenlet | None = None
        self._stopping = False
        self._pieces = 0

    def start(self, user_count: int, **_: object) -> None:
        if not self._trial:
            self._stopping = False
            self._trial = gevent.spawn(self._run, user_count)

    def stop(self, **_: object) -> None:
        """Locust stops the users after this returns, so their last rows are collected first."""
        self._stopping = True
        if self._trial:
            self._trial.join()

    def _run(self, users: int) -> None:
        try:
            self._run_plan(users)
        except (RecallbenchError, OSError) as error:
            _log.error(error)
            self._environment.process_exit_code = RunFailed.exit_code
        self._roster.members.clear()
        if not self._stopping:
            gevent.spawn(self._runner.quit if self._options.headless else self._runner.stop)

    def _run_plan(self, users: int) -> None:
        roster, progress = self._roster, _Logged()
        if not roster.gather(lambda: len(roster.members) >= users or self._stopping, _JOIN_S, progress):
            raise RunFailed(f"Only {len(roster.members)} of {users} users started their senders.")
        if self._stopping:
            return
        self._pieces = 0
        report = Coordinator(roster, self._plan, self._write, lambda: self._stopping).run(progress, "Load")
        if self._log_folder:
            write_text(self._folder() / "trial.json", report.model_dump_json(indent=2))
        _log.info(f"{report.scheduled} requests fell due, and {report.logged} are logged. {report.stopped_early or ''}")
        if report.interrupted or report.lost_workers or report.lost_pieces or report.scheduled != report.logged:
            raise RunFailed("The trial is invalid: it was interrupted, or lost a worker or a part of its log.")

    def _folder(self) -> Path:
        return Path(self._log_folder) / f"trial-{self._roster.trial}"

    def _write(self, piece: pa.Table) -> None:
        if self._log_folder:
            self._pieces += 1
            with staged_file(self._folder() / f"{self._pieces:06}.parquet") as scratch:
                pyarrow.parquet.write_table(piece, scratch)


def _add_options(parser: ArgumentParser) -> None:
    hidden = {"include_in_web_ui": False}
    parser.add_argument("--plan", default="", help="A recallbench plan file. Workers need none.", **hidden)  # type: ignore[arg-type]
    parser.add_argument("--request-log", default="", help="A new folder for the request log.", **hidden)  # type: ignore[arg-type]
    # Locust's defaults are every interface, with no password.
    parser.set_defaults(web_host="127.0.0.1", master_bind_host="127.0.0.1")


def _on_init(environment: Environment, **_: object) -> None:
    runner = environment.runner
    if isinstance(runner, WorkerRunner | LocalRunner):
        SearchUser.listen(environment)
    if isinstance(runner, MasterRunner | LocalRunner):
        try:
            tests = _Tests(environment, runner)
        except (RecallbenchError, OSError) as error:
            _log.error(error)
            raise SystemExit(BadInput.exit_code) from None
        environment.events.spawning_complete.add_listener(tests.start)  # type: ignore[no-untyped-call]
        environment.events.test_stopping.add_listener(tests.stop)  # type: ignore[no-untyped-call]


events.init_command_line_parser.add_listener(_add_options)  # type: ignore[no-untyped-call]
events.init.add_listener(_on_init)  # type: ignore[no-untyped-call]
