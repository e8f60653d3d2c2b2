"""Runs operations on an asyncio event loop, with no thread."""

import asyncio
import math
from collections.abc import Callable

from inferlane.link import Link, clock
from inferlane.operations import Operations, Steps, T


class TaskRunner:
    """Binds to the loop that first uses it."""

    def __init__(self, link: Link) -> None:
        self.operations = Operations(link.core, clock)
        self._link = link
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiters: dict[asyncio.Future[None], Callable[[], object]] = {}
        self._watched: tuple[int, ...] = ()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._pump_due = self._stopped = False
        link.before_change = self._unwatch

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
        elif self._loop.is_closed():
            raise RuntimeError("an AsyncClient belongs to the event loop that first used it; make a new one")
        return self._loop

    async def run(self, steps: Steps[T]) -> T:
        try:
            while True:
                await self._wait(*next(steps))
        except StopIteration as done:
            value: T = done.value
            return value
        finally:
            steps.close()
            self.flush_soon()

    def flush_soon(self) -> None:
        """What tasks add before the loop's next turn shares a message."""
        if not (self._pump_due or self._stopped):
            self._pump_due = True
            self.loop.call_soon(self._pump)

    def later(self, chore: Callable[[], object]) -> None:
        """For finalizers, which may run anywhere."""
        if self._loop and not (self._loop.is_closed() or self._stopped):
            self._loop.call_soon_threadsafe(chore)
            self._loop.call_soon_threadsafe(self._pump)

    async def _wait(self, ready: Callable[[], object], until: float) -> None:
        while not ready() and not self._stopped and clock() < until:
            waiter = self.loop.create_future()
            self._waiters[waiter] = ready
            timer = self.loop.call_later(until - clock(), _wake, waiter) if until < math.inf else None
            self.flush_soon()
            try:
                await waiter
            finally:
                del self._waiters[waiter]
                if timer:
                    timer.cancel()

    def _pump(self, check: bool = False) -> None:
        self._pump_due = False
        if self._stopped:
            return
        link = self._link
        link.pump(check)
        if link.fds and not self._watched:
            self._watched = link.fds
            for index, fd in enumerate(link.fds):
                self.loop.add_reader(fd, self._pump, index % 2 == 1)
        if (wake_at := link.wake_at) < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_at = self.loop.call_later(wake_at - clock(), self._on_timer), wake_at
        for waiter, ready in self._waiters.items():
            if ready():
                _wake(waiter)

    def _on_timer(self) -> None:
        self._timer_at = math.inf
        self._pump(check=True)

    def _unwatch(self) -> None:
        for fd in self._watched:
            self.loop.remove_reader(fd)
        self._watched = ()

    async def close(self, timeout_s: float | None) -> None:
        try:
            if not self._stopped:
                await self.run(self.operations.close(timeout_s))
        finally:
            self._stopped = True
            if self._timer:
                self._timer.cancel()
            self._link.close()
            for waiter in self._waiters:
                _wake(waiter)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
