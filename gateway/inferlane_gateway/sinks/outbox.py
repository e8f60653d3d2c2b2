"""A sink's decisions: what to send next, when to try again, and what to give up.

Streams take turns. While the server works, a full backlog makes its reader wait, and the broker's replay
buffer holds the rest. While the server fails, readers go on and the oldest messages become a gap.

Many servers just close the connection on a message that is too large. So a message that is larger than any
that this connection has carried travels alone. If it breaks several connections in a row, it becomes a gap.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice

from inferlane_gateway.sinks.backlog import Backlog, Limits
from inferlane_gateway.sinks.messages import FORGOTTEN, OVER_SERVERS_LIMIT, STOPPED, Message, Position, gap
from inferlane_gateway.sinks.reports import Reports
from inferlane_gateway.sinks.server import NoReply, Refused, ServerError, TooLarge

# A link of 60 kB/s carries a batch within the server's timeout.
BATCH_MESSAGES = 128
BATCH_BYTES = 256 << 10
STRIKES = 3
# A message up to this size is never blamed for a broken connection.
_SMALL_BYTES = 1024
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 4.0


@dataclass
class _Retry:
    """Exponential back-off. `pause_s` is 0 while all is well."""

    pause_s: float = 0.0
    at: float = -math.inf

    def fail(self, now: float) -> None:
        self.pause_s = min(max(2 * self.pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        self.at = now + self.pause_s


@dataclass
class _Lane:
    backlog: Backlog
    retry: _Retry = field(default_factory=_Retry)
    # How many connections in a row broke while they carried this stream's first message alone.
    strikes: int = 0


class Outbox:
    def __init__(self, streams: Iterable[str], limits: Limits, reports: Reports) -> None:
        self._lanes = {stream: _Lane(Backlog(stream, limits)) for stream in streams}
        self._turns = deque(self._lanes.values())
        self._reports = reports
        self._retry = _Retry()
        self._largest_carried = 0

    @property
    def is_empty(self) -> bool:
        return not any(lane.backlog for lane in self._turns)

    @property
    def positions(self) -> dict[str, Position]:
        """Each stream's first result that the server has not confirmed."""
        return {name: at for name, lane in self._lanes.items() if (at := lane.backlog.position)}

    @property
    def trouble(self) -> str | None:
        """Why some stream cannot be published now, or None."""
        return self._reports.latest_trouble

    # Readers

    def accepts(self, message: Message) -> bool:
        """False if the reader should wait, because the server is about to make room."""
        lane = self._lanes[message.stream]
        return bool(self._retry.pause_s or lane.retry.pause_s) or lane.backlog.has_room(message)

    def add(self, message: Message, now: float) -> None:
        self._lanes[message.stream].backlog.add(message, now)

    # The sender

    def may_connect(self, now: float) -> bool:
        return now >= self._retry.at

    def on_connected(self) -> None:
        self._largest_carried = 0
        # A server that answers may still hang on writes, so any waiting message must pass first.
        if self.is_empty:
            self._on_working()

    def on_unreachable(self, error: ServerError, now: float) -> None:
        for lane in self._turns:
            lane.strikes = 0
        self._on_down(error, now)

    def next_batch(self, now: float) -> list[Message]:
        self._reports.tick(now)
        for _ in range(len(self._turns)):
            lane = self._turns[0]
            self._turns.rotate(-1)
            lane.backlog.expire(now)
            if lane.backlog and now >= lane.retry.at:
                return self._batch_of(lane.backlog)
        return []

    def on_sent(self, batch: Sequence[Message], needed_seq: int, now: float) -> None:
        first, lane = batch[0], self._lanes[batch[0].stream]
        self._on_working()
        self._reports.recovered(first.stream)
        lane.retry, lane.strikes = _Retry(), 0
        self._largest_carried = max(self._largest_carried, len(first.payload))
        lane.backlog.confirm(Position(first.epoch, needed_seq), first)
        if needed_seq < first.seq:
            lane.backlog.put_first(gap(first.stream, first.epoch, needed_seq, first.seq, FORGOTTEN))
        elif needed_seq == batch[-1].end:
            for message in batch:
                if message.cause:
                    self._reports.gap(message, now)

    def on_failed(self, batch: Sequence[Message], error: ServerError, now: float) -> None:
        first, lane = batch[0], self._lanes[batch[0].stream]
        size, hung = len(first.payload), isinstance(error, NoReply)
        refused = isinstance(error, Refused)
        if not refused and size > max(self._largest_carried, BATCH_BYTES if hung else 0):
            lane.strikes += 1
        struck_out = lane.strikes >= STRIKES
        if not first.cause and (isinstance(error, TooLarge) or (struck_out and size > _SMALL_BYTES)):
            lane.backlog.give_up(first, OVER_SERVERS_LIMIT)
            lane.strikes = 0
        elif hung:
            self._on_down(error, now)
        elif refused or struck_out:
            self._on_working()
            self._reports.trouble(first.stream, str(error))
            lane.retry.fail(now)

    def close(self) -> None:
        """Log all that the server has not confirmed."""
        self._reports.tick(math.inf)
        for stream, lane in self._lanes.items():
            for epoch, group in groupby(lane.backlog, lambda message: message.epoch):
                left = list(group)
                self._reports.gap_at_once(gap(stream, epoch, left[0].seq, left[-1].end, STOPPED))

    def _batch_of(self, backlog: Backlog) -> list[Message]:
        batch: list[Message] = []
        size = 0
        for message in islice(backlog, BATCH_MESSAGES):
            size += len(message.payload)
            if len(message.payload) > self._largest_carried:
                return batch or [message]
            if batch and (size > BATCH_BYTES or not message.follows(batch[-1])):
                break
            batch.append(message)
        return batch

    def _on_down(self, error: ServerError, now: float) -> None:
        self._reports.trouble(None, str(error))
        self._retry.fail(now)

    def _on_working(self) -> None:
        self._reports.recovered(None)
        self._retry = _Retry()
