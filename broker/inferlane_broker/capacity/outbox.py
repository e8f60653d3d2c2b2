"""The messages that the broker has decided to send, until they have left the process.

ZeroMQ queues messages for a peer that does not read, and counts them but not their bytes. So some messages
carry a receipt, which the server hands back once ZeroMQ has written them out. Until then their bytes stay
charged, and a connection with too many of them is given no more outcomes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import Struct

from inferlane_broker.capacity.admission import Admission, Usage
from inferlane_schemas.wire.client import Hello, Outcome, Outcomes
from inferlane_schemas.wire.codec import Parts, compact, encode
from inferlane_schemas.wire.common import Message, Welcome

_OUTCOMES_PER_MESSAGE = 256
# Each receipt wakes a thread, so a client gets one only after this many bytes.
RECEIPT_BYTES = 256 << 10
_PLAIN = (False, False)
Waiter = Callable[[float], None]


class Send(Struct, gc=False):
    to_worker: bool
    peer: bytes
    parts: Parts
    # If above 0, `Broker.on_sent` must be given this once the message has left, or could not be sent.
    receipt: int = 0


class _Turn(Struct, gc=False):
    """What one client gets in this turn: any `full` messages, and then one of the rest."""

    outcomes: list[Outcome]
    parts: Parts
    full: list[Send] | None = None
    receipt: int = 0
    released: tuple[int, ...] = ()
    forfeited: tuple[int, ...] = ()


@dataclass(slots=True)
class _Backlog:
    """The bytes that wait in one client's socket, and the callbacks to call once they have left."""

    bytes: int = 0
    waiters: dict[Waiter, None] = field(default_factory=dict)


class Outbox:
    """A turn's outcomes for one client share a message, sent after that client's other messages."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._usage = Usage()
        self._sends: list[Send] = []
        self._turns: dict[bytes, _Turn] = {}
        self._backlogs: dict[bytes, _Backlog] = {}
        # For each client, the bytes sent since its last receipt.
        self._uncounted: dict[bytes, int] = {}
        # For each client that reads them, whether to pack and to fold its outcomes.
        self._forms: dict[bytes, tuple[bool, bool]] = {}

    def greet(self, peer: bytes, hello: Hello) -> None:
        self._forms[peer] = (hello.packed, hello.folded)

    def to_client(self, peer: bytes, message: Message) -> None:
        self._sends.append(Send(False, peer, encode(message)))

    def to_worker(self, peer: bytes, message: Message, payload: Parts | None = None) -> None:
        self._sends.append(Send(True, peer, compact(message, payload or ())))

    def welcome_worker(self, peer: bytes, welcome: Welcome) -> None:
        """In the plain form, which a worker of any release reads, so that it can name the mismatch."""
        self._sends.append(Send(True, peer, encode(welcome)))

    def _turn(self, peer: bytes) -> _Turn:
        if not (turn := self._turns.get(peer)):
            turn = self._turns[peer] = _Turn([], [])
        return turn

    def outcome(self, peer: bytes, outcome: Outcome, parts: Parts, size: int = 0) -> None:
        """Queue an outcome. `size` bytes are charged until the outcome has left."""
        if not (turn := self._turns.get(peer)):
            turn = self._turns[peer] = _Turn([], [])
        elif len(turn.outcomes) >= _OUTCOMES_PER_MESSAGE:
            message = encode(Outcomes(turn.outcomes), turn.parts, *self._forms.get(peer, _PLAIN))
            turn.outcomes, turn.parts, turn.full = [], [], turn.full or []
            turn.full.append(Send(False, peer, message))
        turn.outcomes.append(outcome)
        turn.parts += parts
        size += self._uncounted.get(peer, 0)
        if size >= RECEIPT_BYTES:
            turn.receipt += size
            self._backlogs.setdefault(peer, _Backlog()).bytes += size
            self._admission.charge_unread(self._usage, size)
            size = 0
        self._uncounted[peer] = size

    def end_lease(self, peer: bytes, lease: int, reusable: bool) -> None:
        if reusable:
            self._turn(peer).released += (lease,)
        else:
            self._turn(peer).forfeited += (lease,)

    def has_room(self, peer: bytes, waiter: Waiter) -> bool:
        """Whether the client may be sent more. If not, `waiter` is called when that may have changed."""
        if not (backlog := self._backlogs.get(peer)) or self._is_short(backlog):
            return True
        backlog.waiters[waiter] = None
        return False

    def _is_short(self, backlog: _Backlog) -> bool:
        return backlog.bytes <= self._admission.backlog_bytes

    def on_sent(self, peer: bytes, receipt: int, now: float) -> None:
        backlog = self._backlogs[peer]
        backlog.bytes -= receipt
        self._admission.charge_unread(self._usage, -receipt)
        # A waiter that fills the socket again goes to the back, so that a connection's streams take turns.
        while backlog.waiters and self._is_short(backlog):
            waiter = next(iter(backlog.waiters))
            del backlog.waiters[waiter]
            waiter(now)
        if not backlog.bytes:
            del self._backlogs[peer]

    def forget(self, peer: bytes) -> None:
        """The client is gone. What ZeroMQ still holds for it stays charged."""
        self._uncounted.pop(peer, None)
        self._forms.pop(peer, None)
        if backlog := self._backlogs.get(peer):
            backlog.waiters.clear()

    def take(self) -> list[Send]:
        sends, self._sends = self._sends, []
        for peer, turn in self._turns.items():
            if turn.full:
                sends += turn.full
            packs, folds = self._forms.get(peer, _PLAIN)
            message = encode(Outcomes(turn.outcomes, turn.released, turn.forfeited), turn.parts, packs, folds)
            sends.append(Send(False, peer, message, turn.receipt))
        self._turns.clear()
        return sends

    def validate(self) -> int:
        """Returns the bytes that wait in sockets."""
        assert all(backlog.bytes > 0 for backlog in self._backlogs.values()), "a backlog awaits no receipt"
        return sum(backlog.bytes for backlog in self._backlogs.values())
