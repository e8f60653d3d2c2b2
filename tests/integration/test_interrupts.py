"""An exception from a signal handler, at any point of any call, leaves the client right."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import count

import numpy as np
import pytest

from inferlane import AsyncClient, Client, InferenceError
from tests.support.interrupts import SIGNAL, Interrupt, handling, interrupt, points
from tests.support.rig import request
from tests.support.service import codes, fails, until

# Python drops an exception that lands in a finalizer, and reports it.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

SHARED_COLUMNS = 40_000


def row(value, columns=2):
    return np.full((1, columns), value, np.float32)


def value_of(outputs):
    assert outputs["y"].min() == outputs["y"].max()
    return int(outputs["y"][0, 0])


@pytest.fixture(autouse=True)
def raising_handler():
    with handling():
        yield
        assert signal.getsignal(SIGNAL) is interrupt


@contextmanager
def neighbour(client):
    """Another thread, whose calls on the same client must all be answered rightly."""
    stop = threading.Event()

    def work():
        for value in count():
            assert value_of(client.infer("echo", row(value))) == value
            if stop.wait(0.002):
                return

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        try:
            yield
        finally:
            stop.set()
        working.result(30)


@contextmanager
def signal_when(condition):
    """Signal the main thread from another, once the condition holds."""

    def send():
        until(condition)
        signal.pthread_kill(threading.main_thread().ident, SIGNAL)

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        yield
        sending.result(30)


CALLS = {
    "infer": lambda client: client.infer("echo", row(-1)),
    "submit": lambda client: client.submit("echo", row(-1)).result(30),
    "cancel": lambda client: client.submit("echo", row(-1)).cancel(),
    "wait": lambda client: wait([client.submit("echo", row(-1)) for _ in range(2)]),
    "as_completed": lambda client: list(as_completed([client.submit("echo", row(-1)) for _ in range(2)])),
    "map": lambda client: list(client.map("echo", [row(-1)] * 4)),
    "status": lambda client: client.status(),
    "subscribe": lambda client: client.subscribe("interrupted", lossless=True).close(),
}


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "shared"])
@pytest.mark.parametrize("call", CALLS)
def test_a_call_can_be_interrupted_anywhere(client, call, shared):
    with neighbour(client) if shared else nullcontext():
        for value, at in enumerate(points(step=3 if call in ("map", "wait", "as_completed") else 1)):
            at.run(partial(CALLS[call], client))
            assert value_of(client.submit("echo", row(value)).result(30)) == value
    client.close()


def test_a_cancelled_future_wakes_its_waiters_wherever_cancel_is_interrupted(sockets):
    with Client(f"{sockets}/nobody") as client:
        for at in points():
            future = client.submit("echo", row(0))
            at.run(future.cancel)
            if not future.cancelled():
                assert future.cancel()
            assert wait([future], 0).done == {future}


def test_shared_memory_is_neither_leaked_nor_reused_early(service):
    with service.client(shared_memory_mb=1) as client:
        client.infer("echo", row(0, SHARED_COLUMNS))
        (broker,) = client._operations.core.routing.brokers
        arena = broker.arena
        for value, at in enumerate(points(step=2)):
            before = client.submit("echo", row(value, SHARED_COLUMNS))
            at.run(lambda: client.infer("echo", row(-1, SHARED_COLUMNS)))
            assert value_of(client.infer("echo", row(-value, SHARED_COLUMNS))) == -value
            assert value_of(before.result(30)) == value
        assert broker.arena is arena
        if arena.accepted:
            until(lambda: client._driver.do(lambda: arena.take(arena.size)))


def test_what_a_stream_took_ends_once_and_in_order(client):
    values, confirmed = count(), {}

    def produce():
        for _ in range(3):
            value = next(values)
            confirmed[stream.send(row(value))] = value
        stream.skip()

    with neighbour(client), client.stream("echo") as stream:
        for at in points():
            at.run(produce)
    results = list(stream.results(30))
    assert [result.seq for result in results] == list(range(len(results)))
    assert set(codes(results)) == {"ok"}
    answers = [value_of(result.outputs) for result in results if result.outputs]
    assert answers == sorted(set(answers))
    assert all(value_of(results[seq].outputs) == value for seq, value in confirmed.items())


def test_an_interrupted_end_can_be_repeated(client):
    for at in points():
        stream = client.stream("echo")
        stream.send(row(7))
        at.run(stream.end)
        stream.end()
        assert [value_of(result.outputs) for result in stream.results(30)] == [7]


@pytest.mark.parametrize("reader", ["results", "subscription"])
def test_an_interrupted_reader_loses_no_result(client, reader):
    def read():
        if not (seen and seen[-1].seq == sent - 1):
            for result in subscription if reader == "subscription" else stream.results(30):
                seen.append(result)
                if result.seq == sent - 1:
                    break

    seen, sent = [], 0
    subscription = client.subscribe(f"interrupted-{reader}", lossless=reader == "subscription", timeout_s=30)
    with subscription, client.stream("echo", f"interrupted-{reader}") as stream:
        for at in points():
            for _ in range(3):
                sent = stream.send(row(sent)) + 1
            at.run(read)
            read()
    assert [value_of(result.outputs) for result in seen] == list(range(sent))


def test_an_interrupted_close_ends_every_request_and_can_be_repeated(service):
    for at in points(step=5):
        client = service.client()
        client.infer("echo", row(0))
        future, stream = client.submit("echo", row(1)), client.stream("echo")
        stream.send(row(2))
        at.run(client.close)
        client.close()
        assert future.exception(30) is None or future.exception().code == "unavailable"
        assert codes(stream.results(30)) in (["ok"], ["unavailable"])


WAITS = {
    "infer": lambda client: client.infer("puppet", request()),
    "map": lambda client: list(client.map("puppet", [request()])),
    "close": lambda client: (client.submit("puppet", request()), client.close()),
}


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "shared"])
@pytest.mark.parametrize("call", WAITS)
def test_a_signal_ends_a_wait_and_withdraws_its_request(puppet, puppet_rig, call, shared):
    with ThreadPoolExecutor(1) as pool, puppet.client() as client, puppet_rig.busy(puppet):
        if shared:
            # This thread sleeps on the socket, so that the main one waits behind it.
            pool.submit(list, client.subscribe("silent"))
        with signal_when(lambda: puppet.status()["pending"] == 2), pytest.raises(Interrupt):
            WAITS[call](client)
        until(lambda: puppet.status()["pending"] == 1)


def test_a_handler_that_returns_sees_itself_installed_and_the_wait_goes_on(puppet, puppet_rig):
    def release(*_):
        seen.append(signal.getsignal(SIGNAL))
        puppet_rig.release(x)

    seen = []
    with puppet.client() as client, puppet_rig.blocker() as x, handling(release):  # noqa: SIM117
        with signal_when(lambda: puppet_rig.executions_of(x)):
            assert client.infer("puppet", x)
    assert seen == [release]


def test_a_handler_may_close_the_client_that_it_interrupts(puppet, puppet_rig):
    with puppet.client() as client, puppet_rig.blocker() as x, handling(lambda *_: client.close(0)):  # noqa: SIM117
        with signal_when(lambda: puppet_rig.executions_of(x)), fails("unavailable", "closed"):
            client.infer("puppet", x)


def test_a_handler_may_end_the_stream_that_it_interrupts(client):
    def produce():
        with suppress(InferenceError):
            for value in range(3):
                taken.append(stream.send(row(value)))

    with handling(lambda *_: stream.end()):
        for at in points():
            stream, taken = client.stream("echo"), []
            at.run(produce)
            if at.sent:
                assert [value_of(result.outputs) for result in stream.results(30)] == taken


def run_again(loop, awaitable):
    """Unlike `run_until_complete`, this outlasts a `stop` that an interrupted run has left queued."""
    future = asyncio.ensure_future(awaitable, loop=loop)
    future.add_done_callback(lambda _: loop.stop())
    while not future.done():
        loop.run_forever()
    return future.result()


def test_a_loop_can_be_run_again_after_an_interrupt(service):
    async def use():
        await client.infer("echo", row(-1))
        async with client.stream("echo") as stream:
            await stream.send(row(-1))
            await stream.send(row(-1))
        async for _ in stream.results():
            pass
        async for _ in client.map("echo", [row(-1)] * 3):
            pass

    async def check(value):
        assert value_of(await client.infer("echo", row(value))) == value

    client, loop = AsyncClient(service.endpoint), asyncio.new_event_loop()
    try:
        # asyncio does not survive every interrupt in its own code.
        for value, at in enumerate(points(step=7, within="/inferlane/")):
            task = loop.create_task(use())
            at.run(partial(run_again, loop, task))
            # A task that was waiting for the interrupted one raises the exception once more.
            with suppress(Interrupt):
                run_again(loop, asyncio.wait([task], timeout=30))
            assert task.done() and isinstance(task.exception(), Interrupt | None)
            run_again(loop, asyncio.wait_for(check(value), 30))
        run_again(loop, asyncio.wait_for(client.close(), 30))
    finally:
        run_again(loop, loop.shutdown_asyncgens())
        loop.close()


def test_a_deadline_holds_although_the_loop_loses_a_callback(sockets):
    for at in points(within="/inferlane/_io/asyncio_driver"):
        client, loop = AsyncClient(f"{sockets}/nobody"), asyncio.new_event_loop()
        task = loop.create_task(client.infer("echo", row(0), deadline_ms=5))
        with suppress(InferenceError):
            at.run(partial(run_again, loop, task))
        run_again(loop, asyncio.wait([task], timeout=30))
        assert isinstance(task.exception(), Interrupt | InferenceError)
        run_again(loop, client.close())
        loop.close()
