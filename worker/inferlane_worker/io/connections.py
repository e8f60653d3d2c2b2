"""A worker's connections to all its brokers, which come and go with their addresses."""

import math

import zmq

from inferlane_transport.endpoints import Addresses
from inferlane_transport.sockets import Credentials
from inferlane_worker.batching.broker_state import Account
from inferlane_worker.io.connection import BrokerLink
from inferlane_worker.orders import Refusal
from inferlane_worker.worker import Worker

_LOOK_EVERY_S = 0.5


class Links:
    def __init__(
        self, addresses: Addresses, credentials: Credentials | None, worker: Worker, now: float
    ) -> None:
        self.worker = worker
        self.leaving = False
        self._addresses = addresses
        self._credentials = credentials
        self._context = zmq.Context()
        # Replaced, never changed: other threads read it.
        self._links: tuple[BrokerLink, ...] = ()
        self._exchanged = self._look_at = now
        self._follow_addresses(now)

    @property
    def fds(self) -> tuple[int, ...]:
        """For each connection, its socket's descriptor and then its monitor's."""
        return tuple([fd for link in self._links for fd in link.fds])

    @property
    def heartbeat_s(self) -> float:
        return min((link.heartbeat_s for link in self._links), default=_LOOK_EVERY_S)

    @property
    def wake_at(self) -> float:
        wake_at = math.inf if self._links else self._exchanged + _LOOK_EVERY_S
        for link in self._links:
            wake_at = min(wake_at, link.wake_at)
        return wake_at

    @property
    def serving(self) -> bool:
        """Whether any broker may send work."""
        return any(link.welcome and not link.dismissed for link in self._links)

    def alive(self, now: float) -> bool:
        return now - self._exchanged < self.worker.vouch_s

    def of(self, account: Account) -> BrokerLink | None:
        return next((link for link in self._links if link.account is account and link.welcome), None)

    def _follow_addresses(self, now: float) -> None:
        """A broker whose address has left the name service is kept while it answers."""
        current, kept = self._addresses.current, {}
        for link in self._links:
            if link.welcome or link.endpoint in current:
                kept[link.endpoint] = link
            else:
                link.close()
        self._links = (
            *kept.values(),
            *(
                BrokerLink(self._context, address, self._credentials, self.worker, now)
                for address in current
                if address not in kept
            ),
        )

    def exchange(self, now: float, check: bool) -> None:
        """Raises Refusal once every broker has refused this worker."""
        self._exchanged = now
        if now >= self._look_at and not self.leaving:
            self._look_at = now + _LOOK_EVERY_S
            self._follow_addresses(now)
        for link in self._links:
            try:
                link.exchange(now, check)
            except Refusal as error:
                link.refusal = error
                if all(other.refusal for other in self._links):
                    raise
                link.put_off(now)

    def leave(self, at_once: bool) -> None:
        """`at_once` is for a broker that has stopped, and so will not say goodbye."""
        self.leaving = True
        for link in self._links:
            link.leave()
            if at_once:
                link.close(linger_ms=0)

    def close(self) -> None:
        for link in self._links:
            link.close()
        self._context.term()
