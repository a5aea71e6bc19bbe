from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recallbench.adapters import Config
from recallbench.adapters.server import dispatch, services
from recallbench.adapters.server.transit import Transit
from recallbench.adapters.testing import serving
from tests.adapters.toys import Scripted, query, streaming

MS = 1_000_000


def test_a_frame_that_waited_out_a_pause_has_only_the_time_that_its_client_still_gives_it(monkeypatch):
    now_ns = 1000 * MS
    for module in (dispatch, services):
        monkeypatch.setattr(module, "monotonic_ns", lambda: now_ns)
    backend = Scripted(Config(threads=1))
    with serving(backend) as client, streaming(client) as (send, answers):
        send(query(1, timeout_us=100_000), sent_ns=7 * MS)
        assert next(answers).int_ids
        now_ns += 500 * MS
        send(query(2, timeout_us=100_000), query(3), sent_ns=17 * MS)
        send(query(4, timeout_us=100_000), sent_ns=477 * MS)
        send(query(5, timeout_us=100_000))
        assert {answer.request_id: answer.failure.code for answer in islice(answers, 4)} == {2: 4, 3: 0, 4: 0, 5: 0}
    assert [seen.timeout_s for seen in backend.seen] == [0.1, None, pytest.approx(0.07, abs=0.001), 0.1]


@given(
    origin_ns=st.integers(1, 2**63),
    drift=st.floats(-0.0009, 0.0009),
    frames=st.lists(st.tuples(st.integers(0, 3_600_000 * MS), st.integers(0, 1000 * MS)), max_size=20),
)
def test_a_delay_is_never_overstated_whatever_the_clients_clock(origin_ns, drift, frames):
    transit, left_ns, read_ns = Transit(), 0, 0
    for pause_ns, delay_ns in frames:
        left_ns += pause_ns
        read_ns = max(read_ns, left_ns + delay_ns)
        found_ns = transit.delay_ns(origin_ns + round(left_ns * (1 + drift)), read_ns)
        assert 0 <= found_ns <= (read_ns - left_ns) * 1.001 + 2
