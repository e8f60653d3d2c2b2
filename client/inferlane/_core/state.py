"""A client without its sockets or its clock: what to send, what came back, and what has run out of time.

`ClientCore` holds all of a client's streams and subscriptions, and a `BrokerState` for each broker. A broker
is disconnected, then welcomed, and disconnected again when its connection breaks. Each such change makes
`Routing` review the streams, and renews or suspends the subscriptions.

Four things move the core: callers add requests through `Operations`; `on_message` hands a broker's message to
its stream or subscription; `next_message` takes what waits to be sent; and `on_time` ends requests at their
deadlines and sends heartbeats. The driver makes one call at a time.

The invariant is that each pending request is in exactly one stream, until the broker, a deadline, the lack of
any broker or the closing of the stream gives it its one outcome.
"""

import math
from hashlib import sha256
from itertools import count

from inferlane._common.broker_state import BrokerState
from inferlane._common.credit import Deferred
from inferlane._consumer.merge import SubscriptionState
from inferlane._core.routing import Routing
from inferlane._producer.ordered import OrderedStream
from inferlane._producer.packing import FeedLike
from inferlane._producer.pending_run import PendingRun, Terms
from inferlane._producer.stream import ProducerStream
from inferlane._producer.unordered import UnorderedStream
from inferlane_schemas import errors
from inferlane_schemas.wire import client as wire
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.codec import Parts, encode
from inferlane_schemas.wire.common import Failure, Heartbeat, Limits, Reset, Shared, Welcome
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import check_request_bytes
from inferlane_schemas.wire.status import Status
from inferlane_transport.arena import Arena, Slot
from inferlane_transport.timers import Timers

REQUESTS, CONTROL = 1, 2

# The broker ends a request at its deadline. The client waits this much longer for that outcome, so that
# producer, consumers and metrics agree on it.
DEADLINE_GRACE_S = 0.02
# How often to look whether a late step is still with a broker.
_VERDICT_S = 0.1
# A tick that comes later than this shows that the process stood still, which is no broker's fault.
_LATE_TICK_S = 0.5
# A message takes no further run once it has this many runs or bytes.
_MESSAGE_RUNS = 128
_MESSAGE_BYTES = 1 << 20
_CANCELLED = Failure(errors.DROPPED, "cancelled by its sender")


def _have_runs(streams: dict[ProducerStream, None]) -> bool:
    """Streams that have none are taken out on the way."""
    while streams and not (stream := next(reversed(streams))).runs:
        del streams[stream]
    return bool(streams)


class ClientCore:
    def __init__(self, client_id: str, where: object, patience_s: float, now: float) -> None:
        """`where` names the brokers in error messages. `patience_s` is the user's `unavailable_after_s`."""
        self.patience_s = patience_s
        # Until a broker has named its limit on size, none is assumed.
        self.limits = Limits(request_bytes=1 << 62)
        self.routing = Routing(client_id)
        self.streams, self.numbers = self.routing.streams, self.routing.numbers
        self.subscriptions: dict[int, SubscriptionState] = {}
        self.asks: dict[int, tuple[wire.Ask, dict[BrokerState, Status]]] = {}
        # Each model's declared inputs, as last heard.
        self.ports: dict[str, tuple[Port, ...]] = {}
        self.unordered: dict[str, UnorderedStream] = {}
        self.deferred = Deferred()
        self._where = where
        self._client_ids = (f"{client_id}-{number}" for number in count())
        # Streams that may have pending runs; those of them whose outcomes must be read as they come; and for
        # each name its streams, oldest first.
        self._busy: dict[ProducerStream, None] = {}
        self._attended: dict[ProducerStream, None] = {}
        self._has_unattended = False
        self._named: dict[str, list[ProducerStream]] = {}
        self._deadlines = Timers[tuple[ProducerStream, PendingRun]](
            lambda entry: entry[1].seq in entry[0].runs and not entry[1].failure
        )
        self._decoder = codec.to_client()
        self._heard = self._tick_at = now
        self._id = client_id
        self._stood_still_s = 0.0

    # Streams and subscriptions

    def unordered_stream(self, model: str) -> UnorderedStream:
        """The stream for `infer` and `submit` on this model, which is opened if need be."""
        if not (stream := self.unordered.get(model)) or stream.closed:
            # A join recognises the stream on any broker by its epoch. Others see that, so the id is hashed.
            number = next(self.numbers)
            epoch = sha256(f"{self._id} {number}".encode()).hexdigest()[:20]
            opening = wire.Open(number, model, "", epoch, ordered=False)
            stream = self.unordered[model] = UnorderedStream(opening, self.deferred, self._on_run)
            self.routing.add(stream)
        return stream

    def open_ordered(self, opening: wire.Open, terms: Terms, deadline_ms: float | None) -> OrderedStream:
        stream = OrderedStream(opening, terms, deadline_ms, self._on_run)
        self.routing.add(stream)
        stream.schedule()
        if opening.name:
            self._named.setdefault(opening.name, []).append(stream)
        return stream

    def _on_run(self, stream: ProducerStream, run: PendingRun) -> None:
        self._busy[stream] = None
        if stream.is_unattended:
            self._has_unattended = True
        else:
            self._attended[stream] = None
        if run.deadline < math.inf:
            grace_s = DEADLINE_GRACE_S if stream.broker.welcome else 0
            self._deadlines.add(run.deadline + grace_s, (stream, run))

    def pack(self, stream: ProducerStream, feed: FeedLike) -> Parts:
        ports = self.ports.get(stream.opening.model)
        return stream.packer.pack(feed, self.limits, ports, stream.broker.take_slot)

    def subscribe(self, subscription: SubscriptionState) -> None:
        self.subscriptions[subscription.number] = subscription
        for broker in self.routing.brokers:
            if broker.welcome:
                subscription.attach(broker, broker.welcome.broker)

    def ask(self, streams: bool) -> tuple[int, dict[BrokerState, Status]]:
        """Ask every broker. The replies gather in the dict, until the number is taken out of `asks`."""
        ask = wire.Ask(next(self.numbers), streams)
        self.asks[ask.id] = (ask, {})
        for broker in self.routing.brokers:
            broker.say(ask)
        return ask.id, self.asks[ask.id][1]

    def cancel(self, stream: UnorderedStream, seq: int, expired: bool = False) -> None:
        if run := stream.forget(seq):
            stream.fail(run, self.too_late(stream) if expired else _CANCELLED)
            if run.sent:
                stream.broker.say(wire.Cancel(stream.number, run.seq, run.count, expired))
            stream.deliver_failures(stream.broker.welcome is not None)

    def close_stream(self, stream: ProducerStream, why: Failure, refused: bool = False) -> None:
        if self.streams.pop(stream.number, None):
            if name := stream.opening.name:
                self._named[name].remove(stream)
                for namesake in self._named[name] or self._named.pop(name):
                    namesake.schedule()
            if self.unordered.get(stream.opening.model) is stream:
                del self.unordered[stream.opening.model]
            stream.close(why, refused)
            self._busy.pop(stream, None)
            self._attended.pop(stream, None)

    def flush_windows(self) -> None:
        """While closing, ask brokers to close open windows, which would hold requests back for ever."""
        for stream in self.streams.values():
            if stream.opening.ordered and stream.opened and stream.runs and not stream.unsent:
                stream.broker.say(wire.Flush(stream.number))

    def unsubscribe(self, subscription: SubscriptionState, why: Failure | None = None) -> None:
        if self.subscriptions.pop(subscription.number, None):
            subscription.close(why)

    @property
    def pending(self) -> bool:
        return _have_runs(self._busy)

    def unsent(self) -> int:
        """What waits to go to a broker: nothing (0), `REQUESTS` alone, or `CONTROL` messages too."""
        most = 0
        for broker in self.routing.brokers:
            if broker.control:
                return CONTROL
            if broker.with_unsent:
                most = REQUESTS
        return most

    @property
    def expecting(self) -> bool:
        """Whether anything that a broker may send must be read as soon as it comes."""
        waiting = self.subscriptions or self.asks or self.routing.nowhere.with_unsent
        return bool(waiting or self.unsent()) or _have_runs(self._attended)

    @property
    def may_be_behind(self) -> bool:
        """Whether outcomes may wait unread. They must be read before a new request drops earlier ones."""
        return self._has_unattended and self.pending and not self.expecting

    @property
    def barred(self) -> bool:
        return bool(self.routing.brokers) and all(broker.barred for broker in self.routing.brokers)

    # The connections

    def add_broker(self, address: str = "", arena: Arena | None = None) -> BrokerState:
        self.routing.brokers.append(BrokerState(next(self._client_ids), address, arena))
        return self.routing.brokers[-1]

    def remove_broker(self, broker: BrokerState) -> None:
        """Forget a disconnected broker for good."""
        self.routing.brokers.remove(broker)
        for subscription in self.subscriptions.values():
            subscription.detach(broker, for_good=True)

    def on_disconnected(self, broker: BrokerState, now: float, barred: Failure | None = None) -> None:
        changed = broker.welcome or broker.barred != barred
        broker.on_disconnected(barred)
        for subscription in self.subscriptions.values():
            subscription.detach(broker)
        if changed:
            self._review(now)
            self._tick_at = min(self._tick_at, now)

    def _review(self, now: float) -> None:
        self.routing.review(now)
        for subscription in list(self.subscriptions.values()):
            self._advance(subscription, now)

    def _advance(self, subscription: SubscriptionState, now: float) -> None:
        if self.routing.usable and not subscription.active:
            subscription.activate(len(self.routing.brokers), now)
        subscription.advance()
        if subscription.inbox.ended:
            self.unsubscribe(subscription)

    def on_message(self, broker: BrokerState, parts: Parts, now: float) -> bool:
        """Returns False if the broker has forgotten this connection. Raises ProtocolError."""
        message, payload = self._decoder.decode(parts)
        self._heard = broker.heard = self.awake(now)
        broker.grace_s = 0.0
        match message:
            case wire.Outcomes():
                self._on_outcomes(broker, message, payload, now)
            case Welcome():
                broker.on_welcome(message, now)
                self.limits = message.limits
                broker.say(*(ask for ask, _ in self.asks.values()))
                for subscription in self.subscriptions.values():
                    subscription.attach(broker, message.broker)
                if broker.is_awaited:
                    # This tells the broker that no other subscription will be renewed.
                    broker.say(Heartbeat())
                self._tick_at = min(self._tick_at, now + message.heartbeat_ms / 1000)
                self._review(now)
            case wire.Stateful() if isinstance(ordered := self.streams.get(message.stream), OrderedStream):
                if ordered.on_stateful():
                    self.routing.reopen(ordered)
            case wire.Pause() if stream := self.streams.get(message.stream):
                stream.on_pause(message.seq)
                self._attended[stream] = None
                if stream.leaving:
                    self.routing.on_answered(stream)
            case wire.Resume() if stream := self.streams.get(message.stream):
                stream.on_resume()
                broker.say(message)
            case Heartbeat():
                broker.on_heartbeat(message)
                if broker.welcome and message.standing is not None:
                    self._review(now)
            case Shared():
                broker.arena.on_reply(message.accepted)
            case wire.Refused():
                self._on_refused(message)
            case wire.Subscribed() if subscribed := self.subscriptions.get(message.stream):
                subscribed.on_subscribed(broker, message, now)
                self._advance(subscribed, now)
            case Status() if asked := self.asks.get(message.id):
                self.ports.update((model.name, model.info.inputs) for model in message.models if model.info)
                asked[1][broker] = message
            case Reset():
                return False
        return True

    def _on_refused(self, message: wire.Refused) -> None:
        if message.stream is None:
            raise errors.ProtocolError(message.error.message)
        if stream := self.streams.get(message.stream):
            self.close_stream(stream, message.error, refused=True)
        elif subscription := self.subscriptions.get(message.stream):
            self.unsubscribe(subscription, message.error)

    def _on_outcomes(self, broker: BrokerState, message: wire.Outcomes, payload: Parts, now: float) -> None:
        for lease in message.released:
            broker.arena.on_released(lease)
        if any(lease in broker.arena.leases for lease in message.forfeited):
            broker.renew_arena()
        position = 0
        streams: dict[ProducerStream, None] = {}
        subscriptions: dict[SubscriptionState, None] = {}
        for outcome in message.outcomes:
            parts = payload[position : position + len(outcome.tensors)]
            position += len(outcome.tensors)
            if stream := self.streams.get(outcome.stream):
                stream.on_outcome(outcome, parts)
                streams[stream] = None
                if outcome.end:
                    self.close_stream(stream, _CANCELLED)
            elif subscription := self.subscriptions.get(outcome.stream):
                subscription.on_outcome(broker, outcome, parts, now)
                subscriptions[subscription] = None
        for subscription in subscriptions:
            self._advance(subscription, now)
        for stream in streams:
            stream.deliver_failures(connected=True)
            stream.send_credit()
            if stream.leaving:
                self.routing.on_answered(stream)
            elif stream.unsent and stream.opened:
                stream.schedule()

    def next_message(self, broker: BrokerState, now: float) -> Parts | None:
        """The next message to send, if any. Call again while `broker` has something queued."""
        if broker.control:
            return encode(broker.control.pop(0))
        runs: list[wire.Run] = []
        payload: Parts = []
        size = header = 0
        with_unsent = broker.with_unsent
        while with_unsent and len(runs) < _MESSAGE_RUNS and size < _MESSAGE_BYTES:
            if header > self.limits.header_bytes // 4 or len(payload) > self.limits.frames // 2:
                break
            stream = self.streams[number := next(iter(with_unsent))]
            if not stream.opened and self._awaits_namesake(stream):
                del with_unsent[number]
                continue
            if not stream.opened or (stream.retained and stream.retained.unsent):
                if runs:
                    break
                return stream.next_preamble()
            del with_unsent[number]
            if run := stream.take_unsent():
                self._check_before_sending(stream, run, now)
                described, parts = run.wire(number, broker.arena, now)
                runs.append(described)
                payload += parts
                size += run.size
                header += run.header_bytes()
                if stream.unsent:
                    # To the back, so that streams take turns.
                    with_unsent[number] = None
        packs = broker.welcome is not None and broker.welcome.packed
        return encode(wire.Requests(runs), payload, packs) if runs else None

    def _awaits_namesake(self, stream: ProducerStream) -> bool:
        """Opening now would overtake the tail of a stream that ended under the same name, and drop it."""
        namesakes = self._named.get(stream.opening.name, [stream])
        return any(earlier.closed and earlier.runs for earlier in namesakes[: namesakes.index(stream)])

    def _check_before_sending(self, stream: ProducerStream, run: PendingRun, now: float) -> None:
        try:
            check_request_bytes(run.size // (run.count or 1), self.limits)
        except errors.InferenceError as error:
            stream.fail(run, Failure(error.code, error.message))
        if run.deadline <= now:
            stream.fail(run, self.too_late(stream))
        if run.failure:
            stream.deliver_failures(connected=True)

    # Time

    def next_wake(self) -> float:
        return min(self._deadlines.next_due(), self._tick_at, self.routing.wake_at)

    def awake(self, now: float) -> float:
        """A clock that leaves out the time for which this process stood still. It times others' silence."""
        if (late_s := now - self._tick_at - _LATE_TICK_S) > 0:
            self._stood_still_s += late_s
            self._tick_at += late_s
        return now - self._stood_still_s

    def on_time(self, now: float) -> None:
        if now >= self.routing.wake_at:
            self._review(now)
        failed: dict[ProducerStream, None] = {}
        for stream, run in self._deadlines.pop_due(now):
            if stream.stateful and run.sent:
                # The step may have run in time, and later ones from its state. Only the broker knows.
                self._deadlines.add(now + _VERDICT_S, (stream, run))
            else:
                stream.fail(run, self.too_late(stream))
                failed[stream] = None
        if now >= self._tick_at:
            self._tick(now, failed)
        for stream in failed:
            stream.deliver_failures(stream.broker.welcome is not None)

    def _tick(self, now: float, failed: dict[ProducerStream, None]) -> None:
        awake = self.awake(now)
        welcomes = [broker.welcome for broker in self.routing.brokers if broker.welcome]
        self._tick_at = now + min((each.heartbeat_ms for each in welcomes), default=100) / 1000
        for broker in self.routing.brokers:
            if not broker.control:
                broker.say(Heartbeat())
        for stream in [s for s in self.streams.values() if not s.runs and now - s.used > s.keep_s]:
            self.close_stream(stream, _CANCELLED)
        # A producer has as long to come back as a broker would give it.
        patience_s = max((2 * each.silence_ms / 1000 for each in welcomes), default=0)
        all_in_reach = 0 < len(welcomes) == len(self.routing.brokers)
        for subscription in list(self.subscriptions.values()):
            if why := subscription.give_up(all_in_reach, patience_s, awake):
                self.unsubscribe(subscription, why)
        if welcomes or not ((barred := self.barred) or awake - self._heard >= self.patience_s):
            return
        failure = self.no_broker()
        for stream in self.streams.values():
            for run in stream.runs.values():
                if barred or (run.deadline == math.inf and now - run.created >= self.patience_s):
                    stream.fail(run, failure)
                    failed[stream] = None
        for subscription in list(self.subscriptions.values()) if barred else ():
            self.unsubscribe(subscription, failure)

    def no_broker(self) -> Failure:
        absent = Failure(
            errors.UNAVAILABLE,
            f"no broker answers at {self._where}; start one with `inferlane serve`, or check the address",
        )
        return next((broker.barred for broker in self.routing.brokers if broker.barred), absent)

    def too_late(self, stream: ProducerStream) -> Failure:
        served = stream.broker.welcome
        cause = "allow more time, send less, or add workers" if served else self.no_broker().message
        return Failure(
            errors.DEADLINE_EXCEEDED,
            f"model {errors.quoted(stream.opening.model)}: no answer in time; {cause}",
        )

    def validate(self) -> None:
        """Check the counts against what is really held. Raises AssertionError."""
        slots: list[Slot] = []
        for number, stream in self.streams.items():
            assert stream.number == number, "a stream is filed under another number"
            stream.validate()
            slots += (slot for run in stream.runs.values() for slot in run.slots)
        for broker in self.routing.brokers:
            assert all(self.streams[n].broker is broker for n in broker.with_unsent), "a stream is misqueued"
            if slots or broker.arena.accepted:
                broker.arena.validate([slot for slot in slots if slot.arena is broker.arena])
