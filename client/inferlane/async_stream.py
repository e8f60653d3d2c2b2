"""`AsyncStream` and `AsyncSubscription`. The calls are documented on `Stream` and `Subscription`."""

import asyncio
from collections.abc import AsyncIterator, Generator
from functools import partial
from types import TracebackType
from typing import Any, Self

from inferlane._consumer.merge import Following
from inferlane._core.handover import Handover
from inferlane._core.operations import Key, deadline_of, marked, overridden
from inferlane._io.asyncio_driver import TaskRunner
from inferlane._io.connections import clock
from inferlane._producer.ordered import Sequence
from inferlane._producer.packing import FeedLike
from inferlane._producer.pending_run import Terms
from inferlane.result import Result

# A producer that never has to wait would keep the loop from sending; it gives way this often.
_GIVE_WAY_S = 0.001


class AsyncStream:
    """Made by `AsyncClient.stream`."""

    def __init__(
        self, runner: TaskRunner, channel: Sequence, deadline_ms: float | None, terms: Terms
    ) -> None:
        self._runner = runner
        self._channel = channel
        self._deadline_ms = deadline_ms
        self._terms = terms
        self._handover = Handover(channel.inbox, partial(runner.operations.read_own, channel))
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
        runner, terms = self._runner, marked(terms, timestamp, end_segment)
        if meta is not None or (seq := runner.join(self._channel, feed, terms, deadline)) is None:
            seq = await runner.run(runner.operations.send(self._channel, feed, terms, deadline, meta))
        if now - self._gave_way > _GIVE_WAY_S:
            await asyncio.sleep(0)
            self._gave_way = clock()
        return seq

    async def skip(self, *, meta: object = None, error: str | BaseException | None = None) -> int:
        return await self._runner.run(self._runner.operations.skip(self._channel, meta, error))

    async def end(self) -> None:
        self._runner.finish(self._runner.operations.end, self._channel)

    async def results(self, timeout_s: float | None = None) -> AsyncIterator[Result]:
        self._channel.check_readable()
        while True:
            if result := self._handover.take():
                yield result
            elif not await self._runner.run(self._handover.fill(timeout_s)):
                return

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.end()


class AsyncSubscription:
    """Made by `AsyncClient.subscribe`."""

    def __init__(self, runner: TaskRunner, following: Following, timeout_s: float | None) -> None:
        self._runner = runner
        self._following = following
        self._timeout_s = timeout_s
        self._handover = Handover(following.inbox, partial(runner.operations.read_followed, following))

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        if not self._following.active:
            await self
        while not (result := self._handover.take()):
            if not await self._runner.run(self._handover.fill(self._timeout_s)):
                raise StopAsyncIteration
        return result

    async def close(self) -> None:
        self._runner.finish(self._runner.operations.core.unfollow, self._following)

    async def __aenter__(self) -> Self:
        await self._runner.run(self._runner.operations.until_active(self._following))
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.close()
