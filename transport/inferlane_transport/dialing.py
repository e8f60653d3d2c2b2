"""Connecting to a broker, and connecting again when that fails. Clients and workers do both alike.

ZeroMQ would reconnect a socket silently, and the messages lost meanwhile would go unnoticed. So each
connection gets a socket of its own, and its owner starts the dialogue afresh on the next one.
"""

from dataclasses import dataclass
from typing import Literal

import zmq

from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Welcome
from inferlane_transport import sockets
from inferlane_transport.addresses import check_endpoint
from inferlane_transport.sockets import Socket

# Why a connection is given up: our key was refused, the handshake broke off, it closed, or nothing arrives.
Trouble = Literal["refused", "handshake", "closed", "silent"]
_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
# A wrong broker key shows only as a handshake that breaks off, and so does a broker dying at that moment.
# This many in a row count as a refusal.
_BROKEN_HANDSHAKES = 3
_NO_WELCOME_S = 3.0


@dataclass(frozen=True, repr=False)
class Credentials:
    """CURVE keys, as Z85 text: this peer's pair and the broker's public key."""

    public: bytes
    secret: bytes
    broker: bytes


class BrokerSocket:
    """One connection to a broker, with a monitor that reports its end. It never reconnects."""

    def __init__(
        self, context: zmq.Context[Socket], endpoint: str, credentials: Credentials | None, send_queue: int
    ) -> None:
        check_endpoint(endpoint)
        self.socket = context.socket(zmq.DEALER)
        self.socket.sndhwm = send_queue
        self.socket.ipv6 = "[" in endpoint
        if credentials:
            self.socket.curve_publickey = credentials.public
            self.socket.curve_secretkey = credentials.secret
            self.socket.curve_serverkey = credentials.broker
        try:
            self.monitor = sockets.monitor(
                self.socket, zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | _REFUSALS
            )
        except zmq.ZMQError:
            self.socket.close(0)
            raise
        # Both descriptors are edge-triggered: wait on them only after `readable` and `trouble` found nothing.
        self.fds = (self.socket.fileno(), self.monitor.fileno())
        try:
            self.socket.connect(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise SetupError(f"cannot connect to {quoted(endpoint)}: {error.strerror}") from None

    def send(self, parts: Parts) -> None:
        """The caller ensures room. After a failed handshake the message is lost, and `trouble` says so."""
        try:
            sockets.send(self.socket, parts)
        except zmq.Again:
            return

    def trouble(self) -> Trouble | None:
        if not sockets.readable(self.monitor):
            return None
        event, _, _ = sockets.next_event(self.monitor)
        if event & _REFUSALS:
            return "refused"
        return "closed" if event == zmq.EVENT_DISCONNECTED else "handshake"

    def close(self, linger_ms: int = 0) -> None:
        self.socket.disable_monitor()
        self.monitor.close(0)
        self.socket.close(linger_ms)


class Dialer:
    """The series of connections to one endpoint: the present one, or else the time of the next attempt."""

    def __init__(self, endpoint: str, credentials: Credentials | None, send_queue: int) -> None:
        self.current: BrokerSocket | None = None
        self.dial_at = 0.0
        self._settings = (endpoint, credentials, send_queue)
        self._broken_handshakes = 0

    @property
    def fds(self) -> tuple[int, ...]:
        return self.current.fds if self.current else ()

    def is_due(self, now: float) -> bool:
        return not self.current and now >= self.dial_at

    def dial(self, context: zmq.Context[Socket]) -> BrokerSocket:
        self.current = BrokerSocket(context, *self._settings)
        return self.current

    def hang_up(self, dial_at: float, linger_ms: int = 0) -> None:
        if self.current:
            self.current.close(linger_ms)
        self.current, self.dial_at = None, dial_at

    def trouble(self, welcome: Welcome | None, silent_s: float) -> Trouble | None:
        """Why the present connection must be given up, or None. `welcome` is the one that came on it."""
        if not self.current:
            return None
        trouble = self.current.trouble()
        self._broken_handshakes = 0 if welcome else self._broken_handshakes + (trouble == "handshake")
        if trouble:
            return "refused" if self._broken_handshakes >= _BROKEN_HANDSHAKES else trouble
        return "silent" if silent_s > (welcome.silence_ms / 1000 if welcome else _NO_WELCOME_S) else None
