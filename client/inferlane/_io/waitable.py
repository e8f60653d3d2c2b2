"""A future that another thread can still complete after any exception in the code that waits for it.

`concurrent.futures.wait` and `as_completed` lock every future in a loop, read the states, add a waiter, and
unlock in another loop. An exception in either loop, such as Ctrl-C, leaves locks held for good. So do
`Condition.__enter__` and `__exit__`, which are written in Python.

Here a real lock is taken only by a `with` block that gives it back after an exception at any point. The
two loops take no lock. They pin the state instead: the calling thread goes on seeing the state of that
moment. If the future has ended by the time that the waiter is added, the waiter is told then. A pin that is
left behind does no harm, since the future's own methods hold the real lock and see the real state.
"""

import threading
import weakref
from concurrent.futures import Future
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from operator import attrgetter
from typing import Any, TypeVar

T = TypeVar("T")

_ENDED = (CANCELLED_AND_NOTIFIED, FINISHED)


class _Condition(threading.Condition):
    """A condition whose `with` block cannot be interrupted between taking the lock and guarding it."""

    _lock: threading.RLock

    def __enter__(self) -> bool:
        # Python 3.14 may run a handler as the lock's own `__enter__` returns, before the block guards it.
        try:
            return self._lock.acquire()
        except BaseException:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                # The handler raised while this thread was still waiting for the lock.
                pass
            raise

    __exit__ = property(attrgetter("_lock.__exit__"))

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        finally:
            # Without the lock, leaving the `with` block would turn the handler's exception into another.
            if not self._is_owned():  # type: ignore[attr-defined]
                self._lock.acquire()


class _StateGuard(_Condition):
    """Holds a future's state. Only `wait` and `as_completed` call `acquire` and `release`."""

    state = PENDING
    # A stack for each thread, because a signal handler may wait in the middle of a wait.
    pins: dict[int, list[str]]

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        self.pins.setdefault(threading.get_ident(), []).append(self.state)
        return True

    def release(self) -> None:
        thread = threading.get_ident()
        self.pins[thread].pop()
        if not self.pins[thread]:
            del self.pins[thread]

    def pinned_state(self) -> str:
        stack = self.pins.get(threading.get_ident())
        return stack[-1] if stack else self.state


class _Waiters(list[Any]):
    # Weak, so that a result is freed as soon as its future is dropped.
    __slots__ = ("future",)
    future: "weakref.ref[WaitableFuture[Any]]"

    def append(self, waiter: Any) -> None:
        # The waiting thread could leave the waiter's own locks held, too. Nobody has used them yet.
        if not isinstance(waiter.event._cond, _Condition):
            waiter.event._cond, waiter.lock = _Condition(), _Condition()
        future = self.future()
        assert future
        with (guard := future._condition):
            super().append(waiter)
            if guard.state not in _ENDED or guard.pinned_state() in _ENDED:
                return
            if future.cancelled():
                waiter.add_cancelled(future)
            elif future.exception() is not None:
                waiter.add_exception(future)
            else:
                waiter.add_result(future)


class WaitableFuture(Future[T]):
    _condition: _StateGuard

    def __init__(self) -> None:
        super().__init__()
        guard = self._condition
        # A condition keeps its lock's methods as attributes, which would hide those of the new class.
        del guard.acquire, guard.release
        guard.__class__, guard.pins = _StateGuard, {}
        self._waiters = waiters = _Waiters()
        waiters.future = weakref.ref(self)

    @property
    def _state(self) -> str:
        guard = self._condition
        if guard.pins and not guard._is_owned():  # type: ignore[attr-defined]
            return guard.pinned_state()
        return guard.state

    @_state.setter
    def _state(self, state: str) -> None:
        self._condition.state = state
