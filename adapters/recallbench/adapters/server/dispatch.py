"""The queue of admitted queries, and the threads that search.

A search empties the CPU's caches, so whatever a thread does between two of them costs several times what it would in a
loop. The threads therefore only ask the backend and read the clock. The event loop does the rest, a frame at a time.
The two meet in `deque`s, whose calls are atomic.
"""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Sequence
from queue import SimpleQueue
from time import monotonic_ns
from typing import Any

import grpc

from recallbench.adapters.server.admission import Admission
from recallbench.adapters.server.answering import Answerer
from recallbench.adapters.server.job import NEVER_NS, Job, Recipient
from recallbench.adapters.server.wire import Refusal

QUEUE_BYTES = 256 * 2**20

_JOB_BYTES = 512
_SWEEP_GAP_NS, _SWEEP_GAP_PER_JOB_NS = 20_000_000, 2_000
# While queries wait, an answer may wait for others to share its frame: for this share of its own time in the queue.
_HOLD_DIVISOR = 4
_MAX_HOLD_NS = 128_000_000
# The loop's timers count whole milliseconds.
_TICK_NS = 1_000_000


class Dispatcher:
    """Runs queries first come, first served, and gives each exactly one answer. Made and fed on the event loop."""

    def __init__(self, admission: Admission, answerer: Answerer, threads: int) -> None:
        self._admission = admission
        self._answerer = answerer
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Job] = deque()
        self._done: deque[Job] = deque()
        # Queued, running or done. Whoever takes a job out of here answers it.
        self._unanswered: dict[Job, bool] = {}
        self._alarms: SimpleQueue[bool] = SimpleQueue()
        self._flush_ns = self._sweep_ns = NEVER_NS
        self._swept_ns = 0
        self._flush_timer: asyncio.TimerHandle | None = None
        self._sweep_timer: asyncio.TimerHandle | None = None
        self._threads = [threading.Thread(target=self._work, name="search", daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def submit(
        self, requests: Sequence[Any], size: int, recipient: Recipient, limit_ns: int = NEVER_NS, delay_ns: int = 0
    ) -> None:
        """Queue the raw requests of one message of `size` bytes.

        `limit_ns` is the call's own deadline, and `delay_ns` what the message has lost on its way.
        """
        now = monotonic_ns()
        sent_ns = now - delay_ns
        queue, unanswered = self._queue, self._unanswered
        admit, encode = self._admission.admit, self._answerer.steps.encode
        capacity = QUEUE_BYTES // (_JOB_BYTES + size // len(requests))
        earliest_ns = NEVER_NS
        for request in requests:
            timeout_us = request.timeout_us
            deadline_ns = sent_ns + 1000 * timeout_us
            if not timeout_us or deadline_ns > limit_ns:
                deadline_ns = limit_ns
            job = Job(request.request_id, request.k, recipient, now, deadline_ns)
            try:
                if deadline_ns <= now:
                    raise Refusal(grpc.StatusCode.DEADLINE_EXCEEDED, "The deadline passed before the adapter read it.")
                job.request = encode(admit(request))
                if len(queue) >= capacity:
                    raise Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, "The adapter's queue is full.")
            except Exception as error:
                self._answerer.fail(job, error)
                continue
            unanswered[job] = True
            queue.append(job)
            if deadline_ns < earliest_ns:
                earliest_ns = deadline_ns
        self._sweep_by(earliest_ns)
        self._wake(len(requests))

    def stop(self, wait_s: float) -> None:
        """Drop the queue, and give running searches a moment, so that the backend is not closed under them."""
        self._queue.clear()
        for _ in self._threads:
            self._alarms.put(False)
        until = time.monotonic() + wait_s
        for thread in self._threads:
            thread.join(max(0.0, until - time.monotonic()))

    def _wake(self, jobs: int) -> None:
        # One alarm makes a thread empty the queue, so more than one for each thread are never needed.
        for _ in range(min(jobs, len(self._threads) - self._alarms.qsize())):
            self._alarms.put(True)

    def _work(self) -> None:
        while self._alarms.get():
            self._empty_queue()

    def _empty_queue(self) -> None:
        queue, done, exchange = self._queue, self._done, self._answerer.steps.exchange
        while queue:
            try:
                job = queue.popleft()
            except IndexError:
                return
            job.started_ns = now = monotonic_ns()
            deadline_ns = job.deadline_ns
            if now >= deadline_ns:
                job.reply = Refusal(grpc.StatusCode.DEADLINE_EXCEEDED, "The deadline passed in the adapter's queue.")
            elif not job.to.listening:
                job.reply = Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, "The client is not reading its answers.")
            else:
                try:
                    job.reply = exchange(job.request, None if deadline_ns == NEVER_NS else (deadline_ns - now) / 1e9)
                # Even a backend that calls sys.exit must not cost the server a thread.
                except BaseException as error:
                    job.reply = error
                now = monotonic_ns()
            job.ended_ns = now
            done.append(job)
            due_ns = 0
            if queue and job.to.framed:
                slack_ns = min(job.started_ns - job.arrived_ns, deadline_ns - now, _HOLD_DIVISOR * _MAX_HOLD_NS)
                due_ns = now + slack_ns // _HOLD_DIVISOR
            if due_ns + _TICK_NS < self._flush_ns:
                self._flush_ns = due_ns
                self._loop.call_soon_threadsafe(self._flush_when_due)

    def _flush_when_due(self) -> None:
        if self._flush_timer:
            self._flush_timer.cancel()
        ticks = round((self._flush_ns - monotonic_ns()) / _TICK_NS)
        if ticks <= 0:
            self._flush()
        elif self._flush_ns != NEVER_NS:
            self._flush_timer = self._loop.call_later(ticks * _TICK_NS / 1e9, self._flush)

    def _flush(self) -> None:
        # Before taking the jobs, so that one that ends meanwhile asks for a flush of its own.
        self._flush_ns = NEVER_NS
        done, unanswered, answer = self._done, self._unanswered, self._answerer.answer
        for _ in range(len(done)):
            if unanswered.pop(job := done.popleft(), False):
                answer(job)

    def _sweep_by(self, deadline_ns: int) -> None:
        # A long queue is swept less often, so that sweeping stays a small share of the time.
        sweep_ns = max(deadline_ns, self._swept_ns + _SWEEP_GAP_NS + len(self._unanswered) * _SWEEP_GAP_PER_JOB_NS)
        if sweep_ns < self._sweep_ns:
            if self._sweep_timer:
                self._sweep_timer.cancel()
            self._sweep_ns = sweep_ns
            self._sweep_timer = self._loop.call_later((sweep_ns - monotonic_ns() + _TICK_NS) / 1e9, self._sweep)

    def _sweep(self) -> None:
        """Expire on time even when every thread is stuck in the backend."""
        self._sweep_ns, self._swept_ns = NEVER_NS, monotonic_ns()
        if late := [job for job in self._unanswered if job.deadline_ns <= self._swept_ns]:
            # Some of them may be done, and only held for their frame.
            self._flush()
        error = Refusal(grpc.StatusCode.DEADLINE_EXCEEDED, "The deadline passed before the backend answered.")
        for job in late:
            if self._unanswered.pop(job, False):
                self._answerer.fail(job, error)
        with contextlib.suppress(IndexError):
            while self._queue[0] not in self._unanswered:
                # A thread may have taken that job in between.
                if (job := self._queue.popleft()) in self._unanswered:
                    self._queue.appendleft(job)
                    self._wake(1)
        self._sweep_by(min([job.deadline_ns for job in self._unanswered], default=NEVER_NS))
