"""Sends replies to ZeroMQ requests. A reply keeps its reservation until ZeroMQ has passed it on.

A ROUTER socket cannot queue more for a slow reader than its high-water mark, and does not signal when that
peer has room again. So such replies wait here, and are retried on a timer.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from inferlane import InferenceError
from inferlane_gateway import log
from inferlane_gateway.memory.budget import OVERHEAD_BYTES, MemoryBudget, Reservation
from inferlane_gateway.memory.spool import StoredResponse
from inferlane_schemas.errors import OVERLOADED
from inferlane_schemas.wire.codec import Parts
from inferlane_transport import sockets

_RETRY_S = 0.005
# ZeroMQ keeps a reply in memory until it is written, so it gets only this many large ones per peer.
_LARGE_REPLIES = 2
# The high-water mark for each peer. Small replies in that queue no longer count against the budget.
_QUEUED_REPLIES = 16
# Refusals have no reservation, so their number is limited instead, over all peers.
_MAX_REFUSALS = 32_768


@dataclass(slots=True)
class IncomingRequest:
    """One ZeroMQ request, from its arrival until its reply has left."""

    _budget: MemoryBudget
    peer: bytes
    envelope: Parts
    parts: list[memoryview]
    # Done once the sender has closed its connection.
    gone: asyncio.Future[None] | None
    reservation: Reservation | None = None

    def admit(self) -> Reservation:
        """ZeroMQ cannot stop reading from one peer, so a peer that is past its share is refused."""
        caller, size = self._budget.caller(self.peer), sum(map(len, self.parts))
        if not self._budget.has_share(caller, size):
            raise InferenceError(
                OVERLOADED,
                f"this connection has {caller.requests} bytes of requests unanswered; read replies",
            )
        self.reservation = self._budget.admit(size, caller)
        return self.reservation


@dataclass(slots=True)
class _Reply:
    peer: bytes
    # The parts before the last, which alone can be large.
    head: Parts
    last: bytes | StoredResponse
    reservation: Reservation | None


class ReplySender:
    """Queues the replies that a peer has no room for, in order."""

    def __init__(self, router: sockets.Socket, after_send: Callable[[], None]) -> None:
        router.router_mandatory, router.sndhwm = 1, _QUEUED_REPLIES
        self._router = router
        self._after_send = after_send
        self._waiting: dict[bytes, deque[_Reply]] = {}
        self._refusals = 0
        # By peer: the replies that ZeroMQ has taken without a copy, and not yet written.
        self._unsent: dict[bytes, deque[tuple[zmq.MessageTracker, Reservation]]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def send(self, incoming: IncomingRequest, parts: list[bytes] | None) -> None:
        reservation, peer = incoming.reservation, incoming.peer
        incoming.parts.clear()
        if not parts or self._closed:
            if reservation:
                reservation.release()
            return
        reply = _Reply(peer, [*incoming.envelope, *parts[:-1]], parts[-1], reservation)
        if reservation:
            reservation.set_unread(len(parts[-1]))
        if peer in self._waiting or not self._try_send(reply):
            if reservation:
                reply.last = reservation.keep(parts[-1:])
            if reservation or self._refusals < _MAX_REFUSALS:
                self._refusals += not reservation
                self._waiting.setdefault(peer, deque()).append(reply)
            else:
                log.warning("dropped a refusal for a ZeroMQ sender that reads no replies")
        self._schedule_retry()

    def _try_send(self, reply: _Reply) -> bool:
        """False if the peer has no room now."""
        reservation, last = reply.reservation, reply.last
        if self._count_unsent(reply.peer) >= _LARGE_REPLIES:
            return False
        try:
            data = last.read(0, last.size) if isinstance(last, StoredResponse) else last
            if reservation and len(data) > OVERHEAD_BYTES:
                part = zmq.Frame(data, track=True, copy=False)
                self._router.send_multipart([*reply.head, part], zmq.NOBLOCK)
                assert part.tracker
                reservation.set_buffers(len(data))
                self._unsent.setdefault(reply.peer, deque()).append((part.tracker, reservation))
                return True
            sockets.send(self._router, [*reply.head, data])
        except InferenceError:
            # The budget has dropped the reply, and has logged that.
            pass
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
        if reservation:
            reservation.release()
        return True

    def _count_unsent(self, peer: bytes) -> int:
        """Release the reservations of a peer's large replies that have been written, and count the rest."""
        if not (unsent := self._unsent.get(peer)):
            return 0
        while unsent and unsent[0][0].done:
            unsent.popleft()[1].release()
        if not unsent:
            del self._unsent[peer]
        return len(unsent)

    def _schedule_retry(self) -> None:
        if (self._waiting or self._unsent) and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_RETRY_S, self._retry)
        self._after_send()

    def _retry(self) -> None:
        self._timer = None
        for peer in list(self._unsent):
            self._count_unsent(peer)
        for peer, replies in list(self._waiting.items()):
            while replies and self._try_send(replies[0]):
                self._refusals -= not replies.popleft().reservation
            if not replies:
                del self._waiting[peer]
        self._schedule_retry()

    def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()
