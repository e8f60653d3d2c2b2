"""`Client`'s calls against a real service."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count, islice

import numpy as np
import psutil
import pytest

from inferlane import Client
from tests.support.graphs import assert_same, normal
from tests.support.models import assert_answers, assert_outputs, rows
from tests.support.rig import request, requests, run_affine
from tests.support.service import codes, fails, script, until


def test_infer_takes_a_dict_or_a_bare_array_and_gives_writable_arrays(client, run_mlp):
    (x,) = rows(1)
    for feed in ({"x": x}, x):
        outputs = client.infer("mlp", feed, deadline_ms=60_000, priority=3, key="frame-1")
        assert_outputs(outputs, run_mlp({"x": x}))
        outputs["y"][:] = 0


def test_threads_share_one_client(client, run_mlp):
    def work(seed):
        inputs = rows(150, seed)
        if seed % 4 == 0:
            return [client.infer("mlp", x) for x in inputs]
        if seed % 4 == 1:
            return [future.result(60) for future in [client.submit("mlp", x) for x in inputs]]
        if seed % 4 == 2:
            return [result.outputs for result in client.map("mlp", inputs, max_pending=7)]
        with client.stream("mlp", max_pending=5) as stream:
            for x in inputs:
                stream.send(x)
        return [result.outputs for result in stream.results()]

    with ThreadPoolExecutor(12) as pool:
        for seed, answers in enumerate(pool.map(work, range(12))):
            expected = run_mlp({"x": np.concatenate(rows(150, seed))})["y"]
            assert_same(np.concatenate([outputs["y"] for outputs in answers]), expected)


def test_the_tail_of_a_flood_is_sent_though_its_caller_never_comes_back(service, client, run_mlp):
    inputs = rows(1000)
    with service.client() as consumer:
        subscription = consumer.subscribe("flood", lossless=True, timeout_s=30)
        stream = client.stream("mlp", "flood", results=False)
        assert [stream.send(x) for x in inputs] == list(range(1000))
        got = np.concatenate([result.outputs["y"] for result in islice(subscription, 1000)])
    stream.end()
    assert_same(got, run_mlp({"x": np.concatenate(inputs)})["y"])


def test_callbacks_run_while_nobody_waits_and_may_use_the_client(client, run_mlp):
    first, second = rows(2)
    answers = queue.Queue()
    client.submit("mlp", first).add_done_callback(
        lambda done: answers.put((done.result(), client.infer("mlp", second)))
    )
    for outputs, x in zip(answers.get(timeout=30), (first, second), strict=True):
        assert_outputs(outputs, run_mlp({"x": x}))


def test_a_callback_that_raises_harms_no_other_request(puppet, puppet_rig):
    with puppet.client() as client:
        with puppet_rig.busy(puppet):
            client.submit("puppet", request()).add_done_callback(lambda _: 1 / 0)
            later = client.submit("puppet", x := request())
        assert_outputs(later.result(30), run_affine({"x": x}))


def test_a_cancelled_request_never_runs(puppet, puppet_rig):
    unwanted, wanted = requests(2)
    with puppet.client() as client:
        with puppet_rig.busy(puppet):
            future = client.submit("puppet", unwanted)
            until(lambda: client.status()["pending"] == 2)
            assert future.cancel()
            assert wait([future], 30).done == {future}
            until(lambda: client.status()["pending"] == puppet.held() == 1)
        assert_outputs(client.infer("puppet", wanted), run_affine({"x": wanted}))
    assert not puppet_rig.executions_of(unwanted)


def test_cancelling_some_requests_leaves_their_neighbours(puppet, puppet_rig):
    inputs = requests(200)
    with puppet.client() as client:
        with puppet_rig.busy(puppet):
            futures = [client.submit("puppet", x) for x in inputs]
            assert all(future.cancel() for future in futures[::2])
        for x, future in zip(inputs[1::2], futures[1::2], strict=True):
            assert_outputs(future.result(30), run_affine({"x": x}))


def test_map_reads_only_so_far_ahead_and_can_be_left(client, run_mlp):
    inputs, taken = rows(100), count()

    def feeds():
        while True:
            yield inputs[next(taken) % 100]

    results = client.map("mlp", feeds(), max_pending=8)
    assert_answers(islice(results, 50), run_mlp, inputs[:50])
    assert next(taken) <= 50 + 8
    results.close()
    assert_outputs(client.infer("mlp", inputs[0]), run_mlp({"x": inputs[0]}))


def test_map_of_nothing_is_nothing(client):
    assert list(client.map("mlp", [])) == []


def test_map_gives_the_results_it_owes_before_its_source_s_exception(client, run_mlp):
    def feeds():
        yield from rows(20)
        raise OSError("the camera is gone")

    results = []
    with pytest.raises(OSError, match="camera"):
        results.extend(client.map("mlp", feeds()))
    assert_answers(results, run_mlp, rows(20))


@pytest.mark.parametrize("columns", [4, 100_000])
def test_an_array_may_be_reused_as_soon_as_the_call_returns(client, columns):
    originals = normal(20, 1, columns)
    buffer = np.empty((1, columns), np.float32)

    def refilled():
        for original in originals:
            buffer[:] = original
            yield buffer
        buffer[:] = -1

    futures = [client.submit("echo", x) for x in refilled()]
    with client.stream("echo") as stream:
        for x in refilled():
            stream.send(x)
    for answers in (
        [result.outputs for result in client.map("echo", refilled())],
        [result.outputs for result in stream.results()],
        [future.result(30) for future in futures],
    ):
        np.testing.assert_array_equal([outputs["y"] for outputs in answers], originals)


def test_wait_ready_knows_served_and_unknown_models(client):
    client.wait_ready()
    client.wait_ready("mlp")
    with fails("unknown_model", 'did you mean "mlp"'):
        client.wait_ready("mpl", timeout_s=0.1)


def test_close_waits_for_what_was_sent_and_refuses_more(service, run_mlp):
    inputs = rows(500)
    with service.client() as client:
        futures = [client.submit("mlp", x) for x in inputs]
    got = np.concatenate([future.result(0)["y"] for future in futures])
    assert_same(got, run_mlp({"x": np.concatenate(inputs)})["y"])
    client.close()
    for call in (client.status, lambda: client.infer("mlp", inputs[0]), lambda: client.stream("mlp")):
        with pytest.raises(RuntimeError, match="closed"):
            call()


def test_close_with_a_timeout_ends_every_waiting_call(puppet, puppet_rig):
    with ThreadPoolExecutor(2) as pool, puppet_rig.busy(puppet):
        client = puppet.client()
        stream = client.stream("puppet")
        stream.send(request())
        futures = [client.submit("puppet", request()), pool.submit(client.infer, "puppet", request())]
        reader = pool.submit(list, stream.results())
        until(lambda: client.status()["pending"] == 4)
        client.close(timeout_s=0.05)
        assert [future.exception(30).code for future in futures] == ["unavailable"] * 2
        assert codes(reader.result(30)) == ["unavailable"]
        until(lambda: puppet.status()["pending"] == 1)


def test_closed_clients_leave_no_thread_or_descriptor(service):
    def use():
        with service.client() as client:
            client.infer("mlp", rows(1)[0])

    use()
    threads, descriptors = threading.active_count(), psutil.Process().num_fds()
    for _ in range(20):
        use()
    assert threading.active_count() <= threads
    until(lambda: psutil.Process().num_fds() <= descriptors)


def test_a_forked_child_is_told_to_make_its_own_client(service):
    source = """
        import os, sys
        import numpy as np
        from inferlane import Client

        x = np.ones((1, 2), np.float32)
        with Client(sys.argv[1]) as inherited:
            inherited.infer("echo", x)
            if child := os.fork():
                print("child exits", os.waitpid(child, 0)[1])
                print("parent", inherited.infer("echo", 3 * x)["y"])
            else:
                try:
                    inherited.infer("echo", x)
                except RuntimeError as error:
                    print(error)
                with Client(sys.argv[1]) as own:
                    print("child", own.infer("echo", 2 * x)["y"])
    """
    with script(source, service.endpoint) as program:
        assert program.wait() == 0
        assert program.log.splitlines()[-4:] == [
            "a Client cannot be used after a fork; make a new one in this process",
            "child [[2. 2.]]",
            "child exits 0",
            "parent [[3. 3.]]",
        ]


def test_without_a_broker_every_call_ends_and_names_the_fix(sockets):
    (x,) = rows(1)
    advice = "no broker answers at .*nobody; start one with `inferlane serve`"
    with Client(f"{sockets}/nobody", unavailable_after_s=0.1) as client:
        for call in (
            lambda: client.infer("mlp", x),
            lambda: client.submit("mlp", x).result(30),
            lambda: client.wait_ready("mlp", timeout_s=0.1),
            lambda: client.subscribe("door"),
            client.status,
        ):
            with fails("unavailable", advice):
                call()
        assert codes(client.map("mlp", [x] * 3)) == ["unavailable"] * 3
        with fails("deadline_exceeded", advice):
            client.infer("mlp", x, deadline_ms=200)


def test_a_blocked_callback_holds_up_no_other_call(puppet, puppet_rig):
    entered, release = threading.Event(), threading.Event()

    def block(_):
        entered.set()
        release.wait(60)

    with puppet.client() as client, ThreadPoolExecutor(1) as pool:
        try:
            with puppet_rig.blocker() as held:
                client.submit("puppet", held).add_done_callback(block)
                puppet_rig.runner_of(held)
                waiting = pool.submit(lambda: [client.infer("puppet", x) for x in requests(20)])
            assert entered.wait(30)
            assert len(waiting.result(30)) == 20
        finally:
            release.set()
