"""The hand-built encodings, against protobuf's own."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recallbench.loadgen.answers import decode_answers
from recallbench.loadgen.twins import split_frame
from recallbench.loadgen.wire import ID_BASE, PREFIX, TICK_BITS, frame_entries, frame_start, id_fields, timeout_field
from recallbench.v1.retrieval_pb2 import (
    Failure,
    SearchRequest,
    SearchResponse,
    SearchStreamRequest,
    SearchStreamResponse,
)

INT64 = st.integers(-(2**63), 2**63 - 1)
ANSWERS = st.builds(
    SearchResponse,
    request_id=st.integers(0, 2**63 - 1),
    failure=st.none() | st.builds(Failure, code=st.integers(0, 20), message=st.text(max_size=3)),
    int_ids=st.lists(INT64, max_size=5),
    scores=st.lists(st.floats(width=32, allow_nan=False), max_size=3),
    versions=st.lists(INT64, max_size=3),
    queue_ns=st.integers(0, 9),
)


@given(st.integers(0, 20_000), st.integers(0, 2**45), st.integers(-(10**6), 3600 * 10**9))
def test_a_frame_parses_as_the_query_with_its_id_and_remaining_time(size, position, remaining_ns):
    query = SearchRequest(vector=bytes(size), k=3)
    [entry], [id_field] = frame_entries([query.SerializeToString()]), id_fields(np.array([ID_BASE + position]))
    entries = 2 * (entry + id_field + timeout_field(remaining_ns >> TICK_BITS))
    message = frame_start(len(entries), 2**62 + position) + entries
    frame = SearchStreamRequest.FromString(message[PREFIX.size :])
    assert (PREFIX.unpack_from(message), frame.sent_ns) == ((0, len(message) - PREFIX.size), 2**62 + position)
    sent, _ = frame.queries
    assert (sent.vector, sent.k, sent.request_id) == (query.vector, 3, ID_BASE + position)
    assert max(remaining_ns / 1000 - 18, 1) <= sent.timeout_us <= max(remaining_ns / 1000, 1)


@given(st.lists(ANSWERS, max_size=6))
def test_columns_equal_the_answers_read_one_by_one(answers):
    columns = decode_answers(split_frame(SearchStreamResponse(answers=answers).SerializeToString()), string_ids=False)
    assert columns.request_ids.tolist() == [answer.request_id for answer in answers]
    assert columns.queue_ns.tolist() == [answer.queue_ns for answer in answers]
    assert columns.failures == {place: a.failure for place, a in enumerate(answers) if a.HasField("failure")}
    assert columns.ids.to_arrow(pa.int64(), 4).to_pylist() == [answer.int_ids[:4] for answer in answers]
    assert columns.scores.to_arrow(pa.float32(), 4).to_pylist() == [answer.scores[:] for answer in answers]
    assert columns.versions.to_arrow(pa.int64(), 4).to_pylist() == [answer.versions[:] for answer in answers]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (pa.int64(), [[5, -1], [7, -3], None, None, None, []]),
        (pa.string(), [["5"], ["7", "-3"], ["05", ""], [str(2**63)], None, []]),
    ],
)
def test_an_id_of_the_other_type_is_read_only_if_it_is_plainly_the_same(kind, expected):
    answers = [
        SearchResponse(int_ids=[5, -1]),
        *(SearchResponse(string_ids=ids) for ids in (["7", "-3"], ["05", ""], [str(2**63)])),
        SearchResponse(int_ids=[1], string_ids=["2"]),
        SearchResponse(),
    ]
    columns = decode_answers([answer.SerializeToString() for answer in answers], string_ids=kind == pa.string())
    lists = columns.ids.to_arrow(kind, 10).to_pylist()
    assert [None if foreign else ids for ids, foreign in zip(lists, columns.foreign, strict=True)] == expected
