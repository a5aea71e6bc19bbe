"""Seeded mutations of real answers, with protobuf's own parser as the oracle."""

import random
import struct

import ngh2
import numpy as np
import pytest
from google.protobuf.message import DecodeError

from recallbench.loadgen import Outcome
from recallbench.loadgen.connection import Call, Connection
from recallbench.loadgen.journal import Journal
from recallbench.loadgen.recorder import Recorder
from recallbench.loadgen.twins import frame_ids
from recallbench.loadgen.wire import ID_BASE
from recallbench.v1.retrieval_pb2 import Failure, SearchResponse, SearchStreamResponse

pytestmark = pytest.mark.usefixtures("capped_memory")

IDS = [ID_BASE + number for number in range(4)]
ANSWERS = [
    SearchResponse(request_id=IDS[0], int_ids=[5, 300, -1], scores=[0.5, 1, 2], queue_ns=3, backend_ns=70_000),
    SearchResponse(request_id=IDS[1], failure=Failure(code=3, message="nö")),
    SearchResponse(request_id=IDS[2], int_ids=[2**40], versions=[9], backend_ns=1),
    SearchResponse(request_id=IDS[3], string_ids=["12", "7"]),
]
RAW = [answer.SerializeToString() for answer in ANSWERS]
quick_and_long = pytest.mark.parametrize("cases", [600, pytest.param(60_000, marks=pytest.mark.slow)])


def mutated(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice([0, 1, 1, 2, 4])):
        at, size = draw.randrange(len(data) + 1), draw.randint(1, 9)
        tag = bytes([draw.randint(1, 9) << 3 | draw.randint(0, 5)])
        match draw.randrange(6):
            case 0:
                data[at : at + 1] = [byte ^ 1 << draw.randrange(8) for byte in data[at : at + 1]]
            case 1:
                data[at : at + size] = draw.randbytes(draw.randrange(4))
            case 2:
                data[at:at] = data[draw.randrange(len(data) + 1) :][:size]
            case 3:
                data += tag + draw.choice([b"\0", b"\1\7", b"\2\x08\4", b"\4\0\0\xc0\x7f", b"\7" + RAW[0][1:8]])
            case 4:
                data += draw.choice(RAW)
            case 5:
                del data[at:]
    return bytes(data)


def parsed(kind, data):
    try:
        return kind.FromString(data)
    except DecodeError:
        return None


def check_rows(answers, **events):
    """`answers` holds what each request should be judged by, where None is unreadable."""
    journal = Journal(IDS, [0] * 4, [0] * 4, until_ns=10**10, **events)
    journal.depart(IDS, 1)
    rows = Recorder(worker=0, k=10, string_ids=True, deadline_s=1).record(journal).to_pylist()
    for wire_id, row in zip(IDS, rows, strict=True):
        if wire_id not in answers:
            assert (row["outcome"], row["ids"]) == (Outcome.TIMEOUT, None)
        elif (answer := answers[wire_id]) is None or (answer.int_ids and answer.string_ids):
            assert row["outcome"] != Outcome.OK and row["error"] and row["ids"] is None
        elif answer.HasField("failure"):
            assert row["outcome"] == (Outcome.TIMEOUT if answer.failure.code == 4 else Outcome.ERROR)
            assert row["error"].endswith(f": {answer.failure.message}")
        else:
            ids = [*answer.string_ids, *(str(number) for number in answer.int_ids if number != -1)]
            if len(answer.versions) not in (0, len(ids)):
                assert row["outcome"] == Outcome.ERROR and "one version" in row["error"]
                continue
            assert (row["outcome"], row["ids"]) == (Outcome.OK, ids)
            assert row["backend_ns"] == (answer.backend_ns if answer.backend_ns < 86400e9 else 0)
            assert row["queue_ns"] == (answer.queue_ns if answer.queue_ns < 86400e9 else 0)
            assert row["versions"] == answer.versions[:]
            assert np.array_equal(row["scores"], answer.scores[:], equal_nan=True)


@quick_and_long
def test_a_damaged_frame_is_refused_or_read_as_protobuf_reads_it(cases):
    draw, refused = random.Random(1), 0
    for _ in range(cases):
        entries = [mutated(raw, draw) if draw.random() < 0.4 else raw for raw in RAW]
        frame = b"".join(b"\n" + bytes([len(entry) & 127]) + entry for entry in entries)
        frame = mutated(frame, draw) if draw.random() < 0.3 else frame
        if (oracle := parsed(SearchStreamResponse, frame)) is None:
            refused += 1
            with pytest.raises(DecodeError):
                frame_ids(frame)
        else:
            assert frame_ids(frame) == [answer.request_id for answer in oracle.answers]
            check_rows({answer.request_id: answer for answer in reversed(oracle.answers)}, frames=[(2, frame)])
    assert cases / 5 < refused < cases * 4 / 5


@quick_and_long
def test_a_damaged_unary_answer_is_an_error_or_read_as_protobuf_reads_it(cases):
    draw = random.Random(2)
    for _ in range(cases // 2):
        replies = [(wire_id, 2, mutated(raw, draw)) for wire_id, raw in zip(IDS, RAW, strict=True)]
        check_rows({wire_id: parsed(SearchResponse, reply) for wire_id, _, reply in replies}, replies=replies)


class Socket:
    written = b""

    def write(self, data):
        self.written += data

    def abort(self):
        pass


class Counted(Call):
    def __init__(self, connection, headers):
        self.endings = 0
        self.start(connection, headers)

    def receive(self, message):
        assert not self.endings

    def end(self, code, text):
        self.endings += 1


@quick_and_long
def test_whatever_comes_on_a_connection_each_call_ends_once(cases):
    draw = random.Random(3)
    request = [(b":method", b"POST"), (b":scheme", b"http"), (b":authority", b"here"), (b":path", b"/")]
    for _ in range(cases):
        connection, server = Connection(lambda: None), ngh2.Connection(ngh2.Role.SERVER)
        connection.connection_made(socket := Socket())
        calls = [Counted(connection, request) for _ in RAW]
        for call in calls:
            connection.write(call, b"query", last=True)
        connection.flush()
        server.initiate_connection()
        server.receive_data(socket.written)
        for call, raw in zip(calls, RAW, strict=True):
            server.send_response(call.stream_id, [(b":status", b"200"), (b"content-type", b"application/grpc")])
            server.send_data(call.stream_id, struct.pack(">BI", 0, len(raw)) + raw)
            server.send_trailers(call.stream_id, [(b"grpc-status", b"0")])
        connection.data_received(mutated(server.data_to_send(), draw))
        if connection.room:
            calls.append(Counted(connection, request))
            connection.flush()
        connection.connection_lost(None)
        assert {call.endings for call in calls} == {1}
