"""The entry point: readies the process, and turns errors into one message and an exit code."""

import atexit
import gc
import json
import os
import signal
import sys
from contextlib import ExitStack
from typing import NoReturn

from recallbench.base.errors import BadInput, RecallbenchError, RunFailed
from recallbench.base.imports import keep_out_pandas
from recallbench.base.processes import exit_with_parent

_SENDING_LOAD = ("demo", "run", "replay", "tune", "capacity", "selectivity", "watch")
# These may load a database's client, an embedding model or Ray into this process, and some of those need pandas.
_OPEN_TO_PANDAS = ("import", "add-queries", "export", "reference")
# Python's default of 700 collects garbage hundreds of times while libraries are imported.
_GC_THRESHOLD = 50_000


def main() -> None:
    exit_with_parent()
    # A plain kill then cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        signal.signal(signal.SIGHUP, _hang_up)
    arguments = sys.argv[1:] or ["--help"]
    _spare_needless_work(arguments[0])
    try:
        # Even the imports are inside, so that an early Ctrl-C ends as a later one does.
        with ExitStack() as stack:
            if arguments[0] in _SENDING_LOAD and not {"-h", "--help"} & set(arguments):
                from recallbench.loadgen.head_start import head_start

                stack.enter_context(head_start())
            from recallbench.cli.dispatch import invoke

            sys.exit(invoke(arguments))
    except RecallbenchError as error:
        _fail(str(error), error.exit_code)
    except (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        _fail(str(error), BadInput.exit_code)
    except (OSError, MemoryError) as error:
        _fail(str(error) or "Out of memory.", RunFailed.exit_code)
    except KeyboardInterrupt:
        _fail("Interrupted.", RunFailed.exit_code)


def _spare_needless_work(name: str) -> None:
    gc.set_threshold(_GC_THRESHOLD)
    # Otherwise Python's last act is to walk every object, several times over.
    atexit.register(gc.freeze)
    if name not in _OPEN_TO_PANDAS:
        keep_out_pandas()


def _hang_up(*_: object) -> None:
    """A closed terminal cleans up as Ctrl-C does, which must not fail for want of somewhere to print."""
    # The terminal and the shell each send one, and a second interruption would give up the clean-up.
    signal.signal(signal.SIGHUP, lambda *_: None)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    signal.raise_signal(signal.SIGTERM)


def _fail(message: str, exit_code: int) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    if "--json" in sys.argv:
        print(json.dumps({"error": message}))
    sys.exit(exit_code)
