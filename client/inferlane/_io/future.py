"""The future that `Client.submit` returns."""

from collections.abc import Callable
from concurrent.futures import InvalidStateError
from contextlib import suppress
from functools import partial

from inferlane._io.forks import inherited
from inferlane._io.signals import shield
from inferlane._io.thread_driver import ThreadDriver
from inferlane._io.waitable import WaitableFuture
from inferlane.result import Result
from inferlane_schemas.arrays.tensors import Array

Outputs = dict[str, Array]


class CallFuture(WaitableFuture[Outputs]):
    def __init__(self, driver: ThreadDriver) -> None:
        super().__init__()
        self._driver = driver
        # Withdraws the request, once there is one.
        self.withdraw: Callable[[], object] | None = None

    def reply(self, result: Result) -> None:
        """Leave the completion to the background thread: users' callbacks must not run under the lock."""
        self._driver.operations.core.deferred.add(size := result._bytes)
        self._driver.callbacks.append(partial(self._complete, result, size))

    def _complete(self, result: Result, size: int) -> None:
        self._driver.operations.core.deferred.take(size)
        with suppress(InvalidStateError):
            if error := result.error:
                self.set_exception(error)
            else:
                self.set_result(result.outputs)

    def cancel(self) -> bool:
        # An interrupt in the middle would leave a cancelled future whose waiters are never told.
        return shield.call(self._cancel)

    def _cancel(self) -> bool:
        if not super().cancel():
            return False
        with self._condition:
            withdraw, self.withdraw = self.withdraw, None
        if withdraw:
            self._driver.later(withdraw)
            # This is what wakes `concurrent.futures.wait` and `as_completed`.
            self.set_running_or_notify_cancel()
        return True

    def result(self, timeout: float | None = None) -> Outputs:
        self._check_process()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_process()
        return super().exception(timeout)

    def _check_process(self) -> None:
        if self._driver.disowned and not self.done():
            raise inherited("a Client")
