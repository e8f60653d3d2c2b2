import shutil
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from benchmarks.peers.generator import generate, write_list
from benchmarks.peers.http_load import post
from benchmarks.peers.workloads import BenchmarkError
from benchmarks.speech.calls import Calls, real_time
from benchmarks.speech.capacity import most
from benchmarks.speech.sides import MOST_CALLERS
from tests.support import plain_speech
from tests.support.graphs import bare
from tests.support.paths import ROOT
from tests.support.service import output

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="the load generator needs a C compiler")


@pytest.mark.parametrize("guess", [1, 160, MOST_CALLERS])
@pytest.mark.parametrize("limit", [0, 1, 7, 159, 400, MOST_CALLERS])
def test_the_search_ends_within_five_percent_below_the_limit(limit, guess):
    tried = []
    found = most(lambda count: tried.append(count) or count <= limit, guess)
    assert limit / 1.05 <= found <= limit
    assert len(tried) <= 20 and min(tried) >= 1 and max(tried) <= MOST_CALLERS


@needs_compiler
def test_a_slow_caller_keeps_its_order_and_its_due_times_and_holds_up_no_other(tmp_path):
    seen, others_done = {}, threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            (number,) = body = self.rfile.read(1)
            seen.setdefault(self.client_address, []).append(number)
            if number == 5:
                others_done.set()
            if number == 0 and others_done.wait(5):
                time.sleep(0.05)
            self.send_response_only(200)
            self.send_header("Content-Length", 1)
            self.end_headers()
            self.wfile.write(body)

    schedule = real_time(callers=2, steps=3)
    write_list(tmp_path / "requests", (post("/", bytes([number])) for number in range(6)))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            trace, responses, _ = generate(tmp_path, server.server_port, 2, 0.1, schedule, streams=True)
        finally:
            server.shutdown()

    assert sorted(seen.values()) == [[0, 2, 4], [1, 3, 5]]
    assert {index: data[-1] for index, data in responses.items()} == {number: number for number in range(6)}
    assert trace.due[:2].tolist() == pytest.approx([0.016, 0.048])
    assert sorted(trace.due) == pytest.approx(0.016 * np.arange(6)) and all(trace.ends > trace.due)
    assert trace.ends[trace.due == schedule[2]] > schedule[5] + 0.05


@pytest.mark.external
@pytest.mark.timeout(600)
def test_a_server_that_forgets_state_fails_the_check():
    calls, run = Calls(steps=4), bare(plain_speech.MODEL)
    voices = [plain_speech.with_context(chunks.ravel()) for chunks in calls.chunks]
    right = np.transpose([plain_speech.probabilities(run, inputs) for inputs in voices])
    forgetful = np.transpose([[plain_speech.probabilities(run, [x])[0] for x in inputs] for inputs in voices])

    calls.check("side", len(voices), dict(enumerate(right.ravel())))
    with pytest.raises(BenchmarkError, match=r"for chunk [1-3] of caller"):
        calls.check("side", len(voices), dict(enumerate(forgetful.ravel())))


@pytest.mark.external
@pytest.mark.timeout(600)
@needs_compiler
def test_a_short_run_of_the_cpu_part_gets_right_answers_in_batches():
    flags = ["--only", "cpu", "--turns", 1, "--seconds", 0.2]
    printed = output("-m", "benchmarks.speech", *flags, command=[sys.executable], cwd=ROOT, timeout=500)
    assert float(printed.partition("mean batch ")[2].partition(";")[0]) > 1
