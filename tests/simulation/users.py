"""Programs that use the service: producers, callers and consumers. Each checks all that it is given."""

import math

import numpy as np

from inferlane import Frame
from inferlane._common import credit
from inferlane._core.operations import overridden, terms_of
from inferlane._core.state import DEADLINE_GRACE_S
from inferlane_schemas.errors import DROPPED, OVERLOADED, UNAVAILABLE, InferenceError
from tests.simulation.checks import Request, check_outcome, check_stream_is_empty, check_value
from tests.simulation.services import (
    ANSWERS,
    FIRST_ANSWERS,
    FRAME_ANSWERS,
    GUEST_ANSWERS,
    POISON,
    RARE_ANSWERS,
)
from tests.support.fake_models import BAD

_ANSWERS = ANSWERS | GUEST_ANSWERS | FIRST_ANSWERS | FRAME_ANSWERS | RARE_ANSWERS
_OVERFLOW_ERRORS = {"block": set(), "drop_oldest": {DROPPED}, "reject": {OVERLOADED}}


class User:
    def __init__(self, scenario, model=None):
        self.scenario, self.world, self.random = scenario, scenario.world, scenario.world.random
        self.done = False
        self.model = model
        self._deadlines_s = self.random.choice([[math.inf], [math.inf], [0.05], [0.001, 0.02, 0.3, math.inf]])
        self.has_deadlines = self._deadlines_s != [math.inf]
        self._top = None
        self._gaps_s = self.random.choice([[0] * 9 + [0.05], [0, 0, 0.002, 0.03], [0.01]])
        self._shapes = self.random.choice([[(1, 2)], [(1, 2)] * 4 + [(2, 2), (1, 3), (7, 2)]])
        self._priorities = self.random.choice([[0], [0], [-1, 0, 1]])

    def new_request(self, fates):
        fate = self.random.choice(fates) if self.random.random() < self.scenario.odd_share else "good"
        if fate == "poison" and not self.scenario.may_poison():
            fate = "good"
        if fate in ("skip", "upstream"):
            return Request(fate)
        rows, width = self.random.choice(self._shapes)
        first = 100 * next(self.scenario.numbers)
        x = np.arange(first, first + rows * width).reshape(rows, width)
        if fate in ("failing", "poison"):
            x[self.random.randrange(rows), 0] = BAD if fate == "failing" else POISON
        self.scenario.note_request(self.model, x)
        x = x.astype(np.float32) if fate == "invalid" else x
        return Request(fate, x, self.world.now + self.random.choice(self._deadlines_s))

    def feed(self, request):
        if self.model in FRAME_ANSWERS and request.fate != "invalid":
            self.world.seen["frame"] += 1
            return {"x": Frame.gray(request.x.view(np.uint8))}
        return {"x": request.x}

    def terms(self, request):
        terms = terms_of(self.random.choice(self._priorities), request.key, self._top)
        return overridden(terms, None, None, request.timestamp, request.end_segment)

    def pause(self, node):
        if gap_s := self.random.choice(self._gaps_s):
            yield from node.sleep(gap_s)


class Caller(User):
    """Submits single requests, and cancels some."""

    def __init__(self, scenario, model):
        super().__init__(scenario, model)
        self._waiting = set()
        self._node = scenario.new_client()
        self._node.start(self._call())

    def _call(self):
        node, streams = self._node, set()
        for number in range(self.random.randint(1, 15)):
            request = self.new_request(["failing", "invalid", "poison"])
            self._waiting.add(number)

            def reply(result, number=number, request=request):
                assert number in self._waiting, f"{result} came twice, or after it was cancelled"
                on_time = self.world.now <= request.deadline + DEADLINE_GRACE_S + 1e-9
                assert on_time or node.has_stalled, f"{result} came late"
                self._waiting.remove(number)
                if check_outcome(self.world, request, result, self.scenario.excused(self.model)):
                    check_value(result, _ANSWERS[self.model](request.x))

            stream, seq = yield from node.operations.call(
                self.model, self.feed(request), self.terms(request), request.deadline, reply
            )
            streams.add(stream)
            if self.random.random() < 0.15:
                node.start(self._cancel(number, stream, seq))
            yield from self.pause(node)
        yield (lambda: not self._waiting), math.inf
        yield from node.close()
        for stream in streams:
            check_stream_is_empty(stream)
        self.done = True

    def _cancel(self, number, stream, seq):
        yield from self._node.sleep(self.random.random() * 0.01)
        self.world.seen["cancel"] += number in self._waiting
        self._waiting.discard(number)
        self._node.core.cancel(stream, seq)


class Producer(User):
    """Sends a stream. It may be killed on the way, or end it and at once open another under its name.

    It may also leave early: by closing its client without waiting, or by giving up a stream without a name
    and going on to another.
    """

    # Whether its requests can wait in a window or a join for other requests.
    may_be_stuck = False

    def __init__(self, scenario, name, model):
        super().__init__(scenario, model)
        self.name = name
        # The requests of each epoch, by seq, in the order that the epochs began.
        self.sent = {}
        # How many of each epoch's requests ended before it had reached a broker.
        self.unheard = {}
        self.overflow = self.random.choice(["block", "block", "drop_oldest", "reject"])
        self.max_pending = self.random.choice([1, 4, 16, 64])
        self.results = not name or self.random.random() < 0.8
        self.restarts = self.random.choice([0, 0, 0, 1, 2])
        self.reopens = bool(self.restarts) and (not name or self.random.random() < 0.4)
        self.leaves_early = self.random.random() < 0.15
        self._reads_after_s = self.random.choice([0, 0, 0.2])
        self._fates = ["skip", "upstream", "failing", "invalid", "poison"]
        self._length = None
        self._streams = []

    def begin(self):
        node = self.scenario.new_client()
        node.start(self._produce(node))

    def excused(self, seq):
        return self.scenario.excused(self.model) | _OVERFLOW_ERRORS[self.overflow]

    @property
    def has_finished(self):
        return bool(self._streams) and self._streams[-1].inbox.ended

    def _produce(self, node):
        streams = [(yield from self._send_stream(node))]
        while len(self.sent) <= self.restarts:
            self.scenario.on_producer_restart()
            if not self.reopens:
                self.world.seen["producer restart"] += 1
                node.kill()
                self.world.after(self.random.choice([0.035, 0.2]), self.begin)
                return
            if self.leaves_early and not self.name:
                self.world.seen["left early"] += 1
                node.operations.abandon(streams[-1][0])
            else:
                self.world.seen["reopen"] += 1
                node.operations.end(streams[-1][0])
            streams.append((yield from self._send_stream(node)))
        node.operations.end(streams[-1][0])
        hurried = self.leaves_early and not self.restarts
        yield from node.operations.close(0.002 if hurried else None)
        yield (lambda: all(reading["done"] for *_, reading in streams)), math.inf
        yield from node.close()
        for stream, sent, read, _ in streams:
            assert len(read) == len(sent) * self.results, f"{len(read)} outcomes for {len(sent)} requests"
            check_stream_is_empty(stream)
            if self.results:
                self.check_all(sent, read)
        self.done = True

    def _send_stream(self, node):
        stream = node.operations.open(self.model, self.name, self.results, self.overflow, self.max_pending)
        self._streams.append(stream)
        sent, read, reading = self.sent.setdefault(stream.opening.epoch, []), [], {"done": False}
        node.start(self._read(node, stream, sent, read, reading))
        node.start(self._count_unheard(node, stream))
        is_last = len(self.sent) > self.restarts
        for _ in range(self._length if self._length and is_last else self.random.randint(0, 25)):
            yield from self._send(node, stream, sent)
            yield from self.pause(node)
        return stream, sent, read, reading

    def _count_unheard(self, node, stream):
        yield (lambda: node.core.routing.usable), math.inf
        self.unheard[stream.opening.epoch] = stream.first_unanswered

    def next_request(self, sent):
        request = self.new_request(self._fates)
        request.meta = self.random.choice([None, next(self.scenario.numbers)])
        return request

    def _send(self, node, stream, sent):
        request = self.next_request(sent)
        if request.x is None:
            error = None if request.fate == "skip" else "no frame"
            steps = node.operations.skip(stream, request.meta, error, request.end_segment)
        else:
            terms = self.terms(request)
            steps = node.operations.send(stream, self.feed(request), terms, request.deadline, request.meta)
        try:
            seq = yield from steps
        except InferenceError as error:
            assert error.code == OVERLOADED and (self.overflow == "reject" or stream.too_much_unread), error
            return
        assert seq == len(sent)
        assert stream.pending <= self.max_pending or self.overflow == "drop_oldest" or stream.windowed
        sent.append(request)

    def _read(self, node, stream, sent, read, reading):
        yield from node.sleep(self._reads_after_s)
        while result := (yield from node.operations.read(stream, None)):
            allowed = credit.MAX_UNREAD_BYTES + self.scenario.outcome_bytes + 600 * len(sent)
            assert stream.inbox.bytes <= allowed, f"a client holds {stream.inbox.bytes} unread bytes"
            self.world.seen["unread"] += stream.too_much_unread
            assert result.seq == len(read), f"out of order: the producer got {result} for seq {len(read)}"
            excused = self.excused(result.seq)
            if self.leaves_early and stream.number not in node.core.streams:
                excused = excused | {stream.closed.code, UNAVAILABLE}
            if check_outcome(self.world, sent[result.seq], result, excused):
                self.check_answer(sent, result, read)
            read.append(result)
        reading["done"] = True

    def check_answer(self, sent, result, read=None):
        """If the producer itself read `result`, then `read` has the results before it."""
        check_value(result, _ANSWERS[self.model](sent[result.seq].x))

    def check_all(self, sent, read):
        """For what only the whole of an epoch's results can show."""

    def check_published(self, result, excused, earlier):
        """`earlier` has what the consumer's subscription has had of this epoch, by seq."""
        sent = self.sent[result.epoch]
        if check_outcome(self.world, sent[result.seq], result, excused):
            self.check_answer(sent, result)


class Consumer(User):
    """Subscribes to a stream. It may be killed, and then resumes after the last seq that it read."""

    def __init__(self, scenario, producer):
        super().__init__(scenario)
        self.producer = producer
        self.lossless = self.random.random() < 0.4
        self._read_s = self.random.choice([0, 0, 0.005, 0.03])
        self._dies_after = self.random.choice([math.inf, math.inf, self.random.randint(1, 10)])
        self._from_seq = self.random.choice([None, 0])
        self._epoch, self._next_seq, self._epochs = None, self._from_seq, {}
        # Subscribed before the producer began, and has not been away since.
        self._from_the_start = False
        self._end_is_unknown = False

    def begin(self):
        self.node = self.scenario.new_client()
        self.node.start(self._consume(self.node))

    def _consume(self, node):
        operations = node.operations
        subscription = operations.subscribe(
            self.producer.name, self._next_seq, self._epoch, self.lossless, follow=self.producer.reopens
        )
        yield (lambda: subscription.active), math.inf
        self._from_the_start, self._read = not self.producer.sent, {}
        while result := (yield from self._next(operations, subscription)):
            self._check(result)
            self._dies_after -= 1
            if not self._dies_after:
                self.world.seen["consumer resume"] += 1
                # A lossless consumer that is killed holds its producer up for minutes.
                if self.lossless:
                    yield from node.close()
                node.kill()
                self.world.after(self.random.choice([0.01, 0.2]), self.begin)
                return
            if self._read_s:
                yield from node.sleep(self._read_s)
        self._check_end()
        yield from node.close()
        self.done = True

    def _next(self, operations, subscription):
        if self.producer.reopens:
            yield (
                (lambda: subscription.inbox.ready() or (self.producer.done and not self._unread())),
                math.inf,
            )
            if not subscription.inbox.ready():
                return None
        try:
            return (yield from operations.read(subscription, None))
        except InferenceError as error:
            lost = self.world.seen["broker restart"]
            assert error.code == UNAVAILABLE and lost, f"a subscription failed with {error}"
            self.world.seen["end unknown"] += 1
            self._end_is_unknown = True
            return None

    def _unread(self):
        """How much of the producer's last epoch is still to come."""
        epoch, sent = next(reversed(self.producer.sent.items()))
        return len(sent) - (self._next_seq if self._epoch == epoch else self._epochs.get(epoch, 0))

    def _check(self, result):
        if result.epoch != self._epoch:
            # A consumer does not wait for ever for requests that are stuck on a broker that was left.
            late_tail = len(self.scenario.hubs) > 1 and self.producer.may_be_stuck
            assert late_tail or result.epoch not in self._epochs, "two epochs of a producer are mixed"
            is_first = self._next_seq is None or (late_tail and self._from_seq is None)
            joins_midway = is_first and not self._from_the_start
            self._epochs[self._epoch] = self._next_seq
            self._epoch = result.epoch
            self._next_seq = self._epochs.get(result.epoch, result.seq if joins_midway else 0)
        assert result.seq == self._next_seq, f"out of order: a consumer got {result} for {self._next_seq}"
        self._next_seq += 1
        assert result.seq < len(self.producer.sent[result.epoch]), f"{result} was never sent"
        earlier = self._read.setdefault(result.epoch, {})
        if result.missed:
            earlier[result.seq] = result
            self.world.seen["missed"] += 1
            # What ends in the producer while it has no broker reaches no consumer.
            gives_up = self.producer.has_deadlines or self.producer.overflow == "drop_oldest"
            cut_off = self.world.seen["client fault"] and (gives_up or self.scenario.excused(self.model))
            lost = self.world.seen["broker restart"] or cut_off or self.producer.leaves_early
            if self.lossless and self._from_the_start and not lost:
                assert result.seq < self.producer.unheard[result.epoch], f"lossless, yet {result}"
            return
        superseded = not self.producer.reopens and result.epoch != next(reversed(self.producer.sent))
        excused = self.producer.excused(result.seq)
        if superseded or self.producer.leaves_early:
            excused = excused | {DROPPED}
        self.producer.check_published(result, excused, earlier)
        earlier[result.seq] = result

    def _check_end(self):
        if (self._next_seq is not None or self._from_the_start) and not self._end_is_unknown:
            assert not self._unread(), f"a consumer's stream ended {self._unread()} outcomes short"

    @property
    def may_wait_for_ever(self):
        """True if the stream's end preceded this consumer or reached no broker, or no result was seen."""
        came_late = self._next_seq is None and not self._from_the_start
        # It cannot tell which of two brokers has the producer's last epoch, if both published a moment ago.
        came_late |= len(self.scenario.hubs) > 1 and self.producer.restarts > 0 and not self._from_the_start
        saw_nothing = self._epoch is None or self.producer.reopens
        never_sent = self.producer.leaves_early or self.scenario.excused(self.model)
        return came_late or never_sent or (saw_nothing and self.world.seen["broker restart"])
