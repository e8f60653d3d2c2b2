"""One stream's messages that the server has not confirmed, within limits of age, count and bytes.

Past a limit the oldest messages become a gap, which stays at the front. A message leaves only when the server
confirms it. So one that turns into a gap while it is being sent is still confirmed, and the gap shrinks.
"""

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from inferlane_gateway.sinks.messages import NOT_TAKEN, Cause, Message, Position, gap

# Each epoch that passes during an outage has a gap. Beyond this many, the oldest become one open gap.
MAX_GAPS = 256


class Limits(NamedTuple):
    seconds: float
    bytes: int
    # As many as a broker's replay buffer holds by default.
    messages: int = 65_536


class Backlog:
    def __init__(self, stream: str, limits: Limits) -> None:
        self._confirmed: Position | None = None
        self._stream, self._limits = stream, limits
        self._gaps: deque[Message] = deque()
        # Each with the time at which it expires.
        self._kept: deque[tuple[Message, float]] = deque()
        self._bytes = 0

    def __iter__(self) -> Iterator[Message]:
        return chain(self._gaps, (message for message, _ in self._kept))

    def __len__(self) -> int:
        return len(self._gaps) + len(self._kept)

    @property
    def position(self) -> Position | None:
        """Where a successor would have to start."""
        first = next(iter(self), None)
        return Position(first.epoch, first.seq) if first else self._confirmed

    def has_room(self, message: Message) -> bool:
        fits = self._bytes + len(message.payload) <= self._limits.bytes
        return not self._kept or (fits and len(self._kept) < self._limits.messages)

    def add(self, message: Message, now: float) -> None:
        if not (rest := self._unconfirmed(message)):
            return
        self.expire(now)
        while not self.has_room(rest):
            self._drop_oldest(NOT_TAKEN)
        self._kept.append((rest, now + self._limits.seconds))
        self._bytes += len(rest.payload)

    def expire(self, now: float) -> None:
        while self._kept and self._kept[0][1] <= now:
            self._drop_oldest(NOT_TAKEN)

    def give_up(self, message: Message, cause: Cause) -> None:
        """Turn the first message into a gap, unless it has become one meanwhile."""
        if self._kept and self._kept[0][0] is message:
            self._drop_oldest(cause)

    def _drop_oldest(self, cause: Cause) -> None:
        oldest = self._pop()
        if self._gaps and oldest.follows(self._gaps[-1]):
            oldest = gap(self._stream, oldest.epoch, self._gaps.pop().seq, oldest.end, cause)
        elif not oldest.cause:
            oldest = gap(self._stream, oldest.epoch, oldest.seq, oldest.end, cause)
        self._gaps.append(oldest)
        if len(self._gaps) > MAX_GAPS:
            first = self._gaps.popleft()
            self._gaps[0] = gap(self._stream, first.epoch, first.seq, first.seq, NOT_TAKEN)

    def put_first(self, missing: Message) -> None:
        self._gaps.appendleft(missing)

    def confirm(self, position: Position, sent: Message) -> None:
        """The server has all of that epoch before the position, which may lie beyond what has been added.

        No position passes an open gap, so one leaves by being the message that was `sent` there.
        """
        self._confirmed = position
        if sent.is_open and sent.seq == position.seq and sent is next(iter(self), None):
            self._remove_first()
        while (first := next(iter(self), None)) and (rest := self._unconfirmed(first)) is not first:
            self._remove_first()
            if rest:
                self._gaps.appendleft(rest)

    def _remove_first(self) -> None:
        if self._gaps:
            self._gaps.popleft()
        else:
            self._pop()

    def _pop(self) -> Message:
        message, _ = self._kept.popleft()
        self._bytes -= len(message.payload)
        return message

    def _unconfirmed(self, message: Message) -> Message | None:
        confirmed = self._confirmed
        if not confirmed or message.epoch != confirmed.epoch or message.seq >= confirmed.seq:
            return message
        if message.cause and (message.is_open or message.end > confirmed.seq):
            end = max(message.end, confirmed.seq)
            return gap(self._stream, message.epoch, confirmed.seq, end, message.cause)
        return None
