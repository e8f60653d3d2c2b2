"""A worker's connection to one broker.

It dials, registers, and serves once the broker's `Welcome` comes. Both sides then send heartbeats. If the
socket closes, or the broker falls silent or sends `Reset`, the worker drops all that broker's work and dials
again after a pause: nothing carries over to the next socket. To leave, the worker sends `Goodbye`, serves
until the broker's `Goodbye` confirms that no more jobs will come, and never dials again.
"""

import logging
import math
import mmap
from itertools import count
from pathlib import Path
from queue import SimpleQueue

import zmq
from msgspec.structs import replace

from inferlane_schemas.errors import UNAVAILABLE, ProtocolError
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure, Goodbye, Heartbeat, Reset, Shared, Welcome
from inferlane_schemas.wire.worker import DIALECT, Call, Jobs, Recall, Released, Reply, Standby
from inferlane_transport import shared_memory, sockets
from inferlane_transport.dialing import Credentials, Dialer
from inferlane_worker.assignment import Refusal
from inferlane_worker.io.arrivals import Arrivals
from inferlane_worker.io.pulse import PulseConnection
from inferlane_worker.worker import Worker

log = logging.getLogger("inferlane.worker")
Mailbox = SimpleQueue[tuple[Reply, Parts]]
NO_BROKER = Failure(UNAVAILABLE, "the worker lost its broker")
_REDIAL_S, _REDIAL_REFUSED_S = 0.1, 2.1
_COMPLAINTS = {
    "handshake": "the connection closed; check --secret-key and --broker-key",
    "closed": "the connection closed",
    "silent": "nothing answers",
}


def _memory_bytes() -> int:
    """Resident memory, where the system tells it."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


class Connection:
    def __init__(
        self,
        context: zmq.Context[sockets.Socket],
        endpoint: str,
        credentials: Credentials | None,
        worker: Worker,
        now: float,
    ) -> None:
        self.endpoint = endpoint
        self.welcome: Welcome | None = None
        # The broker has confirmed that it sends no more work.
        self.dismissed = False
        # Why the broker refused the worker, until it next sends a welcome.
        self.refusal: Refusal | None = None
        self._worker = worker
        self._credentials = credentials
        self._context = context
        self._decoder = codec.to_worker()
        # Credit bounds what a worker sends, so the socket needs no bound of its own.
        self.dialer = Dialer(endpoint, credentials, send_queue=0)
        # The last trouble that was logged, so that each redial does not repeat it.
        self._complaint = ""
        self._leaving = False
        # A function's calls of models that await their replies, by id.
        self._calls: dict[int, Mailbox] = {}
        self._call_ids = count()
        self._pulse: PulseConnection | None = None
        self._dial(now)

    @property
    def heartbeat_s(self) -> float:
        return self.welcome.heartbeat_ms / 1000 if self.welcome else 0.5

    @property
    def wake_at(self) -> float:
        return self._beat_at + self.heartbeat_s if self.dialer.current else self.dialer.dial_at

    def _dial(self, now: float) -> None:
        self.dialer.dial(self._context)
        self._pulse = PulseConnection(self.endpoint, self._credentials)
        self.broker = self._worker.add_broker(self._pulse.token, shared_memory.attach, shared_memory.create)
        self._arrivals = Arrivals()
        self._heard_at = self._beat_at = now

    def _drop(self, why: str, now: float, pause_s: float = _REDIAL_S) -> None:
        if why != self._complaint:
            what = "lost the broker" if self.welcome else "waiting for a broker"
            log.warning("%s at %s: %s", what, self.endpoint, why)
            self._complaint = why
        self.close(linger_ms=0, dial_at=math.inf if self._leaving else now + pause_s)

    def retry_later(self, refusal: Refusal, now: float) -> None:
        """For use after a refusal, while other brokers may still accept this worker."""
        self.refusal = refusal
        self._drop(str(refusal), now, _REDIAL_REFUSED_S)

    def leave(self) -> None:
        """Ask for no more work, and never dial again."""
        if self._leaving:
            return
        self._leaving = True
        if self.welcome:
            self._send(codec.encode(Goodbye()))
        else:
            self.close(linger_ms=0)

    def _send(self, parts: Parts) -> None:
        if current := self.dialer.current:
            if notice := codec.notice_for(parts):
                current.send(notice)
            current.send(parts)

    def call(self, call: Call, parts: Parts, left_s: float) -> Mailbox:
        """Ask for a model or a pipeline, for a running function. The reply will come in the mailbox."""
        ttl_ms = None if left_s == math.inf else max(0.0, left_s) * 1000
        call = replace(call, id=next(self._call_ids), ttl_ms=ttl_ms)
        mailbox = self._calls[call.id] = Mailbox()
        self._send(codec.compact(call, parts))
        return mailbox

    def send_due(self) -> None:
        if self.dialer.current:
            for parts in self._worker.outgoing(self.broker):
                self._send(parts)

    def exchange(self, now: float, unread_since: float, check: bool) -> None:
        """Send what is due and receive all that has come. `check` also looks for a break. Raises Refusal."""
        if self.dialer.is_due(now):
            self._dial(now)
        if not (current := self.dialer.current):
            return
        if now >= self._beat_at + self.heartbeat_s:
            self._beat_at, check = now, True
            if self.welcome:
                self._send(codec.encode(Heartbeat(_memory_bytes())))
            self.broker.mappings.unmap_idle(now)
        while True:
            self.send_due()
            if not sockets.readable(current.socket):
                break
            parts = sockets.receive(current.socket)
            self._heard_at = now
            if why := self._handle(parts, now, unread_since):
                self._drop(why, now)
                return
        if check:
            self._check(now)

    def _handle(self, parts: Parts, now: float, unread_since: float) -> str | None:
        """Returns the reason to drop the connection, if the message gives one."""
        try:
            message, payload = self._decoder.decode(parts)
        except ProtocolError as error:
            raise Refusal(
                f"{self.endpoint} does not answer as a broker's worker endpoint does ({error}); "
                "give the address of the broker's --worker-bind"
            ) from None
        match message:
            case Jobs():
                arrived = self._arrivals.time_of(message.sent, unread_since, now)
                try:
                    self._worker.on_jobs(self.broker, message, payload, arrived)
                except ProtocolError as error:
                    return str(error)
            case Heartbeat():
                self._heard_at += message.grace_s
            case Reply():
                if mailbox := self._calls.pop(message.id, None):
                    mailbox.put((message, payload))
            case Recall():
                self._worker.on_recall(self.broker, message)
            case Released():
                self.broker.lender.on_released(message)
            case Shared():
                self.broker.lender.arena.on_reply(message.accepted)
            case Standby():
                self._worker.on_standby(message)
            case Welcome():
                if message.dialect != DIALECT:
                    raise Refusal(
                        f"the broker at {self.endpoint} is of another release; install the same one for both"
                    )
                if self._complaint:
                    log.info("connected to the broker at %s", self.endpoint)
                self.welcome, self.refusal, self._complaint = message, None, ""
                if message.segment:
                    can_map = self.broker.mappings.map(message.segment, now) is not None
                    self._send(codec.encode(Shared(can_map)))
            case Goodbye():
                self.dismissed = True
            case Reset():
                return "it no longer knows this worker"
        return None

    def _check(self, now: float) -> None:
        trouble = self.dialer.trouble(self.welcome, now - self._heard_at)
        if trouble == "refused":
            raise Refusal(
                f"unauthorized: the broker at {self.endpoint} refused this worker; give --secret-key and "
                "--broker-key, and list the worker's public key under [security] workers"
            )
        if trouble:
            self._drop(_COMPLAINTS[trouble], now)

    def close(self, linger_ms: int = sockets.LINGER_MS, dial_at: float = math.inf) -> None:
        """Forget the connection and all its work: the broker has given that to others, or is gone."""
        if self.dialer.current:
            self._worker.remove_broker(self.broker)
        self.dialer.hang_up(dial_at, linger_ms if self.welcome else 0)
        if self._pulse:
            self._pulse.close()
        self._pulse = self.welcome = None
        while self._calls:
            number, mailbox = self._calls.popitem()
            mailbox.put((Reply(number, error=NO_BROKER), []))
