"""Requests as bytes. A plan's queries are serialised once; sending one only appends its id and remaining time."""

import functools
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from recallbench.v1.retrieval_pb2 import SearchRequest, SearchStreamRequest

# Before each gRPC message: whether it is compressed, and its size.
PREFIX = struct.Struct(">BI")
# A request's id on the wire is its position in the schedule plus this. So every id takes seven bytes, and a server
# that answers with 0, or with a position in the frame, matches no request.
ID_BASE = 2**42
_ID_BYTES = 7
_CONTINUATION_BITS = 0x00_80_80_80_80_80_80_00
_TIMEOUT_BYTES = 5
_TAIL_BYTES = 2 + _ID_BYTES + _TIMEOUT_BYTES
# Remaining times are rounded down to a multiple of 2**14 ns, or 16 us, so that their encodings can be reused.
TICK_BITS = 14
# The tag of a fixed64 field, and its value.
_SENT = struct.Struct("<BQ")
_SENT_TAG = SearchStreamRequest.SENT_NS_FIELD_NUMBER << 3 | 1


def frame_start(entries_bytes: int, sent_ns: int) -> bytes:
    """What goes before a stream frame's entries."""
    return PREFIX.pack(0, _SENT.size + entries_bytes) + _SENT.pack(_SENT_TAG, sent_ns)


def frame_entries(requests: Sequence[bytes]) -> list[bytes]:
    """Each query as the start of an entry in a stream frame, with a length that allows for its id and timeout."""
    return [_entry_header(len(request) + _TAIL_BYTES) + request for request in requests]


def unary_bodies(requests: Sequence[bytes]) -> list[bytes]:
    """Each query as the start of a gRPC message, with a length that allows for its id and timeout."""
    return [PREFIX.pack(0, len(request) + _TAIL_BYTES) + request for request in requests]


def id_fields(wire_ids: NDArray[np.int64]) -> list[bytes]:
    # The tag, then the id's seven groups of seven bits, are the eight bytes of one little-endian number.
    encoded = np.full(len(wire_ids), SearchRequest.REQUEST_ID_FIELD_NUMBER << 3 | _CONTINUATION_BITS, "<i8")
    for group in range(_ID_BYTES):
        encoded |= (wire_ids & 0x7F << 7 * group) << 8 + group
    fields: list[bytes] = encoded.view("V8").tolist()
    return fields


@functools.lru_cache(maxsize=4096)
def timeout_field(ticks: int) -> bytes:
    # 0 would mean no limit.
    timeout_us = max((ticks << TICK_BITS) // 1000, 1)
    return bytes([SearchRequest.TIMEOUT_US_FIELD_NUMBER << 3]) + _varint(timeout_us, _TIMEOUT_BYTES)


@functools.lru_cache(maxsize=4096)
def _entry_header(size: int) -> bytes:
    return bytes([SearchStreamRequest.QUERIES_FIELD_NUMBER << 3 | 2]) + _varint(size, -(-size.bit_length() // 7))


def _varint(value: int, width: int) -> bytes:
    """Padded with zero groups to `width` bytes, which protobuf parsers accept."""
    return bytes(value >> 7 * place & 0x7F | (0x80 if place < width - 1 else 0) for place in range(width))
