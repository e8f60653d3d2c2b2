"""Runs operations on an asyncio event loop, with no thread.

The loop pumps the connections when a socket is readable, when a timer is due, and once after tasks have
added requests. Each pump wakes the operations whose conditions now hold.

State changes only behind the shield of `signals.py`, so a loop that a KeyboardInterrupt has stopped can be
run again. Such an exception can still make the loop lose the one callback that it was about to run.
"""

import asyncio
import math
from asyncio.proactor_events import BaseProactorEventLoop
from collections import deque
from collections.abc import Callable

from inferlane._core.operations import Operations, Steps, T, Wait
from inferlane._io.connections import Connections, clock
from inferlane._io.forks import disown_after_fork, inherited
from inferlane._io.signals import Arguments, shield
from inferlane._producer.ordered import OrderedStream
from inferlane._producer.packing import FeedLike
from inferlane._producer.pending_run import Terms

# A spare timer follows each timer by this long, in case the loop loses the first.
_SPARE_TIMER_S = 0.05


class AsyncioDriver:
    """Binds to the loop that first uses it."""

    def __init__(self, connections: Connections) -> None:
        self.operations = Operations(connections.core, clock)
        self._connections = connections
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiters: dict[asyncio.Future[None], Callable[[], object]] = {}
        self._queued: deque[Callable[[], object]] = deque()
        self._watched: tuple[int, ...] = ()
        self._timers: list[asyncio.TimerHandle] = []
        self._timer_at = math.inf
        self._pump_due = self._stopped = self._disowned = False
        connections.before_change = self._unwatch
        disown_after_fork(self)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        if self._disowned:
            raise inherited("an AsyncClient")
        if self._loop is None:
            if isinstance(loop := asyncio.get_running_loop(), BaseProactorEventLoop):
                # Windows' default loop cannot wait on ZeroMQ's descriptors.
                raise RuntimeError(
                    "an AsyncClient needs a selector event loop; "
                    "use asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)"
                )
            self._loop = loop
        elif self._loop.is_closed():
            raise RuntimeError("an AsyncClient belongs to the event loop that first used it; make a new one")
        return self._loop

    async def run(self, steps: Steps[T]) -> T:
        try:
            while not isinstance(outcome := self.do(_advance, steps), list):
                await self._wait(*outcome)
            return outcome[0]
        finally:
            if steps.gi_suspended:  # type: ignore[attr-defined]
                self.finish(steps.close)

    def append(self, stream: OrderedStream, feed: FeedLike, terms: Terms, deadline: float) -> int | None:
        """As `ThreadDriver.append`. The call that started the run has scheduled its sending already."""
        if stream.closed or stream.drops_oldest or self._stopped or not stream.append(feed, terms, deadline):
            return None
        return stream.next_seq - 1

    def do(self, action: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Run an action that does not wait, and see that what it adds gets sent."""
        try:
            return self.prepare(action, *arguments)
        finally:
            self._flush_soon()

    def prepare(self, action: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Run an action that needs no loop, and leave what it adds for the next message."""
        if self._disowned:
            raise inherited("an AsyncClient")
        return shield.call(action, *arguments)

    def finish(self, action: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        """Like `do`, for ending something. A forked child leaves that to its parent."""
        if not self._disowned:
            self.do(action, *arguments)

    def cancel(self, task: asyncio.Task[None]) -> None:
        if not self._disowned:
            shield.call(task.cancel)

    def _flush_soon(self) -> None:
        """What tasks add before the loop's next turn shares a message."""
        if not (self._pump_due or self._stopped):
            if not self._timers:
                shield.call(self._set_timers, clock() + _SPARE_TIMER_S)
            self.loop.call_soon(self._pump)
            self._pump_due = True

    def later(self, action: Callable[[], object]) -> None:
        """Queue an action for the next pump. For finalizers, which may run in any thread."""
        if self._loop and not (self._loop.is_closed() or self._stopped):
            self._queued.append(action)
            self._loop.call_soon_threadsafe(self._pump)

    async def _wait(self, ready: Callable[[], object], until: float) -> None:
        while not ready() and not self._stopped and clock() < until:
            waiter = self.loop.create_future()
            timer = self.loop.call_later(until - clock(), _wake, waiter) if until < math.inf else None
            self._flush_soon()
            self._waiters[waiter] = ready
            try:
                await waiter
            finally:
                del self._waiters[waiter]
                if timer:
                    timer.cancel()

    def _pump(self, check: bool = False) -> None:
        self._pump_due = False
        if not self._stopped:
            shield.call(self._exchange, check)

    def _exchange(self, check: bool) -> None:
        while self._queued:
            self._queued.popleft()()
        connections = self._connections
        connections.pump(check)
        if connections.fds and not self._watched:
            self._watched = connections.fds
            for index, fd in enumerate(connections.fds):
                self.loop.add_reader(fd, self._pump, index % 2 == 1)
        # A timer that is overdue may have been lost, with its spare.
        if (wake_at := connections.wake_at) < self._timer_at or self._timer_at + _SPARE_TIMER_S < clock():
            self._set_timers(wake_at)
        for waiter, ready in self._waiters.items():
            if ready():
                _wake(waiter)

    def _on_timer(self) -> None:
        self._timer_at = math.inf
        self._pump(check=True)

    def _set_timers(self, wake_at: float) -> None:
        self._cancel_timers()
        delay, self._timer_at = wake_at - clock(), wake_at
        self._timers = [self.loop.call_later(delay + lag, self._on_timer) for lag in (0, _SPARE_TIMER_S)]

    def _cancel_timers(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    def _unwatch(self) -> None:
        for fd in self._watched:
            self.loop.remove_reader(fd)
        self._watched = ()

    async def close(self, timeout_s: float | None) -> None:
        try:
            if not self._stopped:
                await self.run(self.operations.close(timeout_s))
        finally:
            if not self._stopped:
                shield.call(self._stop)

    def _stop(self) -> None:
        # An interrupt may have come before the closing began, and every pending request needs an outcome.
        if not self.operations.closed:
            steps = self.operations.close(0)
            next(steps, None)
            steps.close()
        self._stopped = True
        self._cancel_timers()
        self._connections.close()
        for waiter in self._waiters:
            _wake(waiter)

    def disown(self) -> None:
        self._disowned = self._stopped = True


def _advance(steps: Steps[T]) -> list[T] | Wait:
    """Returns the operation's value in a list, or else what the operation waits for."""
    try:
        return next(steps)
    except StopIteration as done:
        return [done.value]


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
