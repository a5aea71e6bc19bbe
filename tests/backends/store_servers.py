"""Real Chroma and Milvus Lite servers on loopback, for tests and benchmarks."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.runner.fixtures import wait_for
from tests.support import free_port


@dataclass(frozen=True)
class Server:
    port: int
    process: subprocess.Popen

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


def running_chroma():
    return _running("chroma", "run", "--path", ANONYMIZED_TELEMETRY="False")


def running_milvus_lite():
    return _running("milvus-lite", "server", "--data-dir")


@contextmanager
def _running(script, action, folder_flag, **environment):
    port = free_port()
    with tempfile.TemporaryDirectory(prefix=f"recallbench-{script}-") as folder:
        # Unless told, Milvus Lite listens on every interface.
        options = [folder_flag, folder, "--host", "127.0.0.1", "--port", str(port)]
        command = [Path(sys.executable).with_name(script), action, *options]
        with subprocess.Popen(command, cwd=folder, env=os.environ | environment, stdout=subprocess.DEVNULL) as process:
            try:
                wait_for(lambda: _accepts(port), process=process)
                yield Server(port, process)
            finally:
                process.kill()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
