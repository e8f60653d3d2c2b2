"""Pipelines of functions under overload, on a fake clock."""

import heapq
import random
from collections import deque
from itertools import count

import pytest
from msgspec.structs import replace

from inferlane_broker.broker import Broker
from inferlane_schemas.pipelines.graph import compile_graphs
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.client import Hello, Open, Requests
from inferlane_schemas.wire.client import Run as WireRun
from inferlane_schemas.wire.worker import Answer, Answers
from tests.support.broker_rig import ROW, registration
from tests.support.pipeline_rig import config_of, functions_of, pipeline, step

SECONDS = 8
_TO_WORKER, _TO_CLIENT = codec.to_worker(), codec.to_client()


class Run:
    """A chain of functions with these costs, two workers for each, and streams at these rates."""

    def __init__(self, costs_s, rates, deadline_ms, spread=0.0, nested=False, stateful=()):
        self.random, self.now, self.events, self._order = random.Random(1), 0.0, [], count()
        nodes = {f"n{i}": step("same", f"n{i - 1}" if i else "x") for i in range(len(costs_s))}
        for i in stateful:
            nodes[f"n{i}"] = step("running_sum", *nodes[f"n{i}"]["inputs"], state=True)
        pipelines = {"p": pipeline(nodes)}
        if nested:
            pipelines = {"inner": pipeline(nodes), "p": pipeline({"all": {"pipeline": "inner"}})}
        config = config_of(pipelines, broker={"worker_timeout_s": 1000, "client_timeout_s": 1000})
        self.broker = Broker(config.broker, (), 0.0, config)
        self.held, self.costs_s, self.spread = {}, {}, spread
        self.on_time, self.sent = [0] * len(rates), [0] * len(rates)
        for (name, function), cost_s in zip(
            functions_of(compile_graphs(config)).items(), costs_s, strict=True
        ):
            function.recent.cost.observe(1, cost_s)
            for peer in (f"{name}-0".encode(), f"{name}-1".encode()):
                self.held[peer], self.costs_s[peer] = deque(), cost_s
                self.tell(self.broker.on_worker, peer, registration(name, [function.offer()]))
        self.tell(self.broker.on_client, b"c", Hello("c"))
        for stream, rate in enumerate(rates):
            self.tell(self.broker.on_client, b"c", Open(stream, "p", epoch=str(stream)))
            phase = self.random.random()
            for seq in range(round(rate * SECONDS)):
                self.sent[stream] += 1
                run = WireRun(stream, seq, 1, ROW, ttl_ms=deadline_ms)
                self.at(
                    (seq + phase) / rate,
                    self.tell,
                    self.broker.on_client,
                    b"c",
                    Requests([run]),
                    [bytes(8)],
                )
        while self.events:
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)
        self.now += deadline_ms / 1000
        self.step()
        self.broker.validate()
        assert self.broker.counts.pending == 0

    def at(self, when, action, *arguments):
        heapq.heappush(self.events, (when, next(self._order), action, arguments))

    def tell(self, handle, peer, message, payload=()):
        self.step()
        handle(peer, codec.encode(message, payload), self.now)
        self.step()

    def step(self):
        for send in self.broker.step(self.now):
            message = (_TO_WORKER if send.to_worker else _TO_CLIENT).decode(send.parts)[0]
            for outcome in getattr(message, "outcomes", ()):
                self.on_time[outcome.stream] += not outcome.error
            for job in getattr(message, "jobs", ()):
                self.held[send.peer].append(job)
                if len(self.held[send.peer]) == 1:
                    self.begin(send.peer)

    def begin(self, peer):
        cost_s = self.costs_s[peer] * self.random.uniform(1 - self.spread, 1 + self.spread)
        self.at(self.now + cost_s, self.finish, peer)

    def finish(self, peer):
        job = self.held[peer].popleft()
        if self.held[peer]:
            self.begin(peer)
        answer = Answer(job.id, 0, 1, (replace(ROW[0], name="y"),))
        self.tell(self.broker.on_worker, peer, Answers([answer], []), [bytes(8)])


@pytest.mark.parametrize("load", [1.5, 4])
@pytest.mark.parametrize(
    ("costs_s", "deadline_ms", "more"),
    [
        ((0.05, 0.03), 500, {}),
        ((0.03, 0.05), 500, {}),
        ((0.005, 0.05, 0.045), 300, {}),
        ((0.03, 0.05), 500, {"spread": 0.8}),
        ((0.03, 0.05), 500, {"nested": True}),
    ],
)
def test_results_are_on_time_at_close_to_capacity_wherever_the_slow_node_is(costs_s, deadline_ms, more, load):
    capacity = 2 / max(costs_s)
    run = Run(costs_s, [capacity * load / 6] * 6, deadline_ms, **more)
    assert sum(run.on_time) >= 0.9 * capacity * SECONDS
    assert min(run.on_time) >= 0.8 * max(run.on_time), run.on_time


@pytest.mark.parametrize("load", [1.5, 4])
def test_a_deadline_that_leaves_no_time_to_queue_starves_no_stream(load):
    """The streams' period is a multiple of the costs, so some always arrive at a bad moment."""
    run = Run((0.05, 0.05), [40 * load / 6] * 6, deadline_ms=140)
    assert sum(run.on_time) >= 0.9 * 40 * SECONDS
    assert min(run.on_time) >= 0.7 * sum(run.on_time) / 6, run.on_time


def test_a_flood_takes_nothing_from_a_stream_that_asks_for_less_than_its_share():
    run = Run((0.03, 0.05), [100, 5, 5], 500)
    assert sum(run.on_time) >= 0.9 * 40 * SECONDS
    assert min(run.on_time[1:]) >= 0.95 * 5 * SECONDS


@pytest.mark.parametrize("deadline_ms", [200, 5000])
def test_nothing_is_given_up_below_capacity(deadline_ms):
    run = Run((0.03, 0.05), [8] * 4, deadline_ms, spread=0.2)
    assert run.on_time == run.sent


@pytest.mark.parametrize(("streams", "load"), [(1, 4), (2, 1.5)])
@pytest.mark.parametrize(
    ("costs_s", "deadline_ms", "more"),
    [
        ((0.02, 0.02, 0.02), 300, {"stateful": (1, 2), "spread": 0.3}),
        ((0.02, 0.05), 300, {"stateful": (1,), "spread": 0.3}),
        ((0.05, 0.02), 300, {"stateful": (0,), "spread": 0.3}),
        ((0.05, 0.005), 300, {"stateful": (1,), "spread": 0.3}),
        ((0.02, 0.02, 0.02), 300, {"stateful": (1, 2), "spread": 0.3, "nested": True}),
    ],
)
def test_so_are_those_of_streams_with_state(costs_s, deadline_ms, more, streams, load):
    """A stream uses one worker at a time at a node with state."""
    capacity = min(2 / max(costs_s), streams / max(costs_s[i] for i in more["stateful"]))
    run = Run(costs_s, [capacity * load / streams] * streams, deadline_ms, **more)
    assert sum(run.on_time) >= 0.9 * capacity * SECONDS
    assert min(run.on_time) >= 0.7 * max(run.on_time), run.on_time
