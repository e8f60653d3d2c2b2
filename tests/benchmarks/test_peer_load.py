import shutil
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from benchmarks.peers.http_load import HttpLoad, post
from benchmarks.peers.servers.peer_model import Model
from benchmarks.peers.traces import Trace, steady_rate
from benchmarks.peers.workloads import BenchmarkError, workload
from benchmarks.peers.zeromq_load import ZeroMqLoad
from tests.support.service import serve

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="the load generator needs a C compiler")


@pytest.mark.parametrize("name", ["mlp", "cnn", "frames"])
def test_the_peers_model_passes_the_check_and_a_neighbours_answer_does_not(name):
    work = workload(name)
    answers = Model({**work.spec(), "threads": 1}).run([item.tobytes() for item in work.items[:5]])
    work.check("side", dict(enumerate(answers)))
    for index in range(1, 5):
        with pytest.raises(BenchmarkError, match="wrong answer"):
            work.check("side", {0: answers[0], index: answers[index - 1]})


def test_missing_short_and_undefined_answers_fail():
    work = workload("mlp")
    for answers in ({}, {0: np.float32([])}, {0: work.expected[0] * np.nan}):
        with pytest.raises(BenchmarkError):
            work.check("side", answers)


@pytest.mark.parametrize("phase", [0.01, 0.15, 0.29])
def test_a_rate_does_not_depend_on_where_batches_fall(phase):
    assert steady_rate(np.repeat(phase + 0.3 * np.arange(9), 30), 2) == pytest.approx(100)


def test_late_failed_and_leftover_answers_are_not_on_time():
    trace = Trace(1, np.array([0.3, 0.4, 0.5, 0.99]), np.array([0.35, 0.6, np.inf, 1.01]))
    assert trace.on_time_rate(100) == pytest.approx(1 / 0.8)
    assert trace.latency_ms(50) == pytest.approx(200)


@contextmanager
def loaded(folder, respond):
    """A server for the MLP. `respond` turns the right answer into a status and a body."""
    work = workload("mlp")
    model = Model({**work.spec(), "threads": 1})

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            status, body = respond(model.run([self.rfile.read(int(self.headers["content-length"]))])[0])
            self.send_response_only(status)
            self.send_header("Content-Length", body.nbytes)
            self.end_headers()
            self.wfile.write(body.tobytes())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            requests = [post("/", item.tobytes()) for item in work.items]
            yield HttpLoad("mock", work, server.server_port, requests, folder)
        finally:
            server.shutdown()


@needs_compiler
def test_a_slow_server_cannot_hold_back_the_clock_and_a_refusal_is_no_answer(tmp_path):
    statuses = iter([200, 429, 200, 200])

    def slowly(answer):
        time.sleep(0.05)
        return next(statuses), answer

    schedule = np.array([0, 0.001, 0.002, 0.003])
    with loaded(tmp_path, slowly) as load:
        trace = load.run(1, 0.01, schedule)
    assert trace.due.tolist() == schedule.tolist()
    assert np.isfinite(trace.ends).tolist() == [True, False, True, True]
    assert trace.ends[3] - trace.due[3] > 0.19


@needs_compiler
def test_a_wrong_answer_under_load_stops_the_run(tmp_path):
    with (
        loaded(tmp_path, lambda answer: (200, answer * np.float32(1.01))) as load,
        pytest.raises(BenchmarkError, match="mock gave a wrong answer"),
    ):
        load.run(2, 0.05)


@needs_compiler
def test_the_generator_loads_a_broker_and_its_answers_are_checked(tmp_path):
    work = workload("mlp")
    with serve(work.path) as service:
        port = int(service.endpoint.rpartition(":")[2])
        trace = ZeroMqLoad("side", work, port, tmp_path).run(8, 0.2)
        with service.client() as client:
            assert client.status()["models"][0]["outcomes"] == {"ok": np.isfinite(trace.ends).sum()}
        with pytest.raises(BenchmarkError, match="answered no request"):
            ZeroMqLoad("side", replace(work, items=[work.items[0][:3]]), port, tmp_path).run(1, 0.05)
