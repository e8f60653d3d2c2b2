"""Pins the wire format. golden_headers.txt holds these headers as the `msgpack` package wrote them."""

import re
from pathlib import Path
from typing import get_args

import msgpack
import pytest

from inferlane_schemas.wire.client import FromClient, ToClient
from inferlane_schemas.wire.codec import Decoder, encode
from inferlane_schemas.wire.worker import FromWorker, ToWorker

ANY_MESSAGE = FromClient | ToClient | FromWorker | ToWorker
PINNED = Path(__file__).with_name("golden_headers.txt")

TENSORS = [{"name": "x", "dtype": "float32", "shape": [1, 2]}]
ERROR = {"code": "upstream", "message": "no frame"}
SEGMENT = {"pid": 41, "fd": 7, "secret": "ab"}
CREDIT = {"rows": 16, "bytes": 65536, "batch": 8, "batch_s": 0.25, "max_wait_s": 0.5}
PORT = {"name": "x", "dtype": "float32", "shape": ["N", 2], "optional": False, "listed": False}
INFO = {"name": "m", "version": "v1", "provider": "cpu", "inputs": [PORT], "outputs": [PORT]}
INFO |= {"batched": True, "batching_reason": "rows", "max_batch": 8, "row_input": "x"}
LIMITS = {"header_bytes": 1024, "frames": 2, "tensors": 3, "rank": 4, "request_bytes": 70000}
LIMITS |= {"meta_bytes": 6, "name_bytes": 7, "streams": 8, "stream_requests": 9}
RUNS = [
    {"stream": 1, "seq": 0, "count": 2, "tensors": TENSORS, "ttl_ms": 50.0, "priority": -1}
    | {"meta": [b"\x28", None], "key": "k", "top": 5},
    {"stream": 1, "seq": 2, "skip": True, "error": ERROR},
    {"stream": 1, "seq": 3, "count": 0, "end": True},
    {"stream": 2, "seq": 0, "offsets": [4096, None], "timestamp": 1.5, "end_segment": True},
]
OUTCOMES = [
    {"stream": 1, "seq": 0, "count": 2, "tensors": TENSORS, "meta": [b"\x28", None], "version": "v1"},
    {"stream": 1, "seq": 2, "error": ERROR, "epoch": "e", "replayed": True},
    {"stream": 1, "seq": 3, "count": 0, "epoch": "e", "end": True},
    {"stream": 1, "seq": 0, "count": 0, "echo": 3},
]
MODEL = {"name": "m", "ready": True, "workers": 1, "queued": 2, "outcomes": {"ok": 3}, "batches": 4}
MODEL |= {"batch_rows": 5, "largest_batch": 6, "preferred_batch": 7, "info": INFO, "duration_s": 0.5}
WORKER = {"name": "w", "pid": 41, "device": "cpu", "threads": 2}
HOLDING = {"providers": {"m": "cpu"}, "versions": {"m": "v1"}, "held": 1, "answered": 2, "memory_bytes": 3}
HOLDING |= {"busy_s": 1.5, "stalled_s": 0.25}
STREAM = {"name": "door", "model": "m", "published": 1, "pending": 2, "consumers": 3}
STREAM |= {"errors": 4, "queued": 1, "lag_s": 0.5, "idle_s": 0.25, "consumer_lag": 5, "blocked": True}
STREAM |= {"failing": "model_failed", "ended_s": 2.5}
JOB = {"id": 9, "model": "m", "count": 2, "tensors": TENSORS, "ttl_ms": 50.0, "priority": 1, "waited_ms": 0.5}
JOB |= {
    "overload": True,
    "reduction": 5,
    "places": [{"segment": SEGMENT, "offset": 4096}],
    "caught": ERROR,
    "final_retry": True,
    "may_lend": True,
}
ANSWERS = [
    {"id": 9, "first": 0, "count": 1, "tensors": TENSORS, "version": "v1"},
    {"id": 9, "first": 1, "count": 1, "error": ERROR},
    {"id": 10, "first": 0, "count": 1, "returned": True},
]
BATCH = {"model": "m", "rows": 3, "filler_rows": 1, "reason": "full"}
BATCH |= {"wait_s": 0.5, "prepare_s": 0.25, "run_s": 1.0}

HEADERS = {
    "hello": {"client": "c"},
    "welcome": {"heartbeat_ms": 1000.0, "silence_ms": 5000.0, "limits": LIMITS, "segment": SEGMENT}
    | {"broker": "b", "standing": {"served": ["m"]}, "joins": ["j"], "windows": ["w"]},
    "heartbeat": {"memory_bytes": 2**33, "next_bytes": 2**22, "standing": {"draining": True}},
    "reset": {},
    "goodbye": {},
    "share": {"segment": SEGMENT},
    "shared": {"accepted": True},
    "open": {"stream": 1, "model": "m", "name": "door", "epoch": "e", "seq": 300, "ordered": False}
    | {"results": False, "overflow": "drop_oldest", "max_pending": 4, "served_before": True},
    "requests": {"runs": RUNS},
    "outcomes": {"outcomes": OUTCOMES},
    "flush": {"stream": 1},
    "pause": {"stream": 1, "seq": 2},
    "resume": {"stream": 1},
    "cancel": {"stream": 1, "seq": 2, "count": 3},
    "close": {"stream": 1, "moved": True},
    "refused": {"error": ERROR, "stream": 1},
    "subscribe": {"stream": 1, "name": "door", "epoch": "e", "seq": 0, "lossless": True},
    "subscribed": {"stream": 1, "epoch": "e", "seq": 2, "ended": True, "idle_ms": 1.5},
    "allow": {"stream": 1, "count": 1024, "bytes": 2**25, "echo": 3},
    "ask": {"id": 1, "streams": True},
    "status": {"id": 1, "ready": True, "uptime_s": 1.5, "clients": 2, "received": 3, "pending": 4}
    | {"models": [MODEL], "workers": [WORKER | HOLDING], "streams": [STREAM]},
    "register": WORKER | {"offers": [{"info": INFO, "credit": CREDIT}], "shared": True},
    "jobs": {"jobs": [JOB]},
    "recall": {"ids": [9, 10]},
    "answers": {"answers": ANSWERS, "batches": [BATCH], "credits": {"m": CREDIT}, "stalled": ["m"]}
    | {"starting_retry": 11},
    "call": {"id": 1, "model": "m", "tensors": TENSORS, "ttl_ms": 50.0, "priority": 1},
    "reply": {"id": 1, "tensors": TENSORS, "error": ERROR},
    "restore": {"stream": 1, "seq": 2, "tensors": TENSORS, "note": b"n"},
}
# Fields that came after the first release. The part of a name before the dot is the message's type.
KEEPING = {"note": b"n", "keep_from": 1, "snapshot": b"s", "awaiting": True}
HEADERS |= {
    "open.2": {"stream": 1, "model": "m", "credit_bytes": 9, "rebuilds": True, "snapshot": b"s"}
    | {"ended_segments": 2},
    "requests.2": {"runs": [{"stream": 1, "seq": 0, "tensors": TENSORS, "offsets": [4096], "lease": 3}]},
    "outcomes.2": {"outcomes": [{"stream": 1, "seq": 2, "tensors": TENSORS} | KEEPING]}
    | {"released": [3], "forfeited": [4]},
    "hello.2": {"client": "c", "folded": True},
    "hello.3": {"client": "c", "packed": True},
    "answers.3": {"answers": [ANSWERS[0] | {"offsets": [4096], "lease": 3}], "batches": []},
    "released": {"lease": 3, "reusable": False},
    "heartbeat.2": {"joins": ["j"], "windows": ["w"]},
    "status.2": {"id": 1, "ready": True, "uptime_s": 1.5, "clients": 2, "received": 3, "pending": 4}
    | {"models": [MODEL | {"loading": True}], "workers": [WORKER | HOLDING | {"standby": {"n": "why"}}]}
    | {"streams": [], "reload_errors": {"m": "why"}},
    "register.2": WORKER
    | {"offers": [{"info": INFO, "credit": CREDIT, "contract": "c"}], "dialect": 2, "pulse": "p"}
    | {"pulse_limit_s": 1.5, "reload_errors": {"m": "why"}},
    "pulse": {"token": "p"},
    "standby": {"reasons": {"m": "why"}},
    "stuck": {"ids": [1, 2], "running": [1]},
    "close.2": {"stream": 1, "end_seq": 5},
    "subscribe.2": {"stream": 1, "name": "door", "lossless": True, "confirms": True},
    "allow.2": {"stream": 1, "count": 0, "bytes": 0, "received": 7, "answered": [9]},
    "open.3": {"stream": 1, "model": "m", "keeps_state": True, "has_state": True},
    "outcomes.3": {"outcomes": [{"stream": 1, "seq": 2, "tensors": TENSORS, "state": b"s"}]},
    "outcomes.4": {"outcomes": [{"stream": 1, "seq": 2, "tensors": TENSORS, "lineage": [2, 7, 9]}]},
    "requests.4": {
        "runs": [
            {"stream": 1, "seq": 2, "tensors": TENSORS, "detect": {"min_score": 0.5, "classes": ["car", 0]}}
        ]
    },
    "stateful": {"stream": 1},
}


def header_of(name):
    return {"type": name.partition(".")[0], **HEADERS[name]}


# How a run, an outcome, an open, a job and a model's info begin, in the messages that have them.
LONG_MAPS = dict.fromkeys(("requests", "outcomes"), b"\xa6stream") | {"open": b"\xa4type", "jobs": b"\xa2id"}
LONG_MAPS |= dict.fromkeys(("status", "register"), b"\xa4name\xa1m\xa7version")


def as_written(name, pinned):
    """For a record with 16 or more possible fields, msgspec writes the longer of msgpack's forms of map."""
    if name.startswith("status") and "models" in (fields := header_of(name)):
        # Its records write every field, those that came after the vector too.
        [model], [worker] = fields["models"], fields["workers"]
        models = [model | {"loading": model.get("loading", False), "chains": []}]
        workers = [worker | HOLDING | {"standby": worker.get("standby", {})}]
        fields.setdefault("reload_errors", {})
        pinned = msgpack.packb(fields | {"models": models, "workers": workers})
    if not (start := LONG_MAPS.get(header_of(name)["type"])):
        return pinned
    return re.sub(b"([\x81-\x8f])(?=%s)" % start, lambda size: b"\xde\x00%c" % (size[1][0] & 15), pinned)


def payload_of(kind):
    return [bytes(16)] * kind.startswith(
        ("requests", "outcomes", "jobs", "answers", "call", "reply", "restore", "open.3")
    )


def test_every_message_has_a_vector():
    assert {header_of(name)["type"] for name in HEADERS} == {
        kind.__name__.lower() for kind in get_args(ANY_MESSAGE)
    }


@pytest.mark.parametrize("kind", HEADERS)
def test_a_header_is_read_and_written_byte_for_byte(kind):
    pinned = dict(line.split() for line in PINNED.read_text().splitlines())[kind]
    assert msgpack.packb(header_of(kind)).hex() == pinned
    parts = [b"IL1", bytes.fromhex(pinned), *payload_of(kind)]
    assert encode(*Decoder(ANY_MESSAGE).decode(parts)) == [b"IL1", as_written(kind, parts[1]), *parts[2:]]


@pytest.mark.parametrize("kind", HEADERS)
def test_unknown_fields_and_the_order_of_fields_change_nothing(kind):
    fields = header_of(kind)
    other = {"added_later": [{"a": 1}], **dict(reversed(fields.items()))}
    plain, changed = (
        Decoder(ANY_MESSAGE).decode([b"IL1", msgpack.packb(header), *payload_of(kind)])
        for header in (fields, other)
    )
    assert changed == plain


@pytest.mark.parametrize("kind", HEADERS)
def test_a_packed_message_is_an_array_of_the_header_and_the_payload(kind):
    header, payload = header_of(kind), payload_of(kind)
    decoded = Decoder(ANY_MESSAGE).decode([msgpack.packb([header, payload])])
    assert decoded == Decoder(ANY_MESSAGE).decode([b"IL1", msgpack.packb(header), *payload])
    [packed] = encode(*decoded, packs=True)
    assert msgpack.unpackb(packed) == [msgpack.unpackb(encode(*decoded)[1]), payload]
