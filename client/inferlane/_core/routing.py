"""Which broker each stream is on. Every client works it out alone, and all come to the same answer.

Order needs no help from brokers: a stream that moves sends its unanswered requests again, and its channel
hands out each outcome once and in turn, as after any reconnection.
"""

import math
from hashlib import sha256
from itertools import count

from msgspec.structs import replace

from inferlane._common.broker_state import BrokerState
from inferlane._producer.stream import ProducerStream
from inferlane_schemas.wire.client import Close

# After the first welcome, the other brokers get this long to give theirs before any stream is placed.
SETTLE_S = 0.25
# A stream that leaves a live broker waits this long for the answers that are still out.
HANDOVER_S = 0.5


def weight(broker: str, key: str) -> bytes:
    """Rendezvous hashing: a key belongs to the broker with the highest weight."""
    return sha256(f"{broker}\0{key}".encode()).digest()


class Routing:
    def __init__(self, client_id: str) -> None:
        self.brokers: list[BrokerState] = []
        # Where channels wait while no broker is usable.
        self.nowhere = BrokerState()
        self.usable: list[BrokerState] = []
        self.streams: dict[int, ProducerStream] = {}
        self.numbers = count()
        self.wake_at = math.inf
        self._id = client_id
        self._settled_at = math.inf
        self._leaving: dict[ProducerStream, float] = {}

    def add(self, stream: ProducerStream) -> None:
        self.streams[stream.opening.stream] = stream
        stream.move_to(self._home(stream))

    def review(self, now: float) -> None:
        """After a broker came, went or changed its standing, and at `wake_at`."""
        up = [broker for broker in self.brokers if broker.welcome]
        self._settled_at = min(self._settled_at, now + SETTLE_S) if up else math.inf
        if up and all(broker.welcome or broker.barred for broker in self.brokers):
            self._settled_at = -math.inf
        self.usable = up if now >= self._settled_at else []
        earlier, self._leaving = self._leaving, {}
        for stream in list(self.streams.values()):
            broker, home = stream.broker, self._home(stream)
            until = earlier.get(stream, now + HANDOVER_S)
            stream.leaving = False
            if home is broker or (broker.welcome and self._stays(stream, home)):
                if stream.unsent:
                    broker.with_unsent[stream] = None
            elif broker.welcome and stream.in_flight and now < until:
                stream.leaving, self._leaving[stream] = True, until
            else:
                self._move(stream, home)
        self.wake_at = min(self._leaving.values(), default=math.inf if self.usable else self._settled_at)

    def on_answered(self, stream: ProducerStream) -> None:
        """For a channel that is leaving."""
        if not stream.in_flight and self.streams.get(stream.opening.stream) is stream:
            del self._leaving[stream]
            self._move(stream, self._home(stream))

    def _home(self, stream: ProducerStream) -> BrokerState:
        if len(self.usable) < 2:
            return self.usable[0] if self.usable else self.nowhere
        opening = stream.opening
        welcomes = {broker: broker.welcome for broker in self.usable if broker.welcome}
        if any(opening.model in welcome.joins for welcome in welcomes.values()):
            key = opening.model
        else:
            key = opening.name or (opening.ordered and opening.epoch) or self._id + opening.model
        ranks = {s: (w.standing.rank(opening.model), weight(w.broker, key)) for s, w in welcomes.items()}
        return max(ranks, key=ranks.__getitem__)

    @staticmethod
    def _stays(stream: ProducerStream, home: BrokerState) -> bool:
        """Whether to stay with a broker that is no worse: a move would come too late."""
        here, there, model = stream.broker.welcome, home.welcome, stream.opening.model
        if (
            not (here and there)
            or here.standing.rank(model) < there.standing.rank(model)
            or model in here.joins
        ):
            return False
        return stream.opened and stream.closed is not None

    def _move(self, stream: ProducerStream, home: BrokerState) -> None:
        broker, number = stream.broker, stream.opening.stream
        broker.with_unsent.pop(stream, None)
        if broker.welcome and stream.opened:
            broker.say(Close(number, moved=True))
            # Should it come back, what that broker says of its earlier stay must not be taken for news.
            stream.opening = replace(stream.opening, stream=next(self.numbers))
            self.streams[stream.opening.stream] = self.streams.pop(number)
        stream.move_to(home)
        stream.deliver_failures(connected=home.welcome is not None)
        home.with_unsent[stream] = None
