"""A broker that is killed, stopped or frozen, and the peers that find their way back."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from inferlane import AsyncClient, Client
from tests.support.graphs import mlp, save
from tests.support.models import affine, assert_answers, assert_outputs, configure, rows
from tests.support.rig import request, requests, run_affine
from tests.support.service import broker, codes, fails, frozen, script, serve, until, worker


@pytest.fixture
def addresses(sockets):
    return {"bind": f"{sockets}/clients", "worker_bind": f"{sockets}/workers"}


async def infer_async(endpoint, x):
    async with AsyncClient(endpoint, unavailable_after_s=100) as client:
        return await client.infer("puppet", x)


def test_after_a_restart_mid_request_everyone_resumes(rig, addresses):
    model = save(affine(), rig.folder, "puppet")
    with (
        ThreadPoolExecutor(1) as pool,
        broker(**addresses) as first,
        worker(first, model, command=rig.command) as process,
        first.client(unavailable_after_s=100) as producer,
        first.client() as consumer,
        rig.blocker() as held,
    ):
        producer.wait_ready("puppet", 90)
        inputs, lone = [*requests(10), held, *requests(20)], request()
        subscription, stream = consumer.subscribe("door", timeout_s=60), producer.stream("puppet", "door")
        for x in inputs[:10]:
            stream.send(x)
        produced, consumed = list(islice(stream.results(), 10)), list(islice(subscription, 10))
        for x in inputs[10:20]:
            stream.send(x)
        rig.runner_of(held)
        futures = [
            producer.submit("puppet", lone),
            pool.submit(asyncio.run, infer_async(first.endpoint, lone)),
        ]
        until(lambda: first.status()["received"] == 22)

        first.stop(signal.SIGKILL)
        with fails("deadline_exceeded"):
            producer.infer("puppet", request(), deadline_ms=50)
        with stream:
            for x in inputs[20:]:
                stream.send(x)
        rig.release(held)
        with broker(**addresses) as second:
            assert_answers([*produced, *stream.results()], run_affine, inputs)
            assert_answers([*consumed, *subscription], run_affine, inputs)
            for future in futures:
                assert_outputs(future.result(30), run_affine({"x": lone}))
            assert second.worker_pids() == [rig.runner_of(held)] and process.popen.poll() is None


def test_restarts_under_load_lose_and_repeat_nothing(tmp_path, addresses, run_mlp):
    inputs, results = rows(6000), []
    with (
        Client(addresses["bind"], unavailable_after_s=100) as client,
        broker(**addresses) as first,
        worker(first, save(mlp(), tmp_path, "mlp")),
    ):
        client.wait_ready("mlp", 90)
        answers = client.map("mlp", inputs, max_pending=500)
        results += islice(answers, 2000)
        first.stop(signal.SIGKILL)
        with broker(**addresses) as second:
            results += islice(answers, 2000)
            assert second.stop() == 0
        with broker(**addresses):
            results += answers
    assert_answers(results, run_mlp, inputs)


def test_a_stream_outlives_an_outage_longer_than_its_patience(tmp_path, addresses, run_mlp):
    (x,), model = rows(1), save(mlp(), tmp_path, "mlp")
    with Client(addresses["bind"], unavailable_after_s=0.2) as client, client.stream("mlp", "door") as stream:
        stream.send(x)
        stream.skip(meta="kept")
        assert codes(islice(stream.results(), 2)) == ["unavailable", "ok"]
        with serve(model, bind=addresses["bind"]):
            client.wait_ready("mlp", 60)
            assert stream.send(x) == 2
            result = next(stream.results())
            assert (result.seq, result.error) == (2, None)
            assert_outputs(result.outputs, run_mlp({"x": x}))


def test_a_frozen_broker_hangs_no_call_and_blames_no_worker(tmp_path, run_mlp):
    (x,) = rows(1)
    config = configure(tmp_path, {"mlp": mlp()}, broker={"client_timeout_s": 2, "worker_timeout_s": 1.5})
    with serve(config) as service, service.client(unavailable_after_s=2) as client:
        client.wait_ready("mlp")
        pids = service.worker_pids()
        with frozen(service.pid):
            with fails("deadline_exceeded"):
                client.infer("mlp", x, deadline_ms=50)
            with fails("unavailable"):
                client.infer("mlp", x)
        assert_outputs(client.infer("mlp", x, deadline_ms=60_000), run_mlp({"x": x}))
        assert service.worker_pids() == pids


def test_a_client_that_falls_silent_is_forgotten_with_its_requests(rig):
    source = """
        import sys
        import numpy as np
        from inferlane import Client

        client = Client(sys.argv[1], unavailable_after_s=100)
        subscription = client.subscribe("door")
        print(*(result.error for result in client.map("puppet", np.ones((5, 1, 3), np.float32))))
    """
    with rig.serve(client_timeout_s=1.5) as service, rig.blocker() as held, service.client() as client:
        client.submit("puppet", held)
        rig.runner_of(held)
        with script(source, service.endpoint) as sleeper:
            until(lambda: client.status()["pending"] == 6)
            with frozen(sleeper.pid):
                until(lambda: (status := client.status())["pending"] == status["clients"] == 1)
                assert not any(stream["consumers"] for stream in client.status()["streams"])
            rig.release(held)
            assert sleeper.wait() == 0
            assert sleeper.log.split() == ["None"] * 5
