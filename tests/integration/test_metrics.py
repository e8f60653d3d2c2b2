"""Counters against what a client saw, through a worker's death."""

import os
import signal
from collections import Counter

from tests.support.rig import request, requests
from tests.support.rigged_command import FAIL, SLEEP
from tests.support.service import codes, until


def test_counters_survive_a_restart_and_agree_with_the_client(rig):
    with rig.serve(worker_timeout_s=10) as service, service.client() as client:
        stream = client.stream("puppet", "door")
        for x in (request(SLEEP, 0.2), *requests(50), request(FAIL), request()[:, :2]):
            stream.send(x)
        stream.skip(error="no frame")
        until(lambda: service.metric("inferlane_requests_total") == 54)
        busy_s = service.metric("inferlane_worker_busy_seconds_total", worker="worker-0")
        assert busy_s >= 0.2

        with rig.blocker() as held:
            stream.send(held)
            pid = rig.runner_of(held)
            until(lambda: service.metric("inferlane_worker_stalled_seconds") > 0)
            stream.send(request(), deadline_ms=300)
            until(lambda: service.metric("inferlane_requests_total", outcome="deadline_exceeded"))
            os.kill(pid, signal.SIGKILL)
        for x in requests(50):
            stream.send(x)
        stream.end()
        seen = Counter(codes(stream.results()))

        assert seen == {
            "ok": 102,
            "model_failed": 1,
            "invalid_input": 1,
            "upstream": 1,
            "deadline_exceeded": 1,
        }
        for name in ("inferlane_requests_total", "inferlane_stream_requests_total"):
            assert {code: service.metric(name, outcome=code) for code in seen} == seen
            assert service.metric(name) == seen.total()
        assert service.metric("inferlane_request_duration_seconds_count") == seen.total()
        assert service.metric("inferlane_batch_rows_sum") == seen["ok"]
        assert service.metric("inferlane_worker_restarts_total") == 1
        assert service.metric("inferlane_worker_busy_seconds_total", worker="worker-0") > busy_s
        until(lambda: service.metric("inferlane_worker_memory_bytes", worker="worker-0") > 10 << 20)
