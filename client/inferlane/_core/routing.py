"""Which broker each stream is on. Every client works it out alone, and all come to the same answer.

A stream's home is the usable broker that ranks highest for its model, with ties settled by rendezvous
hashing. `review` runs whenever the brokers change, and each stream then stays, moves at once, or is leaving:
it waits briefly for the answers in flight, and then moves. With no usable broker, streams wait `nowhere`.

The invariant is that each stream is on one broker, and is in `streams` under its present number. Order needs
no help from brokers: a stream that moves sends its unanswered requests again, as after any reconnection.
"""

import math
from hashlib import sha256
from itertools import count

from inferlane._common.broker_state import BrokerState
from inferlane._producer.stream import ProducerStream

# After the first welcome, the other brokers get this long to give theirs before any stream is routed.
SETTLE_S = 0.25
# A stream that leaves a live broker waits this long for the answers that are still out.
LEAVE_WAIT_S = 0.5


def weight(broker: str, key: str) -> bytes:
    """Rendezvous hashing: a key belongs to the broker with the highest weight."""
    return sha256(f"{broker}\0{key}".encode()).digest()


class Routing:
    def __init__(self, client_id: str) -> None:
        self.brokers: list[BrokerState] = []
        self.nowhere = BrokerState()
        self.usable: list[BrokerState] = []
        self.streams: dict[int, ProducerStream] = {}
        self.numbers = count()
        self.wake_at = math.inf
        self._id = client_id
        self._settled_at = math.inf
        self._leaving: dict[ProducerStream, float] = {}

    def add(self, stream: ProducerStream) -> None:
        self.streams[stream.number] = stream
        stream.attach(self._home(stream))

    def review(self, now: float) -> None:
        """Call this after a broker came, went or changed its standing, and at `wake_at`."""
        up = [broker for broker in self.brokers if broker.welcome]
        self._settled_at = min(self._settled_at, now + SETTLE_S) if up else math.inf
        if up and all(broker.welcome or broker.barred for broker in self.brokers):
            self._settled_at = -math.inf
        self.usable = up if now >= self._settled_at else []
        earlier, self._leaving = self._leaving, {}
        for stream in list(self.streams.values()):
            broker, home = stream.broker, self._home(stream)
            until = earlier.get(stream, now + LEAVE_WAIT_S)
            if home is broker or (broker.welcome and self._stays(stream, home)):
                stream.stay()
            elif broker.welcome and stream.in_flight and now < until:
                stream.begin_leaving()
                self._leaving[stream] = until
            else:
                self._move(stream, home)
        self.wake_at = min(self._leaving.values(), default=math.inf if self.usable else self._settled_at)

    def on_answered(self, stream: ProducerStream) -> None:
        """Move a leaving stream once nothing is in flight."""
        if not stream.in_flight and self.streams.get(stream.number) is stream:
            del self._leaving[stream]
            self._move(stream, self._home(stream))

    def reopen(self, stream: ProducerStream) -> None:
        """Make the broker forget all that the stream has sent and has had no outcome for."""
        self._leaving.pop(stream, None)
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
        """A stream that has ended finishes where it is, unless that broker ranks lower or has its join."""
        here, there, model = stream.broker.welcome, home.welcome, stream.opening.model
        if not (here and there and stream.opened and stream.closed):
            return False
        return here.standing.rank(model) >= there.standing.rank(model) and model not in here.joins

    def _move(self, stream: ProducerStream, home: BrokerState) -> None:
        number = stream.number
        stream.move_to(home, self.numbers)
        if stream.number != number:
            self.streams[stream.number] = self.streams.pop(number)
