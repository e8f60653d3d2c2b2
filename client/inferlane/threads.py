"""Runs operations for any number of threads over one link.

One lock guards everything, and whoever holds it may pump the socket. Of the threads that wait, one (the
driver) sleeps on the socket and the others on locks of their own. A lone caller is its own driver, so its
request crosses no thread. The background thread drives only when work is out and no caller is waiting.
"""

import atexit
import math
import os
import select
import threading
import weakref
from collections import deque
from collections.abc import Callable

from inferlane.channel import Terms
from inferlane.core import CONTROL
from inferlane.link import Link, clock
from inferlane.operations import CLOSED, Operations, Steps, T
from inferlane.package import FeedLike
from inferlane.sequence import Sequence
from inferlane_schemas.transport import poll_ms
from inferlane_schemas.wakeup import Wakeup

# A caller that sent this recently is in a burst: what it adds next is left for one message, which goes as
# soon as any thread is free to send it.
_BURST_S = 0.0005
# A caller that adds this many requests without a deadline in this time is flooding, and pumps for itself. The
# background thread would only take turns with it at the lock, and cut its runs short; so it just looks in.
_FLOOD_REQUESTS, _FLOOD_S = 128, 0.008
_FLOOD_LASTS_S = 0.02
_FLOOD_BURST_S = 0.002
_LOOK_IN_S = 0.003
_EXIT_TIMEOUT_S = 10.0

_runners: "weakref.WeakSet[ThreadRunner]" = weakref.WeakSet()


def _after_fork() -> None:
    for runner in _runners:
        runner.disown()


os.register_at_fork(after_in_child=_after_fork)


class ThreadRunner:
    def __init__(self, link: Link) -> None:
        self.operations = Operations(link.core, clock)
        # Run by the background thread without the lock, because they call users' code.
        self.callbacks: deque[Callable[[], object]] = deque()
        self._link = link
        self._core = link.core
        self._lock = threading.Lock()
        self._chores: deque[Callable[[], object]] = deque()
        self._sleepers: dict[threading.Lock, Callable[[], object]] = {}
        # What the driver waits for, on which descriptors, until when.
        self._driver: tuple[Callable[[], object], tuple[int, ...], float] | None = None
        self._driver_woken = False
        self._driver_wakeup = Wakeup()
        self._parked = self._looking_in = self._stopped = False
        self._park_wakeup = Wakeup()
        self._pumped = self._counted = self._flood_until = 0.0
        self._uncounted = 0
        self._thread = threading.Thread(target=self._background, name="inferlane", daemon=True)
        self._thread.start()
        _runners.add(self)
        atexit.register(self._close_at_exit)

    def run(self, steps: Steps[T]) -> T:
        with self._lock:
            try:
                while True:
                    self._wait(*next(steps))
            except StopIteration as done:
                value: T = done.value
                return value
            except BaseException:
                steps.close()
                raise
            finally:
                self._leave()

    def join(self, stream: Sequence, feed: FeedLike, terms: Terms, deadline: float) -> int | None:
        """Add a request to the run that waits to be sent, and give its seq. With None, use `run`."""
        with self._lock:
            now = clock()
            self._uncounted += deadline == math.inf
            if self._uncounted == _FLOOD_REQUESTS:
                if now - self._counted < _FLOOD_S:
                    self._flood_until = now + _FLOOD_LASTS_S
                self._counted, self._uncounted = now, 0
            if now < self._flood_until and not stream.unsent:
                # A run's time to grow counts from its first request.
                self._pumped = now
            if stream.closed or stream.drops_oldest or not (entry := stream.join(feed, terms, deadline)):
                return None
            if entry.count == stream.run_packages:
                self._pumped = 0.0
            if now - self._pumped > (_FLOOD_BURST_S if now < self._flood_until else _BURST_S):
                self._leave()
            return stream.next_seq - 1

    def do(self, action: Callable[[], T]) -> T:
        with self._lock:
            try:
                return action()
            finally:
                self._leave()

    def later(self, chore: Callable[[], object]) -> None:
        """For finalizers, which may run in a thread that holds the lock."""
        self._chores.append(chore)
        self._park_wakeup.set()
        self._driver_wakeup.set()

    def _leave(self) -> None:
        """See that what the caller added gets sent, and that someone listens for the answers."""
        core = self._core
        if self._stopped:
            return
        if unsent := core.unsent():
            now = clock()
            if (
                now - self._pumped > (_FLOOD_BURST_S if now < self._flood_until else _BURST_S)
                or unsent == CONTROL
            ):
                self._pump()
            elif self._driver:
                self._wake_driver()
        elif self._sleepers or self._driver:
            self._notify()
        attended = self._driver or self._looking_in
        if self._parked and (self.callbacks or (not attended and (self._sleepers or core.expecting))):
            self._parked = False
            self._park_wakeup.set()
        self._hand_over()

    def _hand_over(self) -> None:
        """With no driver, a sleeper must become one: the background thread may be held up in a callback."""
        if self._sleepers and not self._driver:
            self._sleepers.popitem()[0].release()

    def _pump(self, check: bool = False) -> None:
        self._link.pump(check)
        self._pumped = clock()
        self._notify()
        if self._driver and (self._link.fds != self._driver[1] or self._link.wake_at < self._driver[2]):
            self._wake_driver()
        if self.callbacks and self._parked:
            self._parked = False
            self._park_wakeup.set()

    def _notify(self) -> None:
        if self._driver and self._driver[0]():
            self._wake_driver()
        for sleeper in [sleeper for sleeper, ready in self._sleepers.items() if ready()]:
            del self._sleepers[sleeper]
            sleeper.release()

    def _wake_driver(self) -> None:
        if not self._driver_woken:
            self._driver_woken = True
            self._driver_wakeup.set()

    def _wait(self, ready: Callable[[], object], until: float) -> None:
        while not ready() and not self._stopped and (until == math.inf or clock() < until):
            if self._driver:
                self._sleep(ready, until)
                continue
            self._pump()
            while not ready() and not self._stopped and clock() < until:
                self._drive(ready, until)

    def _sleep(self, ready: Callable[[], object], until: float) -> None:
        if self._core.unsent():
            self._wake_driver()
        sleeper = threading.Lock()
        sleeper.acquire()
        self._sleepers[sleeper] = ready
        self._lock.release()
        try:
            sleeper.acquire(timeout=-1 if until == math.inf else min(max(0.0, until - clock()), 3600))
        finally:
            self._lock.acquire()
            self._sleepers.pop(sleeper, None)

    def _drive(self, ready: Callable[[], object], until: float) -> None:
        """Sleep on the socket once, then pump it."""
        fds, until = self._link.fds, min(until, self._link.wake_at)
        poller = select.poll()
        for fd in (*fds, self._driver_wakeup.fd):
            poller.register(fd, select.POLLIN)
        self._driver = (ready, fds, until)
        self._lock.release()
        try:
            woken = [fd for fd, _ in poller.poll(poll_ms(until - clock()))]
        finally:
            self._lock.acquire()
            self._driver, self._driver_woken = None, False
        if self._driver_wakeup.fd in woken:
            self._driver_wakeup.clear()
        if not self._stopped:
            self._pump(check=not set(fds[1::2]).isdisjoint(woken))

    def _background(self) -> None:
        poller = select.poll()
        poller.register(self._park_wakeup.fd, select.POLLIN)

        def has_other_work() -> bool:
            needless = clock() < self._flood_until or not self._core.expecting
            return bool(self.callbacks or self._chores or (needless and not self._sleepers))

        while True:
            while self.callbacks:
                self.callbacks.popleft()()
            with self._lock:
                self._parked = False
                while self._chores:
                    self._chores.popleft()()
                if self._stopped:
                    if not self.callbacks:
                        return
                    continue
                self._pump(check=True)
                if not self._driver:
                    self._wait(has_other_work, math.inf)
                if self.callbacks or self._chores:
                    self._hand_over()
                    continue
                self._parked = True
                self._looking_in = self._flood_until > 0
                if clock() >= self._flood_until:
                    self._flood_until = 0.0
                wait_s = max(self._link.wake_at - clock(), 0.1 if self._driver else 0)
            while not (woken := poller.poll(poll_ms(_LOOK_IN_S if self._looking_in else wait_s))):
                if clock() >= min(self._flood_until, self._pumped + _LOOK_IN_S):
                    break
            if woken:
                self._park_wakeup.clear()

    def close(self, timeout_s: float | None) -> None:
        try:
            if not self._stopped:
                self.run(self.operations.close(timeout_s))
        finally:
            with self._lock:
                first, self._stopped = not self._stopped, True
                if first:
                    self._link.close()
                    self._wake_driver()
                    while self._sleepers:
                        self._sleepers.popitem()[0].release()
            if first:
                atexit.unregister(self._close_at_exit)
                self._park_wakeup.set()
                if threading.current_thread() is not self._thread:
                    self._thread.join()
                self._park_wakeup.close()
                self._driver_wakeup.close()

    def close_soon(self) -> None:
        """For a finalizer."""
        self.later(lambda: self.callbacks.append(self._close_at_exit))

    def _close_at_exit(self) -> None:
        self.close(_EXIT_TIMEOUT_S)

    def disown(self) -> None:
        """In a forked child the socket accepts messages and delivers none."""
        self._lock, self._stopped = threading.Lock(), True
        self.operations.closed = "a Client cannot be used after a fork; make a new one in this process"
        for channel in self._core.channels.values():
            channel.closed = CLOSED
