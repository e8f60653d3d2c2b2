"""What a sink reads from a real broker, and sends to a scripted MQTT 3.1.1 server."""

import signal
import socketserver
import threading
from contextlib import closing, contextmanager

import msgspec
import numpy as np
import pytest

from inferlane import Client, Result
from inferlane._received import ReceivedOutcome
from inferlane_gateway.sinks.messages import message_of
from inferlane_gateway.sinks.reading import BEGINNING, Follower
from inferlane_schemas.wire.client import Outcome
from inferlane_schemas.wire.common import Failure, TensorSpec
from tests.support import models
from tests.support.fixtures import PATIENT
from tests.support.service import broker, cli, serve, until
from tests.support.sinks import ranges, sink, strict_json


def configure(folder):
    return models.configure(folder, {"echo": models.echo()}, broker=PATIENT | {"replay_results": 20})


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with serve(configure(tmp_path_factory.mktemp("following"))) as service:
        yield service


@contextmanager
def following(client, name, max_bytes=1 << 20):
    """Gives a function that reads the next records."""
    with closing(Follower(client, name, BEGINNING, max_bytes).messages(threading.Event())) as messages:
        yield lambda count: [strict_json(next(messages).payload) for _ in range(count)]


def skip(stream, count):
    for _ in range(count):
        stream.skip()
        next(stream.results(10))


def epoch_of(client, name, count):
    with client.stream("echo", name) as stream:
        skip(stream, count)
    assert not list(stream.results(10))


def test_messages_are_what_consume_prints_and_always_json(service):
    metas = [float("nan"), b"\xff", {None: 1, (1, 2): 2}, {float("inf"): 1}, msgspec.msgpack.Ext(5, b"x")]
    with service.client() as client, following(client, "odd") as read:
        with client.stream("echo", "odd") as stream:
            for meta in metas:
                stream.send(np.float32([[np.nan, -np.inf, 1.5]]), meta=meta)
            stream.skip(error="no frame")
        records = read(6)
    printed = cli("consume", "odd", "--json", "--from-seq", 0, "--connect", service.endpoint).stdout
    assert records == [strict_json(line) for line in printed.splitlines()]
    assert records[1]["outputs"] == {"y": [[None, None, 1.5]]} and records[1]["meta"] == "/w=="
    assert records[5]["error"] == {"code": "upstream", "message": "no frame"}


def test_a_late_start_gets_every_epoch_in_the_replay_buffer_after_one_gap(service):
    with service.client() as client:
        epoch_of(client, "late", 100)
        epoch_of(client, "late", 5)
        with following(client, "late") as read:
            records = read(21)
            epoch_of(client, "late", 1)
            records += read(1)
    assert ranges(records) == [(0, 84), *range(85, 100), *range(5), 0]
    assert len({record["epoch"] for record in records}) == 3
    assert records[0].keys() == records[1].keys() | {"gap"} and records[0]["error"]["code"] == "dropped"


def test_a_result_over_the_sinks_own_limit_is_a_gap(service):
    with service.client() as client, following(client, "large", max_bytes=1000) as read:
        with client.stream("echo", "large") as stream:
            # The first is too large as an array, and the second only as JSON.
            for values in 300, 100, 1:
                stream.send(np.full((1, values), 0.1, np.float32))
        assert ranges(read(3)) == [(0, 0), (1, 1), 2]


def test_a_reader_that_stands_still_slows_no_producer(service):
    with service.client() as client, following(client, "stuck") as read:
        with client.stream("echo", "stuck") as stream:
            stream.skip()
            read(1)
            # More than a consumer's credit and the replay buffer hold.
            for _ in range(3000):
                stream.skip()
        assert len(list(stream.results(10))) == 3001


def test_a_stream_is_followed_through_a_brokers_restart(tmp_path, sockets):
    config, endpoint = configure(tmp_path), f"{sockets}/clients"
    with (
        broker(config, bind=endpoint) as first,
        first.client() as client,
        following(client, "door") as read,
        client.stream("echo", "door") as stream,
    ):
        skip(stream, 2)
        assert ranges(read(2)) == [0, 1]
        first.stop(signal.SIGKILL)
        with broker(config, bind=endpoint) as second:
            skip(stream, 2)
            stream.end()
            epoch_of(client, "door", 1)
            assert ranges(read(3)) == [2, 3, 0]
            second.stop(signal.SIGKILL)


def test_results_that_may_have_died_with_a_broker_are_an_open_gap(tmp_path, sockets):
    config, endpoint = configure(tmp_path), f"{sockets}/clients"
    with broker(config, bind=endpoint) as first, first.client() as client, following(client, "door") as read:
        with first.client() as producer:
            skip(producer.stream("echo", "door"), 2)
        records = read(2)
        first.stop(signal.SIGKILL)
        with broker(config, bind=endpoint) as second:
            epoch_of(client, "door", 1)
            records += read(2)
            second.stop(signal.SIGKILL)
    assert ranges(records) == [0, 1, (2, None), 0]
    assert records[1]["epoch"] == records[2]["epoch"] != records[3]["epoch"]


def test_a_stream_that_moves_between_brokers_has_no_gap(tmp_path):
    config = configure(tmp_path)
    with broker(config) as one, broker(config) as other, Client([one.endpoint, other.endpoint]) as client:
        with following(client, "door") as read:
            for service in one, other, one:
                with service.client() as producer:
                    epoch_of(producer, "door", 2)
                assert ranges(read(2)) == [0, 1]
        for service in one, other:
            service.stop(signal.SIGKILL)


def test_an_error_is_published_beside_its_outputs():
    outcome = Outcome(0, 0, 1, (TensorSpec("y", "uint8", (1,)),), Failure("state_lost", "why"), epoch="a")
    result = Result(ReceivedOutcome("door", outcome, [b"\x07"]), 0)
    record = strict_json(message_of("door", result, None, 1000).payload)
    assert record["error"]["code"] == "state_lost" and record["outputs"] == {"y": [7]}


class OldMqtt(socketserver.StreamRequestHandler):
    def handle(self):
        while kind := self.rfile.read(1):
            length, shift, digit = 0, 0, 0x80
            while digit & 0x80:
                digit = self.rfile.read(1)[0]
                length, shift = length | (digit & 0x7F) << shift, shift + 7
            body = self.rfile.read(length)
            if kind == b"\x10":
                # Return code 1 refuses the protocol's level.
                self.wfile.write(bytes([0x20, 2, 0, body[6] != 4]))
            elif kind == b"\x32":
                after_topic = body[2 + int.from_bytes(body[:2]) :]
                self.server.records.append(strict_json(after_topic[2:]))
                self.wfile.write(b"\x40\x02" + after_topic[:2])


def test_a_sink_flushes_as_it_stops_and_its_successor_goes_on_from_there(service, tmp_path):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), OldMqtt) as server, service.client() as client:
        server.records, url = [], f"mqtt://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        with client.stream("echo", "resumed") as stream:
            for first in 0, 6:
                skip(stream, 3)
                with sink(service, url, ["resumed"], tmp_path / "resume"):
                    until(lambda first=first: len(server.records) > first)
                    skip(stream, 3)
        server.shutdown()
    assert ranges(server.records) == list(range(12))
