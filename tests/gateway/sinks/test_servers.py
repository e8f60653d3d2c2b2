"""Sinks with a real broker, and a real Mosquitto or Valkey."""

import logging
import socket
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from inferlane_gateway.sinks import mqtt, redis_streams
from tests.support import models
from tests.support.fixtures import PATIENT
from tests.support.service import frozen, serve, until
from tests.support.sinks import PASSWORD, Mosquitto, Valkey, covered, ranges, sink

pytestmark = pytest.mark.external
both = pytest.mark.parametrize("kind", [Mosquitto, Valkey])


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    config = models.configure(tmp_path_factory.mktemp("sinks"), {"echo": models.echo()}, broker=PATIENT)
    with serve(config) as service:
        yield service


@pytest.fixture
def name(request):
    return request.node.name


@pytest.fixture
def send(service, name):
    """Sends that many requests on the test's own stream, and waits for their results."""
    with service.client() as client, client.stream("echo", name) as stream:

        def send(count=1, values=1):
            for _ in range(count):
                stream.send(np.full((1, values), 0.5, np.float32))
            results = stream.results(30)
            assert not any(next(results).error for _ in range(count))

        yield send


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.DEBUG)
    yield lambda: [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    assert not any("s3cr" in record.getMessage() for record in caplog.get_records("call"))


@both
def test_streams_arrive_whole_and_in_order_whatever_their_names(service, kind, tmp_path, warnings):
    levels = {"a/b": "a%2Fb", "a%2Fb": "a%252Fb", "+": "%2B", "# Tür": "%23 Tür"}
    levels = {name + kind.scheme: level + kind.scheme for name, level in levels.items()}
    with kind(tmp_path) as server, sink(service, server.url(), list(levels)), service.client() as client:
        streams = [client.stream("echo", name) for name in levels]
        for number in range(500):
            for stream in streams:
                stream.send(np.float32([[number]]), meta={"pts": number})
        for name in levels:
            got = [(r["seq"], r["meta"], r["outputs"]) for r in server.until_seq(name, 499)]
            assert got == [(n, {"pts": n}, {"y": [[n]]}) for n in range(500)]
        if kind is Mosquitto:
            assert {r["stream"]: topic for topic, r in server.received} == {
                name: f"site/{level}" for name, level in levels.items()
            }
    assert not warnings()


@both
def test_an_outage_within_the_bound_loses_nothing(service, kind, tmp_path, name, send, warnings):
    with kind(tmp_path) as server, sink(service, server.url(), [name]):
        send(5)
        server.until_seq(name, 4)
        server.stop()
        send(300)
        until(warnings)
        time.sleep(1)
        server.start()
        seqs = ranges(server.until_seq(name, 304))
        assert (seqs if kind is Valkey else list(dict.fromkeys(seqs))) == list(range(305))
    assert len(warnings()) == 1 and "cannot publish to 127.0.0.1" in warnings()[0]


@both
def test_an_outage_past_the_bound_is_one_gap(service, kind, tmp_path, name, send, warnings):
    with kind(tmp_path) as server, sink(service, server.url(), [name], retry_s=1):
        server.stop()
        send(300)
        time.sleep(2)
        server.start()
        server.until_seq(name, 299)
        send(2)
        assert ranges(server.until_seq(name, 301)) == [(0, 299), 300, 301]
    gaps = [line for line in warnings() if "gap" in line]
    assert len(gaps) == 1 and "seq 0 to 299" in gaps[0]


@both
def test_a_hung_server_fills_the_backlog(service, kind, tmp_path, name, send, warnings, monkeypatch):
    monkeypatch.setattr(mqtt if kind is Mosquitto else redis_streams, "TIMEOUT_S", 0.5)
    with kind(tmp_path) as server, sink(service, server.url(), [name], max_pending_mb=1):
        send()
        server.until_seq(name, 0)
        with frozen(server.process.pid):
            send(400, values=2_000)
            until(warnings)
            send()
        records = server.until_seq(name, 401)
        seqs = covered(records)
        assert (seqs if kind is Valkey else sorted(set(seqs))) == list(range(402))
        assert any("gap" in record for record in records) and "gap" not in records[-1]
    assert "no reply" in warnings()[0]


@both
def test_a_sink_stops_while_its_server_hangs_and_logs_the_rest(service, kind, tmp_path, name, send, warnings):
    with kind(tmp_path) as server, frozen(server.process.pid):
        with sink(service, server.url(), [name]):
            send(3)
            until(lambda: any(s["name"] == name and s["consumers"] for s in service.status()["streams"]))
        assert len(warnings()) == 1 and "seq 0 to 2" in warnings()[0] and "stopped" in warnings()[0]


@both
def test_tls_with_a_client_certificate(service, kind, tmp_path, name, send, warnings):
    with kind(tmp_path, tls=True) as server:
        files = {"tls_ca": server.cert, "tls_cert": server.cert, "tls_key": server.key}
        with sink(service, server.url(tls=True), [name], **files):
            send(50)
            send(values=200_000)
            assert ranges(server.until_seq(name, 50)) == list(range(51))
    assert not warnings()


@both
@pytest.mark.parametrize("fault", ["password", "authority", "host", "no certificate"])
def test_a_refused_connection_is_one_clear_line(service, kind, fault, tmp_path, name, send, warnings):
    with kind(tmp_path, tls=True) as server:
        own = {"tls_cert": server.cert, "tls_key": server.key}
        url, keys, advice = {
            "password": (server.url(PASSWORD + "x"), {}, "check the url's user and password"),
            "authority": (server.url(tls=True), own, "certificate is not trusted"),
            "host": (server.url(tls=True, host="localhost"), own | {"tls_ca": server.cert}, "mismatch"),
            "no certificate": (server.url(tls=True), {"tls_ca": server.cert}, "tls_cert"),
        }[fault]
        with sink(service, url, [name], **keys):
            send()
            until(warnings)
            time.sleep(1)
            assert len(warnings()) == 1 and advice in warnings()[0]
        assert not server.records(name)


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        (Mosquitto, "max_packet_size 100000"),
        (Mosquitto, "message_size_limit 100000"),
        (Valkey, "proto-max-bulk-len 1mb"),
        (Valkey, "client-query-buffer-limit 1mb"),
    ],
)
def test_a_result_too_large_for_the_server_is_a_gap(service, kind, setting, tmp_path, name, send, warnings):
    send(3)
    send(values=500_000)
    send(3)
    with kind(tmp_path, setting) as server, sink(service, server.url(), [name]):
        records = server.until_seq(name, 6)
    assert ranges(records) == [0, 1, 2, (3, 3), 4, 5, 6] and records[3]["error"]["code"] == "too_large"
    assert len(warnings()) == 1 and "too large for the server" in warnings()[0]


def test_a_forbidden_topic_holds_up_no_other(service, tmp_path, name, send, warnings):
    (tmp_path / "acl").write_text("user camera\ntopic readwrite site/open\n")
    with Mosquitto(tmp_path, "acl_file acl") as server, sink(service, server.url(), [name, "open"]):
        send(3)
        until(warnings)
        with service.client() as client, client.stream("echo", "open") as stream:
            stream.skip()
        server.until_seq("open", 0)
        time.sleep(1)
        assert len(warnings()) == 1 and f"refuses the topic site/{name} (Not authorized)" in warnings()[0]


def test_a_key_of_the_wrong_type_holds_up_no_other(service, tmp_path, name, send, warnings):
    with Valkey(tmp_path) as server, sink(service, server.url(), [name, "other"]):
        server.redis.set(f"site:{name}", "text")
        send(3)
        until(warnings)
        with service.client() as client, client.stream("echo", "other") as stream:
            stream.skip()
        server.until_seq("other", 0)
        time.sleep(1)
        server.redis.delete(f"site:{name}")
        assert ranges(server.until_seq(name, 2)) == [0, 1, 2]
    assert len(warnings()) == 1 and f'"site:{name}" is not a stream' in warnings()[0]


@contextmanager
def losing_replies(port):
    """A relay that closes the connection in place of every third reply to a script. Gives its port."""
    replies = []

    def copy(source, target):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                if data.startswith(b":"):
                    replies.append(data)
                    if len(replies) % 3 == 0:
                        break
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in ends, ends[::-1]:
                    threading.Thread(target=copy, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)
    assert len(replies) > 9


def test_redis_gets_no_duplicates_after_lost_replies(service, tmp_path, name, send):
    with Valkey(tmp_path) as server, losing_replies(server.port) as port:
        send(1500)
        with sink(service, server.url(port=port), [name]):
            assert ranges(server.until_seq(name, 1499)) == list(range(1500))


def test_redis_gets_no_duplicates_from_sinks_that_remember_nothing(service, tmp_path, name, send):
    with Valkey(tmp_path) as server:
        with sink(service, server.url(), [name]):
            send(100)
            server.until_seq(name, 99)
        server.redis.xtrim(f"site:{name}", 0, approximate=False)
        with sink(service, server.url(), [name]), sink(service, server.url(), [name]):
            send(400)
            server.until_seq(name, 499)
        assert ranges(server.records(name)) == list(range(100, 500))


def test_redis_gets_an_open_gap_once(service, tmp_path, name):
    with Valkey(tmp_path) as server:
        for epochs in 2, 1:
            # A client that closes leaves its epoch without an end.
            for _ in range(epochs):
                with service.client() as client:
                    (stream := client.stream("echo", name)).skip()
                    epoch = next(stream.results(10)).epoch
            with sink(service, server.url(), [name]):
                until(lambda epoch=epoch: epoch in (record["epoch"] for record in server.records(name)))
        assert ranges(server.records(name)) == [0, (1, None), 0, (1, None), 0]


def test_redis_hears_of_what_it_has_lost(service, tmp_path, name, send):
    with Valkey(tmp_path) as server, sink(service, server.url(), [name]):
        send(10)
        server.until_seq(name, 9)
        server.redis.flushall()
        send()
        assert ranges(server.until_seq(name, 10)) == [(0, 9), 10]


def test_redis_streams_and_their_positions_are_bounded(service, tmp_path, name, send):
    with Valkey(tmp_path) as server:
        server.redis.hset(f"site.positions:{name}", mapping={f"0{n:04}": 1 for n in range(1024)})
        with sink(service, server.url(), [name], max_length=200):
            send(1000)
            assert 200 <= len(server.until_seq(name, 999)) <= 300
        epochs = server.redis.hkeys(f"site.positions:{name}")
        assert len(epochs) == 1024 and b"00000" not in epochs


def test_redis_needs_only_the_documented_permissions(service, tmp_path, name, send, warnings):
    rules = "~site* +ping +select +eval +xadd +hincrby +hlen +hkeys +hdel"
    server = Valkey(tmp_path, f"user sink on >s3cr {rules}")
    with server, sink(service, f"valkey://sink:s3cr@127.0.0.1:{server.port}/2/site", [name]):
        send(3)
        until(lambda: server.redis.info("keyspace").get("db2", {}).get("keys") == 2)
    assert not warnings()
