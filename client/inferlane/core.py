"""A client without its socket or its clock: what to send, what came back, and what has run out of time."""

import math
from collections.abc import Callable
from itertools import count
from typing import TypeVar

from msgspec.structs import replace

from inferlane.arena import Arena, Slot
from inferlane.calls import Calls
from inferlane.channel import Channel, Entry
from inferlane.following import Following
from inferlane.package import FeedLike
from inferlane.sequence import Sequence
from inferlane_schemas import codec
from inferlane_schemas import messages as m
from inferlane_schemas.codec import Frames, encode
from inferlane_schemas.errors import (
    DEADLINE_EXCEEDED,
    DROPPED,
    UNAVAILABLE,
    InferenceError,
    ProtocolError,
    quoted,
)
from inferlane_schemas.layout import check_request_bytes
from inferlane_schemas.status import Status
from inferlane_schemas.timers import Timers

C = TypeVar("C", bound=Channel)

# The broker ends a request at its deadline. The client waits this much longer for that word, so that
# producer, consumers and metrics agree on the outcome.
DEADLINE_GRACE_S = 0.02
_MESSAGE_RUNS = 128
_MESSAGE_BYTES = 1 << 20
_CANCELLED = m.Failure(DROPPED, "cancelled by its sender")


class ClientCore:
    def __init__(
        self, client_id: str, endpoint: str, patience_s: float, now: float, shared_bytes: int = 0
    ) -> None:
        self.endpoint = endpoint
        self.arena = Arena(shared_bytes)
        self.patience_s = patience_s
        # Until the broker has named its limit on size, none is assumed.
        self.limits = m.Limits(request_bytes=1 << 62)
        self.welcome: m.Welcome | None = None
        # When the broker last spoke, and the further silence to allow while a large message arrives.
        self.heard, self.grace_s = now, 0.0
        # Why the broker will not have this client, while that is so.
        self.barred: m.Failure | None = None
        self.channels: dict[int, Channel] = {}
        self.followings: dict[int, Following] = {}
        self.asks: dict[int, tuple[m.Ask, Callable[[Status], None]]] = {}
        # Each model's declared inputs, as last heard.
        self.ports: dict[str, tuple[m.Port, ...]] = {}
        self.with_unsent: dict[Channel, None] = {}
        self.control: list[m.Message] = []
        self.numbers = count()
        self._id = client_id
        self._busy: dict[Channel, None] = {}
        self.calls: dict[str, Calls] = {}
        self._deadlines = Timers[Entry](
            lambda entry: entry.seq in entry.channel.entries and not entry.failure
        )
        self._decoder = codec.to_client()
        self._tick_at = now

    # What callers make

    def calls_for(self, model: str) -> Calls:
        if not (calls := self.calls.get(model)) or calls.closed:
            calls = self.calls[model] = self._keep(
                Calls(m.Open(next(self.numbers), model, ordered=False), self._on_entry)
            )
        return calls

    def new_sequence(
        self, model: str, name: str, epoch: str, results: bool, overflow: m.Overflow, max_pending: int
    ) -> Sequence:
        opening = m.Open(next(self.numbers), model, name, epoch, 0, True, results, overflow, max_pending)
        sequence = self._keep(Sequence(opening, max_pending, self._on_entry))
        self.with_unsent[sequence] = None
        return sequence

    def _keep(self, channel: C) -> C:
        self.channels[channel.opening.stream] = channel
        return channel

    def _on_entry(self, entry: Entry) -> None:
        self.with_unsent[entry.channel] = self._busy[entry.channel] = None
        if entry.deadline < math.inf:
            self._deadlines.add(entry.deadline + (DEADLINE_GRACE_S if self.welcome else 0), entry)

    def pack(self, channel: Channel, feed: FeedLike) -> Frames:
        return channel.packer.pack(feed, self.limits, self.ports.get(channel.opening.model), self._take_slot)

    def _take_slot(self, size: int) -> Slot | None:
        if self.welcome and size <= self.arena.size and (offer := self.arena.offer()):
            self.control.append(offer)
        return self.arena.take(size)

    def follow(self, following: Following) -> None:
        self.followings[following.number] = following
        if self.welcome:
            self.control += (following.request(), following.credit())

    def ask(self, streams: bool, reply: Callable[[Status], None]) -> int:
        ask = m.Ask(next(self.numbers), streams)
        self.asks[ask.id] = (ask, reply)
        if self.welcome:
            self.control.append(ask)
        return ask.id

    def cancel(self, calls: Calls, seq: int) -> None:
        if entry := calls.forget(seq):
            calls.fail(entry, _CANCELLED)
            if entry.sent:
                self.control.append(m.Cancel(calls.opening.stream, entry.seq, entry.count))
            calls.deliver_failures(self.welcome is not None)

    def close_channel(self, channel: Channel, why: m.Failure) -> None:
        """End all that is pending with `why`, and let the broker forget the stream."""
        if self.channels.pop(channel.opening.stream, None):
            channel.closed = channel.closed or why
            if channel.opened:
                self.control.append(m.Close(channel.opening.stream))
            self.with_unsent.pop(channel, None)
            self.with_unsent.update(dict.fromkeys(self._namesakes(channel)))
            if self.calls.get(channel.opening.model) is channel:
                del self.calls[channel.opening.model]
            channel.rewind(0)
            for entry in list(channel.entries.values()):
                channel.fail(entry, why)
            channel.deliver_failures(connected=False)
            if isinstance(channel, Sequence):
                channel.inbox.ended = True

    def flush_windows(self) -> None:
        """For a client that is closing: a pipeline's window keeps a stream's last request until told."""
        for channel in self.channels.values():
            if channel.opening.ordered and channel.opened and channel.entries and not channel.unsent:
                self.control.append(m.Flush(channel.opening.stream))

    def unfollow(self, following: Following, why: m.Failure | None = None) -> None:
        if self.followings.pop(following.number, None):
            following.inbox.ended, following.inbox.failure = True, why
            if self.welcome:
                self.control.append(m.Close(following.number))

    @property
    def pending(self) -> bool:
        while self._busy and not (channel := next(reversed(self._busy))).entries:
            del self._busy[channel]
        return bool(self._busy)

    @property
    def expecting(self) -> bool:
        """Whether anything that the broker may send is awaited."""
        return bool(self.followings or self.asks or self.control or self.with_unsent) or self.pending

    # The connection

    def hello(self) -> Frames:
        return encode(m.Hello(self._id))

    def on_disconnected(self, barred: m.Failure | None = None) -> None:
        self.welcome, self.barred = None, barred
        self.control.clear()
        self.arena.release()
        self.arena = Arena(self.arena.size)
        for channel in self.channels.values():
            channel.opened = channel.paused = False
            channel.window = math.inf
            channel.rewind(0)
            channel.deliver_failures(connected=False)
            self.with_unsent[channel] = None
        self._tick_at = 0.0

    def on_message(self, frames: Frames, now: float) -> bool:
        """Returns False if the broker has forgotten this connection. Raises ProtocolError."""
        message, payload = self._decoder.decode(frames)
        self.heard, self.grace_s = now, 0.0
        match message:
            case m.Outcomes():
                self._on_outcomes(message, payload)
            case m.Welcome():
                self.welcome, self.limits, self.barred = message, message.limits, None
                self.control += (ask for ask, _ in self.asks.values())
                for following in self.followings.values():
                    self.control += (following.request(), following.credit())
            case m.Pause() if channel := self.channels.get(message.stream):
                channel.rewind(message.seq)
                channel.paused, channel.window = True, channel.in_flight or 1
            case m.Resume() if channel := self.channels.get(message.stream):
                channel.paused = False
                self.control.append(message)
                self.with_unsent[channel] = None
            case m.Heartbeat():
                self.grace_s = message.grace_s
            case m.Shared():
                self.arena.on_reply(message.accepted)
            case m.Refused():
                self._on_refused(message)
            case m.Subscribed() if subscribed := self.followings.get(message.stream):
                subscribed.on_subscribed(message)
            case Status() if asked := self.asks.pop(message.id, None):
                self.ports.update((model.name, model.info.inputs) for model in message.models if model.info)
                asked[1](message)
            case m.Reset():
                return False
        return True

    def _on_refused(self, message: m.Refused) -> None:
        if message.stream is None:
            raise ProtocolError(message.error.message)
        if channel := self.channels.get(message.stream):
            channel.opened = False
            self.close_channel(channel, message.error)
        elif following := self.followings.get(message.stream):
            self.unfollow(following, message.error)

    def _on_outcomes(self, message: m.Outcomes, payload: Frames) -> None:
        position = 0
        touched: dict[Channel, None] = {}
        for outcome in message.outcomes:
            frames = payload[position : position + len(outcome.tensors)]
            position += len(outcome.tensors)
            if channel := self.channels.get(outcome.stream):
                channel.on_outcome(outcome, frames)
                touched[channel] = None
                if outcome.version:
                    channel.opening.served_before = True
                if outcome.end:
                    self.close_channel(channel, _CANCELLED)
            elif following := self.followings.get(outcome.stream):
                following.on_outcome(outcome, frames)
                if following.inbox.ended:
                    self.unfollow(following)
                elif following.wants_credit():
                    self.control.append(following.credit())
        for channel in touched:
            channel.deliver_failures(connected=True)
            if channel.unsent and channel.opened:
                self.with_unsent[channel] = None

    def next_message(self, now: float) -> Frames | None:
        """One message, so that what the socket cannot take yet stays here. None may mean: ask again."""
        if self.control:
            return encode(self.control.pop(0))
        runs: list[m.Run] = []
        payload: Frames = []
        size = header = 0
        while self.with_unsent and len(runs) < _MESSAGE_RUNS and size < _MESSAGE_BYTES:
            channel = next(iter(self.with_unsent))
            if not channel.opened and self._awaits_namesake(channel):
                del self.with_unsent[channel]
                continue
            if not channel.opened:
                channel.opened = True
                seq = next(iter(channel.entries), channel.next_seq)
                self.control.append(replace(channel.opening, seq=seq))
                break
            del self.with_unsent[channel]
            if entry := channel.take_unsent():
                self._check_before_sending(entry, now)
                run, frames = entry.wire(self.arena, now)
                runs.append(run)
                payload += frames
                size += entry.size
                header += entry.header_bytes()
                if channel.unsent:
                    # To the back, so that streams take turns.
                    self.with_unsent[channel] = None
                if header > self.limits.header_bytes // 4 or len(payload) > self.limits.frames // 2:
                    break
        return encode(m.Requests(runs), payload) if runs else None

    def _namesakes(self, channel: Channel) -> list[Channel]:
        name = channel.opening.name
        return [other for other in self.channels.values() if other.opening.name == name] if name else []

    def _awaits_namesake(self, channel: Channel) -> bool:
        """Opening now would overtake the tail of a stream that ended under the same name, and drop it."""
        number = channel.opening.stream
        return any(c.closed and c.entries and c.opening.stream < number for c in self._namesakes(channel))

    def _check_before_sending(self, entry: Entry, now: float) -> None:
        try:
            check_request_bytes(entry.size // (entry.count or 1), self.limits)
        except InferenceError as error:
            entry.channel.fail(entry, m.Failure(error.code, error.message))
        if entry.deadline <= now:
            entry.channel.fail(entry, self.too_late(entry.channel))
        if entry.failure:
            entry.channel.deliver_failures(connected=True)

    # Time

    def next_wake(self) -> float:
        return min(self._deadlines.next_due(), self._tick_at)

    def on_time(self, now: float) -> None:
        failed: dict[Channel, None] = {}
        for entry in self._deadlines.pop_due(now):
            entry.channel.fail(entry, self.too_late(entry.channel))
            failed[entry.channel] = None
        if now >= self._tick_at:
            self._tick(now, failed)
        for channel in failed:
            channel.deliver_failures(self.welcome is not None)

    def _tick(self, now: float, failed: dict[Channel, None]) -> None:
        self._tick_at = now + (self.welcome.heartbeat_ms / 1000 if self.welcome else 0.1)
        if self.welcome and not self.control:
            self.control.append(m.Heartbeat())
        for channel in [c for c in self.channels.values() if not c.entries and now - c.used > c.keep_s]:
            self.close_channel(channel, _CANCELLED)
        if self.welcome or not (self.barred or now - self.heard >= self.patience_s):
            return
        failure = self.no_broker()
        for channel in self.channels.values():
            for entry in channel.entries.values():
                if self.barred or (entry.deadline == math.inf and now - entry.created >= self.patience_s):
                    channel.fail(entry, failure)
                    failed[channel] = None
        for following in list(self.followings.values()) if self.barred else ():
            self.unfollow(following, failure)

    def no_broker(self) -> m.Failure:
        return self.barred or m.Failure(
            UNAVAILABLE,
            f"no broker answers at {self.endpoint}; start one with `inferlane serve`, or check the address",
        )

    def too_late(self, channel: Channel) -> m.Failure:
        cause = "allow more time, send less, or add workers" if self.welcome else self.no_broker().message
        return m.Failure(
            DEADLINE_EXCEEDED, f"model {quoted(channel.opening.model)}: no answer in time; {cause}"
        )
