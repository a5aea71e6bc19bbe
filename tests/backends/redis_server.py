"""A real Redis on loopback, for tests and benchmarks."""

import secrets
import subprocess
import tempfile
from contextlib import contextmanager

from tests.runner.fixtures import wait_for
from tests.support import free_port, program


class RedisServer:
    def __init__(self, folder):
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        self.folder = folder
        self.port = free_port()
        self.password = f"secret{secrets.token_hex(8)}"
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, protocol=2, retry=Retry(NoBackoff(), 0))
        self.process = None

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--requirepass", self.password]
        self.process = subprocess.Popen([program("redis-server"), *options], cwd=self.folder, stdout=subprocess.DEVNULL)
        wait_for(self._accepts, process=self.process)

    def stop(self):
        self.client.connection_pool.disconnect()
        self.process.terminate()
        self.process.wait(60)

    def _accepts(self):
        import redis

        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False


@contextmanager
def running_redis():
    """Yield a new server that has a password and saves nothing."""
    with tempfile.TemporaryDirectory(prefix="recallbench-redis-") as folder:
        server = RedisServer(folder)
        server.start()
        try:
            yield server
        finally:
            server.stop()
