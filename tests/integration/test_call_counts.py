"""Bounds the Python calls that a request costs each core. Unlike time, calls can be counted exactly.

A lone request runs on cold caches, where each call takes about a microsecond. Raise a bound only for a
reason.
"""

import math
import sys
from collections import Counter

from inferlane._core.operations import Operations
from inferlane._core.state import ClientCore
from inferlane._producer.pending_run import PLAIN
from inferlane_broker.broker import Broker
from inferlane_schemas.config.tables import BrokerConfig
from inferlane_worker.running.assembly import assemble
from inferlane_worker.running.runner import run
from inferlane_worker.running.warmup import warm_up
from inferlane_worker.worker import Worker
from tests.simulation.nodes.peer import TO_WORKER
from tests.support.fake_models import answer_to, fake_model
from tests.support.paths import ROOT
from tests.support.worker_rig import WARM, rows

TESTS = str(ROOT / "tests")


class Service:
    """The three cores, joined by hand. Calls are counted for the core that `self.at` names."""

    def __init__(self, clients):
        self.calls, self.at, self.now = Counter(), None, 0.0
        self.broker = Broker(BrokerConfig(), ["m"], 0.0)
        self.worker = Worker("w", 1, "cpu", 1)
        self.worker.serve(warm_up(fake_model(samples=WARM), self.clock))
        self.state = self.worker.add_broker()
        self.clients = {b"%d" % n: ClientCore(str(n), "", 10, 0.0) for n in range(clients)}
        for peer, core in self.clients.items():
            self.broker.on_client(peer, core.add_broker().hello(), 0.0)
        self.settle()

    def clock(self):
        self.now += 1e-6
        return self.now

    def settle(self):
        while True:
            self.at = "worker"
            for parts in self.worker.outgoing(self.state):
                self.at = "broker"
                self.broker.on_worker(b"w", parts, self.now)
            self.at = "broker"
            sends = self.broker.step(self.now)
            self.broker.next_wake()
            for send in sends:
                (self._work if send.to_worker else self._receive)(send)
            if not any(send.to_worker for send in sends):
                return

    def _work(self, send):
        self.at = "worker"
        message, payload = TO_WORKER.decode(send.parts)
        if hasattr(message, "jobs"):
            self.worker.on_jobs(self.state, message, payload, self.now)
        while not self.worker.idle and (batch := self.worker.next_batch(self.now)):
            self.worker.begin(batch, self.now)
            self.worker.finish(batch, run(assemble(batch, self.clock), self.clock), self.now)

    def _receive(self, send):
        self.at, core = "client", self.clients[send.peer]
        core.on_message(core.routing.brokers[0], send.parts, self.now)

    def ask_all(self):
        """One request from each client, each in a message of its own."""
        results, x = [], rows(3)
        for peer, core in self.clients.items():
            self.at, [broker] = "client", core.routing.brokers
            next(Operations(core, self.clock).call("m", x, PLAIN, math.inf, results.append), None)
            while broker.control or broker.with_unsent:
                self.at = "client"
                if parts := core.next_message(broker, self.now):
                    self.at = "broker"
                    self.broker.on_client(peer, parts, self.now)
        self.settle()
        self.at = "client"
        return [result.outputs["y"] for result in results]

    def calls_each(self):
        """The least of several rounds, since now and then a worker also refits its estimates."""
        rounds = []
        for _ in range(40):
            self.calls = Counter()
            sys.setprofile(self._count)
            try:
                outputs = self.ask_all()
            finally:
                sys.setprofile(None)
            assert [y.tolist() for y in outputs] == [answer_to(rows(3)).tolist()] * len(self.clients)
            rounds.append(self.calls)
        return {core: min(each[core] for each in rounds) / len(self.clients) for core in rounds[-1]}

    def _count(self, frame, event, _):
        if event == "call" and not frame.f_code.co_filename.startswith(TESTS):
            self.calls[self.at] += 1


def test_a_lone_request():
    calls = Service(1).calls_each()
    assert 0 < calls["client"] <= 50 and 0 < calls["broker"] <= 115 and 0 < calls["worker"] <= 62, calls


def test_a_request_among_many_from_connections_of_their_own():
    calls = Service(64).calls_each()
    assert 0 < calls["broker"] <= 42 and 0 < calls["worker"] <= 2, calls
