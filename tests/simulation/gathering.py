"""Producers for windows and joins. Each works out from its own requests what it may be answered."""

import math
from functools import partial

import numpy as np

from inferlane_schemas.errors import NOT_ALIGNED
from tests.simulation.checks import check_outcome
from tests.simulation.users import Producer

_ODD_FATES = ["skip", "upstream"]


class WindowProducer(Producer):
    """The pipeline answers with the window that it was given."""

    may_be_stuck = True

    def __init__(self, scenario, name):
        super().__init__(scenario, name, "windowed")
        self._window = scenario.config.pipelines["windowed"].windows["x"]
        self._shapes, self._fates = self.random.choice([[(1, 2)], [(2, 3)]]), _ODD_FATES

    def next_request(self, sent):
        request = super().next_request(sent)
        if request.x is not None and self._window.duration_s:
            request.timestamp = len(sent) // 2 + self.random.choice([0, 0.25])
        elif request.x is not None and self._window.segment:
            since = len(sent) - self._window_start(sent, len(sent))
            request.end_segment = self.random.random() < since / 4
        return request

    def _window_start(self, sent, seq):
        """The first seq of the window that ends at `seq`, if no timeout has cut that window."""
        window = self._window
        if window.size:
            stride = window.stride or window.size
            return min(start for start in range(0, seq + stride + 1, stride) if start + window.size > seq)
        if window.duration_s:
            return int(seq // 2 // window.duration_s * window.duration_s * 2)
        return max((index + 1 for index in range(seq) if sent[index].end_segment), default=0)

    def _items(self, sent, result):
        places = {request.x.tobytes(): seq for seq, request in enumerate(sent) if request.x is not None}
        items = [places.get(item.tobytes()) for item in result.outputs["y"]]
        assert None not in items, f"a wrong answer: {result} holds another stream's values"
        assert items == sorted(set(items)) and items[-1] == result.seq, f"{result} holds items {items}"
        return items

    def check_answer(self, sent, result, read=None):
        if not result.outputs:
            return
        items, first = self._items(sent, result), self._window_start(sent, result.seq)
        self.world.seen["window"] += 1
        if not (self._window.timeout_ms and self._window.size):
            assert items[0] >= first, f"{result} holds items {items}, but its window starts at {first}"
        if read is None:
            return
        if self._window.timeout_ms:
            assert not any(read[seq].outputs for seq in items[:-1]), f"{result} repeats items: {items}"
            first = max((each.seq + 1 for each in read if each.outputs or each.error), default=0)
        owed = [seq for seq in range(first, result.seq) if sent[seq].x is not None and not read[seq].error]
        assert set(owed) <= set(items), f"{result} holds items {items}, and has lost some of {owed}"

    def check_all(self, sent, read):
        """Each window's last item has its result, unless an error took that item or the next."""
        items = [seq for seq, request in enumerate(sent) if request.x is not None]
        for seq, next_item in zip(items, [*items[1:], None], strict=False):
            first = self._window_start(sent, seq)
            closes = next_item is None or self._window_start(sent, next_item) != first
            if (
                closes
                and first <= seq
                and not read[seq].error
                and not (self._window.timeout_ms and next_item)
            ):
                assert read[seq].outputs, f"the window that ends at {seq} gave no result"


class JoinProducer(Producer):
    """Sends one input of a join. For "meeting", each two items of input `a` are one window."""

    may_be_stuck = True

    def __init__(self, scenario, name, model, port, keyed, length):
        super().__init__(scenario, name, model)
        self.partner, self._is_steady = None, False
        self.port, self._keyed = port, keyed
        self.per_key = 2 if (model, port) == ("meeting", "a") else 1
        self._length = length * self.per_key
        self._shapes, self._fates = [self.random.choice([(1, 2), (1, 6)])], _ODD_FATES
        self._top = self.random.choice([None, None, 1]) if model == "pair" else None
        self.max_pending = max(self.max_pending, 2)
        # For each of its epochs, those of its partner that it has had answers with.
        self._matched = {}

    def make_steady(self):
        """Have all of its items reach the join, and stay there."""
        self._is_steady = True
        self.overflow, self.restarts, self.reopens, self.leaves_early = "block", 0, False, False
        self._deadlines_s, self.has_deadlines, self._fates = [math.inf], False, ["good"]

    def feed(self, request):
        return {self.port: request.x}

    def next_request(self, sent):
        request = super().next_request(sent)
        if self._keyed:
            request.key = 1000 + len(sent) // self.per_key
        return request

    def values(self, sent, number):
        """The values that may have been sent for this key. An item that ended in an error may be missing."""
        items = [
            each.x.ravel() for each in sent[number * self.per_key :][: self.per_key] if each.x is not None
        ]
        parts = [] if self._is_steady and not self.scenario.excused() else items
        return [*parts, np.concatenate(items)] if items else []

    def check_answer(self, sent, result, read=None):
        if not result.outputs:
            assert self.per_key == 2, f"{result} has no outputs"
            return
        epochs = self._check_values(sent, result.seq // self.per_key, result)
        if read is not None and not (self._keyed or self._top):
            matched = self._matched.setdefault(result.epoch, epochs)
            assert matched == epochs, f"{result} was paired by seq across a restart of its partner"

    def _check_values(self, sent, number, result):
        """Returns the partner's epochs that the result may be from."""
        outputs = result.outputs
        self.world.seen["join"] += 1
        assert list(outputs) == (["index", "score"] if self._top else ["y"]), f"{result} has another's terms"
        epochs = set()
        for epoch, theirs in self.partner.sent.items():
            for own in self.values(sent, number):
                for other in self.partner.values(theirs, number):
                    y = np.concatenate([own, other] if self.port == "a" else [other, own])[None]
                    if np.array_equal(outputs["y"], y) if "y" in outputs else outputs["score"] == y.max():
                        epochs.add(epoch)
        assert epochs, f"a wrong answer: {result} holds {outputs}"
        return epochs

    def excused(self, seq):
        excused, seen = super().excused(seq), self.world.seen
        # A partner that has finished keeps nothing for the next broker.
        left = self.partner.has_finished and bool(seen["broker restart"] or len(self.scenario.hubs) > 1)
        # A small broker may also lack the room to keep the partner's requests.
        moves = seen["broker restart"] or seen["client fault"] or len(self.scenario.hubs) > 1
        left |= bool(moves) and self.scenario.config.broker.max_bytes < 100_000
        return excused if self._is_steady and not (left or excused) else excused | {NOT_ALIGNED}


class JoinCaller(JoinProducer):
    """Submits its input under keys, in no particular order."""

    def __init__(self, scenario, model, length):
        super().__init__(scenario, None, model, "b", keyed=True, length=length)
        self.overflow, self.restarts, self._fates = "block", 0, ["good"]
        self._waiting = set(range(length))

    @property
    def has_finished(self):
        return not self._waiting

    def _produce(self, node):
        sent = self.sent.setdefault("calls", [])
        for _ in range(self._length):
            sent.append(self.next_request(sent))
        # In a broker with no room for the requests between, a key out of order waits for its timeout.
        broker = self.scenario.config.broker
        shifts = [0, 0, 1.5] if broker.max_queue_requests > 100 and broker.max_bytes > 100_000 else [0]
        order = sorted(range(self._length), key=lambda number: number + self.random.choice(shifts))
        for number in order:
            request, reply = sent[number], partial(self._on_result, sent, number)
            request.meta = None
            yield from node.operations.call(
                self.model, self.feed(request), self.terms(request), request.deadline, reply
            )
            yield from self.pause(node)
        yield (lambda: not self._waiting), math.inf
        yield from node.close()
        self.done = True

    def _on_result(self, sent, number, result):
        self._waiting.remove(number)
        if check_outcome(self.world, sent[number], result, self.excused(number)):
            self.world.seen["joined call"] += 1
            self._check_values(sent, number, result)
