"""Runs operations for any number of threads over one link.

One lock guards everything, and whoever holds it may pump the socket. Of the threads that wait, one (the
driver) sleeps on the socket and the others on queues of their own. A lone caller is its own driver, so its
request crosses no thread. The background thread drives only when work is out and no caller is waiting.

The main thread changes state only behind the shield of `signals.py`. When a signal comes during a wait, the
thread gives up the lock and its role as driver, lets the handler run, and then takes up the wait again.
"""

import atexit
import math
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from queue import Empty, SimpleQueue

from inferlane._core.operations import Operations, Steps, T, Wait
from inferlane._core.state import CONTROL
from inferlane._io.connections import Connections, clock
from inferlane._io.contexts import shortage
from inferlane._io.forks import disown_after_fork, inherited
from inferlane._io.polling import reading_poller
from inferlane._io.signals import shield
from inferlane._producer.ordered import OrderedStream
from inferlane._producer.packing import FeedLike
from inferlane._producer.pending_run import Terms
from inferlane._producer.unordered import Reply, UnorderedStream
from inferlane_transport.sockets import poll_ms
from inferlane_transport.wakeup import Wakeup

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
# A signal that comes just before a sleep begins, or to another thread, does not end that sleep. So the main
# thread sleeps no longer than this, which a person at the keyboard does not notice.
_SIGNAL_CHECK_S = 0.1


class ThreadDriver:
    def __init__(self, connections: Connections) -> None:
        self.operations = Operations(connections.core, clock)
        # Run by the background thread without the lock, because they call users' code.
        self.callbacks: deque[Callable[[], object]] = deque()
        # True in a forked child.
        self.disowned = False
        self._connections = connections
        self._core = connections.core
        # Never taken twice. Unlike a plain lock, it can tell a thread that it holds the lock already.
        self._lock = threading.RLock()
        self._chores: deque[Callable[[], object]] = deque()
        self._sleepers: dict[SimpleQueue[None], Callable[[], object]] = {}
        # What the driver waits for, on which descriptors, until when.
        self._driver: tuple[Callable[[], object], tuple[int, ...], float] | None = None
        self._driver_woken = False
        self._parked = self._looking_in = self._stopped = False
        self._pumped = self._counted = self._flood_until = 0.0
        self._uncounted = 0
        self._thread = threading.Thread(target=self._background, name="inferlane", daemon=True)
        with ExitStack() as undo:
            undo.callback(connections.close)
            try:
                self._driver_wakeup = undo.enter_context(closing(Wakeup()))
                self._park_wakeup = undo.enter_context(closing(Wakeup()))
            except OSError as error:
                raise shortage(error) from None
            self._thread.start()
            undo.pop_all()
        disown_after_fork(self)
        atexit.register(self._close_at_exit)

    def check_usable(self) -> None:
        if self.disowned:
            raise inherited("a Client")
        if self._is_within_call():
            raise RuntimeError(
                "this Client was called from a signal handler or a finalizer in the middle of another call; "
                "only end() and close() may be called there"
            )

    def _is_within_call(self) -> bool:
        """True for a signal handler that interrupts `join`, and for a finalizer that runs under the lock."""
        return self._lock._is_owned()  # type: ignore[attr-defined, no-any-return]

    def run(self, steps: Steps[T]) -> T:
        interruptible = shield.is_needed()
        wait: Wait | None = None
        try:
            while True:
                outcome = shield.call(self._advance, steps, wait, interruptible)
                if isinstance(outcome, list):
                    return outcome[0]
                wait = outcome
        except BaseException:
            # The operation may be waiting, and has then to undo its part. Queueing that takes one step, so a
            # second signal cannot prevent it.
            if steps.gi_suspended:  # type: ignore[attr-defined]
                self._chores.append(steps.close)
                self._wake_background()
            raise

    def _advance(self, steps: Steps[T], wait: Wait | None, interruptible: bool) -> list[T] | Wait:
        """Give a list of the operation's value, or else the wait that a signal has cut short."""
        self.check_usable()
        with self._lock:
            try:
                while True:
                    if wait:
                        self._wait(*wait, interruptible)
                        if interruptible and shield.caught:
                            return wait
                    wait = next(steps)
            except StopIteration as done:
                return [done.value]
            finally:
                self._leave()

    def join_call(
        self, calls: UnorderedStream, feed: FeedLike, terms: Terms, deadline: float, reply: Reply
    ) -> int | None:
        """Like `join`, for `submit`."""
        with self._lock:
            if self._stopped or self.operations.closed:
                return None
            calls.expect_next(reply)
            if not calls.join(feed, terms, deadline):
                return None
            seq, is_due = calls.next_seq - 1, clock() - self._pumped > _BURST_S
        if is_due:
            self.do(lambda: None)
        return seq

    def join(self, stream: OrderedStream, feed: FeedLike, terms: Terms, deadline: float) -> int | None:
        """Add a request to the run that waits to be sent, and give its seq. With None, use `run`.

        This runs for every row, so it goes without the shield. `Channel.join` takes the request in one step
        that no handler can split, and the other fields written here only time the sending.
        """
        try:
            # Cheaper than `with`, and inside the `try` because a handler may raise as the call returns.
            self._lock.acquire()
            now = clock()
            self._uncounted += deadline == math.inf
            if self._uncounted == _FLOOD_REQUESTS:
                if now - self._counted < _FLOOD_S:
                    self._flood_until = now + _FLOOD_LASTS_S
                self._counted, self._uncounted = now, 0
            if now < self._flood_until and not stream.unsent:
                # A run's time to grow counts from its first request.
                self._pumped = now
            if stream.closed or stream.drops_oldest or self._stopped:
                return None
            if not (run := stream.join(feed, terms, deadline)):
                return None
            seq = stream.next_seq - 1
            if run.count == stream.run_packages:
                self._pumped = 0.0
            if now - self._pumped <= (_FLOOD_BURST_S if now < self._flood_until else _BURST_S):
                return seq
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                # A handler raised while this thread was still waiting for the lock.
                pass
        # It is time to send, which every action does as it ends.
        self.do(lambda: None)
        return seq

    def do(self, action: Callable[[], T]) -> T:
        """Run an action that does not wait."""
        return shield.call(self._do, action)

    def _do(self, action: Callable[[], T]) -> T:
        self.check_usable()
        with self._lock:
            try:
                return action()
            finally:
                self._leave()

    def finish(self, action: Callable[[], object]) -> None:
        """Like `do`, for ending a stream or a subscription. A forked child leaves that to its parent."""
        if self._is_within_call():
            self.later(action)
        elif not self.disowned:
            self.do(action)

    def later(self, chore: Callable[[], object]) -> None:
        """For finalizers, which may run in a thread that holds the lock."""
        self._chores.append(chore)
        self._wake_background()

    def _wake_background(self) -> None:
        if not self.disowned:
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
            self._sleepers.popitem()[0].put(None)

    def _pump(self, check: bool = False) -> None:
        self._connections.pump(check)
        self._pumped = clock()
        self._notify()
        if self._driver and (
            self._connections.fds != self._driver[1] or self._connections.wake_at < self._driver[2]
        ):
            self._wake_driver()
        if self.callbacks and self._parked:
            self._parked = False
            self._park_wakeup.set()

    def _notify(self) -> None:
        if self._driver and self._driver[0]():
            self._wake_driver()
        for sleeper in [sleeper for sleeper, ready in self._sleepers.items() if ready()]:
            del self._sleepers[sleeper]
            sleeper.put(None)

    def _wake_driver(self) -> None:
        if not self._driver_woken:
            self._driver_woken = True
            self._driver_wakeup.set()

    def _wait(self, ready: Callable[[], object], until: float, interruptible: bool = False) -> None:
        pumped = False
        while not (ready() or self._stopped or (interruptible and shield.caught)):
            if (now := clock()) >= until:
                return
            wake_at = min(until, now + _SIGNAL_CHECK_S) if interruptible else until
            if self._driver:
                self._sleep(ready, wake_at, interruptible)
            elif pumped:
                self._drive(ready, wake_at, interruptible)
            else:
                self._pump()
                pumped = True

    def _sleep(self, ready: Callable[[], object], until: float, interruptible: bool) -> None:
        if self._core.unsent():
            self._wake_driver()
        sleeper: SimpleQueue[None] = SimpleQueue()
        if interruptible:
            shield.wake = partial(sleeper.put, None)
            if shield.caught:
                return
        self._sleepers[sleeper] = ready
        self._lock.release()
        try:
            sleeper.get(timeout=None if until == math.inf else min(max(0.0, until - clock()), 3600))
        except Empty:
            pass
        finally:
            self._lock.acquire()
            self._sleepers.pop(sleeper, None)

    def _drive(self, ready: Callable[[], object], until: float, interruptible: bool) -> None:
        """Sleep on the socket once, then pump it."""
        if interruptible:
            shield.wake = self._driver_wakeup.set
            if shield.caught:
                return
        fds, until = self._connections.fds, min(until, self._connections.wake_at)
        poller = reading_poller((*fds, self._driver_wakeup.fd))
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
        poller = reading_poller([self._park_wakeup.fd])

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
                    if self.callbacks:
                        continue
                    self._park_wakeup.close()
                    self._driver_wakeup.close()
                    return
                for stream in self._core.unordered.values():
                    stream.send_credit()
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
                wait_s = max(self._connections.wake_at - clock(), 0.1 if self._driver else 0)
            while not (woken := poller.poll(poll_ms(_LOOK_IN_S if self._looking_in else wait_s))):
                if clock() >= min(self._flood_until, self._pumped + _LOOK_IN_S):
                    break
            if woken:
                self._park_wakeup.clear()

    def close(self, timeout_s: float | None) -> None:
        """An exception from a signal handler ends the wait for outcomes, and the client still closes."""
        if self.disowned:
            return
        if self._is_within_call():
            self.close_soon(timeout_s)
            return
        try:
            if not self._stopped:
                self.run(self.operations.close(timeout_s))
            shield.call(self._stop, False)
        except BaseException:
            shield.call(self._stop, True)
            raise
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _stop(self, cut_short: bool) -> None:
        try:
            if cut_short and not self._stopped:
                self.run(self.operations.close(0))
        finally:
            with self._lock:
                if not self._stopped:
                    self._stopped = True
                    atexit.unregister(self._close_at_exit)
                    self._wake_background()
                    while self._sleepers:
                        self._sleepers.popitem()[0].put(None)
                    self._connections.close()

    def close_soon(self, timeout_s: float | None = _EXIT_TIMEOUT_S) -> None:
        """For a finalizer."""
        self.later(partial(self.callbacks.append, partial(self.close, timeout_s)))

    def _close_at_exit(self) -> None:
        self.close(_EXIT_TIMEOUT_S)

    def disown(self) -> None:
        # A thread that the child does not have may have held the lock.
        self._lock = threading.RLock()
        self.disowned = self._stopped = True
        self._chores.clear()
        self.callbacks.clear()
