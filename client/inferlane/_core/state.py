"""A client without its sockets or its clock: what to send, what came back, and what has run out of time."""

import math
from hashlib import sha256
from itertools import count, islice

from inferlane._buffers.broker_state import Session
from inferlane._buffers.credit import Deferred
from inferlane._buffers.shared_memory import Slot
from inferlane._consumer.merge import Following
from inferlane._core.routing import Placement
from inferlane._producer.ordered import Sequence
from inferlane._producer.packing import FeedLike
from inferlane._producer.pending import Channel
from inferlane._producer.pending_run import Entry
from inferlane._producer.unordered import Calls
from inferlane_schemas.errors import (
    DEADLINE_EXCEEDED,
    DROPPED,
    UNAVAILABLE,
    InferenceError,
    ProtocolError,
    quoted,
)
from inferlane_schemas.wire import codec
from inferlane_schemas.wire import messages as m
from inferlane_schemas.wire.codec import Frames, encode
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import check_request_bytes
from inferlane_schemas.wire.status import Status
from inferlane_transport.timers import Timers

REQUESTS, CONTROL = 1, 2

# The broker ends a request at its deadline. The client waits this much longer for that word, so that
# producer, consumers and metrics agree on the outcome.
DEADLINE_GRACE_S = 0.02
# A tick that comes later than this shows that the process stood still, which is no broker's fault.
_LATE_TICK_S = 0.5
_MESSAGE_RUNS = 128
_MESSAGE_BYTES = 1 << 20
_CANCELLED = m.Failure(DROPPED, "cancelled by its sender")


class ClientCore:
    def __init__(
        self, client_id: str, where: object, patience_s: float, now: float, shared_bytes: int = 0
    ) -> None:
        """`where` describes the brokers, for error messages."""
        self.patience_s = patience_s
        # Until a broker has named its limit on size, none is assumed.
        self.limits = m.Limits(request_bytes=1 << 62)
        self.placement = Placement(client_id)
        self.channels, self.numbers = self.placement.channels, self.placement.numbers
        self.followings: dict[int, Following] = {}
        self.asks: dict[int, tuple[m.Ask, dict[Session, Status]]] = {}
        # Each model's declared inputs, as last heard.
        self.ports: dict[str, tuple[Port, ...]] = {}
        self.calls: dict[str, Calls] = {}
        self.deferred = Deferred()
        self._where = where
        self._session_ids = (f"{client_id}-{number}" for number in count())
        self._shared_bytes = shared_bytes
        self._busy: dict[Channel, None] = {}
        self._named: dict[str, list[Channel]] = {}
        self._deadlines = Timers[Entry](
            lambda entry: entry.seq in entry.channel.entries and not entry.failure
        )
        self._decoder = codec.to_client()
        self._heard = self._tick_at = now
        self._id = client_id
        self._stood_still_s = 0.0

    # What callers make

    def calls_for(self, model: str) -> Calls:
        if not (calls := self.calls.get(model)) or calls.closed:
            # By its epoch, a join knows the stream again on any broker. Others see it, so it hides our id.
            number = next(self.numbers)
            epoch = sha256(f"{self._id} {number}".encode()).hexdigest()[:20]
            calls = self.calls[model] = Calls(
                m.Open(number, model, "", epoch, ordered=False), self.deferred, self._on_entry
            )
            self.placement.add(calls)
        return calls

    def new_sequence(
        self, model: str, name: str, epoch: str, results: bool, overflow: m.Overflow, max_pending: int
    ) -> Sequence:
        opening = m.Open(next(self.numbers), model, name, epoch, 0, True, results, overflow, max_pending)
        sequence = Sequence(opening, max_pending, self._on_entry)
        self.placement.add(sequence)
        sequence.session.with_unsent[sequence] = None
        if name:
            self._named.setdefault(name, []).append(sequence)
        return sequence

    def _on_entry(self, entry: Entry) -> None:
        session = entry.channel.session
        session.with_unsent[entry.channel] = self._busy[entry.channel] = None
        if entry.deadline < math.inf:
            self._deadlines.add(entry.deadline + (DEADLINE_GRACE_S if session.welcome else 0), entry)

    def pack(self, channel: Channel, feed: FeedLike) -> Frames:
        ports = self.ports.get(channel.opening.model)
        return channel.packer.pack(feed, self.limits, ports, channel.session.take_slot)

    def follow(self, following: Following) -> None:
        self.followings[following.number] = following
        for session in self.placement.sessions:
            if session.welcome:
                following.attach(session, session.welcome.broker)

    def ask(self, streams: bool) -> tuple[int, dict[Session, Status]]:
        """Ask every broker. The replies gather in the dict, until the number is taken out of `asks`."""
        ask = m.Ask(next(self.numbers), streams)
        self.asks[ask.id] = (ask, {})
        for session in self.placement.sessions:
            session.say(ask)
        return ask.id, self.asks[ask.id][1]

    def cancel(self, calls: Calls, seq: int, expired: bool = False) -> None:
        if entry := calls.forget(seq):
            calls.fail(entry, self.too_late(calls) if expired else _CANCELLED)
            if entry.sent:
                calls.session.say(m.Cancel(calls.opening.stream, entry.seq, entry.count, expired))
            calls.deliver_failures(calls.session.welcome is not None)

    def close_channel(self, channel: Channel, why: m.Failure) -> None:
        """End all that is pending with `why`, and let the broker forget the stream."""
        if self.channels.pop(channel.opening.stream, None):
            channel.closed = channel.closed or why
            if channel.opened:
                # An end that the broker has yet to reach must still come to the stream's consumers.
                ended = any(entry.terms.end for entry in islice(reversed(channel.entries.values()), 1))
                channel.session.say(
                    m.Close(channel.opening.stream, end_seq=channel.next_seq if ended else None)
                )
                channel.opened = False
            channel.session.with_unsent.pop(channel, None)
            if name := channel.opening.name:
                self._named[name].remove(channel)
                for namesake in self._named[name] or self._named.pop(name):
                    namesake.session.with_unsent[namesake] = None
            if self.calls.get(channel.opening.model) is channel:
                del self.calls[channel.opening.model]
            channel.rewind(0)
            if channel.keeper:
                channel.keeper.clear()
            for entry in list(channel.entries.values()):
                channel.fail(entry, why)
            channel.deliver_failures(connected=False)
            if isinstance(channel, Sequence):
                channel.inbox.ended = True

    def report(self, channel: Channel) -> None:
        """Tell the broker what is due, after outcomes have come or have been read."""
        if news := channel.news():
            channel.session.say(news)

    def flush_windows(self) -> None:
        """For a client that is closing: a pipeline's window keeps a stream's last request until told."""
        for channel in self.channels.values():
            if channel.opening.ordered and channel.opened and channel.entries and not channel.unsent:
                channel.session.say(m.Flush(channel.opening.stream))

    def unfollow(self, following: Following, why: m.Failure | None = None) -> None:
        if self.followings.pop(following.number, None):
            following.inbox.ended, following.inbox.failure = True, why
            following.close()

    @property
    def pending(self) -> bool:
        while self._busy and not (channel := next(reversed(self._busy))).entries:
            del self._busy[channel]
        return bool(self._busy)

    def unsent(self) -> int:
        """What waits to go to a broker: nothing (0), `REQUESTS` alone, or `CONTROL` messages too."""
        most = 0
        for session in self.placement.sessions:
            if session.control:
                return CONTROL
            if session.with_unsent:
                most = REQUESTS
        return most

    @property
    def expecting(self) -> bool:
        """Whether anything that a broker may send is awaited."""
        waiting = self.followings or self.asks or self.placement.nowhere.with_unsent
        return bool(waiting or self.unsent()) or self.pending

    @property
    def barred(self) -> bool:
        return bool(self.placement.sessions) and all(session.barred for session in self.placement.sessions)

    # The connections

    def add_broker(self, address: str = "") -> Session:
        self.placement.sessions.append(Session(next(self._session_ids), self._shared_bytes, address))
        return self.placement.sessions[-1]

    def remove_broker(self, session: Session) -> None:
        """For one that is disconnected."""
        self.placement.sessions.remove(session)
        for following in self.followings.values():
            following.detach(session, for_good=True)

    def on_disconnected(self, session: Session, now: float, barred: m.Failure | None = None) -> None:
        changed = session.welcome or session.barred != barred
        session.reset(barred)
        for following in self.followings.values():
            following.detach(session)
        if changed:
            self._review(now)
            self._tick_at = min(self._tick_at, now)

    def _review(self, now: float) -> None:
        self.placement.review(now)
        for following in list(self.followings.values()):
            self._advance(following, now)

    def _advance(self, following: Following, now: float) -> None:
        if self.placement.usable and not following.active:
            following.activate(len(self.placement.sessions), now)
        following.advance()
        if following.inbox.ended:
            self.unfollow(following)

    def on_message(self, session: Session, frames: Frames, now: float) -> bool:
        """Returns False if the broker has forgotten this connection. Raises ProtocolError."""
        message, payload = self._decoder.decode(frames)
        self._heard = session.heard = self.awake(now)
        session.grace_s = 0.0
        match message:
            case m.Outcomes():
                self._on_outcomes(session, message, payload, now)
            case m.Welcome():
                session.welcome, session.barred, self.limits = message, None, message.limits
                session.broker_started = now - message.uptime_ms / 1000
                session.say(*(ask for ask, _ in self.asks.values()))
                for following in self.followings.values():
                    following.attach(session, message.broker)
                if session.is_awaited:
                    # This tells the broker that no other subscription will be renewed.
                    session.say(m.Heartbeat())
                self._tick_at = min(self._tick_at, now + message.heartbeat_ms / 1000)
                self._review(now)
            case m.Pause() if channel := self.channels.get(message.stream):
                channel.on_pause(message.seq)
                if channel.leaving:
                    self.placement.on_answered(channel)
            case m.Resume() if channel := self.channels.get(message.stream):
                channel.on_resume()
                session.say(message)
                session.with_unsent[channel] = None
            case m.Heartbeat():
                session.grace_s = message.grace_s
                if session.welcome and message.joins is not None and message.windows is not None:
                    session.welcome.joins, session.welcome.windows = message.joins, message.windows
                if session.welcome and message.standing is not None:
                    session.welcome.standing = message.standing
                    self._review(now)
            case m.Shared():
                session.arena.on_reply(message.accepted)
            case m.Refused():
                self._on_refused(message)
            case m.Subscribed() if subscribed := self.followings.get(message.stream):
                subscribed.on_subscribed(session, message, now)
                self._advance(subscribed, now)
            case Status() if asked := self.asks.get(message.id):
                self.ports.update((model.name, model.info.inputs) for model in message.models if model.info)
                asked[1][session] = message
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

    def _on_outcomes(self, session: Session, message: m.Outcomes, payload: Frames, now: float) -> None:
        for lease in message.released:
            session.arena.on_released(lease)
        if any(lease in session.arena.leases for lease in message.forfeited):
            session.renew_arena()
        position = 0
        touched: dict[Channel, None] = {}
        followed: dict[Following, None] = {}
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
                following.on_outcome(session, outcome, frames, now)
                followed[following] = None
        for following in followed:
            self._advance(following, now)
        for channel in touched:
            channel.deliver_failures(connected=True)
            self.report(channel)
            if channel.leaving:
                self.placement.on_answered(channel)
            elif channel.unsent and channel.opened:
                session.with_unsent[channel] = None

    def next_message(self, session: Session, now: float) -> Frames | None:
        """One message, so that what the socket cannot take yet stays here. None may mean: ask again."""
        if session.control:
            return encode(session.control.pop(0))
        runs: list[m.Run] = []
        payload: Frames = []
        size = header = 0
        with_unsent = session.with_unsent
        while with_unsent and len(runs) < _MESSAGE_RUNS and size < _MESSAGE_BYTES:
            if header > self.limits.header_bytes // 4 or len(payload) > self.limits.frames // 2:
                break
            channel = next(iter(with_unsent))
            if not channel.opened and self._awaits_namesake(channel):
                del with_unsent[channel]
                continue
            if not channel.opened:
                session.control.append(channel.open())
                break
            if channel.keeper and channel.keeper.unsent:
                if runs:
                    break
                return channel.keeper.unsent.popleft().message(channel.opening.stream)
            del with_unsent[channel]
            if entry := channel.take_unsent():
                self._check_before_sending(entry, now)
                run, frames = entry.wire(session.arena, now)
                runs.append(run)
                payload += frames
                size += entry.size
                header += entry.header_bytes()
                if channel.unsent:
                    # To the back, so that streams take turns.
                    with_unsent[channel] = None
        return encode(m.Requests(runs), payload) if runs else None

    def _awaits_namesake(self, channel: Channel) -> bool:
        """Opening now would overtake the tail of a stream that ended under the same name, and drop it."""
        namesakes = self._named.get(channel.opening.name, [channel])
        return any(earlier.closed and earlier.entries for earlier in namesakes[: namesakes.index(channel)])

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
        return min(self._deadlines.next_due(), self._tick_at, self.placement.wake_at)

    def awake(self, now: float) -> float:
        """The time, less that for which this process stood still. Others' silence is measured by it."""
        if (late_s := now - self._tick_at - _LATE_TICK_S) > 0:
            self._stood_still_s += late_s
            self._tick_at += late_s
        return now - self._stood_still_s

    def on_time(self, now: float) -> None:
        if now >= self.placement.wake_at:
            self._review(now)
        failed: dict[Channel, None] = {}
        for entry in self._deadlines.pop_due(now):
            entry.channel.fail(entry, self.too_late(entry.channel))
            failed[entry.channel] = None
        if now >= self._tick_at:
            self._tick(now, failed)
        for channel in failed:
            channel.deliver_failures(channel.session.welcome is not None)

    def _tick(self, now: float, failed: dict[Channel, None]) -> None:
        awake = self.awake(now)
        welcomes = [session.welcome for session in self.placement.sessions if session.welcome]
        self._tick_at = now + min((each.heartbeat_ms for each in welcomes), default=100) / 1000
        for session in self.placement.sessions:
            if not session.control:
                session.say(m.Heartbeat())
        for channel in [c for c in self.channels.values() if not c.entries and now - c.used > c.keep_s]:
            self.close_channel(channel, _CANCELLED)
        # A producer has as long to come back as a broker would give it.
        patience_s = max((2 * each.silence_ms / 1000 for each in welcomes), default=0)
        all_in_reach = 0 < len(welcomes) == len(self.placement.sessions)
        for following in list(self.followings.values()):
            if why := following.give_up(all_in_reach, patience_s, awake):
                self.unfollow(following, why)
        if welcomes or not ((barred := self.barred) or awake - self._heard >= self.patience_s):
            return
        failure = self.no_broker()
        for channel in self.channels.values():
            for entry in channel.entries.values():
                if barred or (entry.deadline == math.inf and now - entry.created >= self.patience_s):
                    channel.fail(entry, failure)
                    failed[channel] = None
        for following in list(self.followings.values()) if barred else ():
            self.unfollow(following, failure)

    def no_broker(self) -> m.Failure:
        absent = m.Failure(
            UNAVAILABLE,
            f"no broker answers at {self._where}; start one with `inferlane serve`, or check the address",
        )
        return next((session.barred for session in self.placement.sessions if session.barred), absent)

    def too_late(self, channel: Channel) -> m.Failure:
        served = channel.session.welcome
        cause = "allow more time, send less, or add workers" if served else self.no_broker().message
        return m.Failure(
            DEADLINE_EXCEEDED, f"model {quoted(channel.opening.model)}: no answer in time; {cause}"
        )

    def validate(self) -> None:
        """Check its accounts against what it really holds. Raises AssertionError."""
        slots: list[Slot] = []
        for number, channel in self.channels.items():
            assert channel.opening.stream == number, "a stream is filed under another number"
            channel.validate()
            slots += (slot for entry in channel.entries.values() for slot in entry.slots)
        for session in self.placement.sessions:
            if slots or session.arena.accepted:
                session.arena.validate([slot for slot in slots if slot.arena is session.arena])
