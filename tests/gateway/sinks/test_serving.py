"""Sinks under `inferlane serve`, from configuration alone."""

import numpy as np
import psutil
import pytest

from tests.support import models
from tests.support.fixtures import PATIENT
from tests.support.service import serve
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
