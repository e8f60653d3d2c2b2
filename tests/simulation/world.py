"""The fake clock, and connections that keep order, take their time and can break."""

import heapq
import math
import random
from collections import Counter
from itertools import count

from tests.simulation.memory import Memory


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        # For the life of models and workers.
        self.changes = random.Random(f"changes {seed}")
        self.now = 0.0
        # Whether peers leave messages unread wherever their drivers may.
        self.reads_late = seed % 17 in (3, 7, 13)
        self.memory = Memory()
        self.latency_s = self.random.choice([0.0001, 0.001, 0.005])
        # What happened, by name. Checks excuse an error only by a fault that can cause it.
        self.seen = Counter()
        self._events = []
        self._order = count()

    def at(self, when, action, *arguments):
        heapq.heappush(self._events, (max(when, self.now), next(self._order), action, arguments))

    def after(self, seconds, action, *arguments):
        self.at(self.now + seconds, action, *arguments)

    def delay(self):
        spike = 0.03 if self.random.random() < 0.01 else self.latency_s
        return self.random.random() * spike

    def run_until(self, done, limit_s):
        """Whether `done` came true within the limit."""
        until = self.now + limit_s
        for _ in range(200_000):
            if done():
                return True
            if not self._events or self._events[0][0] > until:
                return False
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        raise AssertionError(f"the service is spinning at {self.now}")


class Alarm:
    """Calls its action at the earliest of the times that it has been set to since it last rang."""

    def __init__(self, world, action):
        self._world, self._action, self._due = world, action, math.inf

    def set(self, when):
        if when < self._due:
            self._due = when
            self._world.at(when, self._ring, when)

    def _ring(self, when):
        if when == self._due:
            self._due = math.inf
            self._action()


class Connection:
    """Joins a client or worker to the broker. What was under way when it broke arrives up to some point."""

    def __init__(self, world, peer, node, to_broker):
        self.peer, self.node = peer, node
        self.open = True
        self._world, self._to_broker = world, to_broker
        self._up_at = self._down_at = 0.0
        self._lost_from = math.inf

    def up(self, parts):
        if self.open:
            self._up_at = max(self._up_at, self._world.now + self._world.delay())
            self._world.at(self._up_at, self._arrive_up, parts)

    def down(self, parts, on_read=None):
        """`on_read` is called once the message has left the broker: it was read, or it is lost."""
        self._down_at = max(self._down_at, self._world.now + self._world.delay())
        self._world.at(self._down_at, self._arrive_down, parts, on_read)

    def _arrive_up(self, parts):
        # Parts are copied only now, as ZeroMQ reads large ones some time after they were sent.
        if self._world.now < self._lost_from:
            self._to_broker(self, [bytes(part) for part in parts])

    def _arrive_down(self, parts, on_read):
        if self._world.now < self._lost_from and self.node.connection is self:
            self.node.receive([bytes(part) for part in parts], on_read)
        elif on_read:
            on_read()

    def cut(self):
        if self.open:
            self.open = False
            self._lost_from = self._world.now + self._world.delay()
            self._world.at(self._lost_from + self._world.delay(), self.node.notice_cut, self)

    def close(self):
        """Hang up after all that was sent."""
        self.open = False
