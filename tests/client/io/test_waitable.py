"""`concurrent.futures.wait` and `as_completed`, with a signal or a completion at each of their steps."""

import threading
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, as_completed, wait
from contextlib import suppress
from functools import partial

import pytest

from inferlane._io.waitable import WaitableFuture
from tests.support.interrupts import handling, points

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

WAYS = {
    "all": lambda futures, timeout: list(wait(futures, timeout).done),
    "first": lambda futures, timeout: list(wait(futures, timeout, FIRST_COMPLETED).done),
    "first exception": lambda futures, timeout: list(wait(futures, timeout, FIRST_EXCEPTION).done),
    "as completed": lambda futures, timeout: list(as_completed(futures, timeout)),
}
ENDS = {
    "result": lambda future: future.set_result(7),
    "exception": lambda future: future.set_exception(KeyError()),
    "cancelled": lambda future: future.cancel() and future.set_running_or_notify_cancel(),
}


def in_another_thread(action, *arguments):
    thread = threading.Thread(target=action, args=arguments, daemon=True)
    thread.start()
    thread.join(10)
    assert not thread.is_alive(), "it waits for a lock that was left held"


@pytest.mark.parametrize("way", WAYS)
def test_an_interrupted_wait_leaves_no_lock_held(way):
    def wait_briefly():
        with suppress(TimeoutError):
            WAYS[way](futures, 0.001)

    with handling():
        for at in points():
            futures = [WaitableFuture() for _ in range(3)]
            if way != "first":
                futures[0].set_result(0)
            at.run(wait_briefly)
            for index, future in enumerate(futures):
                if not future.done():
                    in_another_thread(future.set_result, index)
            assert [future.result(0) for future in futures] == [0, 1, 2]
            assert set(WAYS[way](futures, 0)) == set(futures)


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("way", WAYS)
def test_a_future_that_ends_at_any_step_of_a_wait_is_given_once(way, end):
    def finish(*_):
        with once, suppress(IndexError):
            ENDS[end](unfinished.pop())

    def wait_for_both():
        got.extend(WAYS[way](futures, 10))

    once = threading.Lock()
    with handling(finish):
        # Up to the sleep, for which the timer stands in.
        for at in points(within="/concurrent/"):
            futures = [WaitableFuture()]
            unfinished, got = [*futures], []
            if way != "first":
                futures.append(Future())
                futures[1].set_result(0)
            timer = threading.Timer(0.02, finish)
            timer.start()
            at.run(wait_for_both)
            timer.cancel()
            assert sorted(got, key=id) == sorted(futures, key=id)


def test_a_wait_that_is_given_something_else_leaves_no_lock_held():
    futures = [WaitableFuture() for _ in range(8)]
    # The standard library takes them in the order of their addresses.
    stranger = max((type("Stranger", (), {})() for _ in range(1000)), key=id)
    with pytest.raises(AttributeError):
        wait([*futures, stranger])
    for future in futures:
        in_another_thread(partial(future.set_result, 1))
    assert wait(futures, 0).done == set(futures)
