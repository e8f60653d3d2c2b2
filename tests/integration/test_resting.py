"""The broker's real loop, while it rests from its clients."""

import threading
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np

from inferlane import Client
from inferlane_broker.clients import resting
from inferlane_broker.io import server as loop
from inferlane_schemas.config.tables import BrokerConfig, Config
from tests.support.models import configure, echo
from tests.support.service import ANY_PORT, until, worker


def test_a_stream_that_pauses_gets_rests_and_then_all_that_it_sent_in_them(tmp_path, monkeypatch):
    monkeypatch.setattr(resting, "_RUNS", 0)
    # These two would outlast the test.
    monkeypatch.setattr(loop, "serve_probes", lambda *_: "")
    monkeypatch.setattr(loop, "GarbageCollector", lambda: SimpleNamespace(on_time=float))
    server = loop.BrokerServer(Config(broker=BrokerConfig(ANY_PORT, ANY_PORT)))
    thread = threading.Thread(target=server.run, args=(bool,))
    thread.start()
    with closing(server), worker(server, configure(tmp_path, {"echo": echo()})):
        try:
            with Client(server.endpoint) as client:
                client.wait_ready("echo")
                stream, x = client.stream("echo", "door"), np.ones((1, 2), np.float32)
                results = stream.results(30)

                def has_rested():
                    time.sleep(0.05)
                    stream.send(x)
                    return next(results).outputs and server.broker.resting.until > 0

                until(has_rested)
                rested_at = time.monotonic() + 0.3
                server.submit(lambda: setattr(server.broker.resting, "until", rested_at)).result()
                for value in range(100):
                    stream.send(x * value)
                first = next(results)
                assert time.monotonic() >= rested_at
                stream.end()
                assert [each.outputs["y"][0, 0] for each in (first, *results)] == list(range(100))
        finally:
            server.stop()
            thread.join()
