"""Replies to ZeroMQ requests. Each keeps its claim until ZeroMQ has passed it on.

A ROUTER socket drops what a slow reader has no room for, and does not say when one peer has room again.
So such replies wait here, and are tried again on a timer.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from inferlane import InferenceError
from inferlane_gateway.memory.budget import OVERHEAD_BYTES, Claim, Room
from inferlane_gateway.memory.spool import Body
from inferlane_schemas.errors import OVERLOADED
from inferlane_schemas.wire.codec import Parts
from inferlane_transport import sockets

log = logging.getLogger("inferlane.gateway")

_RETRY_S = 0.005
# ZeroMQ keeps a reply in memory until it has left, so it is given this many large ones for a peer at a time.
_LARGE_REPLIES = 2
# ZeroMQ holds this many replies for one peer. Those within a request's overhead no longer count by then.
_QUEUED_REPLIES = 16
# Refusals have no claim, so their number is limited instead, over all peers.
_MAX_REFUSALS = 32_768


class Exchange:
    """One request, from its arrival until its reply has left."""

    __slots__ = ("_room", "claim", "envelope", "gone", "parts", "peer")

    def __init__(
        self, room: Room, envelope: Parts, parts: list[memoryview], gone: asyncio.Future[None] | None = None
    ) -> None:
        self.peer = bytes(envelope[0])
        self.envelope = envelope
        self.parts = parts
        # Done once the sender has closed its connection.
        self.gone = gone
        self.claim: Claim | None = None
        self._room = room

    def admit(self) -> Claim:
        """ZeroMQ cannot stop reading from one peer, so a peer that is past its share is refused."""
        caller, size = self._room.caller(self.peer), sum(map(len, self.parts))
        if not self._room.has_share(caller, size):
            raise InferenceError(
                OVERLOADED,
                f"this connection has {caller.requests} bytes of requests unanswered; read replies",
            )
        self.claim = self._room.claim(size, caller)
        return self.claim


@dataclass(slots=True)
class _Reply:
    peer: bytes
    # The parts before the last, which alone can be large.
    head: Parts
    last: bytes | Body
    claim: Claim | None


class Outbox:
    def __init__(self, router: sockets.Socket, after_send: Callable[[], None]) -> None:
        router.router_mandatory, router.sndhwm = 1, _QUEUED_REPLIES
        self._router = router
        self._after_send = after_send
        self._waiting: dict[bytes, deque[_Reply]] = {}
        self._refusals = 0
        # By peer: the replies that ZeroMQ has taken without a copy, and not yet written.
        self._leaving: dict[bytes, deque[tuple[zmq.MessageTracker, Claim]]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def send(self, exchange: Exchange, parts: list[bytes] | None) -> None:
        claim, peer = exchange.claim, exchange.peer
        exchange.parts.clear()
        if not parts or self._closed:
            if claim:
                claim.release()
            return
        reply = _Reply(peer, [*exchange.envelope, *parts[:-1]], parts[-1], claim)
        if claim:
            claim.settle(len(parts[-1]))
        if peer in self._waiting or not self._try(reply):
            if claim:
                reply.last = claim.keep(parts[-1:])
            if claim or self._refusals < _MAX_REFUSALS:
                self._refusals += not claim
                self._waiting.setdefault(peer, deque()).append(reply)
            else:
                log.warning("dropped a refusal for a ZeroMQ sender that reads no replies")
        self._carry_on()

    def _try(self, reply: _Reply) -> bool:
        """False if the peer has no room now."""
        claim, last = reply.claim, reply.last
        if self._note_left(reply.peer) >= _LARGE_REPLIES:
            return False
        try:
            data = last.read(0, last.size) if isinstance(last, Body) else last
            if claim and len(data) > OVERHEAD_BYTES:
                part = zmq.Frame(data, track=True, copy=False)
                self._router.send_multipart([*reply.head, part], zmq.NOBLOCK)
                assert part.tracker
                claim.hand_over(len(data))
                self._leaving.setdefault(reply.peer, deque()).append((part.tracker, claim))
                return True
            sockets.send(self._router, [*reply.head, data])
        except InferenceError:
            # The room has dropped the reply, and has logged that.
            pass
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
        if claim:
            claim.release()
        return True

    def _note_left(self, peer: bytes) -> int:
        """Release the claims of a peer's large replies that have left, and count those that have not."""
        if not (leaving := self._leaving.get(peer)):
            return 0
        while leaving and leaving[0][0].done:
            leaving.popleft()[1].release()
        if not leaving:
            del self._leaving[peer]
        return len(leaving)

    def _carry_on(self) -> None:
        if (self._waiting or self._leaving) and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_RETRY_S, self._retry)
        self._after_send()

    def _retry(self) -> None:
        self._timer = None
        for peer in list(self._leaving):
            self._note_left(peer)
        for peer, replies in list(self._waiting.items()):
            while replies and self._try(replies[0]):
                self._refusals -= not replies.popleft().claim
            if not replies:
                del self._waiting[peer]
        self._carry_on()

    def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()
