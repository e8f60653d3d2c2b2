"""Replies to ZeroMQ requests. Each keeps its claim until ZeroMQ has passed it on.

A ROUTER socket drops what a slow reader has no room for, and does not say when one peer has room again.
So such replies wait here, and are tried again on a timer.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

import zmq

from inferlane import InferenceError
from inferlane_gateway.room import OVERHEAD_BYTES, Claim, Room
from inferlane_schemas import transport
from inferlane_schemas.codec import Frames
from inferlane_schemas.errors import OVERLOADED

log = logging.getLogger("inferlane.gateway")

_RETRY_S = 0.005
# ZeroMQ holds this many replies for one peer. Those within a request's overhead no longer count by then.
_QUEUED_REPLIES = 16
# Refusals have no claim, so their number is limited instead, over all peers.
_MAX_REFUSALS = 32_768


class Exchange:
    """One request, from its arrival until its reply has left."""

    __slots__ = ("_room", "claim", "envelope", "frames", "gone", "peer")

    def __init__(
        self, room: Room, envelope: Frames, frames: list[memoryview], gone: asyncio.Future[None] | None = None
    ) -> None:
        self.peer = bytes(envelope[0])
        self.envelope = envelope
        self.frames = frames
        # Done once the sender has closed its connection.
        self.gone = gone
        self.claim: Claim | None = None
        self._room = room

    def admit(self) -> Claim:
        """ZeroMQ cannot stop reading from one peer, so a peer that is past its share is refused."""
        caller, size = self._room.caller(self.peer), sum(map(len, self.frames))
        if not self._room.has_share(caller, size):
            raise InferenceError(
                OVERLOADED,
                f"this connection has {caller.requests} bytes of requests unanswered; read replies",
            )
        self.claim = self._room.claim(size, caller)
        return self.claim


class Outbox:
    def __init__(self, router: transport.Socket, after_send: Callable[[], None]) -> None:
        router.router_mandatory, router.sndhwm = 1, _QUEUED_REPLIES
        self._router = router
        self._after_send = after_send
        self._waiting: dict[bytes, deque[tuple[Frames, Claim | None]]] = {}
        self._refusals = 0
        # Replies that ZeroMQ has taken without a copy, and not yet written.
        self._leaving: list[tuple[zmq.MessageTracker, Claim]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def send(self, exchange: Exchange, parts: list[bytes] | None) -> None:
        claim, peer = exchange.claim, exchange.peer
        exchange.frames.clear()
        if not parts or self._closed:
            if claim:
                claim.release()
            return
        if claim:
            claim.settle(sum(map(len, parts)))
        message: Frames = [*exchange.envelope, *parts]
        if peer in self._waiting or not self._try(message, claim):
            if claim or self._refusals < _MAX_REFUSALS:
                self._refusals += not claim
                self._waiting.setdefault(peer, deque()).append((message, claim))
            else:
                log.warning("dropped a refusal for a ZeroMQ sender that reads no replies")
        self._carry_on()

    def _try(self, message: Frames, claim: Claim | None) -> bool:
        """False if the peer has no room now."""
        try:
            if claim and len(message[-1]) > OVERHEAD_BYTES:
                last = zmq.Frame(message[-1], track=True, copy=False)
                self._router.send_multipart([*message[:-1], last], zmq.NOBLOCK)
                assert last.tracker
                self._leaving.append((last.tracker, claim))
                return True
            transport.send(self._router, message)
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
        if claim:
            claim.release()
        return True

    def _carry_on(self) -> None:
        if (self._waiting or self._leaving) and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_RETRY_S, self._retry)
        self._after_send()

    def _retry(self) -> None:
        self._timer = None
        for peer, replies in list(self._waiting.items()):
            while replies and self._try(*replies[0]):
                self._refusals -= not replies.popleft()[1]
            if not replies:
                del self._waiting[peer]
        leaving, self._leaving = self._leaving, []
        for tracker, claim in leaving:
            if tracker.done:
                claim.release()
            else:
                self._leaving.append((tracker, claim))
        self._carry_on()

    def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()
