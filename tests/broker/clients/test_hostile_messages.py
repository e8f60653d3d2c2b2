"""No bytes from a peer make the broker raise, lose count, or send what others cannot read."""

import msgpack
from hypothesis import given, settings
from hypothesis import strategies as st

from inferlane_schemas.wire.client import Hello, Open, Requests, Run, Subscribe
from inferlane_schemas.wire.codec import encode
from inferlane_schemas.wire.common import Goodbye
from tests.support.hostile_messages import CLIENT_MESSAGES, WORKER_MESSAGES, assail

VALID = [(False, parts) for parts in CLIENT_MESSAGES] + [(True, parts) for parts in WORKER_MESSAGES]
EDGES = [None, True, False, -1, 0, 1, 2, 3, 65_536, 2**53, 2**64 - 1, 0.0, 1e12, float("nan")]
EDGES += ["", "m", "door", "string", "\n" * 300, b"", [], [0], [None], [2**62, 2**62, 0], {}]


def with_one_change(value):
    """Every copy of a header's value in which one part is an edge case, or is missing."""
    yield from EDGES
    if isinstance(value, dict):
        for key in value:
            yield {k: v for k, v in value.items() if k != key}
            yield from ({**value, key: changed} for changed in with_one_change(value[key]))
    elif isinstance(value, list):
        yield value * 2
        for i, item in enumerate(value):
            yield from ([*value[:i], changed, *value[i + 1 :]] for changed in with_one_change(item))


CHANGED = [
    (from_worker, [tag, msgpack.packb(changed), *payload])
    for from_worker, (tag, header, *payload) in VALID
    for changed in with_one_change(msgpack.unpackb(header))
]


@st.composite
def spliced(draw):
    from_worker, (tag, header, *payload) = draw(st.sampled_from(VALID))
    start = draw(st.integers(0, len(header)))
    rest = header[start + draw(st.integers(0, 3)) :]
    return from_worker, [tag, header[:start] + draw(st.binary(max_size=3)) + rest, *payload]


@given(st.booleans(), st.lists(st.binary(), max_size=4))
def test_arbitrary_parts_are_counted_as_malformed(from_worker, parts):
    assert assail([(from_worker, parts), (from_worker, [b"IL1", *parts])]).malformed == 2


def test_a_message_with_any_one_field_at_an_edge_is_taken_or_refused():
    assert {assail([message]).malformed for message in CHANGED} >= {0, 1}


@settings(max_examples=400)
@given(st.lists(st.sampled_from(VALID) | st.sampled_from(CHANGED) | spliced(), max_size=12))
def test_after_any_series_of_messages_a_newcomer_can_open_a_stream(messages):
    newcomer = [Goodbye(), Hello("new"), Open(0, "m", ordered=False)]
    assert (
        0
        in assail([*messages, *((False, encode(each)) for each in newcomer)])
        .connections.by_peer[b"c"]
        .streams
    )


def test_a_producer_at_the_highest_seq_breaks_no_consumer():
    parts = [
        encode(Open(9, "m", "far", "e", seq=2**53)),
        encode(Requests([Run(9, 2**53, 2, skip=True)])),
        encode(Subscribe(10, "far")),
    ]
    assert 10 in assail([(False, each) for each in parts]).connections.by_peer[b"c"].subscriptions
