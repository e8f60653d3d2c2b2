"""`AsyncStream` and `AsyncSubscription`. The calls are documented on `Stream` and `Subscription`."""

import asyncio
from collections.abc import AsyncIterator, Generator
from functools import partial
from types import TracebackType
from typing import Any, Self

from inferlane._consumer.merge import SubscriptionState
from inferlane._core.handover import Handover
from inferlane._core.operations import Key, deadline_of, marked, overridden
from inferlane._io.asyncio_driver import AsyncioDriver
from inferlane._io.connections import clock
from inferlane._producer.ordered import OrderedStream
from inferlane._producer.packing import FeedLike
from inferlane._producer.pending_run import Terms
from inferlane.result import Result

# A producer that never has to wait would keep the loop from sending; it gives way this often.
_GIVE_WAY_S = 0.001


class AsyncStream:
    """Made by `AsyncClient.stream`."""

    def __init__(
        self, driver: AsyncioDriver, stream: OrderedStream, deadline_ms: float | None, terms: Terms
    ) -> None:
        self._driver = driver
        self._stream = stream
        self._deadline_ms = deadline_ms
        self._terms = terms
        self._handover = Handover(stream.inbox, partial(driver.operations.read_own, stream))
        self._gave_way = 0.0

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
        terms, now = overridden(self._terms, priority, key), clock()
        deadline = deadline_of(self._deadline_ms if deadline_ms is None else deadline_ms, now)
        driver, terms = self._driver, marked(terms, timestamp, end_segment)
        if meta is not None or (seq := driver.join(self._stream, feed, terms, deadline)) is None:
            seq = await driver.run(driver.operations.send(self._stream, feed, terms, deadline, meta))
        if now - self._gave_way > _GIVE_WAY_S:
            await asyncio.sleep(0)
            self._gave_way = clock()
        return seq

    async def skip(self, *, meta: object = None, error: str | BaseException | None = None) -> int:
        return await self._driver.run(self._driver.operations.skip(self._stream, meta, error))

    async def end(self) -> None:
        self._driver.finish(self._driver.operations.end, self._stream)

    async def results(self, timeout_s: float | None = None) -> AsyncIterator[Result]:
        self._stream.check_readable()
        while True:
            if result := self._handover.take():
                yield result
            elif not await self._driver.run(self._handover.fill(timeout_s)):
                return

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.end()


class AsyncSubscription:
    """Made by `AsyncClient.subscribe`."""

    def __init__(
        self, driver: AsyncioDriver, subscription: SubscriptionState, timeout_s: float | None
    ) -> None:
        self._driver = driver
        self._state = subscription
        self._timeout_s = timeout_s
        self._handover = Handover(
            subscription.inbox, partial(driver.operations.read_subscription, subscription)
        )

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        if not self._state.active:
            await self
        while not (result := self._handover.take()):
            if not await self._driver.run(self._handover.fill(self._timeout_s)):
                raise StopAsyncIteration
        return result

    async def close(self) -> None:
        self._driver.finish(self._driver.operations.core.unsubscribe, self._state)

    async def __aenter__(self) -> Self:
        await self._driver.run(self._driver.operations.until_active(self._state))
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.close()
