"""Runs the operations of any number of threads over one client's connections.

One lock guards all state, and whoever holds it may pump: send and receive without blocking. A thread that
must wait becomes the poller if there is none, and sleeps on the sockets. Otherwise it is a sleeper, on a
queue of its own, until a pump makes its condition true. A poller that leaves wakes a sleeper to take over.
So a lone caller polls for itself, and its request crosses no thread.

The background thread runs callbacks and queued actions, and polls when answers are awaited and no caller
polls. Otherwise it is parked, and wakes for heartbeats and broken connections. It stays parked while a caller
floods, as two threads that take turns at the lock cut runs short. It then only sends what the caller has left
unsent.

The invariant is that at most one thread polls, and that no sleeper is left without a poller.

The main thread changes state only behind the shield of `signals.py`. When a signal comes during a wait, the
thread gives up the lock and its role as poller, lets the handler run, and then takes up the wait again.
"""

import atexit
import math
import select
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import zmq

from inferlane._core.operations import Operations, Steps, T, Wait
from inferlane._core.state import CONTROL
from inferlane._io.connections import Connections, clock, shortage
from inferlane._io.forks import disown_after_fork, inherited
from inferlane._io.signals import shield
from inferlane._producer.ordered import OrderedStream
from inferlane._producer.packing import FeedLike
from inferlane._producer.pending_run import Terms
from inferlane._producer.unordered import Reply, UnorderedStream
from inferlane_transport.polling import Wakeup
from inferlane_transport.sockets import poll_ms

# A caller does not send again this soon after a pump. Its requests gather into one message, which goes as
# soon as any thread is free. A longer time gives longer runs and more latency.
_BURST_S = 0.0005
# A caller that adds this many requests without a deadline in this time is flooding.
_FLOOD_REQUESTS, _FLOOD_S = 128, 0.008
# A large request counts once more for each this many bytes, since copying those takes the caller as long.
_FLOOD_BYTES_EACH = 96 << 10
# A flood counts for this long after that. Meanwhile `_FLOOD_BURST_S` replaces `_BURST_S`.
_FLOOD_LASTS_S = 0.02
_FLOOD_BURST_S = 0.002
# During a flood, the background thread pumps only if nobody has for this long.
_FLOOD_CHECK_S = 0.003
_EXIT_TIMEOUT_S = 10.0
# A signal that comes just before a sleep begins, or to another thread, does not end that sleep. So the main
# thread sleeps no longer than this, which a person at the keyboard does not notice.
_SIGNAL_CHECK_S = 0.1
# Windows lacks `select.poll`. ZeroMQ's poller has the same methods, but takes longer to set up.
_new_poller = getattr(select, "poll", zmq.Poller)
_READABLE = int(getattr(select, "POLLIN", zmq.POLLIN))


def _poller_of(fds: Iterable[int]) -> Any:
    poller = _new_poller()
    for fd in fds:
        poller.register(fd, _READABLE)
    return poller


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
        self._queued: deque[Callable[[], object]] = deque()
        self._sleepers: dict[SimpleQueue[None], Callable[[], object]] = {}
        # What the poller waits for, on which descriptors, until when.
        self._poller: tuple[Callable[[], object], tuple[int, ...], float] | None = None
        self._poller_woken = False
        self._watched = _new_poller()
        self._watched_fds: tuple[int, ...] | None = None
        self._parked = self._watching_flood = self._stopped = False
        # When the last pump was; and when the count of requests towards a flood began.
        self._pumped = self._count_began = self._flood_until = 0.0
        self._flood_count = 0
        self._thread = threading.Thread(target=self._background, name="inferlane", daemon=True)
        with ExitStack() as undo:
            undo.callback(connections.close)
            try:
                self._poller_wakeup = undo.enter_context(closing(Wakeup()))
                self._park_wakeup = undo.enter_context(closing(Wakeup()))
            except OSError as error:
                raise shortage(error) from None
            self._thread.start()
            undo.pop_all()
        disown_after_fork(self)
        atexit.register(self.close, _EXIT_TIMEOUT_S)

    def check_usable(self) -> None:
        if self.disowned:
            raise inherited("a Client")
        if self._is_within_call():
            raise RuntimeError(
                "this Client was called from a signal handler or a finalizer in the middle of another call; "
                "only end() and close() may be called there"
            )

    def _is_within_call(self) -> bool:
        """True in a signal handler that interrupts `append`, and in a finalizer that runs under the lock."""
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
            # A waiting operation must be closed, to withdraw its request. Queueing that takes one step, so a
            # second signal cannot prevent it.
            if steps.gi_suspended:  # type: ignore[attr-defined]
                self._queued.append(steps.close)
                self._wake_background()
            raise

    def _advance(self, steps: Steps[T], wait: Wait | None, interruptible: bool) -> list[T] | Wait:
        """Returns the operation's value in a list, or else the wait that a signal has cut short."""
        self.check_usable()
        with self._lock:
            try:
                if self._core.may_be_behind and not self._stopped:
                    self._catch_up()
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

    def append_call(
        self, stream: UnorderedStream, feed: FeedLike, terms: Terms, deadline: float, reply: Reply
    ) -> int | None:
        """Like `append`, for `submit`."""
        try:
            self._lock.acquire()
            if self._stopped or self.operations.closed:
                return None
            stream.expect_next(reply)
            if not stream.append(feed, terms, deadline):
                return None
            seq, is_due = stream.next_seq - 1, clock() - self._pumped > _BURST_S
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass
        if is_due:
            self.do(lambda: None)
        return seq

    def append(self, stream: OrderedStream, feed: FeedLike, terms: Terms, deadline: float) -> int | None:
        """Add a request to the run that waits to be sent, and return its seq. After None, use `run`.

        This is called for every request, so it goes without the shield. `append` takes the request in one
        step that no handler can split, and the other fields written here only time the sending.
        """
        try:
            # Cheaper than `with`, and inside the `try` because a handler may raise as the call returns.
            self._lock.acquire()
            now = clock()
            if deadline == math.inf:
                self._flood_count += 1 + stream.packer.size // _FLOOD_BYTES_EACH
            if self._flood_count >= _FLOOD_REQUESTS:
                if now - self._count_began < _FLOOD_S:
                    self._flood_until = now + _FLOOD_LASTS_S
                self._count_began, self._flood_count = now, 0
            if now < self._flood_until and not stream.unsent:
                # A run's time to grow counts from its first request.
                self._pumped = now
            if stream.closed or stream.drops_oldest or self._stopped:
                return None
            if not (run := stream.append(feed, terms, deadline)):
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

    def later(self, action: Callable[[], object]) -> None:
        """Queue an action for the background thread. For finalizers, which may run under the lock."""
        self._queued.append(action)
        self._wake_background()

    def _wake_background(self) -> None:
        if not self.disowned:
            self._park_wakeup.set()
            self._poller_wakeup.set()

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
            elif self._poller:
                self._wake_poller()
        elif self._sleepers or self._poller:
            self._notify()
        attended = self._poller or self._watching_flood
        if self._parked and (self.callbacks or (not attended and (self._sleepers or core.expecting))):
            self._parked = False
            self._park_wakeup.set()
        self._promote_sleeper()

    def _promote_sleeper(self) -> None:
        """With no poller, a sleeper must become one: the background thread may be held up in a callback."""
        if self._sleepers and not self._poller:
            self._sleepers.popitem()[0].put(None)

    def _pump(self, check: bool = False) -> None:
        self._catch_up(check)
        self._pumped = clock()

    def _catch_up(self, check: bool = False) -> None:
        """A pump that does not count towards a burst."""
        self._connections.pump(check)
        self._notify()
        if self._poller and (
            self._connections.fds != self._poller[1] or self._connections.wake_at < self._poller[2]
        ):
            self._wake_poller()
        if self.callbacks and self._parked:
            self._parked = False
            self._park_wakeup.set()

    def _notify(self) -> None:
        if self._poller and self._poller[0]():
            self._wake_poller()
        if self._sleepers:
            for sleeper in [sleeper for sleeper, ready in self._sleepers.items() if ready()]:
                del self._sleepers[sleeper]
                sleeper.put(None)

    def _wake_poller(self) -> None:
        if not self._poller_woken:
            self._poller_woken = True
            self._poller_wakeup.set()

    def _wait(self, ready: Callable[[], object], until: float, interruptible: bool = False) -> None:
        pumped = False
        while not (ready() or self._stopped or (interruptible and shield.caught)):
            if (now := clock()) >= until:
                return
            wake_at = min(until, now + _SIGNAL_CHECK_S) if interruptible else until
            if self._poller:
                self._sleep(ready, wake_at, interruptible)
            elif pumped:
                self._poll(ready, wake_at, interruptible)
            else:
                self._pump()
                pumped = True

    def _sleep(self, ready: Callable[[], object], until: float, interruptible: bool) -> None:
        if self._core.unsent():
            self._wake_poller()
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

    def _poll(self, ready: Callable[[], object], until: float, interruptible: bool) -> None:
        """Sleep on the sockets once, as the poller, and then pump."""
        if interruptible:
            shield.wake = self._poller_wakeup.set
            if shield.caught:
                return
        fds, until = self._connections.fds, min(until, self._connections.wake_at)
        if fds != self._watched_fds:
            self._watched, self._watched_fds = _poller_of((*fds, self._poller_wakeup.fd)), fds
        self._poller = (ready, fds, until)
        self._lock.release()
        try:
            woken = dict(self._watched.poll(poll_ms(until - clock())))
        finally:
            self._lock.acquire()
            self._poller, self._poller_woken = None, False
        if self._poller_wakeup.fd in woken:
            self._poller_wakeup.clear()
        if not self._stopped:
            self._pump(check=not woken.keys().isdisjoint(fds[1::2]))

    def _background(self) -> None:
        def has_other_work() -> bool:
            needless = clock() < self._flood_until or not self._core.expecting
            return bool(self.callbacks or self._queued or (needless and not self._sleepers))

        while True:
            while self.callbacks:
                self.callbacks.popleft()()
            with self._lock:
                self._parked = False
                while self._queued:
                    self._queued.popleft()()
                if self._stopped:
                    if self.callbacks:
                        continue
                    self._park_wakeup.close()
                    self._poller_wakeup.close()
                    return
                for stream in self._core.unordered.values():
                    stream.send_credit()
                self._pump(check=True)
                if not self._poller:
                    self._wait(has_other_work, math.inf)
                if self.callbacks or self._queued:
                    self._promote_sleeper()
                    continue
                self._parked = True
                self._watching_flood = self._flood_until > 0
                if clock() >= self._flood_until:
                    self._flood_until = 0.0
                wait_s = max(self._connections.wake_at - clock(), 0.1 if self._poller else 0)
                watched = _poller_of((self._park_wakeup.fd, *self._connections.fds[1::2]))
            while not (woken := watched.poll(poll_ms(_FLOOD_CHECK_S if self._watching_flood else wait_s))):
                if clock() >= min(self._flood_until, self._pumped + _FLOOD_CHECK_S):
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
                    atexit.unregister(self.close)
                    self._wake_background()
                    while self._sleepers:
                        self._sleepers.popitem()[0].put(None)
                    self._connections.close()

    def close_soon(self, timeout_s: float | None = _EXIT_TIMEOUT_S) -> None:
        """Close on the background thread, outside the lock. For finalizers and signal handlers."""
        self.later(partial(self.callbacks.append, partial(self.close, timeout_s)))

    def disown(self) -> None:
        # A thread that the child does not have may have held the lock.
        self._lock = threading.RLock()
        self.disowned = self._stopped = True
        self._queued.clear()
        self.callbacks.clear()
