"""What each public call does, written once for threads and for asyncio.

An operation is a generator. Where it must wait, it yields a condition and a time; the driver resumes it when
the condition holds or the time has come. Between yields it has the client's state to itself.
"""

import math
import operator
import secrets
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar, get_args

import msgspec

from inferlane._common.broker_state import BrokerState
from inferlane._common.inbox import results_of
from inferlane._consumer.merge import SubscriptionState
from inferlane._core.state import ClientCore
from inferlane._producer.ordered import OrderedStream
from inferlane._producer.packing import FeedLike, PortsNeeded, check_text, pack_meta
from inferlane._producer.pending_run import PLAIN, Terms
from inferlane._producer.stream import ProducerStream
from inferlane._producer.unordered import Reply, UnorderedStream
from inferlane.result import Result
from inferlane_schemas import errors
from inferlane_schemas.errors import InferenceError, choices, quoted
from inferlane_schemas.wire.client import Open
from inferlane_schemas.wire.common import Failure, Overflow
from inferlane_schemas.wire.detection import DetectLike, read_detect
from inferlane_schemas.wire.sizes import check_name
from inferlane_schemas.wire.status import Status, merge

T = TypeVar("T")
# What an operation waits for, and until when.
Wait = tuple[Callable[[], object], float]
Steps = Generator[Wait, None, T]
Key = str | int | None

CLOSED = Failure(errors.UNAVAILABLE, "the client was closed")
_READY_POLL_S = 0.02
_FLUSH_EVERY_S = 0.25
# How long a closing client waits to reach a broker that holds a lossless subscription for it.
_RECONNECT_S = 1.0
_MAX_ERROR_CHARACTERS = 4096


def error_of(failure: Failure) -> InferenceError:
    return InferenceError(failure.code, failure.message)


def _new_epoch() -> str:
    """An epoch begins with the time, so that a consumer can order epochs from different brokers."""
    return f"{time.time_ns():016x}{secrets.token_hex(2)}"


def terms_of(priority: int, key: Key, top: int | None = None, detect: DetectLike = False) -> Terms:
    if not priority and key is None and top is None and detect is False:
        return PLAIN
    if (asked := read_detect(detect)) and top is not None:
        raise ValueError("top is for classifiers, and detect for detectors; pass only one")
    if top is not None and not 1 <= (top := int(operator.index(top))) <= 65_536:
        raise ValueError(f"top must be from 1 to 65536, got {top}")
    if not -(2**31) <= (priority := operator.index(priority)) < 2**31:
        raise ValueError(f"priority must fit in 32 bits, got {priority}")
    if isinstance(key, str):
        check_text("key", key)
        if len(key.encode()) > 256:
            raise ValueError("a key may have 256 bytes")
    elif key is not None and not -(2**63) <= (key := int(operator.index(key))) < 2**63:
        raise ValueError(f"a key must fit in 64 bits, got {key}")
    return Terms(int(priority), key, top or 0, asked)


def overridden(
    terms: Terms, priority: int | None, key: Key, timestamp: float | None, end_segment: bool
) -> Terms:
    """A stream's terms, with what one `send` has changed."""
    if priority is not None or key is not None:
        priority = terms.priority if priority is None else priority
        terms = terms_of(
            priority, terms.key if key is None else key, terms.top or None, terms.detect or False
        )
    if timestamp is None and not end_segment:
        return terms
    if timestamp is not None and not abs(timestamp := float(timestamp)) <= 1e18:
        raise ValueError(f"a timestamp is a number of seconds, got {timestamp}")
    return terms._replace(timestamp=timestamp, end_segment=bool(end_segment))


def deadline_of(deadline_ms: float | None, now: float) -> float:
    if deadline_ms is None or deadline_ms > 1e11:
        return math.inf
    if math.isnan(deadline_ms):
        raise ValueError("deadline_ms must be a number, got nan")
    return now + float(deadline_ms) / 1000


def _merged(replies: dict[BrokerState, Status]) -> Status:
    # Two addresses may lead to one broker.
    return merge(list({b.welcome.broker if b.welcome else b: reply for b, reply in replies.items()}.values()))


def _check_known(model: str, status: Status) -> None:
    if (names := [known.name for known in status.models]) and model not in names:
        message = f"no model is called {quoted(model)}; {choices(model, names)}"
        raise InferenceError(errors.UNKNOWN_MODEL, message)


class Operations:
    """One client's operations. The methods that return no `Steps` never wait."""

    def __init__(self, core: ClientCore, clock: Callable[[], float]) -> None:
        self.core = core
        self.clock = clock
        # The message for calls that come after `close`.
        self.closed: str | None = None

    def _check(self, kind: str, name: str) -> None:
        if self.closed:
            raise RuntimeError(self.closed)
        check_text(f"a {kind}'s name", name)
        check_name(kind, name, self.core.limits)

    def until(self, ready: Callable[[], object]) -> Steps[None]:
        yield ready, math.inf

    def _within(self, seconds: float, ready: Callable[[], object]) -> Steps[None]:
        """Wait at most `seconds` for `ready`. Time for which this process stood still does not count."""
        until = self.core.awake(self.clock()) + seconds
        while not ready() and (left_s := until - self.core.awake(now := self.clock())) > 1e-6:
            yield ready, now + left_s

    # Sending

    def unordered_stream(self, model: str) -> UnorderedStream:
        if self.closed or model not in self.core.unordered:
            self._check("model", model)
        return self.core.unordered_stream(model)

    def call(
        self, model: str, feed: FeedLike, terms: Terms, deadline: float, reply: Reply
    ) -> Steps[tuple[UnorderedStream, int]]:
        """Wait for room, and add a request whose result goes to `reply`. Returns its stream and seq."""
        while (stream := self.unordered_stream(model)).full:
            if self.clock() >= deadline:
                raise error_of(self.core.too_late(stream))
            yield stream.has_room, deadline
        try:
            return stream, self.call_now(stream, feed, terms, deadline, reply)
        except PortsNeeded:
            yield from self._learn_ports(model, deadline)
            return (yield from self.call(model, feed, terms, deadline, reply))

    def call_now(
        self, stream: UnorderedStream, feed: FeedLike, terms: Terms, deadline: float, reply: Reply
    ) -> int:
        parts = self.core.pack(stream, feed)
        return stream.expect(stream.add(parts, terms, deadline, None, self.clock()), reply)

    def infer(self, model: str, feed: FeedLike, terms: Terms, deadline: float) -> Steps[Result]:
        replies: list[Result] = []
        stream, seq = yield from self.call(model, feed, terms, deadline, replies.append)
        try:
            yield replies.__len__, math.inf
        finally:
            if not replies:
                self.core.cancel(stream, seq)
        return replies[0]

    def _learn_ports(self, model: str, deadline: float) -> Steps[None]:
        patience_s = self.core.patience_s
        status = yield from self.status(min(patience_s, deadline - self.clock()))
        if model not in self.core.ports:
            _check_known(model, status)
            yield from self.wait_ready(model, min(patience_s, deadline - self.clock()))

    def open(
        self,
        model: str,
        name: str | None,
        results: bool,
        overflow: Overflow,
        max_pending: int | None,
        terms: Terms = PLAIN,
        deadline_ms: float | None = None,
    ) -> OrderedStream:
        # This refuses a bad deadline now, and not at the first request.
        deadline_of(deadline_ms, 0.0)
        self._check("model", model)
        if name is not None:
            self._check("stream", name)
        if name == "":
            raise ValueError("a stream's name cannot be empty; leave it out for a stream without consumers")
        if overflow not in get_args(Overflow):
            raise ValueError(f"overflow cannot be {overflow!r}; {choices(str(overflow), get_args(Overflow))}")
        if max_pending is None:
            max_pending = 8 if overflow == "drop_oldest" else 2048
        if not 1 <= (max_pending := int(operator.index(max_pending))) <= self.core.limits.stream_requests:
            raise ValueError(
                f"max_pending must be from 1 to {self.core.limits.stream_requests}, got {max_pending}"
            )
        number, epoch = next(self.core.numbers), _new_epoch()
        opening = Open(
            number, model, name or "", epoch, 0, True, bool(results), overflow, max_pending, keeps_state=True
        )
        return self.core.open_ordered(opening, terms, deadline_ms)

    def send(
        self,
        stream: OrderedStream,
        feed: FeedLike,
        terms: Terms,
        deadline: float,
        meta: object,
        will_read: bool = False,
    ) -> Steps[int]:
        """Returns the seq. With `will_read`, the caller reads between sends, so unread results are fine."""
        packed_meta = None if meta is None else pack_meta(meta, self.core.limits.meta_bytes)
        if stream.full or stream.closed or stream.too_much_unread:
            yield from self._make_room(stream, will_read)
        try:
            parts = [] if terms.skip else self.core.pack(stream, feed)
        except PortsNeeded:
            yield from self._learn_ports(stream.opening.model, deadline)
            return (yield from self.send(stream, feed, terms, deadline, meta, will_read))
        stream.add(parts, terms, deadline, packed_meta, self.clock())
        if stream.packer.slots:
            stream.fit_to_arena()
        if stream.drops_oldest:
            stream.drop_excess()
            stream.deliver_failures(stream.broker.welcome is not None)
        return stream.next_seq - 1

    def skip(
        self,
        stream: OrderedStream,
        meta: object,
        error: str | BaseException | None,
        end_segment: bool = False,
    ) -> Steps[int]:
        text = str(error)[:_MAX_ERROR_CHARACTERS].encode(errors="backslashreplace").decode()
        failure = None if error is None else Failure(errors.UPSTREAM, text or type(error).__name__)
        return self.send(
            stream, None, Terms(skip=True, error=failure, end_segment=bool(end_segment)), math.inf, meta
        )

    def _make_room(self, stream: OrderedStream, will_read: bool) -> Steps[None]:
        def must_read() -> bool:
            return stream.too_much_unread and not will_read

        while not stream.closed:
            if must_read():
                read = stream.inbox.read
                if stream.opening.overflow == "block":
                    yield from self._within(self.core.patience_s, lambda: stream.inbox.read > read)  # noqa: B023
                if stream.inbox.read == read:
                    message = (
                        f"{stream.inbox.unread} results are unread; read results(), or pass results=False"
                    )
                    raise InferenceError(errors.OVERLOADED, message)
            elif not stream.full:
                return
            elif stream.opening.overflow == "reject":
                message = f"{stream.pending} requests are pending; send later, or raise max_pending"
                raise InferenceError(errors.OVERLOADED, message)
            else:
                yield (lambda: stream.has_room() or must_read()), math.inf
        raise RuntimeError(self.closed) if self.closed else error_of(stream.closed)

    def end(self, stream: OrderedStream) -> None:
        stream.end(self.clock())

    # `map`. Each client adds the loop that reads the feeds, since that is the user's code and may block.

    def open_map(
        self, model: str, max_pending: int | None, terms: Terms, deadline_ms: float | None
    ) -> OrderedStream:
        return self.open(model, None, True, "block", max_pending, terms, deadline_ms)

    def send_or_fail(self, stream: OrderedStream, feed: FeedLike, deadline: float) -> Steps[int]:
        """A feed that cannot be sent becomes an error in its place."""
        try:
            return (yield from self.send(stream, feed, stream.terms, deadline, None, will_read=True))
        except InferenceError as error:
            refusal = Terms(skip=True, error=Failure(error.code, error.message))
            return (yield from self.send(stream, None, refusal, math.inf, None, will_read=True))

    def read_run(self, stream: OrderedStream, or_room: bool = False) -> Steps[Iterable[Result]]:
        """The next run's results. Empty once the stream is over or, with `or_room`, has room."""
        inbox = stream.inbox
        if not inbox.ready():
            yield (lambda: inbox.ready() or (or_room and not (stream.full or stream.closed))), math.inf
        results = results_of(inbox.pop_outcome()) if inbox.unread else ()
        stream.send_credit()
        return results

    def abandon(self, stream: ProducerStream) -> None:
        self.core.close_stream(stream, Failure(errors.INVALID_INPUT, "the stream was abandoned"))

    # Reading

    def read(
        self, source: OrderedStream | SubscriptionState, timeout_s: float | None
    ) -> Steps[Result | None]:
        """The next result, or None after the last."""
        inbox = source.inbox
        if not inbox.ready():
            until = math.inf if timeout_s is None else self.clock() + timeout_s
            while not inbox.ready():
                if self.clock() >= until:
                    raise TimeoutError(f"no result came within {timeout_s:g} s")
                yield inbox.ready, until
        if inbox.failure and not inbox.unread:
            raise error_of(inbox.failure)
        result = inbox.pop() if inbox.unread else None
        source.send_credit()
        return result

    def subscribe(
        self, name: str, from_seq: int | None, epoch: str | None, lossless: bool, follow: bool
    ) -> SubscriptionState:
        self._check("stream", name)
        if from_seq is not None and not 0 <= (from_seq := int(operator.index(from_seq))) <= 2**53:
            raise ValueError(f"from_seq cannot be {from_seq}")
        if epoch and (from_seq is None or not epoch.isascii() or len(epoch) > 64):
            raise ValueError("epoch goes with from_seq, and is that of an earlier result")
        subscription = SubscriptionState(
            next(self.core.numbers), name, epoch or "", from_seq, bool(lossless), follow
        )
        self.core.subscribe(subscription)
        return subscription

    def until_active(self, subscription: SubscriptionState) -> Steps[None]:
        yield from self._within(self.core.patience_s, lambda: subscription.active or subscription.inbox.ended)
        if not subscription.active:
            self.core.unsubscribe(subscription, self.core.no_broker())
            raise error_of(subscription.inbox.failure or CLOSED)

    # Status

    def _ask(self, timeout_s: float, streams: bool) -> Steps[dict[BrokerState, Status]]:
        if self.closed:
            raise RuntimeError(self.closed)
        core = self.core
        number, replies = core.ask(streams)

        def all_replied() -> bool:
            usable = core.routing.usable
            return bool(usable) and all(broker in replies for broker in usable)

        try:
            yield from self._within(timeout_s, lambda: all_replied() or core.barred or self.closed)
        finally:
            del core.asks[number]
        if not replies:
            raise error_of(CLOSED if self.closed else core.no_broker())
        return replies

    def status(self, timeout_s: float) -> Steps[Status]:
        return _merged((yield from self._ask(timeout_s, streams=False)))

    def status_dict(self, timeout_s: float | None) -> Steps[dict[str, Any]]:
        replies = yield from self._ask(self.core.patience_s if timeout_s is None else timeout_s, streams=True)
        fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(_merged(replies)))
        del fields["type"], fields["id"]
        brokers = self.core.routing.brokers
        fields["brokers"] = [{"address": broker.address, "answered": broker in replies} for broker in brokers]
        return fields

    def wait_ready(self, model: str | None, timeout_s: float) -> Steps[None]:
        until = self.clock() + timeout_s
        while True:
            status = yield from self.status(max(until - self.clock(), 0.5))
            if status.ready if model is None else any(m.name == model and m.ready for m in status.models):
                return
            if self.clock() >= until:
                break
            yield (lambda: False), self.clock() + _READY_POLL_S
        if model is not None:
            _check_known(model, status)
        what = "every model" if model is None else f"model {quoted(model)}"
        advice = "look in the service's log"
        if any(m.name == model and not m.info for m in status.models):
            advice += " (a pipeline needs workers started with the configuration file)"
        raise InferenceError(errors.UNAVAILABLE, f"no worker served {what} within {timeout_s:g} s; {advice}")

    # Closing

    def close(self, timeout_s: float | None) -> Steps[None]:
        core = self.core
        self.closed = self.closed or "the client is closed"
        try:
            # This client's own lossless subscription, if unread, could hold up its pending requests.
            for subscription in list(core.subscriptions.values()):
                core.unsubscribe(subscription)
            until = math.inf if timeout_s is None else self.clock() + timeout_s
            stalled: dict[OrderedStream, tuple[int, float]] = {}
            while core.pending and self.clock() < until:
                core.flush_windows()
                self._discard_unread(stalled)
                yield (lambda: not core.pending), min(until, self.clock() + _FLUSH_EVERY_S)
            # A broker that holds a place for this client must hear that it is no longer wanted.
            awaiting = [broker for broker in core.routing.brokers if broker.is_awaited]
            yield from self._within(_RECONNECT_S, lambda: all(broker.welcome for broker in awaiting))
        finally:
            for stream in list(core.streams.values()):
                core.close_stream(stream, CLOSED)

    def _discard_unread(self, stalled: dict[OrderedStream, tuple[int, float]]) -> None:
        """Give up on results that nobody reads. `stalled` has each stream's read count and its time."""
        now = self.core.awake(self.clock())
        for stream in self.core.streams.values():
            if isinstance(stream, OrderedStream) and stream.too_much_unread:
                read, since = stalled.get(stream, (-1, now))
                if read != stream.inbox.read:
                    stalled[stream] = (stream.inbox.read, now)
                elif now - since >= self.core.patience_s:
                    stream.discard_results()
