"""Child processes that cannot outlive the command that started them."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO

_PARENT_VARIABLE = "RECALLBENCH_PARENT_PID"
_POLL_S, _ENDING_POLL_S = 0.25, 0.003
_BACKGROUND_NICENESS = 10


@contextmanager
def child_module(
    module: str,
    arguments: Sequence[str] = (),
    *,
    env: Mapping[str, str] | None = None,
    stdin: int | None = subprocess.DEVNULL,
    stdout: int | IO[bytes] | None = subprocess.DEVNULL,
    stderr: int | IO[bytes] | None = None,
    pass_fds: Sequence[int] = (),
    grace_s: float = 5.0,
    own_session: bool = True,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `python -m module` for the length of the block. The module must call `exit_with_parent`.

    Linux shares the CPU equally among sessions, so priorities count only between processes without `own_session`.
    """
    process = subprocess.Popen(
        # -P keeps a user's file in the working directory from shadowing a library.
        [sys.executable, "-P", "-m", module, *arguments],
        env={**os.environ, **(env or {}), _PARENT_VARIABLE: str(os.getpid())},
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        pass_fds=pass_fds,
        # Ctrl-C must reach only the parent, which then collects what the children hold before it stops them.
        start_new_session=own_session,
        process_group=None if own_session else 0,
    )
    with process:
        try:
            yield process
        finally:
            process.terminate()
            # A stopped process acts on no other signal but SIGKILL, and we may not live to send that.
            process.send_signal(signal.SIGCONT)
            # `wait` with a timeout polls at intervals that grow to 50 ms, and every run would pay them.
            end_s = time.monotonic() + grace_s
            while process.poll() is None and time.monotonic() < end_s:
                time.sleep(_ENDING_POLL_S)
            process.kill()


def exit_with_parent(grace_s: float = 5.0) -> None:
    """In a process started by `child_module`, end once the parent is gone, even if it was killed outright.

    SIGTERM comes first, so that the process can clean up what it created.
    """
    parent = os.environ.pop(_PARENT_VARIABLE, None)
    if parent is None:
        return

    def watch() -> None:
        while os.getppid() == int(parent):
            time.sleep(_POLL_S)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(grace_s)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def yield_cpu() -> None:
    """Let timed work go first. On Linux this lowers only the calling thread; elsewhere, the whole process."""
    os.nice(_BACKGROUND_NICENESS)
