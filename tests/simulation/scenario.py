"""One seed: a service, its users and its faults, run until all is answered and nothing is left."""

import secrets
import time
from contextlib import ExitStack
from functools import partial
from itertools import count
from unittest.mock import patch

from inferlane._common import credit
from inferlane._consumer import cursor, merge
from inferlane._producer import packing, stream
from inferlane_broker.capacity import outbox
from inferlane_broker.clients import connections, resting
from inferlane_broker.pipelines import time_slices, traversal
from inferlane_broker.scheduling import backpressure, lingering, merging, queue, worker_choice
from inferlane_broker.state import steps, store
from inferlane_schemas.config.tables import JoinConfig, WindowConfig
from inferlane_schemas.errors import UNAVAILABLE, UNKNOWN_MODEL
from inferlane_schemas.wire import codec
from inferlane_worker import worker as worker_core
from inferlane_worker.batching import shared_memory as worker_memory
from inferlane_worker.replicas import cost
from tests.simulation.changes import Operator
from tests.simulation.checks import check_broker, leftovers
from tests.simulation.gathering import JoinCaller, JoinProducer, WindowProducer
from tests.simulation.nodes.broker import BrokerNode
from tests.simulation.nodes.client import ClientNode
from tests.simulation.nodes.worker import WorkerNode
from tests.simulation.services import ANSWERS, GUESTS, WIDENING, SmallBroker, configure
from tests.simulation.stateful import STATEFUL, StateProducer
from tests.simulation.users import Caller, Consumer, Producer
from tests.simulation.world import World

_WINDOWS = [
    WindowConfig(size=3),
    WindowConfig(size=4, stride=1),
    WindowConfig(size=4, stride=2),
    WindowConfig(size=2, stride=3),
    WindowConfig(size=4, timeout_ms=20),
    WindowConfig(duration_s=2),
    WindowConfig(duration_s=2, timeout_ms=20),
    WindowConfig(segment=True),
]
# How often a sender uses each model or pipeline.
_USES = {"batched": 4, "single": 1, "wide": 2, "erratic": 1, "chain": 3, "fan": 1, "nested": 1}
_USES |= {"windowed": 4, "pair": 2, "meeting": 1}
# A fifth of the seeds are mostly about state.
_USES_WITH_STATE = _USES | {"summing": 24, "tracked": 20, "enclosed": 8, "sliding": 8}
_USES_WITH_FRAMES = _USES | {"camera": 20}
_USES_WITH_CHAINS = _USES | {"linked": 20, "linked rows": 10}
_USES_WITH_TEXT = _USES | {"texts": 20}
_JOINS = ("pair", "meeting")
_AWAY_S = 3.0
_EXCESS_BYTES = 20_000
_JOB_RESULT_BYTES = 40_000
_BATCHING = [
    {},
    {"max_batch": 4},
    {"max_batch": 4, "max_wait_ms": 5},
    {"batch_sizes": [2, 4], "batch_strategy": "lower", "max_wait_ms": 2},
    {"batch_sizes": [1, 8]},
]
_OUTAGES = ("broker restart", "worker fault", "worker stop", "poisoned", "client fault")


class Scenario:
    def __init__(self, seed, uses, changing):
        self.world = world = World(seed)
        self.changing = changing and world.changes.random() < 0.5
        choice = world.random.choice
        self.numbers = count(1)
        self.odd_share = choice([0, 0.05, 0.3])
        self.run_packages, self.window = choice([3, 8, 256]), choice([4, 1024])
        self._poisons = choice([0, 0, 1, 2])
        self._patience_s = choice([0.3, 60, 60, 60])
        self._models = world.random.choices(list(uses), uses.values(), k=choice([1, 1, 2, 3]))
        self._called = world.random.choices(
            list(ANSWERS), [_USES[name] for name in ANSWERS], k=choice([0, 1])
        )
        if seed % 8 == 7 and "batched" in uses:
            # A crowd, whose requests share jobs.
            self._called += ["batched"] * 4
        if "summing" in self._models:
            # More streams, whose steps share jobs with each other's and with calls.
            self._models += ["summing"] * choice([0, 3])
            self._called += ["summing"] * choice([0, 1])
        # Open windows get a quarter of the room, and refuse items past that. One frame's many tensors are
        # charged twice what the smallest broker has.
        needs_room = {"windowed", "meeting", "sliding", "camera"} & {*self._models}
        broker = SmallBroker(
            max_queue_requests=choice([4, 12, 1000]),
            replay_results=choice([2, 8, 1000]),
            unavailable_after_s=self._patience_s,
            worker_timeout_s=0.5,
            client_timeout_s=2,
            drain_timeout_s=0.5,
            max_bytes=choice([400_000, 1 << 24] if needs_room else [6000, 60_000, 60_000, 1 << 24]),
        )
        # Steady producers leave no gaps, so they must lose nothing, and a long timeout costs no time.
        self._steady_joins = choice([False, True])
        self.join = JoinConfig(timeout_s=8.0 if self._steady_joins else 0.4, max_groups=choice([2, 1024]))
        terms = (choice(["even", "key"]), choice(_WINDOWS), self.join, WindowConfig(size=2))
        self.config = configure(self._models + self._called, broker, *terms)
        self.hubs = [
            BrokerNode(world, self.config, partial(check_broker, self)) for _ in range(choice([1, 1, 2, 3]))
        ]
        self.hubs[0].start()
        for hub in self.hubs[1:]:
            world.after(choice([0, 0, 0.04, 0.3]), hub.start)
        batching, hangs = choice(_BATCHING), changing and world.changes.random() < 0.3
        self.workers = [WorkerNode(self.hubs, batching, hangs) for _ in range(choice([1, 2, 2, 3]))]
        # Producers restart together with a broker, and reach the new one before it knows any model.
        self._restarts_together = seed % 7 == 1
        for worker in self.workers if self._restarts_together else ():
            worker.redial_s = 0.25
        self.clients, self.senders, self.consumers = [], [], []
        self.result_bytes = 0

    def note_request(self, model, x):
        if model in ("wide", "erratic", "nested"):
            self.result_bytes = max(self.result_bytes, x.nbytes * WIDENING)

    @property
    def outcome_bytes(self):
        """The most that one outcome can take."""
        return _JOB_RESULT_BYTES + _EXCESS_BYTES + self.result_bytes

    def overshoot_bytes(self, requests, logged):
        """How far a broker may pass its limit.

        Each request's bookkeeping is charged only once it exists. One result may be needed to make room for
        others. Until the broker has heard of an unexpected size, each worker may answer two batches of it.
        """
        surprises = 2 * len(self.workers) * (_EXCESS_BYTES + self.result_bytes) if self.result_bytes else 0
        return 3000 * (requests + 1) + 1200 * logged + self.result_bytes + surprises

    def new_client(self):
        shared_bytes = self.world.random.choice([0, 2 << 12, 8 << 12])
        self.clients.append(
            ClientNode(self.hubs, f"client-{len(self.clients)}", self._patience_s, shared_bytes)
        )
        return self.clients[-1]

    def on_producer_restart(self):
        if self._restarts_together:
            self.world.seen["broker restart"] += 1
            self.world.random.choice(self.hubs).kill()

    def may_poison(self):
        self._poisons -= 1
        return self._poisons >= 0

    def excused(self, model=None):
        """Errors that any request may end in, after what has happened so far."""
        if model in GUESTS:
            return {UNAVAILABLE, UNKNOWN_MODEL}
        outage = any(self.world.seen[name] for name in _OUTAGES)
        return {UNAVAILABLE} if outage and self._patience_s < 1 else set()

    def _add_users(self):
        world, choice = self.world, self.world.random.choice
        for number, model in enumerate(self._models):
            if model in _JOINS and model in self._models[:number]:
                continue
            for producer in self._producers_for(model, f"stream-{number}"):
                self.senders.append(producer)
                world.after(choice([0, 0.03]), producer.begin)
                for _ in range(choice([0, 1, 1, 2]) if producer.name else 0):
                    self.consumers.append(consumer := Consumer(self, producer))
                    world.after(choice([0, 0, 0.1]), consumer.begin)
        self.senders += (Caller(self, model) for model in self._called)

    def _producers_for(self, model, name):
        choice = self.world.random.choice
        if model not in _JOINS:
            name = choice([None, name, name])
            kind = StateProducer if model in STATEFUL else Producer
            return [WindowProducer(self, name) if model == "windowed" else kind(self, name, model)]
        keyed, length = choice([False, True]), self.world.random.randint(1, 12)
        a, b = (JoinProducer(self, choice([None, name + port]), model, port, keyed, length) for port in "ab")
        if keyed and choice([False, True]):
            b = JoinCaller(self, model, length)
        a.partner, b.partner = b, a
        if self._steady_joins:
            a.make_steady(), b.make_steady()
        return [a, b]

    def _inject(self):
        choice = self.world.random.choice
        worker, client, hub = choice(self.workers), choice(self.clients), choice(self.hubs)
        name, fault = choice(
            [
                ("worker fault", worker.kill),
                ("worker fault", worker.cut),
                ("worker fault", partial(worker.stall, choice([0.05, 0.7]))),
                ("worker stop", worker.stop),
                ("client fault", client.cut),
                ("client fault", client.cut),
                ("client fault", partial(client.stall, choice([0.05, 2.5]))),
                ("broker restart", hub.kill),
                ("broker restart", hub.drain),
            ]
        )
        self.world.seen[name] += 1
        fault()

    def _leftovers(self):
        found = (leftovers(hub.broker, self.workers) if hub.broker else "down" for hub in self.hubs)
        return [each for each in found if each]

    def run(self):
        world = self.world
        self._add_users()
        if self.changing:
            Operator(self).begin()
        for _ in range(world.random.choice([0, 1, 2, 5])):
            world.after(0.031 + world.random.random() * world.random.choice([0.03, 0.3]), self._inject)
        finished = world.run_until(lambda: all(user.done for user in self.senders), 300)
        assert finished, f"a request never ended; the broker holds {self._leftovers()}"
        world.run_until(lambda: all(consumer.done for consumer in self.consumers), 1)
        world.run_until(lambda: all(each.done or each.may_wait_for_ever for each in self.consumers), 15)
        for consumer in self.consumers:
            if not consumer.done:
                assert consumer.may_wait_for_ever, "a consumer never saw the end of its stream"
                consumer.node.kill()
        for _ in range(100):
            if not self._leftovers():
                return
            # The clock moves only from event to event, and all may be stalled or down.
            world.after(0.1, bool)
            world.run_until(bool, 0.1)
        raise AssertionError(f"with every client gone, the service still has {self._leftovers()}")


def simulate(seed, only=None, changing=True):
    """Run one seed, and return the counts of what happened in it. Raises AssertionError.

    `only` names the one model or pipeline that all producers use. Without `changing`, the service stays as it
    is.
    """
    uses = _USES_WITH_STATE if seed % 5 == 2 else _USES_WITH_FRAMES if seed % 13 == 9 else _USES
    if uses is _USES:
        uses = {4: _USES_WITH_CHAINS, 6: _USES_WITH_CHAINS, 14: _USES_WITH_TEXT}.get(seed % 19, uses)
    scenario = Scenario(seed, {only: 1} if only else uses, changing)
    choice = scenario.world.random.choice
    refusal = store.StateRoom.refusal

    def counted_refusal(room, *sizes, **keys):
        if failure := refusal(room, *sizes, **keys):
            assert room.total_bytes <= 1500, "only the smallest broker lacks room for a crowd's state"
            scenario.world.seen["state refused"] += 1
        return failure

    # Smaller limits, so that a few dozen small requests reach them.
    patches = [
        (stream, "RUN_PACKAGES", scenario.run_packages),
        (cursor, "MAX_AHEAD", scenario.window),
        (credit, "MAX_UNREAD_BYTES", choice([40_000, 1 << 29])),
        (packing, "MIN_SLOT_BYTES", choice([16, 48])),
        (connections, "AWAY_S", _AWAY_S),
        (merge, "AWAY_S", _AWAY_S),
        (outbox, "RECEIPT_BYTES", 4000),
        (backpressure, "_JOB_RESULT_BYTES", _JOB_RESULT_BYTES),
        (worker_core, "EXCESS_BYTES", _EXCESS_BYTES),
        (time_slices, "STEPS_PER_TURN", scenario.world.changes.choice([2, 256])),
        (traversal, "MAX_TASKS", scenario.world.changes.choice([3, 2048])),
        (store, "SITE_OVERHEAD_BYTES", 8),
        (store.StateRoom, "refusal", counted_refusal),
        (steps, "PIPELINE_TURNS", (32, 3)[seed % 3 == 1]),
        (traversal, "TENSORS_PER_STEP", 4),
        (codec, "_FOLD_PARTS", scenario.world.changes.choice([5, 4096])),
        (codec, "_PACK_BYTES", (-1, 64, 16_384)[seed % 3]),
        (merging, "_MAX_S", (0.001, 1.0)[seed % 4 > 0]),
        (worker_choice, "_LIVE_AHEAD_S", (0.04, 0.001)[seed % 5 < 2]),
        (lingering, "_OTHERS", (2.5, 0)[seed % 3 > 0]),
        (lingering, "_OF_PERIOD", (1 / 3, 3)[seed % 3 > 0]),
        (lingering, "_PAUSE_S", (60, 0)[seed % 4 > 0]),
        (resting, "_RUNS", (2, 0)[seed % 11 < 4]),
        (resting, "_bearable_s", (resting._bearable_s, lambda *_: 0.005)[seed % 11 < 2]),
        (resting, "_LONG_S", (300, 0)[seed % 11 < 3]),
        (queue, "_AGED_S", (0.08, 0)[seed % 2]),
        (cost, "_LIVE_S", (0.1, 0.001)[seed % 10 < 1]),
        (worker_memory, "MIN_SLOT_BYTES", (8, 48)[seed % 7 < 2]),
        (worker_memory, "_FIRST_RESULTS", 1024),
        (worker_memory, "_MAX_ARENA_BYTES", 1 << 17),
        # Epochs decide where nameless streams go.
        (time, "time_ns", count().__next__),
        (secrets, "token_hex", lambda size: scenario.world.random.randbytes(size).hex()),
    ]
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(patch.object(*each))
        scenario.run()
    return scenario.world.seen
