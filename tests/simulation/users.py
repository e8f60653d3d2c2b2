"""Programs that use the service: producers, callers and consumers. Each checks all that it is given."""

import math

import numpy as np

from inferlane.core import DEADLINE_GRACE_S
from inferlane.operations import terms_of
from inferlane_schemas.errors import DROPPED, OVERLOADED, InferenceError
from tests.simulation.checks import Request, check_channel_is_empty, check_outcome
from tests.simulation.nodes import MODELS, POISON
from tests.support.fake_models import BAD

_OVERFLOW_ERRORS = {"block": set(), "drop_oldest": {DROPPED}, "reject": {OVERLOADED}}


class User:
    def __init__(self, scenario):
        self.scenario, self.world, self.random = scenario, scenario.world, scenario.world.random
        self.done = False
        self.model = self.random.choices(list(MODELS), [3, 1])[0]
        self._deadlines_s = self.random.choice([[math.inf], [math.inf], [0.05], [0.001, 0.02, 0.3, math.inf]])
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
        x = x.astype(np.float32) if fate == "invalid" else x
        return Request(fate, x, self.world.now + self.random.choice(self._deadlines_s))

    def terms(self):
        return terms_of(self.random.choice(self._priorities), None)

    def pause(self, node):
        if gap_s := self.random.choice(self._gaps_s):
            yield from node.sleep(gap_s)


class Caller(User):
    """Submits single requests, and cancels some."""

    def __init__(self, scenario):
        super().__init__(scenario)
        self._waiting = set()
        self._node = scenario.new_client()
        self._node.start(self._call())

    def _call(self):
        node, channels = self._node, set()
        for number in range(self.random.randint(1, 15)):
            request = self.new_request(["failing", "invalid", "poison"])
            self._waiting.add(number)

            def reply(result, number=number, request=request):
                assert number in self._waiting, f"{result} came twice, or after it was cancelled"
                on_time = self.world.now <= request.deadline + DEADLINE_GRACE_S + 1e-9
                assert on_time or node.has_stalled, f"{result} came late"
                self._waiting.remove(number)
                check_outcome(self.world, request, result, self.scenario.excused())

            calls, seq = yield from node.operations.call(
                self.model, request.x, self.terms(), request.deadline, reply
            )
            channels.add(calls)
            if self.random.random() < 0.15:
                node.start(self._cancel(number, calls, seq))
            yield from self.pause(node)
        yield (lambda: not self._waiting), math.inf
        yield from node.close()
        for channel in channels:
            check_channel_is_empty(channel)
        self.done = True

    def _cancel(self, number, calls, seq):
        yield from self._node.sleep(self.random.random() * 0.01)
        self.world.seen["cancel"] += number in self._waiting
        self._waiting.discard(number)
        self._node.core.cancel(calls, seq)


class Producer(User):
    """Sends a stream. It may be killed on the way, or end it and at once open another under its name."""

    def __init__(self, scenario, name):
        super().__init__(scenario)
        self.name = name
        # The requests of each epoch, by seq, in the order that the epochs began.
        self.sent = {}
        # How many of each epoch's requests ended before it had reached a broker.
        self.unheard = {}
        self.overflow = self.random.choice(["block", "block", "drop_oldest", "reject"])
        self.max_pending = self.random.choice([1, 4, 16, 64])
        self.results = not name or self.random.random() < 0.8
        self.restarts = self.random.choice([0, 0, 0, 1, 2]) if name else 0
        self.reopens = bool(self.restarts) and self.random.random() < 0.4

    def begin(self):
        node = self.scenario.new_client()
        node.start(self._produce(node))

    def excused(self):
        return self.scenario.excused() | _OVERFLOW_ERRORS[self.overflow]

    def _produce(self, node):
        streams = [(yield from self._send_stream(node))]
        while len(self.sent) <= self.restarts:
            if not self.reopens:
                self.world.seen["producer restart"] += 1
                node.kill()
                self.world.after(self.random.choice([0.035, 0.2]), self.begin)
                return
            self.world.seen["reopen"] += 1
            node.operations.end(streams[-1][0])
            streams.append((yield from self._send_stream(node)))
        node.operations.end(streams[-1][0])
        yield from node.operations.close(None)
        yield from node.sleep(0.001)
        yield from node.close()
        for stream, sent, read in streams:
            assert len(read) == len(sent) * self.results, f"{len(read)} outcomes for {len(sent)} requests"
            check_channel_is_empty(stream)
        self.done = True

    def _send_stream(self, node):
        stream = node.operations.open(self.model, self.name, self.results, self.overflow, self.max_pending)
        sent, read = self.sent.setdefault(stream.opening.epoch, []), []
        node.start(self._read(node, stream, sent, read))
        node.start(self._count_unheard(node, stream))
        for _ in range(self.random.randint(0, 25)):
            yield from self._send(node, stream, sent)
            yield from self.pause(node)
        return stream, sent, read

    def _count_unheard(self, node, stream):
        yield (lambda: node.core.placement.usable), math.inf
        self.unheard[stream.opening.epoch] = next(iter(stream.entries), stream.next_seq)

    def _send(self, node, stream, sent):
        request = self.new_request(["skip", "upstream", "failing", "invalid", "poison"])
        request.meta = self.random.choice([None, next(self.scenario.numbers)])
        if request.x is None:
            steps = node.operations.skip(stream, request.meta, None if request.fate == "skip" else "no frame")
        else:
            steps = node.operations.send(stream, request.x, self.terms(), request.deadline, request.meta)
        try:
            seq = yield from steps
        except InferenceError as error:
            assert (error.code, self.overflow) == (OVERLOADED, "reject"), error
            return
        assert seq == len(sent)
        assert stream.pending <= self.max_pending or self.overflow == "drop_oldest"
        sent.append(request)

    def _read(self, node, stream, sent, read):
        while result := (yield from node.operations.read(stream.inbox, None)):
            assert result.seq == len(read), f"out of order: the producer got {result} for seq {len(read)}"
            check_outcome(self.world, sent[result.seq], result, self.excused())
            read.append(result)


class Consumer(User):
    """Follows a producer's stream. It may be killed, and then resumes after the last seq that it read."""

    def __init__(self, scenario, producer):
        super().__init__(scenario)
        self.producer = producer
        self.lossless = self.random.random() < 0.4
        self._read_s = self.random.choice([0, 0, 0.005, 0.03])
        self._dies_after = self.random.choice([math.inf, math.inf, self.random.randint(1, 10)])
        self._from_seq = self.random.choice([None, 0])
        self._epoch, self._next_seq, self._epochs = None, self._from_seq, []
        # Subscribed before the producer began, and has not been away since.
        self._from_the_start = False

    def begin(self):
        self.node = self.scenario.new_client()
        self.node.start(self._consume(self.node))

    def _consume(self, node):
        operations = node.operations
        following = operations.subscribe(
            self.producer.name, self._next_seq, self._epoch, self.lossless, follow=self.producer.reopens
        )
        yield (lambda: following.active), math.inf
        self._from_the_start = not self.producer.sent
        while result := (yield from self._next(operations, following)):
            self._check(result)
            self._dies_after -= 1
            if not self._dies_after:
                self.world.seen["consumer resume"] += 1
                node.kill()
                self.world.after(self.random.choice([0.01, 0.2]), self.begin)
                return
            if self._read_s:
                yield from node.sleep(self._read_s)
        self._check_end()
        yield from node.close()
        self.done = True

    def _next(self, operations, following):
        if self.producer.reopens:
            yield (lambda: following.inbox.ready() or (self.producer.done and not self._unread())), math.inf
            if not following.inbox.ready():
                return None
        return (yield from operations.read_followed(following, None))

    def _unread(self):
        """How much of the producer's last epoch is still to come."""
        epoch, sent = next(reversed(self.producer.sent.items()))
        return len(sent) - (self._next_seq if self._epoch == epoch else 0)

    def _check(self, result):
        if result.epoch != self._epoch:
            assert result.epoch not in self._epochs, "two runs of a producer are mixed"
            self._epochs.append(result.epoch)
            joins_midway = self._next_seq is None and not self._from_the_start
            self._epoch, self._next_seq = result.epoch, result.seq if joins_midway else 0
        assert result.seq == self._next_seq, f"out of order: a consumer got {result} for {self._next_seq}"
        self._next_seq += 1
        request = self.producer.sent[result.epoch][result.seq]
        if result.missed:
            self.world.seen["missed"] += 1
            was_away = self.world.seen["broker restart"] or self.world.seen["client fault"]
            if self.lossless and self._from_the_start and not was_away:
                assert result.seq < self.producer.unheard[result.epoch], f"lossless, yet {result}"
            return
        superseded = not self.producer.reopens and result.epoch != next(reversed(self.producer.sent))
        check_outcome(self.world, request, result, self.producer.excused() | {DROPPED if superseded else ""})

    def _check_end(self):
        if self._next_seq is not None or self._from_the_start:
            assert not self._unread(), f"a consumer's stream ended {self._unread()} outcomes short"

    @property
    def may_wait_for_ever(self):
        """The stream's end died with a broker, was given up by its producer, or came before this consumer."""
        came_late = self._next_seq is None and not self._from_the_start
        # It cannot tell which of two brokers has the producer's last run, if both published a moment ago.
        came_late |= len(self.scenario.hubs) > 1 and self.producer.restarts > 0 and not self._from_the_start
        return came_late or self.world.seen["broker restart"] or self.scenario.excused()
