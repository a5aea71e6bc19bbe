"""An adapter's own process: reads its orders from standard input, says where it listens, and serves until SIGTERM."""

import asyncio
import gc
import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import uvloop

from recallbench.adapters.backend import Capability, Config
from recallbench.adapters.launch import STOP_GRACE_S, AdapterProcess, Orders, adapter_process, is_lean
from recallbench.adapters.redaction import Redactor
from recallbench.adapters.registry import find_backend, make_backend
from recallbench.adapters.server.host import Hosting, hosted
from recallbench.adapters.server.index import Index
from recallbench.adapters.spec import AdapterSpec
from recallbench.base.errors import BadInput
from recallbench.base.imports import keep_out_pandas
from recallbench.base.processes import exit_with_parent
from recallbench.v1.index_pb2 import CollectionHeader

if TYPE_CHECKING:
    from recallbench.adapters.metrics import AdapterMetrics, Meter

# A search that holds the GIL delays the event loop by this much, several times over for one answer.
_SWITCH_INTERVAL_S = 0.001
# Python's default of 700 would collect garbage many times in each frame.
_GC_THRESHOLD = 50_000


def main() -> None:
    exit_with_parent(STOP_GRACE_S)
    # A backend's prints must not pass for the report.
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    orders = Orders(**json.load(sys.stdin))
    spec = AdapterSpec.from_json(orders.spec)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.set_threshold(_GC_THRESHOLD)
    # Not `run`, nor a normal exit: both would wait for a thread that is stuck in the backend.
    exit_code = uvloop.new_event_loop().run_until_complete(_serve(spec, orders, report))
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(exit_code)


async def _serve(spec: AdapterSpec, orders: Orders, report: TextIO) -> int:
    redact = Redactor(spec.connection())
    try:
        with ExitStack() as cleanup:
            if orders.private_socket:
                cleanup.callback(_remove_folder_of, Path(orders.private_socket))
            index = _index(spec, orders)
            redact = index.redact
            cleanup.callback(index.close)
            task = asyncio.current_task()
            assert task
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, _cancel_once, task)
            metrics, meter = _metering(index, spec, orders, cleanup)
            deaths: asyncio.Queue[str] = asyncio.Queue()
            loop = asyncio.get_running_loop()

            def on_death(cause: str) -> None:
                loop.call_soon_threadsafe(deaths.put_nowait, cause)

            hosting = Hosting(
                follow=partial(_follow, index, orders) if orders.collection_name else None,
                lead=partial(_lead, index, spec, orders, metrics, cleanup, on_death),
                private_socket=orders.private_socket,
                observe=meter.observe if meter else None,
            )
            async with hosted(index, spec, hosting) as address:
                with report:
                    print(json.dumps({"address": address, "metrics_address": metrics and metrics.address}), file=report)
                # Serving on would pass fewer processes off as all of them.
                print(f"One of the adapter's processes is lost, so all stop. {await deaths.get()}", file=sys.stderr)
                return 1
    except asyncio.CancelledError:
        pass
    except Exception as error:
        if report.closed:
            print(f"The adapter failed to clean up. {redact.message(error)}", file=sys.stderr)
        else:
            refusal = {"error": redact.message(error), "bad_input": isinstance(error, BadInput)}
            print(json.dumps(refusal), file=report, flush=True)
        return 1
    return 0


def _cancel_once(task: asyncio.Task[int]) -> None:
    # A second signal must not cut the cleaning up short.
    if not task.cancelling():
        task.cancel()


def _index(spec: AdapterSpec, orders: Orders) -> Index:
    if is_lean(spec):
        keep_out_pandas()
    name, kind, text = find_backend(spec.backend)
    config = Config(text, spec.build, spec.connection() if kind.connects else spec.connect, spec.threads)
    if orders.collection_name:
        config = replace(config, name=orders.collection_name)
    return Index(make_backend(kind, config, name), allow_writes=spec.allow_writes, processes=spec.processes)


def _metering(
    index: Index, spec: AdapterSpec, orders: Orders, cleanup: ExitStack
) -> tuple["AdapterMetrics | None", "Meter | None"]:
    if spec.metrics_listen is None:
        return None, None
    from recallbench.adapters.metrics import AdapterMetrics, Meter

    if orders.meter:
        return None, Meter(*orders.meter)
    metrics = AdapterMetrics(index, spec.metrics_listen, spec.processes, cleanup)
    return metrics, metrics.meter


def _follow(index: Index, orders: Orders) -> None:
    if Capability.LOAD not in index.backend.capabilities:
        index.attach()
        return
    from recallbench.adapters.transfer import decode_header

    index.join(decode_header(CollectionHeader.FromString(bytes.fromhex(orders.header))), orders.seconds)


def _lead(
    index: Index,
    spec: AdapterSpec,
    orders: Orders,
    metrics: "AdapterMetrics | None",
    cleanup: ExitStack,
    on_death: Callable[[str], object],
    address: str,
) -> None:
    """The last step before searches are served."""
    if spec.processes > 1 and not orders.collection_name:
        header = ""
        if Capability.LOAD in index.backend.capabilities:
            from recallbench.adapters.transfer import encode_header

            header = encode_header(index.collection).SerializeToString().hex()
        joining = Orders(
            replace(spec, listen=address).to_json(), None, index.backend.config.name, header, index.seconds
        )
        meters = [(metrics.meter.descriptor, place) if metrics else None for place in range(1, spec.processes)]
        others = [cleanup.enter_context(adapter_process(replace(joining, meter=meter))) for meter in meters]
        for other in others:
            other.wait_for_address()
            threading.Thread(target=_mourn, args=(other, on_death), name="adapter-watch", daemon=True).start()
    if metrics:
        metrics.measure_size()
    # What lives now lives to the end, and a collection that walked it would stall every query.
    gc.freeze()


def _mourn(other: AdapterProcess, on_death: Callable[[str], object]) -> None:
    on_death(other.death())


def _remove_folder_of(socket: Path) -> None:
    with suppress(OSError):
        socket.unlink(missing_ok=True)
        socket.parent.rmdir()


if __name__ == "__main__":
    main()
