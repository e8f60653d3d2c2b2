"""A client's connections: they move messages between `ClientCore` and sockets, and dial again if broken."""

import math
import secrets
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import zmq

from inferlane._common.broker_state import BrokerState
from inferlane._core.state import ClientCore
from inferlane_schemas.errors import UNAUTHORIZED, UNAVAILABLE, ProtocolError, SetupError
from inferlane_schemas.wire.codec import Parts, encode, notice_for
from inferlane_schemas.wire.common import Failure, Goodbye
from inferlane_transport import keys, shared_memory, sockets
from inferlane_transport.arena import Arena
from inferlane_transport.descriptors import raise_descriptor_limit
from inferlane_transport.dialing import BrokerSocket, Credentials, Dialer
from inferlane_transport.endpoints import Addresses

clock = time.monotonic

_REDIAL_S = 0.05
_REDIAL_BARRED_S = 1.0
# The messages that a socket queues. Few, so that waiting requests can still share a run or be dropped.
_SEND_QUEUE = 8
# A connection takes four descriptors and its shared memory two. A `Client` takes four more for its threads.
_DESCRIPTORS_EACH = 10
# So many fit easily within the lowest common limit, macOS's 256. Ordinary programs keep the limit they have.
_FEW_CONNECTIONS = 16
# The connections of all clients in this process.
_all_peers: "weakref.WeakSet[_Peer]" = weakref.WeakSet()


class _Context(zmq.Context[sockets.Socket]):
    """The clients' own context. The default one allows 1,023 sockets, and a connection takes three."""

    _instance = None

    def __init__(self, io_threads: int = 1) -> None:
        super().__init__(io_threads)
        self.set(zmq.MAX_SOCKETS, self.get(zmq.SOCKET_LIMIT))


def shortage(error: OSError | zmq.ZMQError) -> OSError:
    return OSError(
        error.errno,
        f"cannot open a client's sockets: {error.strerror}; each client takes up to {_DESCRIPTORS_EACH} "
        "descriptors, so raise the hard limit (`ulimit -Hn`), or share one client between threads",
    )


class Connections:
    """Not thread-safe, and never blocks. Call `pump` when one of `fds` is readable, and at `wake_at`."""

    def __init__(
        self,
        endpoints: str | Sequence[str],
        key: str | Path | None,
        broker_key: str | Path | None,
        patience_s: float,
        shared_mb: float,
    ) -> None:
        if not patience_s > 0:
            raise ValueError(f"unavailable_after_s must be above 0, got {patience_s}")
        if not 0 <= shared_mb <= 8192:
            raise ValueError(f"shared_memory_mb must be from 0 to 8192, got {shared_mb}")
        # For each connection, its socket's descriptor and then its monitor's.
        self.fds: tuple[int, ...] = ()
        # Called while `fds` are still open, for whoever must stop watching them.
        self.before_change: Callable[[], None] = lambda: None
        self._peers: dict[str, _Peer] = {}
        self._dial_at = math.inf
        # The sockets whose receive queue has been limited, once that has been asked for.
        self._limited: weakref.WeakSet[BrokerSocket] | None = None
        self._shared_bytes = int(shared_mb * (1 << 20))
        try:
            self._credentials = keys.read_credentials(key, broker_key)
            self._addresses = Addresses(endpoints)
            self.core = ClientCore(secrets.token_hex(16), self._addresses, patience_s, clock())
        except SetupError as error:
            raise ValueError(str(error)) from None
        try:
            self._dial(clock(), is_first=True)
        except (SetupError, zmq.ZMQError) as error:
            self.close()
            raise ValueError(str(error)) if isinstance(error, SetupError) else shortage(error) from None

    @property
    def wake_at(self) -> float:
        return min(self.core.next_wake(), self._dial_at)

    def _changed(self) -> None:
        dialers = [peer.dialer for peer in self._peers.values()]
        self.fds = tuple(fd for dialer in dialers for fd in dialer.fds)
        self._dial_at = min((dialer.dial_at for dialer in dialers if not dialer.current), default=math.inf)

    def _dial(self, now: float, is_first: bool = False) -> None:
        """Dial what is due. A broker whose address has left the name service is kept while it answers."""
        current = self._addresses.current
        for address in current:
            if address not in self._peers:
                arena = Arena(self._shared_bytes, shared_memory.create)
                self._peers[address] = _Peer(self.core.add_broker(address, arena), self._credentials)
        for address, peer in list(self._peers.items()):
            if address not in current and not peer.broker.welcome:
                self._drop(peer, now)
                self.core.remove_broker(self._peers.pop(address).broker)
            elif peer.dialer.is_due(now):
                self.before_change()
                try:
                    peer.dial(self.core.awake(now))
                except zmq.ZMQError as error:
                    if is_first:
                        raise
                    # The process is out of descriptors. Requests end with that reason until some are free.
                    self._drop(peer, now, Failure(UNAVAILABLE, str(shortage(error).strerror)))
        self._changed()

    def _drop(self, peer: "_Peer", now: float, barred: Failure | None = None) -> None:
        self.before_change()
        peer.hang_up(now + (_REDIAL_BARRED_S if barred else _REDIAL_S))
        self._changed()
        self.core.on_disconnected(peer.broker, now, barred)

    def limit_receive_queues(self) -> None:
        """From now on, ZeroMQ queues one message from each broker. The rest wait in that broker.

        Credit is per stream, so a client with thousands of streams could be sent a large outcome on each at
        once. ZeroMQ's own thread would otherwise read them all, however busy the caller is.
        """
        self._limited = self._limited or weakref.WeakSet()

    def _apply_limit(self, limited: weakref.WeakSet[BrokerSocket]) -> None:
        for peer in self._peers.values():
            # ZeroMQ's thread learns how much has been read only when a message is read. With the limit
            # lowered on an empty queue, it would take the queue for full, and never add to it again.
            if (each := peer.dialer.current) and each not in limited and sockets.readable(each.socket):
                each.socket.rcvhwm = 1
                limited.add(each)

    def pump(self, check: bool = False) -> None:
        """Do all that can be done now. `check` also looks at the connections' health."""
        if self._limited is not None:
            self._apply_limit(self._limited)
        core, now = self.core, clock()
        if now >= self._dial_at:
            self._dial(now)
        try:
            # Answers that have arrived count before the clock does.
            self._exchange(now)
            if check or now >= core.next_wake():
                for peer in self._peers.values():
                    if fault := peer.fault(core.awake(now)):
                        self._drop(peer, now, None if fault is True else fault)
                if self._peers.keys() != set(self._addresses.current):
                    self._dial(now)
                core.on_time(now)
                self._exchange(now)
        except BaseException:
            # The exception may have come between two parts of a message, which would spoil the next.
            for peer in self._peers.values():
                self._drop(peer, now)
            raise

    def _exchange(self, now: float) -> None:
        again = True
        while again:
            again = False
            for address, peer in self._peers.items():
                try:
                    if not peer.exchange(self.core, now):
                        self._drop(peer, now)
                except ProtocolError as error:
                    message = f"{address} does not answer as a broker's client endpoint does: {error}"
                    self._drop(peer, now, Failure(UNAVAILABLE, message))
            # What one broker said may have given work to another.
            if len(self._peers) > 1:
                again = any(peer.can_send() for peer in self._peers.values())

    def close(self) -> None:
        self._addresses.close()
        self.before_change()
        while self._peers:
            self._peers.popitem()[1].close()
        self._changed()


class _Peer:
    """One broker's address, and the present connection to it."""

    def __init__(self, broker: BrokerState, credentials: Credentials | None) -> None:
        self.broker = broker
        self.dialer = Dialer(broker.address, credentials, _SEND_QUEUE)
        # On the clock of `ClientCore.awake`, as is `BrokerState.heard`.
        self._dialed = 0.0
        # A large message whose notice has gone, and which waits for room in the socket.
        self._announced: Parts | None = None
        self._full = False

    def dial(self, awake: float) -> None:
        _all_peers.add(self)
        if len(_all_peers) > _FEW_CONNECTIONS:
            raise_descriptor_limit()
        self.dialer.dial(_Context.instance()).send(self.broker.hello())
        self._dialed = awake

    def hang_up(self, dial_at: float) -> None:
        self.dialer.hang_up(dial_at)
        self._announced = None

    def can_send(self) -> bool:
        broker = self.broker
        return bool(broker.welcome and not self._full and (broker.control or broker.with_unsent))

    def exchange(self, core: ClientCore, now: float) -> bool:
        """Returns False if the broker has forgotten this connection."""
        if not (current := self.dialer.current):
            return True
        broker, socket = self.broker, current.socket
        while True:
            events = sockets.events(socket)
            if events & sockets.WRITABLE and self._announced:
                current.send(self._announced)
                self._announced = None
            elif events & sockets.WRITABLE and broker.welcome and (broker.control or broker.with_unsent):
                if parts := core.next_message(broker, clock()):
                    if notice := notice_for(parts):
                        self._announced, parts = parts, notice
                    current.send(parts)
            elif not events & sockets.READABLE:
                self._full = not events & sockets.WRITABLE
                return True
            elif not core.on_message(broker, sockets.receive(socket), now):
                return False

    def fault(self, awake: float) -> Failure | bool:
        """True if the connection is broken, or a `Failure` if dialing again is unlikely to help."""
        broker = self.broker
        quiet_since = broker.heard + broker.grace_s if broker.welcome else self._dialed
        if (trouble := self.dialer.trouble(broker.welcome, awake - quiet_since)) == "refused":
            message = (
                f"the broker at {broker.address} refused the connection; check that both sides use keys or "
                "neither does, that broker_key is this broker's, and that it lists this client's key"
            )
            return Failure(UNAUTHORIZED, message)
        return bool(trouble)

    def close(self) -> None:
        if current := self.dialer.current:
            # Consumers and producers elsewhere wait for these last messages, so give them time to find room.
            until = clock() + sockets.LINGER_MS / 1000
            for message in (*self.broker.control, Goodbye()) if self.broker.welcome else ():
                if current.socket.poll(sockets.poll_ms(until - clock()), zmq.POLLOUT):
                    current.send(encode(message))
            current.close(sockets.LINGER_MS if self.broker.welcome else 0)
        self.broker.arena.release()
