"""A client's connection: moves messages between `ClientCore` and a socket, and dials again when it breaks."""

import secrets
import time
from collections.abc import Callable
from pathlib import Path

import zmq

from inferlane.core import ClientCore
from inferlane_schemas import keys, transport
from inferlane_schemas.codec import Frames, encode, notice_for
from inferlane_schemas.errors import UNAUTHORIZED, UNAVAILABLE, ProtocolError, SetupError
from inferlane_schemas.messages import Failure, Goodbye
from inferlane_schemas.transport import Dialer

clock = time.monotonic

_REDIAL_S = 0.05
_REDIAL_BARRED_S = 1.0
_NO_WELCOME_S = 3.0
# Few, so that requests wait here, where they can still be joined or dropped.
_SEND_QUEUE = 8


class Link:
    """Not thread-safe, and never blocks. Call `pump` when one of `fds` is readable, and at `wake_at`."""

    def __init__(
        self,
        endpoint: str,
        key: str | Path | None,
        broker_key: str | Path | None,
        patience_s: float,
        shared_mb: float,
    ) -> None:
        endpoint = endpoint if isinstance(endpoint, str) else endpoint[0]
        if not patience_s > 0:
            raise ValueError(f"unavailable_after_s must be above 0, got {patience_s}")
        if not 0 <= shared_mb <= 8192:
            raise ValueError(f"shared_memory_mb must be from 0 to 8192, got {shared_mb}")
        self.core = ClientCore(
            secrets.token_hex(16), endpoint, patience_s, clock(), int(shared_mb * (1 << 20))
        )
        # Called while `fds` are still open, for whoever must stop watching them.
        self.before_hangup: Callable[[], None] = lambda: None
        self._dialer: Dialer | None = None
        self._dialed = self._dial_at = 0.0
        self._broken_handshakes = 0
        # A large message whose notice has gone, and which waits for room in the socket.
        self._announced: Frames | None = None
        try:
            self._credentials = keys.read_credentials(key, broker_key)
            self._dial(clock())
        except SetupError as error:
            raise ValueError(str(error)) from None

    @property
    def fds(self) -> tuple[int, ...]:
        return self._dialer.fds if self._dialer else ()

    @property
    def wake_at(self) -> float:
        return self.core.next_wake() if self._dialer else min(self.core.next_wake(), self._dial_at)

    def _dial(self, now: float) -> None:
        self._dialer = Dialer(zmq.Context.instance(), self.core.endpoint, self._credentials, _SEND_QUEUE)
        self._dialed = now
        self._dialer.send(self.core.hello())

    def _drop(self, now: float, barred: Failure | None = None) -> None:
        if self._dialer:
            self.before_hangup()
            self._dialer.close()
        self._dialer, self._dial_at = None, now + (_REDIAL_BARRED_S if barred else _REDIAL_S)
        self._announced = None
        self.core.on_disconnected(barred)

    def pump(self, check: bool = False) -> None:
        """Do all that can be done now. `check` also looks at the connection's health."""
        core, now = self.core, clock()
        if not self._dialer and now >= self._dial_at:
            self._dial(now)
        try:
            # Answers that have arrived count before the clock does.
            self._exchange(now)
            if check or now >= core.next_wake():
                self._check(now)
                core.on_time(now)
                self._exchange(now)
        except BaseException:
            # Ctrl-C can land between two frames of a message, which would spoil the next.
            self._drop(now)
            raise

    def _exchange(self, now: float) -> None:
        if not (dialer := self._dialer):
            return
        core, socket = self.core, dialer.socket
        while True:
            events = transport.events(socket)
            if events & transport.WRITABLE and self._announced:
                dialer.send(self._announced)
                self._announced = None
            elif events & transport.WRITABLE and core.welcome and (core.control or core.with_unsent):
                if frames := core.next_message(clock()):
                    if notice := notice_for(frames):
                        self._announced, frames = frames, notice
                    dialer.send(frames)
            elif not (events & transport.READABLE and self._receive(socket, now)):
                return

    def _receive(self, socket: transport.Socket, now: float) -> bool:
        try:
            if self.core.on_message(transport.receive(socket), now):
                return True
            self._drop(now)
        except ProtocolError as error:
            message = f"{self.core.endpoint} does not answer as a broker's client endpoint does: {error}"
            self._drop(now, Failure(UNAVAILABLE, message))
        return False

    def _check(self, now: float) -> None:
        if not self._dialer:
            return
        core, trouble = self.core, self._dialer.trouble()
        if core.welcome:
            self._broken_handshakes = 0
        elif trouble == "handshake":
            self._broken_handshakes += 1
        if trouble == "refused" or (trouble and self._broken_handshakes >= transport.BROKEN_HANDSHAKES):
            message = (
                f"the broker at {core.endpoint} refused the connection; check that both sides use keys or "
                "neither does, that broker_key is this broker's, and that it lists this client's key"
            )
            self._drop(now, Failure(UNAUTHORIZED, message))
        elif trouble:
            self._drop(now)
        elif core.welcome:
            if now - core.heard > core.welcome.silence_ms / 1000 + core.grace_s:
                self._drop(now)
        elif now - self._dialed > _NO_WELCOME_S:
            self._drop(now)

    def close(self) -> None:
        if dialer := self._dialer:
            if self.core.welcome and transport.events(dialer.socket) & transport.WRITABLE:
                dialer.send(encode(Goodbye()))
            self.before_hangup()
            dialer.close(transport.LINGER_MS if self.core.welcome else 0)
        self._dialer, self._dial_at, self._announced = None, float("inf"), None
        self.core.arena.release()
