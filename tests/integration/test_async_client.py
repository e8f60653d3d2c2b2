"""`AsyncClient` against a real service."""

import asyncio
import functools
from contextlib import aclosing
from itertools import count

import numpy as np
import pytest

from inferlane import AsyncClient
from tests.support.graphs import normal
from tests.support.models import assert_answers, assert_outputs, rows
from tests.support.rig import request, requests, run_affine
from tests.support.service import codes, fails, until


def in_loop(test):
    """Run a coroutine as a test, which also fails for any exception that only the loop hears of."""

    @functools.wraps(test)
    def run(**fixtures):
        unhandled = []
        with asyncio.Runner() as runner:
            runner.get_loop().set_exception_handler(lambda _, context: unhandled.append(context))
            runner.run(asyncio.wait_for(test(**fixtures), 60))
        assert not unhandled

    return run


async def collect(results):
    return [result async for result in results]


async def until_pending(client, pending):
    while (await client.status())["pending"] != pending:
        await asyncio.sleep(0.01)


@in_loop
async def test_many_tasks_infer_and_submit(service, run_mlp):
    inputs = rows(300)
    async with AsyncClient(service.endpoint) as client:
        await client.wait_ready("mlp")
        calls = [(client.submit if n % 2 else client.infer)("mlp", x) for n, x in enumerate(inputs)]
        for outputs, x in zip(await asyncio.gather(*calls), inputs, strict=True):
            assert_outputs(outputs, run_mlp({"x": x}))


@in_loop
async def test_errors_are_raised_by_infer_and_carried_by_map(service):
    (x,) = rows(1)
    async with AsyncClient(service.endpoint) as client:
        with fails("invalid_input", "expected float32"):
            await client.infer("mlp", x.astype(np.float64))
        with fails("invalid_input"):
            await client.submit("mlp", object())
        with fails("unknown_model"):
            await client.infer("mpl", x)
        results = await collect(client.map("mlp", [x, object(), x[0], x]))
    assert codes(results) == ["ok", "invalid_input", "invalid_input", "ok"]


@in_loop
async def test_map_takes_plain_and_asynchronous_sources(service, run_mlp):
    inputs = rows(3000)

    async def arriving():
        for x in inputs:
            yield x

    async with AsyncClient(service.endpoint) as client:
        for source in (inputs, arriving()):
            assert_answers(await collect(client.map("mlp", source)), run_mlp, inputs)
        assert await collect(client.map("mlp", [])) == []


@in_loop
async def test_map_is_lazy_and_can_be_left(service):
    (x,), taken = rows(1), count()
    async with AsyncClient(service.endpoint) as client:
        async with aclosing(client.map("mlp", (x for _ in taken), max_pending=8)) as results:
            async for result in results:
                if result.seq == 49:
                    break
        assert 50 <= next(taken) <= 50 + 2 * 8
        await until_pending(client, 0)


@in_loop
async def test_map_gives_the_results_it_owes_before_its_source_s_exception(service, run_mlp):
    async def feeds():
        for x in rows(20):
            yield x
        raise OSError("the camera is gone")

    results = []
    async with AsyncClient(service.endpoint) as client:
        with pytest.raises(OSError, match="camera"):
            async for result in client.map("mlp", feeds()):
                results.append(result)
    assert_answers(results, run_mlp, rows(20))


@in_loop
async def test_a_stream_and_its_subscription_see_the_same(service):
    originals, buffer = normal(10, 1, 100_000), np.empty((1, 100_000), np.float32)
    async with AsyncClient(service.endpoint) as client, client.subscribe("async-door") as subscription:
        async with client.stream("echo", "async-door", max_pending=3) as stream:
            for seq, original in enumerate(originals):
                buffer[:] = original
                assert await stream.send(buffer, meta={"pts": seq}) == seq
            await stream.skip(meta={"pts": 10}, error="decode failed")
        for results in await asyncio.gather(collect(stream.results()), collect(subscription)):
            assert codes(results) == ["ok"] * 10 + ["upstream"]
            assert [result.meta for result in results] == [{"pts": seq} for seq in range(11)]
            np.testing.assert_array_equal([result.outputs["y"] for result in results[:10]], originals)


@in_loop
async def test_a_cancelled_task_or_future_withdraws_its_request(puppet, puppet_rig):
    first, second, wanted = requests(3)
    async with AsyncClient(puppet.endpoint) as client:
        with puppet_rig.busy(puppet):
            for call, x in ((client.submit, first), (client.infer, second)):
                future = asyncio.ensure_future(call("puppet", x))
                await until_pending(client, 2)
                future.cancel()
                await until_pending(client, 1)
                await asyncio.to_thread(until, lambda: puppet.held() == 1)
        assert_outputs(await client.infer("puppet", wanted), run_affine({"x": wanted}))
    assert puppet_rig.executions_of(first) == puppet_rig.executions_of(second) == []


@in_loop
async def test_deadlines_and_closing_end_waiting_calls(puppet, puppet_rig):
    with puppet_rig.busy(puppet):
        client = AsyncClient(puppet.endpoint)
        with fails("deadline_exceeded"):
            await client.infer("puppet", request(), deadline_ms=50)
        future = client.submit("puppet", request())
        await client.close(timeout_s=0.05)
        with fails("unavailable", "closed"):
            await future
    with pytest.raises(RuntimeError, match="closed"):
        await client.infer("puppet", request())


@in_loop
async def test_closing_delivers_the_tail(service, client, run_mlp):
    inputs = rows(2500)
    subscription = client.subscribe("async-tail", timeout_s=30)
    async with AsyncClient(service.endpoint) as producer:
        stream = producer.stream("mlp", "async-tail", results=False)
        for x in inputs:
            await stream.send(x)
        await stream.end()
    assert_answers(subscription, run_mlp, inputs)


@in_loop
async def test_without_a_broker_calls_end_as_unavailable(sockets):
    async with AsyncClient(f"{sockets}/nobody", unavailable_after_s=0.1) as client:
        for call in (client.infer("mlp", rows(1)[0]), client.status(), client.subscribe("door")):
            with fails("unavailable", "no broker answers"):
                await call
