"""The stream transport: frames of due queries on one SearchStream call for each connection."""

import time
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import accumulate

from google.protobuf.message import DecodeError

from recallbench.base.limits import MAX_MESSAGE_BYTES
from recallbench.loadgen.backlog import FOREVER_NS, Requests
from recallbench.loadgen.channel import Channel
from recallbench.loadgen.connection import Call, Connection
from recallbench.loadgen.journal import Numbers
from recallbench.loadgen.plan import Plan
from recallbench.loadgen.status import Code, Headers
from recallbench.loadgen.transport import Transport
from recallbench.loadgen.twins import frame_ids
from recallbench.loadgen.wire import ID_BASE, TICK_BITS, frame_entries, frame_start, timeout_field

# It must go on while the machine sleeps, or every later frame would seem to have been held up for that long.
_SENT_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_FRAME_BYTES = 2**20
_FEW_PENDING = 10_000
# The wait for a new stream after one that ended without an answer.
_REOPEN_NS = 50_000_000


class StreamTransport(Transport):
    def __init__(self, plan: Plan, channels: Sequence[Channel]) -> None:
        super().__init__(plan, channels)
        self.bodies = frame_entries(plan.requests)
        self._largest = max(map(len, self.bodies))
        self._headers = channels[0].headers("SearchStream")
        self._streams: dict[Channel, _Stream] = {}
        # Before the clock starts, so that the first request does not pay for it.
        for channel in channels:
            self._obstacle(channel)

    def expire(self, now_ns: int) -> int:
        due_by_ns = now_ns - self.deadline_ns
        return min([FOREVER_NS, *[stream.expire(due_by_ns) for stream in self._streams.values()]]) + self.deadline_ns

    def close(self) -> None:
        for stream in self._streams.values():
            stream.connection.cancel(stream)
            stream.connection.flush()

    def _obstacle(self, channel: Channel) -> str | None:
        """Opens a stream if the channel has none, and can take one."""
        stream = self._streams.get(channel)
        if stream and stream.ending is None:
            return None if stream.connection.caught_up(stream) else "the service was not reading its stream"
        if not (connection := channel.connection):
            return channel.failure or "no connection"
        if stream and time.monotonic_ns() < stream.reopen_ns:
            return stream.ending or "the service ended its stream"
        if not connection.room:
            return "the service was taking no more calls"
        self._streams[channel] = _Stream(self, connection, self._headers)
        connection.flush()
        return self._obstacle(channel)

    def _send_on(self, channel: Channel, waiting: Requests, most: int) -> int:
        # The plan has checked that a batch fits in a message.
        room = MAX_MESSAGE_BYTES if self._batch > 1 else _FRAME_BYTES
        count = most
        if count * self._largest > room:
            count = max(1, bisect_right(list(accumulate(map(len, waiting.bodies[:count]))), room))
        ids, due_ns, bodies, id_fields = waiting.take(slice(count))
        sent_ns = self.now_ns()
        left_ns = self.deadline_ns - sent_ns
        parts = [b""] * (3 * count)
        parts[0::3], parts[1::3] = bodies, id_fields
        parts[2::3] = [timeout_field(each_ns + left_ns >> TICK_BITS) for each_ns in due_ns]
        self.journal.depart(ids, sent_ns, due_ns[-1] if self._batch > 1 else 0)
        self.in_flight += count
        self._streams[channel].write(b"".join(parts), ids, due_ns)
        return count


class _Stream(Call):
    """When it breaks its requests fail, and are not sent again."""

    def __init__(self, transport: StreamTransport, connection: Connection, headers: Headers) -> None:
        self.start(connection, headers)
        self._transport = transport
        # Why it ended, and the reading of the clock from which another may take its place.
        self.ending: str | None = None
        self.reopen_ns = 0
        # The wire ids in flight, and the ids and due times of every frame that may hold one, oldest first.
        self._pending: set[int] = set()
        self._frames: deque[tuple[Numbers, Numbers]] = deque()
        self._last_expired = 0
        self._answered = False

    def write(self, frame: bytes, ids: Numbers, due_ns: Numbers) -> None:
        self._pending.update(ids)
        self._frames.append((ids, due_ns))
        self.connection.write(self, frame_start(len(frame), time.clock_gettime_ns(_SENT_CLOCK)))
        self.connection.write(self, frame)
        self.connection.flush()

    def expire(self, due_by_ns: int) -> int:
        """Forget requests that were due by this time, and return the due time of the oldest that is left."""
        pending, frames = self._pending, self._frames
        while pending and frames[0][1][0] <= due_by_ns:
            ids, due_ns = frames[0]
            count = bisect_right(due_ns, due_by_ns)
            expired = pending.intersection(ids[:count])
            del ids[:count], due_ns[:count]
            if not ids:
                frames.popleft()
            if expired:
                pending -= expired
                self._last_expired = max(expired)
                self._transport.in_flight -= len(expired)
            elif len(pending) < _FEW_PENDING:
                # Skipping the frames that were answered spares a wake-up at the deadline of each.
                oldest = min(pending)
                while frames[0][0][-1] < oldest:
                    frames.popleft()
        if not pending:
            frames.clear()
        return frames[0][1][0] if frames else FOREVER_NS

    def receive(self, message: bytes) -> None:
        transport, pending = self._transport, self._pending
        now_ns = transport.now_ns()
        try:
            ids = frame_ids(message)
        except DecodeError:
            self.end(Code.INTERNAL, "The service sent a frame that is not a SearchStreamResponse.")
            return
        awaited = pending.intersection(ids)
        pending -= awaited
        if len(awaited) < len(ids):
            late = sum(ID_BASE <= wire_id <= self._last_expired and wire_id not in awaited for wire_id in ids)
            transport.stray_answers += len(ids) - len(awaited) - late
        if awaited:
            self._answered = True
            transport.in_flight -= len(awaited)
            transport.journal.frames.append((now_ns, message))
            transport.journal.answer_bytes += len(message)

    def end(self, code: int, text: str) -> None:
        transport = self._transport
        # Our half of it is still open.
        self.connection.cancel(self)
        code, self.ending = (code, text) if code else (Code.UNAVAILABLE, "The service closed the stream.")
        self.reopen_ns = time.monotonic_ns() + (0 if self._answered else _REOPEN_NS)
        if self._pending:
            transport.journal.failures.append((sorted(self._pending), transport.now_ns(), code, self.ending))
            transport.in_flight -= len(self._pending)
            self._pending.clear()
