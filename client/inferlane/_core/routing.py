"""Which broker each stream is on. Every client works it out alone, and all come to the same answer.

Order needs no help from brokers: a stream that moves sends its unanswered requests again, and its channel
hands out each outcome once and in turn, as after any reconnection.
"""

import math
from hashlib import sha256
from itertools import count

from msgspec.structs import replace

from inferlane._buffers.broker_state import Session
from inferlane._producer.pending import Channel
from inferlane_schemas.wire import messages as m

# After the first welcome, the other brokers get this long to give theirs before any stream is placed.
SETTLE_S = 0.25
# A stream that leaves a live broker waits this long for the answers that are still out.
HANDOVER_S = 0.5


def weight(broker: str, key: str) -> bytes:
    """Rendezvous hashing: a key belongs to the broker with the highest weight."""
    return sha256(f"{broker}\0{key}".encode()).digest()


class Placement:
    def __init__(self, client_id: str) -> None:
        self.sessions: list[Session] = []
        # Where channels wait while no broker is usable.
        self.nowhere = Session()
        self.usable: list[Session] = []
        self.channels: dict[int, Channel] = {}
        self.numbers = count()
        self.wake_at = math.inf
        self._id = client_id
        self._settled_at = math.inf
        self._leaving: dict[Channel, float] = {}

    def add(self, channel: Channel) -> None:
        self.channels[channel.opening.stream] = channel
        channel.move_to(self._home(channel))

    def review(self, now: float) -> None:
        """After a broker came, went or changed its standing, and at `wake_at`."""
        up = [session for session in self.sessions if session.welcome]
        self._settled_at = min(self._settled_at, now + SETTLE_S) if up else math.inf
        if up and all(session.welcome or session.barred for session in self.sessions):
            self._settled_at = -math.inf
        self.usable = up if now >= self._settled_at else []
        earlier, self._leaving = self._leaving, {}
        for channel in list(self.channels.values()):
            session, home = channel.session, self._home(channel)
            until = earlier.get(channel, now + HANDOVER_S)
            channel.leaving = False
            if home is session or (session.welcome and self._stays(channel, home)):
                if channel.unsent:
                    session.with_unsent[channel] = None
            elif session.welcome and channel.in_flight and now < until:
                channel.leaving, self._leaving[channel] = True, until
            else:
                self._move(channel, home)
        self.wake_at = min(self._leaving.values(), default=math.inf if self.usable else self._settled_at)

    def on_answered(self, channel: Channel) -> None:
        """For a channel that is leaving."""
        if not channel.in_flight and self.channels.get(channel.opening.stream) is channel:
            del self._leaving[channel]
            self._move(channel, self._home(channel))

    def _home(self, channel: Channel) -> Session:
        if len(self.usable) < 2:
            return self.usable[0] if self.usable else self.nowhere
        opening = channel.opening
        welcomes = {session: session.welcome for session in self.usable if session.welcome}
        if any(opening.model in welcome.joins for welcome in welcomes.values()):
            key = opening.model
        else:
            key = opening.name or (opening.ordered and opening.epoch) or self._id + opening.model
        ranks = {s: (w.standing.rank(opening.model), weight(w.broker, key)) for s, w in welcomes.items()}
        return max(ranks, key=ranks.__getitem__)

    @staticmethod
    def _stays(channel: Channel, home: Session) -> bool:
        """Whether to stay with a broker that is no worse: a move would come too late."""
        here, there, model = channel.session.welcome, home.welcome, channel.opening.model
        if (
            not (here and there)
            or here.standing.rank(model) < there.standing.rank(model)
            or model in here.joins
        ):
            return False
        return channel.opened and channel.closed is not None

    def _move(self, channel: Channel, home: Session) -> None:
        session, number = channel.session, channel.opening.stream
        session.with_unsent.pop(channel, None)
        if session.welcome and channel.opened:
            session.say(m.Close(number, moved=True))
            # Should it come back, what that broker says of its earlier stay must not be taken for news.
            channel.opening = replace(channel.opening, stream=next(self.numbers))
            self.channels[channel.opening.stream] = self.channels.pop(number)
        channel.move_to(home)
        channel.deliver_failures(connected=home.welcome is not None)
        home.with_unsent[channel] = None
