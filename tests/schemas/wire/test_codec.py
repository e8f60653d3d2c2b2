import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferlane_schemas.errors import ProtocolError
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.client import Hello, Requests, Run
from inferlane_schemas.wire.common import Failure, Limits, TensorSpec
from inferlane_schemas.wire.worker import Reply

NUMBERS = st.integers(0, 2**53)
SPECS = st.builds(TensorSpec, st.text(), st.text(), st.lists(NUMBERS, max_size=3).map(tuple))
RUNS = st.builds(
    Run,
    stream=NUMBERS,
    seq=NUMBERS,
    count=st.integers(0, 65_536),
    tensors=st.lists(SPECS, max_size=2).map(tuple),
    ttl_ms=st.none() | st.floats(0, 1e12),
    priority=st.integers(-(2**31), 2**31 - 1),
    meta=st.none() | st.lists(st.none() | st.binary(), max_size=3),
    key=st.none() | st.text() | st.integers(-(2**63), 2**63 - 1),
    error=st.none() | st.builds(Failure, st.text(), st.text()),
    end=st.booleans(),
)
HELLO = msgpack.packb({"type": "hello", "client": "c"})


def decode(parts, /, **limits):
    return codec.from_client(Limits(**limits)).decode(parts)


def requests(**run):
    return msgpack.packb({"type": "requests", "runs": [{"stream": 0, "seq": 0, **run}]})


@given(st.lists(RUNS, max_size=3), st.binary())
def test_requests_come_back_as_they_were(runs, data):
    payload = [data for run in runs for _ in run.tensors]
    assert decode(codec.encode(Requests(runs), payload)) == (Requests(runs), payload)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([], "version tag"),
        ([b"IL1"], "version tag"),
        ([b"IL2", HELLO], "version tag"),
        ([b"IL1", b""], "malformed"),
        ([b"IL1", HELLO[:-1]], "malformed"),
        ([b"IL1", HELLO + b"\0"], "malformed"),
        ([b"IL1", HELLO[:-1] + b"\xff"], "malformed"),
        ([b"IL1", msgpack.packb({"type": "register"})], "register"),
        ([b"IL1", requests(seq=-1)], r"runs\[0\]\.seq"),
        ([b"IL1", requests(ttl_ms=float("nan"))], "ttl_ms"),
        ([b"IL1", HELLO, b"extra"], "describes 0 tensor"),
        ([b"IL1", requests(tensors=[{"name": "", "dtype": "int8", "shape": []}])], "describes 1 tensor"),
        ([b"IL1", b"\x83" + HELLO[1:] + b"\xa1x" + b"\x91" * 1_000_000 + b"\0"], "nested too deeply"),
    ],
)
def test_what_is_no_message_is_refused_with_its_cause(parts, cause):
    with pytest.raises(ProtocolError, match=cause):
        decode(parts)


def test_a_header_may_be_as_long_as_its_limit():
    assert decode([b"IL1", HELLO], header_bytes=len(HELLO)) == (Hello("c"), [])
    with pytest.raises(ProtocolError, match=f"the limit is {len(HELLO) - 1}"):
        decode([b"IL1", HELLO], header_bytes=len(HELLO) - 1)


def test_a_message_may_have_as_many_parts_as_its_limit():
    parts = [b"IL1", requests(tensors=[{"name": "", "dtype": "int8", "shape": []}] * 3), b"1", b"2", b"3"]
    assert decode(parts, frames=3)[1] == [b"1", b"2", b"3"]
    with pytest.raises(ProtocolError, match="3 parts; the limit is 2"):
        decode(parts, frames=2)


@pytest.mark.parametrize("size", [0, 3, 1000])
def test_a_long_list_is_folded_into_four_parts_and_comes_out_the_same(size):
    payload = [bytes([number % 256]) * (size + number % 2) for number in range(5000)]
    message = Reply(1, tuple(TensorSpec("y", "uint8", (len(part),)) for part in payload))
    parts = codec.encode(message, payload, folds=True)
    assert len(parts) == 4 and codec.to_worker().decode(parts) == (message, payload)
    with pytest.raises(ProtocolError, match="folded message lists"):
        codec.to_worker().decode([*parts[:3], parts[3] + b"!"])
    with pytest.raises(ProtocolError, match="version tag"):
        codec.from_client(Limits()).decode(parts)


@pytest.mark.parametrize(
    ("packed", "fault"),
    [
        ([{"type": "heartbeat"}, [b"x"]], "describes 0 tensor"),
        ([{"type": "heartbeat"}, ["text"]], "malformed"),
        ([{"type": "heartbeat"}, [b""] * 3], "3 parts; the limit is 2"),
        ([{"type": "heartbeat"}, [bytes(200)]], "the limit is 100"),
        ([{"type": "heartbeat"}], "length 2"),
    ],
)
def test_a_bad_packed_message_is_refused_with_its_fault(packed, fault):
    with pytest.raises(ProtocolError, match=fault):
        decode([msgpack.packb(packed)], frames=2, header_bytes=100)


def test_only_small_messages_are_packed():
    sizes = (16 << 10, (16 << 10) + 1)
    replies = (codec.compact(Reply(1, (TensorSpec("y", "uint8", (n,)),)), [bytes(n)]) for n in sizes)
    assert list(map(len, replies)) == [1, 3]


def test_a_packed_message_may_use_msgpack_s_longer_arrays():
    assert decode([b"\xdc\x00\x02" + HELLO + b"\x90"]) == (Hello("c"), [])
