"""Two real brokers that share their workers."""

import asyncio
import json
import re
import signal
import socket
from contextlib import ExitStack, contextmanager
from itertools import islice
from types import SimpleNamespace

import pytest

from inferlane import AsyncClient, Client
from inferlane_transport import endpoints as addresses
from tests.support import rigged_command
from tests.support.fixtures import PATIENT
from tests.support.graphs import normal, parse
from tests.support.models import affine, assert_answers, assert_outputs, configure
from tests.support.rig import request, requests, run_affine
from tests.support.service import Process, Service, broker, codes, fails, output, until

ADD = parse("(float[N,3] a, float[N,3] b) => (float[N,3] y) { y = Add(a, b) }")
NAMES = [f"camera-{number}" for number in range(24)]


@contextmanager
def cluster(rig, sockets, started=2):
    config = configure(rig.folder, {"puppet": affine(), "add": (ADD, {"join": {}})}, broker=PATIENT)
    with ExitStack() as stack:

        def start_broker(n):
            return stack.enter_context(broker(config, bind=f"{sockets}/c{n}", worker_bind=f"{sockets}/w{n}"))

        def start_worker(*flags):
            flags = ("--broker", f"{sockets}/w0", "--broker", f"{sockets}/w1", "--threads", 1, *flags)
            return stack.enter_context(Process("worker", config, *flags, command=rig.command))

        worker, brokers = start_worker("--health", "127.0.0.1:0"), [start_broker(n) for n in range(started)]
        until(lambda: all(each.status()["ready"] for each in brokers), 90)
        yield SimpleNamespace(
            endpoints=[f"{sockets}/c0", f"{sockets}/c1"],
            brokers=brokers,
            worker=worker,
            start_broker=start_broker,
            start_worker=start_worker,
        )


class Traffic:
    """Many named streams, each with a lossless consumer."""

    def __init__(self, producer, consumer):
        self.followed = [consumer.subscribe(name, lossless=True, timeout_s=60) for name in NAMES]
        self.streams = [producer.stream("puppet", name) for name in NAMES]
        self.inputs = [[] for _ in NAMES]

    def send(self, count):
        for stream, inputs in zip(self.streams, self.inputs, strict=True):
            for x in requests(count):
                inputs.append(x)
                stream.send(x)

    def check(self):
        for stream, followed, inputs in zip(self.streams, self.followed, self.inputs, strict=True):
            stream.end()
            assert_answers(stream.results(60), run_affine, inputs)
            assert_answers(followed, run_affine, inputs)


def test_streams_spread_and_then_leave_a_killed_broker_with_what_was_unanswered(rig, sockets):
    with cluster(rig, sockets) as c, Client(c.endpoints) as producer, Client(c.endpoints[::-1]) as consumer:
        traffic = Traffic(producer, consumer)
        with rig.busy(c.brokers[1]):
            traffic.send(5)
            until(lambda: producer.status()["pending"] == 1 + 5 * len(NAMES))
            assert all(each.status()["pending"] > 1 for each in c.brokers)
            assert len(producer.status()["workers"]) == 1
            c.brokers[0].stop(signal.SIGKILL)
            traffic.send(5)
        traffic.check()
        assert [each["answered"] for each in producer.status()["brokers"]] == [False, True]
        assert f"no answer from {c.endpoints[0]}" in " ".join(
            output("status", *(f"--connect={endpoint}" for endpoint in c.endpoints)).split()
        )


def test_adding_a_broker_and_draining_another_reorder_nothing(rig, sockets):
    with (
        cluster(rig, sockets, started=1) as c,
        Client(c.endpoints) as producer,
        Client(c.endpoints) as consumer,
    ):
        traffic = Traffic(producer, consumer)
        traffic.send(5)
        added = c.start_broker(1)
        until(lambda: traffic.send(1) or added.status()["received"])
        c.brokers[0].popen.terminate()
        traffic.send(5)
        traffic.check()
        assert c.brokers[0].wait() == 0


def test_a_consumer_reads_what_a_run_left_under_way_before_the_next_on_another_broker(rig, sockets):
    with cluster(rig, sockets) as c, Client(c.endpoints) as consumer:
        followed = consumer.subscribe("door", timeout_s=60)
        with Client(c.endpoints[0]) as one, Client(c.endpoints[1]) as other, rig.busy(c.brokers[0]):
            old = one.stream("puppet", "door")
            for x in requests(3):
                old.send(x)
            until(lambda: c.brokers[0].status()["pending"] == 4)
            # A missed deadline needs no worker, so it is published ahead of the old run's results.
            new = other.stream("puppet", "door")
            new.send(request(), deadline_ms=1)
            until(lambda: any(each["published"] for each in other.status()["streams"]))
        got = [(result.seq, bool(result.error)) for result in islice(followed, 3)]
        assert got == [(0, False), (1, False), (2, False)]


def test_producers_of_a_join_meet_and_commands_take_several_endpoints(rig, sockets):
    async def produce(endpoints, port, values):
        async with AsyncClient(endpoints) as client:
            return [result async for result in client.map("add", [{port: value} for value in values])]

    async def both(endpoints):
        return await asyncio.gather(produce(endpoints, "a", a), produce(endpoints[::-1], "b", b))

    a, b = normal(2, 10, 1, 3)
    with cluster(rig, sockets) as c:
        for _ in range(8):
            for results in asyncio.run(both(c.endpoints)):
                assert [r.outputs["y"].tolist() for r in results] == (a + b).tolist()
        status = output("status", "--json", "--connect", c.endpoints[0], "--connect", c.endpoints[1])
        assert json.loads(status)["received"] == 160


def test_a_request_that_kills_a_shared_worker_ends_alone(rig, sockets):
    with cluster(rig, sockets) as c, Client(c.endpoints[0]) as one, Client(c.endpoints[1]) as other:
        poison = one.submit("puppet", request(rigged_command.CRASH), deadline_ms=100_000)
        bystanders = []
        for deaths in range(1, 4):
            bystanders.append(other.submit("puppet", request(), deadline_ms=100_000))
            until(lambda deaths=deaths: c.worker.log.count("starting another") >= deaths, 60)
        with fails("worker_lost"):
            poison.result(60)
        assert [future.exception(60) for future in bystanders] == [None] * 3


def test_a_worker_is_ready_while_any_broker_has_it(rig, sockets):
    with cluster(rig, sockets) as c:
        probes = SimpleNamespace(http=c.worker.expect(r"health checks at (\S+)/healthz")[1])
        for each, then in zip(c.brokers, (200, 503), strict=True):
            each.stop()
            c.worker.expect(f"lost the broker at {re.escape(each.worker_endpoint)}")
            until(lambda then=then: Service.get(probes, "/readyz")[0] == then)
            assert Service.get(probes, "/healthz")[0] == 200
        assert c.worker.stop() == 0


def test_a_name_stands_for_each_of_its_addresses_as_they_change(rig, monkeypatch):
    hosts = []

    def look_up(host, *_, **__):
        if host != "brokers.test" or not hosts:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, 0)) for address in hosts]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(addresses, "LOOK_UP_EVERY_S", 0.01)
    config = configure(rig.folder, {"puppet": affine()}, broker=PATIENT | {"client_timeout_s": 5})
    with rig.serve() as first:
        port = first.endpoint.rpartition(":")[2]
        with Client(f"tcp://brokers.test:{port}") as client:
            with fails("unavailable", "brokers.test.*has no address"):
                client.status(0.05)
            hosts.append("127.0.0.1")
            assert_outputs(client.infer("puppet", x := request()), run_affine({"x": x}))
            with broker(config, bind=f"tcp://127.0.0.2:{port}") as second:
                hosts[:] = ["127.0.0.2"]
                until(lambda: second.status()["clients"] == 2)
                # The new one has no workers, and the old one still answers.
                assert codes(client.map("puppet", requests(20))) == ["ok"] * 20


@pytest.mark.parametrize("endpoints", [[], ["tcp://127.0.0.1:1", "127.0.0.1:2"]])
def test_a_bad_list_of_endpoints_is_refused(endpoints):
    with pytest.raises(ValueError, match="endpoint"):
        Client(endpoints)
