"""An example of every message to the broker, and a broker in mid-work to give them to."""

from unittest.mock import patch

from inferlane_broker.broker import Broker
from inferlane_schemas.config.tables import BrokerConfig
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.client import (
    Allow,
    Ask,
    Cancel,
    Close,
    Flush,
    Hello,
    Open,
    Requests,
    Resume,
    Run,
    Share,
    Subscribe,
)
from inferlane_schemas.wire.codec import encode
from inferlane_schemas.wire.common import Failure, Goodbye, Heartbeat, SegmentRef, Shared
from inferlane_schemas.wire.worker import Answer, Answers, BatchReport, Call, Credit
from inferlane_transport import shared_memory
from tests.support.broker_rig import ROW, offer, registration

ENDED = Failure("upstream", "no part")
FROM_BROKER = (codec.to_client(), codec.to_worker())
TWO_ROWS = [bytes(16)]
CLIENT_MESSAGES = [
    encode(Hello("c2")),
    encode(Open(5, "m", "other", "e2", 3, True, False, "drop_oldest", 2, True)),
    encode(Open(6, "m", "door", "e3")),
    encode(Requests([Run(0, 3, 2, ROW, 50.0, 1, [b"\x01", None], "key")]), TWO_ROWS),
    encode(Requests([Run(0, 3, skip=True, error=ENDED), Run(0, 4, 0, end=True)])),
    encode(Requests([Run(1, 0, 2, ROW)]), TWO_ROWS),
    encode(Share(SegmentRef(0, 0, "secret"))),
    encode(Requests([Run(1, 0, 1, ROW, top=3, offsets=[64])]), [b""]),
    encode(Flush(0)),
    encode(Resume(0)),
    encode(Cancel(0, 0, 3)),
    encode(Close(0)),
    encode(Subscribe(7, "door", "e1", 1, True)),
    encode(Allow(2, 10, 1000)),
    encode(Ask(1, True)),
    encode(Heartbeat()),
    encode(Goodbye()),
]
WORKER_MESSAGES = [
    encode(registration("w", [offer("m"), offer("other")])),
    encode(
        Answers(
            [Answer(0, 0, 2, ROW, None, "v1")],
            [BatchReport("m", 2, 0, "full", 0.0, 0.0, 0.001)],
            {"m": Credit(4, 1000, 2, 0.001, True)},
        ),
        TWO_ROWS,
    ),
    encode(Answers([Answer(0, 1, 1, error=Failure("model_failed", "no"))], [])),
    encode(Answers([Answer(0, 0, 3, returned=True)], [], stalled=("m",))),
    encode(Call(0, "m", ROW, 50.0, 1), [bytes(8)]),
    encode(Shared(True)),
    encode(Heartbeat(1000)),
    encode(Goodbye()),
]


# A made-up reference to shared memory would name a descriptor of some other process.
@patch.object(shared_memory, "attach", lambda reference: None)
def assail(messages):
    """Give a busy broker these (from a worker?, parts) pairs, and then some seconds.

    It must not raise, send what its peers cannot read, or lose count.
    """
    broker = Broker(BrokerConfig(max_queue_requests=8, replay_results=2), ["m"], 0.0)
    broker.attach = shared_memory.attach
    broker.on_worker(b"w", encode(registration("w", [offer("m")])), 0.0)
    for parts in (
        encode(Hello("c1")),
        encode(Open(0, "m", "door", "e1")),
        encode(Open(1, "m", ordered=False)),
        encode(Subscribe(2, "door")),
        encode(Requests([Run(0, 0, 3, ROW)]), [bytes(24)]),
    ):
        broker.on_client(b"c", parts, 0.0)
    now = 0.0
    broker.step(now)
    for from_worker, parts in messages:
        now += 0.02
        if from_worker:
            broker.on_worker(b"w", parts, now)
        else:
            broker.on_client(b"c", parts, now)
        for send in broker.step(now):
            FROM_BROKER[send.to_worker].decode(send.parts)
    for _ in range(3):
        now += 1.4
        broker.step(now)
    broker.validate()
    return broker
