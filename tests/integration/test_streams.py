"""Streams and their subscriptions."""

import uuid
from itertools import islice

import numpy as np
import pytest

from tests.support.models import assert_answers, assert_outputs, rows
from tests.support.rig import request
from tests.support.service import codes, fails, script, until


@pytest.fixture
def name():
    return f"door-{uuid.uuid4().hex}"


def produce(client, name, inputs, **options):
    with client.stream("mlp", name, **options) as stream:
        assert [stream.send(x) for x in inputs] == list(range(len(inputs)))
    return stream


def test_skips_keep_their_place_without_running_the_model(service, client, name, run_mlp):
    first, last = rows(2)
    ran = service.model("mlp")["batch_rows"]
    subscription = client.subscribe(name)
    with client.stream("mlp", name) as stream:
        stream.send(first, meta=0)
        assert stream.skip(meta=1) == 1
        stream.skip(meta=2, error="decode failed")
        stream.skip(meta=3, error=EOFError())
        stream.send(last, meta=4)
    for results in (list(stream.results()), list(subscription)):
        assert codes(results) == ["ok", "ok", "upstream", "upstream", "ok"]
        assert [(r.seq, r.meta, r.stream) for r in results] == [(n, n, name) for n in range(5)]
        assert [result.outputs for result in results[1:4]] == [{}] * 3
        assert [result.error.message for result in results[2:4]] == ["decode failed", "EOFError"]
        assert_outputs(results[4].outputs, run_mlp({"x": last}))
    assert service.model("mlp")["batch_rows"] == ran + 2


def test_metadata_comes_back_untouched_with_results_and_errors(client, name):
    metas = [None, 0, False, "", "東京\n", b"\0\xff", 2**63, -1.5, [1, [None]], {"pts": 40, 7: {"a": b""}}]
    subscription = client.subscribe(name)
    with client.stream("mlp", name) as stream:
        for x in (rows(1)[0], np.zeros(3)):
            for meta in metas:
                stream.send(x, meta=meta)
    for results in (list(stream.results()), list(subscription)):
        assert [repr(result.meta) for result in results] == list(map(repr, metas)) * 2
        assert codes(results) == ["ok"] * len(metas) + ["invalid_input"] * len(metas)


def test_a_refused_send_uses_no_seq(client):
    (x,) = rows(1)
    stream = client.stream("mlp")
    with fails("invalid_input", "meta"):
        stream.send(x, meta=object())
    with fails("invalid_input", "expected numbers or strings"):
        stream.send(object())
    assert stream.send(x) == 0


def test_an_ended_stream_takes_no_more(client, name):
    subscription = client.subscribe(name)
    stream = produce(client, name, [])
    stream.end()
    with fails("invalid_input", "has ended"):
        stream.send(rows(1)[0])
    assert list(stream.results()) == list(subscription) == []


def test_a_timeout_in_results_loses_nothing(puppet, puppet_rig):
    with puppet.client() as client, client.stream("puppet") as stream:
        with puppet_rig.busy(puppet):
            stream.send(request())
            with pytest.raises(TimeoutError):
                next(stream.results(timeout_s=0.05))
        assert codes(islice(stream.results(), 1)) == ["ok"]


def test_every_consumer_gets_all_that_a_producer_sent_before_closing(service, client, name, run_mlp):
    inputs = rows(2500)
    subscriptions = [client.subscribe(name, timeout_s=30) for _ in range(2)]
    with service.client() as producer:
        stream = produce(producer, name, inputs, results=False)
        with pytest.raises(RuntimeError, match="results=False"):
            next(stream.results())
    for subscription in subscriptions:
        assert_answers(subscription, run_mlp, inputs)


def test_a_producer_that_exits_without_closing_still_delivers_its_tail(service, client, name):
    source = """
        import sys
        import numpy as np
        from inferlane import Client

        stream = Client(sys.argv[1]).stream("echo", sys.argv[2], results=False)
        for n in range(2500):
            stream.send(np.full((1, 1), n, np.float32))
    """
    subscription = client.subscribe(name, timeout_s=30)
    with script(source, service.endpoint, name) as producer:
        assert producer.wait() == 0
    assert [result.outputs["y"].item() for result in islice(subscription, 2500)] == list(range(2500))


def test_a_late_consumer_starts_at_the_present_or_at_a_seq(client, name):
    with client.stream("mlp", name) as stream:
        for x in rows(10):
            stream.send(x)
        epoch = list(islice(stream.results(), 10))[-1].epoch
        present, resumed = client.subscribe(name), client.subscribe(name, from_seq=4, epoch=epoch)
        stream.send(x)
    assert [result.seq for result in present] == [10]
    assert [result.seq for result in resumed] == list(range(4, 11))
    assert [result.seq for result in client.subscribe(name, from_seq=9)] == [9, 10]


def test_a_following_consumer_stays_for_the_next_producer(client, name, run_mlp):
    with client.subscribe(name, follow=True, timeout_s=30) as subscription:
        epochs = set()
        for seed in range(3):
            produce(client, name, rows(5, seed))
            results = list(islice(subscription, 5))
            assert_answers(results, run_mlp, rows(5, seed))
            epochs |= {result.epoch for result in results}
    assert len(epochs) == 3
    assert list(subscription) == []
    until(lambda: [s["consumers"] for s in client.status()["streams"] if s["name"] == name] == [0])


def test_a_killed_producer_s_successor_starts_at_once_and_the_two_never_mix(service, client, name):
    source = """
        import itertools, sys
        import numpy as np
        from inferlane import Client

        stream = Client(sys.argv[1]).stream("echo", sys.argv[2], results=False, max_pending=64)
        for n in itertools.count():
            stream.send(np.array([[-1, n]], np.float32))
    """
    subscription = client.subscribe(name, lossless=True, timeout_s=20)
    with script(source, service.endpoint, name) as producer:
        results = list(islice(subscription, 100))
        producer.popen.kill()
        producer.wait()
    with service.client() as successor:
        with successor.stream("echo", name) as stream:
            for n in range(50):
                stream.send(np.array([[-2, n]], np.float32))
        results += subscription
    old, new = results[:-50], results[-50:]
    assert [result.seq for result in old] == list(range(len(old)))
    assert all(r.error.code == "dropped" if r.error else r.outputs["y"][0, 0] == -1 for r in old)
    assert [(r.seq, r.outputs["y"].tolist()) for r in new] == [(n, [[-2, n]]) for n in range(50)]
    assert len({r.epoch for r in old}) == len({r.epoch for r in new}) == 1
    assert old[0].epoch != new[0].epoch


def test_a_live_stream_cannot_be_taken_over(service, client, name, run_mlp):
    inputs = rows(2)
    subscription = client.subscribe(name)
    with client.stream("mlp", name) as stream, service.client() as intruder:
        stream.send(inputs[0])
        assert next(stream.results()).seq == 0
        stolen = intruder.stream("mlp", name)
        stolen.send(inputs[1] + 1)
        (refused,) = stolen.results(timeout_s=30)
        assert refused.error.code == "unauthorized"
        assert "choose another name" in refused.error.message
        stream.send(inputs[1])
    assert_answers(subscription, run_mlp, inputs)
