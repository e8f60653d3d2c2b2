"""More work than there is room or time for, and consumers that fall behind."""

import time
from itertools import islice

import numpy as np
import pytest

from tests.support import models
from tests.support.fixtures import PATIENT
from tests.support.models import affine, assert_answers, assert_outputs
from tests.support.rig import Rig, request, requests, run_affine
from tests.support.rigged_command import SLEEP
from tests.support.service import codes, fails, memory_mb, until

QUEUE_REQUESTS, QUEUE_MB = 400, 16


@pytest.fixture(scope="module")
def tight_rig(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("tight"))


@pytest.fixture(scope="module")
def tight(tight_rig):
    """A service with little room."""
    served = {
        "puppet": (affine(), {"max_batch": 1}),
        "echo": models.echo(),
        "flat_10": (models.echo(), {"max_batch": 4}),
    }
    room = {"max_queue_requests": QUEUE_REQUESTS, "max_queue_mb": QUEUE_MB, "replay_results": 100}
    with tight_rig.serve(served, replay_mb=2, max_streams=64, **room, **PATIENT) as service:
        yield service


@pytest.fixture
def client(tight):
    with tight.client() as client:
        yield client


def numbered(count, columns=1):
    return (np.full((1, columns), n, np.float32) for n in range(count))


def test_a_queued_request_ends_at_its_deadline_and_never_runs(puppet, puppet_rig):
    late, later = requests(2)
    with puppet.client() as client:
        with puppet_rig.busy(puppet):
            started = time.monotonic()
            with fails("deadline_exceeded", "allow more time"):
                client.infer("puppet", late, deadline_ms=100)
            assert 0.09 < time.monotonic() - started < 2
            until(lambda: puppet.held() == 1)
        assert_outputs(client.infer("puppet", later), run_affine({"x": later}))
    assert not puppet_rig.executions_of(late)


def test_in_a_stream_an_expired_request_waits_for_the_outcomes_before_it(puppet, puppet_rig):
    with puppet.client() as client, client.stream("puppet") as stream:
        with puppet_rig.busy(puppet):
            stream.send(request())
            stream.send(request(), deadline_ms=10)
            with pytest.raises(TimeoutError):
                next(stream.results(timeout_s=0.2))
        assert codes(islice(stream.results(), 2)) == ["ok", "deadline_exceeded"]


def test_a_stalled_stream_holds_up_no_other(rig):
    delays = np.random.default_rng(0).uniform(0, 0.004, (8, 25))
    inputs = [[request(SLEEP, delay) for delay in row] for row in delays]
    with (
        rig.serve({"puppet": (affine(), {"max_batch": 2})}, workers=2, **PATIENT) as service,
        service.client() as client,
        rig.blocker() as held,
    ):
        streams = [client.stream("puppet", f"camera-{n}") for n in range(8)]
        streams[0].send(held)
        rig.runner_of(held)
        for step in zip(*inputs, strict=True):
            for stream, x in zip(streams, step, strict=True):
                stream.send(x)
        for stream in streams:
            stream.end()
        for stream, sent in zip(streams[1:], inputs[1:], strict=True):
            assert_answers(stream.results(timeout_s=20), run_affine, sent)
        rig.release(held)
        assert_answers(streams[0].results(), run_affine, [held, *inputs[0]])


def test_drop_oldest_keeps_the_newest_and_announces_the_rest(tight, tight_rig, client):
    frames, quiet_frames = requests(60), requests(2)
    subscription = client.subscribe("fast")
    with (
        tight_rig.busy(tight),
        client.stream("puppet", "fast", overflow="drop_oldest", max_pending=4) as fast,
        client.stream("puppet", "slow", overflow="drop_oldest", max_pending=4) as slow,
    ):
        for number, x in enumerate(frames):
            fast.send(x, meta=number)
            if number % 30 == 0:
                slow.send(quiet_frames[number // 30])
            assert client.status()["pending"] <= 1 + 2 + 4 + 1
    assert_answers(slow.results(), run_affine, quiet_frames)
    produced, consumed = list(fast.results()), list(subscription)
    assert (
        [(r.seq, r.meta) for r in produced]
        == [(r.seq, r.meta) for r in consumed]
        == [(n, n) for n in range(60)]
    )
    assert codes(produced) == codes(consumed)
    assert codes(produced)[4:-4] == ["dropped"] * 52
    assert_outputs(produced[-1].outputs, run_affine({"x": frames[-1]}))
    assert [bool(tight_rig.executions_of(x)) for x in frames] == [result.error is None for result in produced]


def test_reject_refuses_at_the_stream_s_limit_and_uses_no_seq(tight, tight_rig, client):
    inputs = requests(5)
    with client.stream("puppet", overflow="reject", max_pending=4) as stream:
        with tight_rig.busy(tight):
            for x in inputs[:4]:
                stream.send(x)
            with fails("overloaded", "raise max_pending"):
                stream.send(request())
        results = list(islice(stream.results(), 4))
        stream.send(inputs[4])
    assert_answers([*results, *stream.results()], run_affine, inputs)


def test_reject_refuses_at_the_broker_s_limit_in_bytes(tight, tight_rig, client):
    def refused():
        return tight.metric("inferlane_requests_total", model="echo", outcome="overloaded")

    before = refused()
    with tight_rig.halted(tight), client.stream("echo", overflow="reject") as stream:
        for x in numbered(QUEUE_MB + 4, columns=2**18):
            stream.send(x)
        until(lambda: refused() >= before + 4)
        assert client.status()["pending"] <= 1 + QUEUE_MB
    results = list(stream.results())
    assert [result.seq for result in results] == list(range(QUEUE_MB + 4))
    assert set(codes(results)) == {"ok", "overloaded"}
    assert all(result.error or (result.outputs["y"] == result.seq).all() for result in results)


def test_a_blocked_flood_loses_nothing_and_does_not_starve_a_quiet_producer(tight, tight_rig, client):
    flood, quiet = requests(3 * QUEUE_REQUESTS), request()
    with tight.client() as other:
        with tight_rig.busy(tight):
            with client.stream("puppet") as stream:
                for x in flood:
                    stream.send(x)
            until(lambda: client.status()["pending"] > 1)
            with other.stream("puppet", "quiet") as lone:
                lone.send(quiet)
            until(lambda: any(s["name"] == "quiet" and s["pending"] for s in other.status()["streams"]))
            assert client.status()["pending"] <= QUEUE_REQUESTS
        assert_answers(lone.results(30), run_affine, [quiet])
    assert_answers(stream.results(), run_affine, flood)
    order = [run["rows"][0] for run in tight_rig.executions("puppet") if run["rows"]]
    assert order.index(quiet[0].tolist()) < order.index(flood[50][0].tolist())


def test_a_higher_priority_passes_the_queue(tight, tight_rig, client):
    ordinary, urgent = requests(60), request()
    with tight_rig.busy(tight):
        futures = [client.submit("puppet", x) for x in ordinary]
        futures.append(client.submit("puppet", urgent, priority=1))
        until(lambda: client.status()["pending"] == 62)
    assert all(future.result(30) for future in futures)
    order = [run["rows"][0] for run in tight_rig.executions("puppet") if run["rows"]]
    assert order.index(urgent[0].tolist()) < order.index(ordinary[40][0].tolist())


def test_a_slow_consumer_slows_nobody_and_learns_what_it_missed(tight, client):
    with tight.client() as consumer:
        subscription = consumer.subscribe("hurried")
        with client.stream("echo", "hurried", max_pending=64) as stream:
            for x in numbered(3000):
                stream.send(x)
        assert codes(stream.results()) == ["ok"] * 3000
        results = list(subscription)
    assert [result.seq for result in results] == list(range(3000))
    assert set(codes(r for r in results if r.missed)) == {"dropped"}
    assert all(r.missed or r.outputs["y"].item() == r.seq for r in results)
    assert not results[0].missed and not results[-1].missed


def test_a_lossless_consumer_slows_the_producer_instead(tight, client):
    with tight.client() as consumer:
        subscription = consumer.subscribe("patient", lossless=True, timeout_s=30)
        with client.stream("echo", "patient", max_pending=3000) as stream:
            for x in numbered(3000):
                stream.send(x)
        produced = list(islice(stream.results(), 1000))
        with pytest.raises(TimeoutError):
            produced.extend(stream.results(timeout_s=0.3))
        assert [result.outputs["y"].item() for result in subscription] == list(range(3000))
    assert codes([*produced, *stream.results()]) == ["ok"] * 3000


def test_three_times_capacity_with_a_stuck_consumer_keeps_memory_level(tight, client):
    x, before = np.zeros((1, 25_000), np.float32), memory_mb(tight.pid)
    peak = 0
    with tight.client() as consumer, consumer.subscribe("flood"):
        with client.stream("flat_10", "flood", overflow="reject", deadline_ms=500) as stream:
            for _ in range(200):
                for _ in range(12):
                    stream.send(x)
                time.sleep(0.01)
                peak = max(peak, memory_mb(tight.pid))
        results = codes(stream.results())
    assert peak < before + QUEUE_MB + 100
    assert len(results) == 2400
    assert {"ok"} < set(results) <= {"ok", "overloaded", "deadline_exceeded"}
    assert "ok" in results[-600:]


def test_changing_shapes_names_and_connections_leave_nothing_behind(tight, client):
    def churn(rounds):
        for number in rounds:
            with tight.client() as passing:
                for n in range(number * 20, number * 20 + 20):
                    with passing.stream("echo", f"stream-{n}") as stream:
                        stream.send(np.zeros((1, n + 1), np.float32))
                    assert codes(stream.results()) == ["ok"]
                with fails("unknown_model"):
                    passing.infer(f"model-{number}", request())
        until(lambda: client.status()["clients"] == 1)
        series = len(tight.get("/metrics")[1].splitlines())
        return series, sum(map(memory_mb, [tight.pid, *tight.worker_pids()]))

    series, memory = churn(range(20))
    later_series, later_memory = churn(range(20, 50))
    # Up to twice max_streams names are remembered, with five series each.
    assert later_series <= series + 128 * 5
    assert later_memory < memory + 20
    assert len(client.status()["streams"]) <= 2 * 64


def test_streams_beyond_the_limit_are_refused_until_some_end(client):
    subscriptions = []
    with fails("too_large", "raise max_streams"):
        subscriptions.extend(client.subscribe(f"many-{n}") for n in range(65))
    subscriptions.pop().close()
    with client.subscribe("one-more"):
        assert sum(stream["consumers"] for stream in client.status()["streams"]) == 64


def test_the_client_learns_the_size_limit_and_refuses_before_sending(client):
    received = client.status()["received"]
    with fails("too_large", f"the limit is {QUEUE_MB << 20}"):
        client.infer("echo", np.zeros((1, QUEUE_MB * 2**18 + 1), np.float32))
    assert client.status()["received"] == received


def test_a_request_too_large_sent_before_the_welcome_is_refused_too(tight):
    with tight.client() as client, fails("too_large"):
        client.infer("echo", np.zeros((1, 3 * QUEUE_MB * 2**18), np.float32))
