"""`AsyncStream` and `AsyncSubscription`, for asyncio."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Generator
from functools import partial
from typing import Any, Self

from inferlane._consumer.merge import SubscriptionState
from inferlane._core.operations import Key, deadline_of, overridden
from inferlane._core.reader import ResultReader
from inferlane._io.asyncio_driver import AsyncioDriver
from inferlane._io.connections import clock
from inferlane._producer.ordered import OrderedStream
from inferlane._producer.packing import FeedLike
from inferlane.result import Result

# A producer that never has to wait would keep the loop from sending, so it yields to the loop this often.
YIELD_EVERY_S = 0.001


class AsyncStream:
    """A `Stream` for asyncio. Made by `AsyncClient.stream`. Leaving `async with` calls `end`."""

    def __init__(self, driver: AsyncioDriver, stream: OrderedStream) -> None:
        self._driver = driver
        self._stream = stream
        self._reader = ResultReader(driver.operations, stream)
        weakref.finalize(self, stream.close_when_idle)
        self._yielded = 0.0

    @property
    def state_bytes(self) -> int:
        """The size of the model's state that the client keeps for this stream."""
        return len(self._stream.state)

    async def send(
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
        """As `Stream.send`."""
        driver, stream, now = self._driver, self._stream, clock()
        terms = overridden(stream.terms, priority, key, timestamp, end_segment)
        deadline = deadline_of(stream.deadline_ms if deadline_ms is None else deadline_ms, now)
        if meta is not None or (seq := driver.append(stream, feed, terms, deadline)) is None:
            seq = await driver.run(driver.operations.send(stream, feed, terms, deadline, meta))
        if now - self._yielded > YIELD_EVERY_S:
            await asyncio.sleep(0)
            self._yielded = clock()
        return seq

    async def skip(
        self, *, meta: object = None, error: str | BaseException | None = None, end_segment: bool = False
    ) -> int:
        """As `Stream.skip`."""
        return await self._driver.run(self._driver.operations.skip(self._stream, meta, error, end_segment))

    async def end(self) -> None:
        """As `Stream.end`."""
        self._driver.finish(self._driver.operations.end, self._stream)

    async def results(self, timeout_s: float | None = None) -> AsyncIterator[Result]:
        """As `Stream.results`, for `async for`."""
        self._stream.check_readable()
        while True:
            if result := self._reader.take():
                yield result
            elif not await self._driver.run(self._reader.fill(timeout_s)):
                return

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.end()


class AsyncSubscription:
    """A `Subscription` for `async for`. Made by `AsyncClient.subscribe`. Leaving `async with` closes it."""

    def __init__(
        self, driver: AsyncioDriver, subscription: SubscriptionState, timeout_s: float | None
    ) -> None:
        self._driver = driver
        self._state = subscription
        self._timeout_s = timeout_s
        self._reader = ResultReader(driver.operations, subscription)
        weakref.finalize(self, driver.later, partial(driver.operations.core.unsubscribe, subscription))

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        if not self._state.active:
            await self
        while not (result := self._reader.take()):
            if not await self._driver.run(self._reader.fill(self._timeout_s)):
                raise StopAsyncIteration
        return result

    async def close(self) -> None:
        """As `Subscription.close`."""
        self._driver.finish(self._driver.operations.core.unsubscribe, self._state)

    async def __aenter__(self) -> Self:
        await self._driver.run(self._driver.operations.until_active(self._state))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
