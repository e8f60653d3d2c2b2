"""The real `ThreadDriver` on a real socket, with the broker played by the test."""

import math
import select
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import zmq

from inferlane._io import thread_driver
from inferlane._io.connections import Connections
from inferlane._io.future import CallFuture
from inferlane._io.thread_driver import ThreadDriver
from inferlane._producer.pending_run import PLAIN
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.client import Hello, Outcome, Outcomes, Requests
from inferlane_schemas.wire.common import Goodbye, Heartbeat, Limits, TensorSpec, Welcome
from tests.support.service import until

TIMEOUT_S = 10
# Longer than any test, so that no timer wakes a thread that the driver forgot to wake.
NEVER_MS = 600_000


class Rig:
    def __init__(self, endpoint, router, pool):
        self._router, self.pool = router, pool
        self.driver = ThreadDriver(Connections(endpoint, None, None, 60, 0))
        self.operations = self.driver.operations
        self.background = self.driver._thread
        # The thread that took each message from the socket.
        self.receivers = []
        on_message = self.operations.core.on_message

        def note_receiver(*arguments):
            self.receivers.append(threading.current_thread())
            return on_message(*arguments)

        self.operations.core.on_message = note_receiver

    def expect(self, kind):
        while True:
            assert self._router.poll(TIMEOUT_S * 1000), f"no {kind.__name__} came"
            self._peer, *parts = self._router.recv_multipart()
            message, payload = codec.from_client(Limits()).decode(parts)
            if isinstance(message, kind):
                return message, payload

    def send(self, message, payload=()):
        self._router.send_multipart([self._peer, *codec.encode(message, payload)])

    def welcome(self, heartbeat_ms=NEVER_MS):
        self.expect(Hello)
        self.send(Welcome(heartbeat_ms, NEVER_MS, Limits()))
        self.expect(Heartbeat)
        self.until(lambda: self.driver._parked)

    def restart(self):
        """As a broker that is killed, and comes back."""
        endpoint = self._router.last_endpoint
        self._router.unbind(endpoint)
        time.sleep(0.1)
        self._router.bind(endpoint)

    def until(self, condition):
        until(condition, TIMEOUT_S)

    def next_run(self):
        (run,) = self.expect(Requests)[0].runs
        return run

    def values(self, count):
        """The values of the next `count` requests, however they are cut into runs and messages."""
        values = []
        while len(values) < count:
            values += b"".join(self.expect(Requests)[1])
        return values

    def answer(self, run, value):
        outcome = Outcome(run.stream, run.seq, 1, (TensorSpec("y", "uint8", ()),))
        self.send(Outcomes([outcome]), [bytes([value])])

    def start_infer(self):
        """Call `infer` in a new thread. Returns a future of (value or error code, thread), and the run."""

        def infer():
            result = self.driver.run(self.operations.infer("m", feed(0), PLAIN, math.inf))
            return result.error.code if result.error else int(result.outputs["y"]), threading.current_thread()

        return self.pool.submit(infer), self.next_run()

    def submit(self):
        future = CallFuture(self.driver)
        self.driver.run(self.operations.call("m", feed(0), PLAIN, math.inf, future.reply))
        return future

    @contextmanager
    def background_blocked(self):
        entered, release = threading.Event(), threading.Event()
        self.driver.do(lambda: self.driver.callbacks.append(lambda: (entered.set(), release.wait())))
        try:
            assert entered.wait(TIMEOUT_S)
            yield
        finally:
            release.set()


def feed(value):
    return np.array(value, np.uint8)


@pytest.fixture
def unwelcomed():
    # An ipc path must be short, which `tmp_path` is not.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        zmq.Context() as context,
        context.socket(zmq.ROUTER) as router,
        ThreadPoolExecutor(4) as pool,
    ):
        router.linger = 0
        router.bind(endpoint := f"ipc://{folder}/broker")
        yield (rig := Rig(endpoint, router, pool))
        rig.driver.close(0)


@pytest.fixture
def rig(unwelcomed):
    unwelcomed.welcome()
    return unwelcomed


def test_a_lone_caller_polls_the_socket_itself(rig):
    call, run = rig.start_infer()
    rig.answer(run, 7)
    assert call.result(TIMEOUT_S) == (7, rig.receivers[-1])


def test_each_waiting_thread_gets_its_own_outcome_and_a_sleeper_takes_over_from_the_poller(rig):
    with rig.background_blocked():
        (first, first_run), (second, second_run), (third, third_run) = (rig.start_infer() for _ in range(3))
        rig.until(lambda: len(rig.driver._sleepers) == 2)
        rig.answer(third_run, 3)
        assert third.result(TIMEOUT_S)[0] == 3
        poller = rig.receivers[-1]
        rig.answer(first_run, 1)
        assert first.result(TIMEOUT_S) == (1, poller)
        assert not second.done()
        rig.answer(second_run, 2)
        assert second.result(TIMEOUT_S) == (2, rig.receivers[-1])


def test_the_background_thread_completes_futures_outside_the_lock_while_no_caller_waits(rig):
    future, seen = rig.submit(), []
    # `do` would raise under the lock.
    future.add_done_callback(lambda _: seen.append(rig.driver.do(threading.current_thread)))
    rig.answer(rig.next_run(), 7)
    assert future.result(TIMEOUT_S) == {"y": 7}
    rig.until(lambda: seen)
    assert seen == [rig.background] and rig.receivers[-1] is rig.background


def test_the_background_thread_sends_heartbeats_for_an_idle_client(unwelcomed):
    unwelcomed.welcome(heartbeat_ms=10)
    for _ in range(3):
        unwelcomed.expect(Heartbeat)


def test_what_a_flooding_caller_leaves_unsent_is_sent_for_it(rig, monkeypatch):
    # Any speed counts as a flood, the flood never ends, and the caller never finds it time to send.
    for name in ("_FLOOD_S", "_FLOOD_LASTS_S", "_FLOOD_BURST_S"):
        monkeypatch.setattr(thread_driver, name, math.inf)
    driver = rig.driver
    stream = driver.do(lambda: rig.operations.open("m", None, True, "block", None))

    def send(values):
        for value in values:
            if driver.append(stream, feed(value), PLAIN, math.inf) is None:
                driver.run(rig.operations.send(stream, feed(value), PLAIN, math.inf, None))

    send(range(200))
    assert rig.values(200) == list(range(200))
    send([200])
    assert rig.values(1) == [200]
    rig.until(lambda: driver._watching_flood and driver._parked)
    send(range(201, 210))
    assert rig.values(9) == list(range(201, 210))


@pytest.mark.parametrize("polling", [False, True], ids=["parked", "polling"])
def test_later_runs_actions_in_order_on_the_background_thread(rig, polling):
    if polling:
        rig.submit()
        rig.next_run()
        rig.until(lambda: rig.driver._poller and not rig.driver._poller_woken)
    seen = []
    for number in range(3):
        rig.driver.later(lambda number=number: seen.append((number, threading.current_thread())))
    rig.until(lambda: len(seen) == 3)
    assert seen == [(number, rig.background) for number in range(3)]


def test_within_a_call_another_is_refused_and_an_end_is_put_off(rig):
    seen = []

    def finalizer():
        with pytest.raises(RuntimeError, match="in the middle of another call"):
            rig.driver.do(list)
        rig.driver.finish(lambda: seen.append(threading.current_thread()))

    rig.driver.do(finalizer)
    rig.until(lambda: seen == [rig.background])


def test_close_waits_for_the_outcomes_of_waiting_calls_and_then_says_goodbye(rig):
    calls = [rig.start_infer() for _ in range(2)]
    closing = rig.pool.submit(rig.driver.close, None)
    rig.until(lambda: rig.operations.closed)
    for value, (call, run) in enumerate(calls):
        assert not closing.done()
        rig.answer(run, value)
        assert call.result(TIMEOUT_S)[0] == value
    closing.result(TIMEOUT_S)
    rig.expect(Goodbye)
    assert not rig.background.is_alive()


def test_close_with_a_timeout_ends_every_call_future_and_wait(rig):
    calls = [rig.start_infer()[0] for _ in range(2)]
    future = rig.submit()
    waits = rig.pool.submit(rig.driver.run, rig.operations.until(bool))
    rig.until(lambda: len(rig.driver._sleepers) == 2)
    rig.pool.submit(rig.driver.close, 0.02).result(TIMEOUT_S)
    assert future.exception(0).code == "unavailable"
    assert [call.result(TIMEOUT_S)[0] for call in calls] == ["unavailable"] * 2
    waits.result(TIMEOUT_S)
    assert not rig.background.is_alive()


def test_a_live_source_wakes_no_thread_for_its_outcomes_but_notices_a_broken_connection(rig):
    stream = rig.driver.do(lambda: rig.operations.open("m", "door", False, "drop_oldest", 1))

    def send():
        rig.until(lambda: rig.driver._parked and time.monotonic() - rig.driver._pumped > 0.01)
        rig.driver.run(rig.operations.send(stream, feed(1), PLAIN, math.inf, None))
        return rig.next_run()

    rig.answer(send(), 1)
    time.sleep(0.1)
    assert stream.pending == 1 and rig.driver._parked
    rig.until(
        lambda: rig.driver._connections.fds and select.select(rig.driver._connections.fds[:1], [], [], 0)[0]
    )
    first = stream.runs[0]
    assert send().seq == 1 and stream.pending == 1 and not first.failure
    rig.restart()
    rig.expect(Hello)
    rig.send(Welcome(NEVER_MS, NEVER_MS, Limits()))
    assert rig.next_run().seq == 1
