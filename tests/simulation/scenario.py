"""One seed: a service, its users and its faults, run until all is answered and nothing is left."""

from functools import partial
from itertools import count
from unittest.mock import patch

from inferlane import channel, tap
from inferlane_schemas.config import BrokerConfig
from inferlane_schemas.errors import UNAVAILABLE
from tests.simulation.checks import check_broker, leftovers
from tests.simulation.nodes import BrokerNode, ClientNode, WorkerNode
from tests.simulation.users import Caller, Consumer, Producer
from tests.simulation.world import World

_BATCHING = [
    {},
    {"max_batch": 4},
    {"max_batch": 4, "max_wait_ms": 5},
    {"batch_sizes": [2, 4], "batch_strategy": "lower", "max_wait_ms": 2},
    {"batch_sizes": [1, 8]},
]
_OUTAGES = ("broker restart", "worker fault", "worker stop", "poisoned", "client fault")


class Scenario:
    def __init__(self, seed):
        self.world = world = World(seed)
        choice = world.random.choice
        self.numbers = count(1)
        self.odd_share = choice([0, 0.05, 0.3])
        self.run_packages, self.window = choice([3, 8, 256]), choice([4, 1024])
        self._poisons = choice([0, 0, 1, 2])
        self._patience_s = choice([0.3, 60, 60, 60])
        config = BrokerConfig(
            max_queue_requests=choice([4, 12, 1000]),
            replay_results=choice([2, 8, 1000]),
            unavailable_after_s=self._patience_s,
            worker_timeout_s=0.5,
            client_timeout_s=2,
            drain_timeout_s=0.5,
        )
        self._lossless = set()
        check = partial(check_broker, largest_run=self.run_packages, lossless=self._lossless)
        max_bytes = choice([6000, 1 << 20, 1 << 20])
        self.hubs = [BrokerNode(world, config, max_bytes, check) for _ in range(choice([1, 1, 2, 3]))]
        self.hubs[0].start()
        for hub in self.hubs[1:]:
            world.after(choice([0, 0, 0.04, 0.3]), hub.start)
        batching = {"batched": choice(_BATCHING), "single": {}}
        self.workers = [WorkerNode(self.hubs, batching) for _ in range(choice([1, 2, 2, 3]))]
        self.clients, self.senders, self.consumers = [], [], []

    def new_client(self):
        self.clients.append(ClientNode(self.hubs, f"client-{len(self.clients)}", self._patience_s))
        return self.clients[-1]

    def may_poison(self):
        self._poisons -= 1
        return self._poisons >= 0

    def excused(self):
        """Errors that any request may end in, after what has happened so far."""
        outage = any(self.world.seen[name] for name in _OUTAGES)
        return {UNAVAILABLE} if outage and self._patience_s < 1 else set()

    def _add_users(self):
        world, choice = self.world, self.world.random.choice
        for number in range(choice([1, 1, 2, 3])):
            producer = Producer(self, choice([None, f"stream-{number}", f"stream-{number}"]))
            self.senders.append(producer)
            world.after(choice([0, 0.03]), producer.begin)
            for _ in range(choice([0, 1, 1, 2]) if producer.name else 0):
                self.consumers.append(consumer := Consumer(self, producer))
                world.after(choice([0, 0, 0.1]), consumer.begin)
                if consumer.lossless:
                    self._lossless.add(producer.name)
        if choice([True, False]):
            self.senders.append(Caller(self))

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
        for _ in range(world.random.choice([0, 1, 2, 5])):
            world.after(0.031 + world.random.random() * world.random.choice([0.03, 0.3]), self._inject)
        finished = world.run_until(lambda: all(user.done for user in self.senders), 30)
        assert finished, f"a request never ended; the broker holds {self._leftovers()}"
        world.run_until(lambda: all(consumer.done for consumer in self.consumers), 5)
        for consumer in self.consumers:
            if not consumer.done:
                assert consumer.may_wait_for_ever, "a consumer never saw the end of its stream"
                consumer.node.kill()
        for _ in range(100):
            if not self._leftovers():
                return
            world.run_until(bool, 0.1)
        raise AssertionError(f"with every client gone, the service still has {self._leftovers()}")


def simulate(seed):
    """Run one seed, and return the counts of what happened in it. Raises AssertionError."""
    scenario = Scenario(seed)
    # Smaller runs and windows, so that a few dozen requests reach their limits.
    with (
        patch.object(channel, "RUN_PACKAGES", scenario.run_packages),
        patch.object(tap, "WINDOW", scenario.window),
        # Epochs decide where nameless streams go.
        patch("time.time_ns", count().__next__),
        patch("secrets.token_hex", lambda size: scenario.world.random.randbytes(size).hex()),
    ):
        scenario.run()
    return scenario.world.seen
