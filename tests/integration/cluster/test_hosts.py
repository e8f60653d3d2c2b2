"""Nine hosts with keys, which find two brokers by one name, while links are cut and hosts die."""

import json
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.integration.cluster.hosts import network
from tests.support.models import affine, configure
from tests.support.service import COMMAND, Process, output, until

pytestmark = [pytest.mark.external, pytest.mark.timeout(300)]

BROKERS = ["broker0", "broker1"]
WORKERS = ["worker0", "worker1", "worker2", "worker3"]
STREAMS = {host: [f"{host}-camera{n}" for n in range(10)] for host in ("producer0", "producer1")}


def reports(user):
    return [json.loads(line) for line in user.log.split("\n")[:-1] if line.startswith("{")]


def report(user):
    earlier = len(reports(user))
    user.popen.stdin.write(b"\n")
    user.popen.stdin.flush()
    return until(lambda: reports(user)[earlier:], 60, lambda: user.log)[-1]


def keep_up(producers, consumer):
    """Wait until every stream has had answers to requests that are yet to be sent."""
    targets = {name: c["sent"] + 50 for producer in producers for name, c in report(producer).items()}
    for user in (*producers, consumer):
        until(lambda u=user: all(c["ok"] + c["missed"] > targets[n] for n, c in report(u).items()), 60)


def test_no_producer_loses_an_outcome(tmp_path):
    output("keygen", "broker", "client", "worker", "--output", tmp_path)
    config = configure(
        tmp_path,
        {"affine": affine()},
        broker={"bind": "tcp://0.0.0.0:5570", "worker_bind": "tcp://0.0.0.0:5571"},
        security={"key": "broker.key_secret", "clients": ["client.key"], "workers": ["worker.key"]},
    )
    keys = ["--secret-key", tmp_path / "worker.key_secret", "--broker-key", tmp_path / "broker.key"]
    users = [sys.executable, "-u", "-P", str(Path(__file__).with_name("users.py"))]
    with network(tmp_path) as net, ExitStack() as stack:
        for host in (*BROKERS, *WORKERS, *STREAMS, "consumer"):
            net.add(host)
        net.name("brokers", BROKERS)

        def start(host, *arguments, command=COMMAND):
            return stack.enter_context(Process(*arguments, command=[*net.on(host), *command]))

        def user(host, role, names):
            process = start(host, role, "tcp://brokers:5570", tmp_path, *names, command=users)
            process.expect(r"\{")
            return process

        running = {host: start(host, "broker", config) for host in BROKERS}
        for host in WORKERS:
            running[host] = start(host, "worker", config, "--broker", "tcp://brokers:5571", *keys)
        for host in BROKERS:
            until(lambda host=host: running[host].log.count("joined") >= len(WORKERS), 90)
        consumer = user("consumer", "consume", [name for names in STREAMS.values() for name in names])
        producers = [user(host, "produce", names) for host, names in STREAMS.items()]
        keep_up(producers, consumer)

        net.cut("broker0")
        keep_up(producers, consumer)
        net.mend("broker0")
        until(lambda: running["broker0"].log.count("joined") >= 2 * len(WORKERS), 60)
        keep_up(producers, consumer)

        for host in ("worker0", "broker1"):
            net.cut(host)
            running[host].stop(signal.SIGKILL)
            keep_up(producers, consumer)

        for process in (*producers, consumer):
            process.popen.stdin.close()
            assert process.wait() == 0, process.log
        consumed = reports(consumer)[-1]
        for producer in producers:
            for name, counts in reports(producer)[-1].items():
                assert counts == {"sent": counts["sent"], "ok": counts["sent"], "missed": 0, "wrong": 0}
                assert consumed[name]["ok"] + consumed[name]["missed"] == counts["sent"]
                # Only what was on its way to the consumer when a broker vanished can be missed.
                assert not consumed[name]["wrong"] and consumed[name]["missed"] < 50
