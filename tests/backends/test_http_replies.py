"""A broken service's replies give the right answer or a clear failure, in bounded time and memory."""

import itertools
import json
import time
from contextlib import closing, suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from recallbench.adapters import Config, Params, Query, make_backend
from recallbench.base.errors import BadInput, RunFailed
from tests.backends.test_http import QUERY, mock

pytestmark = pytest.mark.usefixtures("capped_memory")

API = """
id_type = "integer"
body = '{"v": "{{vector}}", "n": "{{k}}"}'
count = { path = "/count", value = "count" }
[reply]
ids = "ids"
scores = "scores"
failed = "failed > `0`"
"""
FAILURES = (BadInput, RunFailed, ConnectionError, TimeoutError)
GOOD = b'{"ids": [7, 8], "scores": [1, 0.5]}'
HEAD = b"HTTP/1.1 200 OK\r\nConnection: close\r\n"
FRAMED = [
    HEAD + b"Content-Length: %d\r\n\r\n%s" % (len(GOOD), GOOD),
    HEAD + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(GOOD), GOOD),
]
NOISE = [
    b"\r\n",
    b"\0",
    b"\xff",
    b"-",
    b"f" * 30,
    b"9" * 5000,
    b"[" * 5000,
    b"x" * 70_000,
    b"Content-Encoding: gzip\r\n",
]
VALUES = st.sampled_from(
    [7, "8", "007", "1_0", " 7", "\u0667", "", -1, 2**63, 10**400, 1.0, float("nan"), True, None, [], {}]
)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """A backend, and the server whose `answer` a test sets."""
    path = tmp_path_factory.mktemp("http") / "api.toml"
    path.write_text(API)
    with mock(None) as server, closing(make_backend(f"http:{path}", Config(connect=server.url))) as backend:
        yield backend, server


def search(service, answer, timeout_s=30):
    backend, server = service
    server.answer = answer
    return backend.search(Query(QUERY[:2], 10, Params(), timeout_s=timeout_s))


def writing(pieces):
    def answer(request):
        with suppress(ConnectionError):
            for piece in pieces:
                request.wfile.write(piece)

    return answer


@given(st.lists(VALUES, max_size=2) | VALUES, st.just(0.5) | VALUES, st.none() | VALUES)
@example([7], 10**400, None)
@example([7], 0.5, "8")
@example(["1_0"], 0.5, None)
def test_any_json_gives_exactly_its_ids_or_a_failure(service, ids, score, failed):
    reply = {"ids": ids, "scores": [score] * len(ids) if isinstance(ids, list) else score, "failed": failed}
    with suppress(RunFailed):
        hits = search(service, lambda request: reply)
        assert [str(id) for id in hits.ids] == [str(id) for id in ids]
        assert all(-(2**63) <= id < 2**63 for id in hits.ids)


@given(st.sampled_from(FRAMED), st.integers(0, len(FRAMED[1])), st.none() | st.sampled_from(NOISE))
def test_a_reply_that_is_cut_or_garbled_never_spoils_the_next(service, whole, place, noise):
    # Noise spares `Connection: close`, or the next search would race with the server's closing.
    broken = HEAD + whole[len(HEAD) :][:place] + noise + whole[len(HEAD) :][place:] if noise else whole[:place]
    with suppress(*FAILURES):
        assert (
            search(service, writing([broken])).ids
            == json.loads(broken[broken.index(b"{") : broken.index(b"}") + 1])["ids"]
        )
    assert search(service, writing([whole])).ids == [7, 8]


def test_an_endless_reply_ends_at_its_size_or_its_deadline(service):
    with pytest.raises(RunFailed, match="over 64 MiB"):
        search(service, writing(itertools.chain([HEAD + b"\r\n"], itertools.repeat(b" " * 2**20))), 600)
    with pytest.raises(TimeoutError):
        search(service, writing(itertools.chain([HEAD + b"\r\n"], itertools.repeat(b" "))), 0.05)


@pytest.mark.parametrize("start", [HEAD + b"X-Slow: ", HEAD + b"Transfer-Encoding: chunked\r\n\r\n1;"])
def test_a_dripping_header_or_chunk_size_ends_at_the_deadline(service, start):
    def drops():
        yield start
        # Were the deadline not kept, the search would last until the reply is cut short, and fail in another way.
        for _ in range(6000):
            time.sleep(0.01)
            yield b"x"

    with pytest.raises(TimeoutError):
        search(service, writing(drops()), 0.2)
    assert search(service, writing([FRAMED[0]])).ids == [7, 8]


@pytest.mark.parametrize("count", [True, -1, 2**64, 1.5, "3"])
def test_a_count_must_be_a_number_of_rows(service, count):
    backend, server = service
    server.answer = lambda request: {"count": count}
    with pytest.raises(BadInput, match="whole number"):
        backend.attach()
