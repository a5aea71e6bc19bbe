"""A real PostgreSQL with pgvector on loopback, for tests and benchmarks."""

import os
import re
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.runner.fixtures import wait_for
from tests.support import free_port, program


class Postgres:
    def __init__(self, folder, settings):
        self.folder = folder
        self.settings = settings
        self.port = free_port()
        # A folder that was used before keeps its password.
        self._password_file = folder / "password"
        self.password = (
            self._password_file.read_text() if self._password_file.exists() else f"secret{secrets.token_hex(8)}"
        )
        self.url = f"postgresql://postgres:{self.password}@127.0.0.1:{self.port}/postgres"
        self.process = None
        # PostgreSQL refuses to run as root.
        self._user = {"user": "nobody", "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}

    def initialise(self):
        version = subprocess.run([program("initdb"), "--version"], capture_output=True, text=True).stdout
        if int(re.search(r"\d+", version)[0]) < 16:
            pytest.skip("the PostgreSQL on PATH is older than 16")
        password_file = self._password_file
        password_file.write_text(self.password)
        if self._user:
            shutil.chown(self.folder, "nobody")
            shutil.chown(password_file, "nobody")
        options = ["-U", "postgres", "-A", "scram-sha-256", f"--pwfile={password_file}", "-E", "UTF8", "--locale=C"]
        command = [program("initdb"), "-D", "data", "--no-sync", "-c", "scram_iterations=1", *options]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self._user)

    def start(self):
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": "", **self.settings}
        command = [program("postgres"), "-D", "data", *(f"--{name}={value}" for name, value in settings.items())]
        self.process = subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL, **self._user)
        wait_for(self._accepts, process=self.process)

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(60)

    def sql(self, statement, values=None):
        """Run a statement as the superuser, and give its rows if it has any."""
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement, values)
            return cursor.fetchall() if cursor.description else None

    def _accepts(self):
        from psycopg import pq

        return pq.PGconn.ping(self.url.encode()) == pq.Ping.OK


@contextmanager
def running_postgres(keep=None, **settings):
    """Yield a server whose superuser has a password. `settings` are those of postgresql.conf.

    Its data is new and is removed afterwards, unless `keep` names a folder for it.
    """
    # Not pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="recallbench-postgres-") as folder:
        server = Postgres(Path(keep or folder).absolute(), {"fsync": "off", **settings})
        if not (server.folder / "data").exists():
            server.folder.mkdir(parents=True, exist_ok=True)
            server.initialise()
        server.start()
        try:
            if not server.sql("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
                pytest.skip("the PostgreSQL on PATH has no pgvector")
            server.sql("CREATE EXTENSION IF NOT EXISTS vector")
            yield server
        finally:
            server.stop()
