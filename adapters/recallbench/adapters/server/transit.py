"""How long a stream's frames were held up before the server read them.

A unary call is cancelled at its deadline, but a query on a stream is not. After a pause, or behind a backlog in the
socket, it would seem to have all its time left, and be searched for nobody while live queries expire behind it.
"""

from recallbench.adapters.server.job import NEVER_NS

# Two clocks may run apart by a part in this many: NTP slews each by half of that at most.
_DRIFT_DIVISOR = 1_000


class Transit:
    """Compares each frame with the stream's quickest, so the clocks need no common origin, and it never overstates."""

    def __init__(self) -> None:
        self._least_gap_ns = 2 * NEVER_NS
        self._least_at_ns = 0

    def delay_ns(self, sent_ns: int, read_ns: int) -> int:
        if not sent_ns:
            return 0
        gap_ns = read_ns - sent_ns
        delay_ns = gap_ns - self._least_gap_ns - (read_ns - self._least_at_ns) // _DRIFT_DIVISOR
        if delay_ns > 0:
            return delay_ns
        self._least_gap_ns, self._least_at_ns = gap_ns, read_ns
        return 0
