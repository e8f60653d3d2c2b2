"""Windows, joins, shared memory, large results and consumers, through real processes and their faults."""

import signal
import threading
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from inferlane._common import credit
from tests.support.fixtures import PATIENT
from tests.support.graphs import parse
from tests.support.models import configure, echo
from tests.support.pipeline_rig import pipeline, step
from tests.support.service import broker, codes, fails, frozen, script, serve, until, worker

TILE = parse("(float[N,4] x) => (float[N,M] y) { y = Tile(x, times) }", times=np.array([1, 1 << 16]))
SUBTRACT = parse("(float[N,M] a, float[N,M] b) => (float[N,M] y) { y = Sub(a, b) }")
MODELS = {"tile": TILE, "echo": echo(), "subtract": (SUBTRACT, {"join": {}})}
PIPELINES = {
    "sliding": pipeline({"n": step("same")}, windows={"x": {"size": 5, "stride": 2}}),
    "pairs": pipeline({"n": step("same")}, windows={"x": {"size": 2}}),
    "tiled": pipeline({"n": step("same"), "m": {"model": "tile", "inputs": ["n"]}}),
}


def row(value, width=4):
    return np.full((1, width), value, np.float32)


def firsts(results):
    return [result.error.code if result.error else result.outputs["y"][0, -1] for result in results]


def in_thread(action):
    done = []
    threading.Thread(target=lambda: done.append(action()), daemon=True).start()
    return lambda: until(lambda: done, 60)[0]


def peak_mb(pid):
    with open(f"/proc/{pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) >> 10 for line in status if line.startswith("VmHWM"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    config = configure(
        tmp_path_factory.mktemp("meet"), MODELS, pipelines=PIPELINES, broker={**PATIENT, "max_queue_mb": 32}
    )
    with serve(config) as service:
        yield service


def settled(service):
    """Wait until nothing more is run, and give what is still pending."""
    counts = []

    def is_still():
        status = service.status()
        counts.append((status["pending"], sum(each["held"] for each in status["workers"])))
        return len(counts) > 10 and len(set(counts[-10:])) == 1 and not counts[-1][1]

    until(is_still)
    return counts[-1][0]


@pytest.mark.skipif(not psutil.LINUX, reason="the peak is read from /proc")
@pytest.mark.parametrize("model", ["tile", "tiled"])
def test_large_results_for_a_stopped_process_wait_unrun_and_arrive_later(small, model):
    source = """
        import os, signal, sys, numpy as np, inferlane
        with inferlane.Client(sys.argv[1]) as client:
            client.wait_ready()
            stream = client.stream(sys.argv[2])
            for value in range(400):
                stream.send(np.full((1, 4), value, np.float32))
            stream.end()
            client.status()
            os.kill(os.getpid(), signal.SIGSTOP)
            print([result.outputs["y"][0, -1] for result in stream.results()] == list(range(400)))
    """
    with script(source, small.endpoint, model) as producer, small.client() as other:
        until(lambda: psutil.Process(producer.pid).status() == psutil.STATUS_STOPPED)
        assert settled(small) > 100
        assert other.infer(model, row(7))["y"][0, -1] == 7
        producer.popen.send_signal(signal.SIGCONT)
        assert producer.wait() == 0 and producer.log == "True\n"
    assert peak_mb(small.pid) < 32 + 200


def test_a_slow_loop_over_map_holds_the_rest_back(small, monkeypatch):
    monkeypatch.setattr(credit, "MAX_UNREAD_BYTES", 8 << 20)
    with small.client() as client:
        results = client.map("tile", map(row, range(200)))
        first = next(results)
        assert settled(small) > 100
        assert firsts([first]) + [firsts([result])[0] for result in results] == list(range(200))


def test_a_head_start_on_a_join_loses_nothing(small):
    with small.client() as left, small.client() as right:
        ahead = in_thread(lambda: firsts(left.map("subtract", ({"a": row(2 * n)} for n in range(2500)))))
        until(lambda: right.status()["pending"] > 1100)
        assert firsts(right.map("subtract", ({"b": row(n)} for n in range(2500)))) == list(range(2500))
        assert ahead() == list(range(2500))


def test_leaving_map_early_gives_a_partner_no_later_tensor(small):
    wide = 1 << 16
    with small.client() as left, small.client() as right, ExitStack() as stack:
        right.infer("echo", row(0, wide))
        with left.stream("subtract") as stream:
            for value in range(4):
                stream.send({"a": row(value, wide)})
        until(lambda: left.status()["pending"] == 4)

        def feeds():
            stack.enter_context(frozen(small.pid))
            yield from ({"b": row(value, wide)} for value in range(4))
            threading.Event().wait(0.05)
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            list(right.map("subtract", feeds()))
        threading.Event().wait(0.05)
        later = [right.submit("echo", row(777, wide)) for _ in range(4)]
        stack.close()
        assert firsts(stream.results()) == [0] * 4 and all(each.result() for each in later)


@pytest.mark.parametrize("terms", [{"max_pending": 1}, {}])
def test_a_window_s_open_item_never_blocks_the_next(small, terms):
    with small.client(shared_memory_mb=1) as client:
        client.infer("echo", row(0, 1 << 16))
        with client.stream("pairs", **terms) as stream:
            for value in range(4):
                stream.send(row(value, 100_000))
        assert [r.outputs["y"][:, 0, 0].tolist() for r in stream.results() if r.outputs] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_windows_and_joins_go_on_through_a_broker_s_restart(tmp_path, sockets, how):
    addresses = {"bind": f"{sockets}/clients", "worker_bind": f"{sockets}/workers"}
    config = configure(tmp_path, MODELS, pipelines=PIPELINES, broker=PATIENT)
    with ExitStack() as stack:
        first = stack.enter_context(broker(config, **addresses))
        stack.enter_context(worker(first, config))
        client = stack.enter_context(first.client(unavailable_after_s=100))
        stack.callback(client.close, 0)
        client.wait_ready(timeout_s=90)
        windows, left, right = (client.stream(model) for model in ("sliding", "subtract", "subtract"))
        for value in range(15):
            if value == 8:
                until(lambda: client.status()["pending"] == 1 and client.status()["received"] == 24)
                first.stop(how)
                stack.enter_context(broker(config, **addresses))
                # Only the first stream's snapshot tells the new broker that this one is not its partner.
                right.end()
                right = client.stream("subtract")
                for _ in range(8):
                    right.skip()
            windows.send(np.array(value))
            left.send({"a": row(value)})
            right.send({"b": row(value)})
        for stream in (windows, left, right):
            stream.end()
        got = [
            each.error or each.outputs["y"].tolist()
            for each in windows.results()
            if each.error or each.outputs
        ]
        assert got == [list(range(start, start + 5)) for start in range(0, 11, 2)]
        assert firsts(left.results()) == [0] * 8 + ["not_aligned"] * 7


def test_a_consumer_whose_stream_ended_with_its_broker_is_told_that_the_rest_is_unknown(tmp_path, sockets):
    addresses = {"bind": f"{sockets}/clients", "worker_bind": f"{sockets}/workers"}
    config = configure(tmp_path, {"echo": echo()}, broker={"client_timeout_s": 2})
    with broker(config, **addresses) as first, first.client() as consumer:
        results = consumer.subscribe("door", timeout_s=60)
        with first.client() as producer, producer.stream("echo", "door") as stream:
            for seq in range(1500):
                stream.skip(error=str(seq))
        first.stop(signal.SIGKILL)
        got = []
        with broker(config, **addresses), fails("unavailable", "is unknown"):
            got.extend(results)
    assert 0 < len(got) < 1500 and set(codes(got)) == {"upstream"}


def test_a_lossless_consumer_that_stands_still_past_the_timeout_misses_nothing(tmp_path):
    config = configure(tmp_path, {"echo": echo()}, broker={"client_timeout_s": 1, "replay_results": 1})
    source = """
        import sys, inferlane
        with inferlane.Client(sys.argv[1]) as client:
            results = client.subscribe("door", lossless=True)
            print("subscribed")
            print([result.missed or result.outputs["y"][0, 0] for result in results] == list(range(3000)))
    """
    with serve(config) as service, script(source, service.endpoint) as consumer, service.client() as client:
        consumer.expect("subscribed")
        with client.stream("echo", "door", results=False, max_pending=4000) as stream, frozen(consumer.pid):
            until(lambda: client.status()["clients"] == 1)
            for value in range(3000):
                stream.send(row(value))
            until(lambda: client.status()["streams"][0]["blocked"])
        assert consumer.wait() == 0 and consumer.log.endswith("True\n")
