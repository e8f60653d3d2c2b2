"""A worker's connections to all its brokers, which come and go with their addresses."""

import math

import zmq

from inferlane_transport.dialing import Credentials
from inferlane_transport.endpoints import Addresses
from inferlane_worker.assignment import Refusal
from inferlane_worker.batching.broker_state import BrokerState
from inferlane_worker.io.connection import Connection
from inferlane_worker.worker import Worker

# How often the list of broker addresses is compared with the connections.
_LOOK_EVERY_S = 0.5


class Connections:
    def __init__(
        self, addresses: Addresses, credentials: Credentials | None, worker: Worker, now: float
    ) -> None:
        self.worker = worker
        self.leaving = False
        self._addresses = addresses
        self._credentials = credentials
        self._context = zmq.Context()
        # Other threads read this, so it is only ever replaced.
        self._connections: tuple[Connection, ...] = ()
        self._exchanged = self._look_at = now
        self._follow_addresses(now)

    @property
    def fds(self) -> tuple[int, ...]:
        """For each connection, its socket's descriptor and then its monitor's."""
        return tuple([fd for connection in self._connections for fd in connection.dialer.fds])

    @property
    def heartbeat_s(self) -> float:
        return min((connection.heartbeat_s for connection in self._connections), default=_LOOK_EVERY_S)

    @property
    def wake_at(self) -> float:
        wake_at = math.inf if self._connections else self._exchanged + _LOOK_EVERY_S
        for connection in self._connections:
            wake_at = min(wake_at, connection.wake_at)
        return wake_at

    @property
    def serving(self) -> bool:
        """Whether any broker may send work."""
        return any(connection.welcome and not connection.dismissed for connection in self._connections)

    def alive(self, now: float) -> bool:
        return now - self._exchanged < self.worker.longest_silence_s

    def of(self, broker: BrokerState) -> Connection | None:
        return next((each for each in self._connections if each.broker is broker and each.welcome), None)

    def _follow_addresses(self, now: float) -> None:
        """A broker whose address has left the name service is kept while it answers."""
        current, kept = self._addresses.current, {}
        for connection in self._connections:
            if connection.welcome or connection.endpoint in current:
                kept[connection.endpoint] = connection
            else:
                connection.close()
        for address in current:
            if address not in kept:
                kept[address] = Connection(self._context, address, self._credentials, self.worker, now)
        self._connections = tuple(kept.values())

    def exchange(self, now: float, check: bool, was_away: bool) -> None:
        """`was_away` if nobody has listened since the last call. Raises Refusal once every broker refuses."""
        unread_since, self._exchanged = self._exchanged if was_away else now, now
        if now >= self._look_at and not self.leaving:
            self._look_at = now + _LOOK_EVERY_S
            self._follow_addresses(now)
        for connection in self._connections:
            try:
                connection.exchange(now, unread_since, check)
            except Refusal as refusal:
                if all(other.refusal for other in self._connections if other is not connection):
                    raise
                connection.retry_later(refusal, now)

    def send_answers(self) -> None:
        """Receives nothing, and may consume a socket's signal. So `exchange` must come before any wait."""
        for connection in self._connections:
            connection.send_due()

    def leave(self, at_once: bool) -> None:
        """`at_once` is for a broker that has stopped, and so will not say goodbye."""
        self.leaving = True
        for connection in self._connections:
            connection.leave()
            if at_once:
                connection.close(linger_ms=0)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        self._context.term()
