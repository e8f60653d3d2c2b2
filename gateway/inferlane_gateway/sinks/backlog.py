"""One stream's messages that the server has not confirmed, within limits of age, count and bytes.

Past a limit the oldest messages become a gap, which stays at the front. A message leaves only when the server
confirms it. So one that turns into a gap while it is being sent is still confirmed, and the gap shrinks.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from inferlane_gateway.sinks.messages import NOT_TAKEN, Cause, Message, Position, gap

# There is a gap for each epoch that passes during an outage.
MAX_GAPS = 256


class Limits(NamedTuple):
    seconds: float
    bytes: int
    # As many as a broker's replay buffer holds by default.
    messages: int = 65_536


class Backlog:
    def __init__(self, stream: str, limits: Limits, on_forgotten: Callable[[Message, float], None]) -> None:
        """`on_forgotten` gets each gap that the server will never hear of."""
        self.confirmed: Position | None = None
        self._stream, self._limits, self._on_forgotten = stream, limits, on_forgotten
        self._gaps: deque[Message] = deque()
        # Each with the time at which it expires.
        self._kept: deque[tuple[Message, float]] = deque()
        self._bytes = 0

    def __iter__(self) -> Iterator[Message]:
        return chain(self._gaps, (message for message, _ in self._kept))

    def __len__(self) -> int:
        return len(self._gaps) + len(self._kept)

    def has_room(self, message: Message) -> bool:
        fits = self._bytes + len(message.payload) <= self._limits.bytes
        return not self._kept or (fits and len(self._kept) < self._limits.messages)

    def add(self, message: Message, now: float) -> None:
        if not (rest := self._unconfirmed(message)):
            return
        self.expire(now)
        while not self.has_room(rest):
            self.drop_oldest(NOT_TAKEN, now)
        self._kept.append((rest, now + self._limits.seconds))
        self._bytes += len(rest.payload)

    def expire(self, now: float) -> None:
        while self._kept and self._kept[0][1] <= now:
            self.drop_oldest(NOT_TAKEN, now)

    def give_up(self, message: Message, cause: Cause, now: float) -> None:
        """Turn the first message into a gap, unless it has become one meanwhile."""
        if self._kept and self._kept[0][0] is message:
            self.drop_oldest(cause, now)

    def drop_oldest(self, cause: Cause, now: float) -> None:
        oldest = self._pop()
        seq = oldest.seq
        if self._gaps and (self._gaps[-1].epoch, self._gaps[-1].end) == (oldest.epoch, seq):
            seq = self._gaps.pop().seq
        elif oldest.cause:
            cause = oldest.cause
        self._gaps.append(gap(self._stream, oldest.epoch, seq, oldest.end, cause))
        if len(self._gaps) > MAX_GAPS:
            self._on_forgotten(self._gaps.popleft(), now)

    def put_first(self, missing: Message) -> None:
        self._gaps.appendleft(missing)

    def confirm(self, position: Position) -> None:
        """The server has all of that epoch before the position, which may lie beyond what has been added."""
        self.confirmed = position
        while (first := next(iter(self), None)) and (rest := self._unconfirmed(first)) is not first:
            if self._gaps:
                self._gaps.popleft()
            else:
                self._pop()
            if rest:
                self._gaps.appendleft(rest)

    def _pop(self) -> Message:
        message, _ = self._kept.popleft()
        self._bytes -= len(message.payload)
        return message

    def _unconfirmed(self, message: Message) -> Message | None:
        confirmed = self.confirmed
        if not confirmed or message.epoch != confirmed.epoch or message.seq >= confirmed.seq:
            return message
        if message.cause and message.end > confirmed.seq:
            return gap(self._stream, message.epoch, confirmed.seq, message.end, message.cause)
        return None
