"""`Stream` and `Subscription`, for threads."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Self

from inferlane._consumer.merge import SubscriptionState
from inferlane._core.operations import Key, deadline_of, overridden
from inferlane._core.reader import ResultReader
from inferlane._io.connections import clock
from inferlane._io.thread_driver import ThreadDriver
from inferlane._producer.ordered import OrderedStream
from inferlane._producer.packing import FeedLike
from inferlane.result import Result


class Stream:
    """Requests whose outcomes keep their order. Made by `Client.stream`. Leaving `with` calls `end`."""

    def __init__(self, client: object, driver: ThreadDriver, stream: OrderedStream) -> None:
        # This keeps the client alive, which closes itself once nothing refers to it.
        self._client = client
        self._driver = driver
        self._stream = stream
        self._reader = ResultReader(driver.operations, stream)
        weakref.finalize(self, stream.close_when_idle)

    def send(
        self,
        feed: FeedLike,
        *,
        meta: object = None,
        deadline_ms: float | None = None,
        priority: int | None = None,
        key: Key = None,
        timestamp: float | None = None,
        end_segment: bool = False,
    ) -> int:
        """Send one request and return its `seq`, from 0.

        Args:
            feed: As for `Client.infer`. So are `deadline_ms`, `priority` and `key`, if they are not None.
            meta: Anything that msgpack holds, up to 64 KiB. It comes back as `Result.meta`.
            timestamp: The request's time in seconds, for a pipeline's time windows.
            end_segment: Close a pipeline's open segment or time window with this request, and then reset
                the stream's state.

        Raises:
            InferenceError: The request is invalid, or the stream has ended or has no room. No `seq` is used.
        """
        driver, stream = self._driver, self._stream
        terms = overridden(stream.terms, priority, key, timestamp, end_segment)
        deadline = deadline_of(stream.deadline_ms if deadline_ms is None else deadline_ms, clock())
        driver.check_usable()
        if meta is None and (seq := driver.append(stream, feed, terms, deadline)) is not None:
            return seq
        return driver.run(driver.operations.send(stream, feed, terms, deadline, meta))

    def skip(
        self, *, meta: object = None, error: str | BaseException | None = None, end_segment: bool = False
    ) -> int:
        """Like `send`, without the model. The result has no outputs, or has `error` as `upstream`."""
        return self._driver.run(self._driver.operations.skip(self._stream, meta, error, end_segment))

    def end(self) -> None:
        """End the stream, without waiting. `results` and subscriptions stop after its last outcome."""
        self._driver.finish(lambda: self._driver.operations.end(self._stream))

    def results(self, timeout_s: float | None = None) -> Iterator[Result]:
        """Yield the unread outcomes in order, until the stream has ended. Another thread may send meanwhile.

        Raises `TimeoutError` after waiting `timeout_s` for one, and `RuntimeError` under `results=False`.
        """
        self._stream.check_readable()
        while True:
            if result := self._reader.take():
                yield result
            elif not self._driver.run(self._reader.fill(timeout_s)):
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()


class Subscription:
    """An iterator over a named stream's results. Made by `Client.subscribe`. Leaving `with` calls `close`.

    Iterating raises `TimeoutError` after waiting `timeout_s` for a result, and may then go on. It raises
    `InferenceError` if the subscription fails, as when the stream's end was lost with a broker.
    """

    def __init__(
        self, client: object, driver: ThreadDriver, subscription: SubscriptionState, timeout_s: float | None
    ) -> None:
        self._client = client
        self._driver = driver
        self._state = subscription
        self._timeout_s = timeout_s
        self._reader = ResultReader(driver.operations, subscription)
        weakref.finalize(self, driver.later, partial(driver.operations.core.unsubscribe, subscription))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        while not (result := self._reader.take()):
            if not self._driver.run(self._reader.fill(self._timeout_s)):
                raise StopIteration
        return result

    def close(self) -> None:
        """Stop receiving. Iteration ends after the results that have already arrived."""
        self._driver.finish(lambda: self._driver.operations.core.unsubscribe(self._state))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
