"""Sinks under `inferlane serve`, from configuration alone."""

import numpy as np
import psutil
import pytest

from tests.support import models
from tests.support.cameras import measuring, write_video
from tests.support.fixtures import PATIENT
from tests.support.service import output, serve, until
from tests.support.sinks import PASSWORD, Mosquitto, Valkey, ranges

pytestmark = pytest.mark.external


def child_connected_to(service, port):
    children = psutil.Process(service.pid).children(recursive=True)
    (child,) = (c for c in children if any(s.raddr and s.raddr.port == port for s in c.net_connections()))
    return child


@pytest.mark.parametrize("kind", [Mosquitto, Valkey])
def test_results_outlive_a_killed_sink_and_the_service(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("WORD", PASSWORD)
    with kind(tmp_path, tls=True) as server:
        files = {"tls_ca": "cert.pem", "tls_cert": "cert.pem", "tls_key": "key.pem"}
        sinks = {"events": {"url": server.url("${WORD}", tls=True), "streams": ["door"], **files}}
        config = models.configure(tmp_path, {"echo": models.echo()}, broker=PATIENT, sinks=sinks)
        with serve(config) as service:
            with service.client() as client, client.stream("echo", "door") as stream:
                for seq in range(2000):
                    stream.send(np.float32([[seq]]))
                    if seq == 1000:
                        server.until_seq("door", 0)
                        child_connected_to(service, server.tls_port).kill()
                    if seq == 1900:
                        server.until_seq("door", 1900)
            assert service.stop() == 0
            assert "s3cr" not in service.log and "gap" not in service.log
        records = server.until_seq("door", 1999)
    seqs = ranges(records)
    assert (seqs if kind is Valkey else list(dict.fromkeys(seqs))) == list(range(2000))
    assert all(record["outputs"] == {"y": [[record["seq"]]]} for record in records)


@pytest.mark.parametrize("kind", [Mosquitto, Valkey])
def test_a_restart_announces_what_a_stop_lost_and_nothing_else(kind, tmp_path):
    sources = {"door": {"url": write_video(tmp_path / "clip.mp4"), "model": "m", "fps": 10}}
    with kind(tmp_path) as server:
        sinks = {"events": {"url": server.url(), "streams": ["door"]}}
        config = models.configure(tmp_path, {"m": measuring()}, sources=sources, sinks=sinks)

        def epochs():
            return list(dict.fromkeys(record["epoch"] for record in server.records("door")))

        with serve(config) as service:
            until(epochs)
            assert service.stop() == 0 and "WARNING" not in service.log, service.log
        with serve(config) as service:
            until(lambda: len(epochs()) == 2)
            server.stop()
            status = until(lambda: "failing" in (s := output("status", "--connect", service.endpoint)) and s)
            assert f'sink "events": cannot publish to 127.0.0.1:{server.port}' in " ".join(status.split())
            assert service.metric("inferlane_stream_requests_total", stream="sink:events", outcome="upstream")
            assert service.stop() == 0 and "s3cr" not in status + service.log
        server.start()
        with serve(config) as service:
            until(lambda: len(epochs()) == 3)
        records, second = server.records("door"), epochs()[1]
    (lost,) = (record for record in records if "gap" in record)
    published = {record["seq"] for record in records if record["epoch"] == second and record is not lost}
    assert lost["epoch"] == second and lost["gap"]["last"] is None and published >= set(range(lost["seq"]))
