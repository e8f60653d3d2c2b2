"""`Stream` and `Subscription`, for threads."""

from collections.abc import Iterator
from functools import partial
from types import TracebackType
from typing import Self

from inferlane._consumer.merge import SubscriptionState
from inferlane._core.handover import Handover
from inferlane._core.operations import Key, deadline_of, marked, overridden
from inferlane._io.connections import clock
from inferlane._io.thread_driver import ThreadDriver
from inferlane._producer.ordered import OrderedStream
from inferlane._producer.packing import FeedLike
from inferlane._producer.pending_run import Terms
from inferlane.result import Result


class Stream:
    """Requests whose outcomes keep their order. Made by `Client.stream`."""

    def __init__(
        self,
        client: object,
        driver: ThreadDriver,
        stream: OrderedStream,
        deadline_ms: float | None,
        terms: Terms,
    ) -> None:
        # A client that nothing refers to closes itself.
        self._client = client
        self._driver = driver
        self._stream = stream
        self._deadline_ms = deadline_ms
        self._terms = terms
        self._handover = Handover(stream.inbox, partial(driver.operations.read_own, stream))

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
        """Send one request and return its seq. If this raises InferenceError, no seq was used."""
        driver, terms = self._driver, marked(overridden(self._terms, priority, key), timestamp, end_segment)
        deadline = deadline_of(self._deadline_ms if deadline_ms is None else deadline_ms, clock())
        driver.check_usable()
        if meta is None and (seq := driver.join(self._stream, feed, terms, deadline)) is not None:
            return seq
        return driver.run(driver.operations.send(self._stream, feed, terms, deadline, meta))

    def skip(self, *, meta: object = None, error: str | BaseException | None = None) -> int:
        """Hold a place without running the model. It ends with no outputs, or with `error` as `upstream`."""
        return self._driver.run(self._driver.operations.skip(self._stream, meta, error))

    def end(self) -> None:
        """Nothing more will be sent. `results()` and subscriptions stop after the last outcome."""
        self._driver.finish(lambda: self._driver.operations.end(self._stream))

    def results(self, timeout_s: float | None = None) -> Iterator[Result]:
        """Yield the outcomes not yet read. Waiting over `timeout_s` for one raises TimeoutError."""
        self._stream.check_readable()
        while True:
            if result := self._handover.take():
                yield result
            elif not self._driver.run(self._handover.fill(timeout_s)):
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.end()


class Subscription:
    """An iterator over a named stream's results. Made by `Client.subscribe`."""

    def __init__(
        self, client: object, driver: ThreadDriver, subscription: SubscriptionState, timeout_s: float | None
    ) -> None:
        self._client = client
        self._driver = driver
        self._state = subscription
        self._timeout_s = timeout_s
        self._handover = Handover(
            subscription.inbox, partial(driver.operations.read_subscription, subscription)
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        while not (result := self._handover.take()):
            if not self._driver.run(self._handover.fill(self._timeout_s)):
                raise StopIteration
        return result

    def close(self) -> None:
        """Stop receiving. Iteration ends after the results that have already arrived."""
        self._driver.finish(lambda: self._driver.operations.core.unsubscribe(self._state))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
