"""`AsyncClient`, for asyncio."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, Self

from inferlane._core.operations import Key, deadline_of, error_of, terms_of
from inferlane._io.asyncio_driver import AsyncioDriver
from inferlane._io.connections import Connections, clock
from inferlane._io.signals import shield
from inferlane._producer.ordered import OrderedStream
from inferlane._producer.packing import FeedLike, PortsNeeded
from inferlane._producer.pending_run import Terms
from inferlane._producer.unordered import MAX_BYTES, MAX_PENDING, UnorderedStream
from inferlane.async_stream import YIELD_EVERY_S, AsyncStream, AsyncSubscription
from inferlane.result import Result
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.config.tables import CLIENT_ENDPOINT
from inferlane_schemas.errors import DEADLINE_EXCEEDED, OVERLOADED, InferenceError
from inferlane_schemas.wire.common import Overflow
from inferlane_schemas.wire.detection import DetectLike

Outputs = dict[str, Array]
# `submit` cannot wait for room, so it refuses requests only at a multiple of the stream's limits.
_SUBMIT_PENDING, _SUBMIT_BYTES = 8 * MAX_PENDING, 8 * MAX_BYTES


class AsyncClient:
    """A `Client` for the tasks of one event loop, with no thread. Leaving `async with` calls `close`."""

    def __init__(
        self,
        endpoint: str | list[str] | tuple[str, ...] = CLIENT_ENDPOINT,
        *,
        secret_key: str | Path | None = None,
        broker_key: str | Path | None = None,
        unavailable_after_s: float = 10.0,
        shared_memory_mb: float = 64,
    ) -> None:
        self._connections = shield.call(
            Connections, endpoint, secret_key, broker_key, unavailable_after_s, shared_memory_mb
        )
        self._driver = AsyncioDriver(self._connections)
        self._operations = self._driver.operations

    async def wait_ready(self, model: str | None = None, timeout_s: float = 30.0) -> None:
        """As `Client.wait_ready`."""
        await self._driver.run(self._operations.wait_ready(model, timeout_s))

    async def status(self, timeout_s: float | None = None) -> dict[str, Any]:
        """As `Client.status`."""
        return await self._driver.run(self._operations.status_dict(timeout_s))

    async def infer(
        self,
        model: str,
        feed: FeedLike,
        *,
        deadline_ms: float | None = None,
        priority: int = 0,
        key: Key = None,
        top: int | None = None,
        detect: DetectLike = False,
    ) -> Outputs:
        """As `Client.infer`. Cancelling the task withdraws the request."""
        return await self._call(model, feed, terms_of(priority, key, top, detect), deadline_ms, wait=True)

    def submit(
        self,
        model: str,
        feed: FeedLike,
        *,
        deadline_ms: float | None = None,
        priority: int = 0,
        key: Key = None,
        top: int | None = None,
        detect: DetectLike = False,
    ) -> asyncio.Future[Outputs]:
        """As `Client.submit`, with an `asyncio.Future`. It sends at once and never waits for room.

        Past 65,536 pending requests or 2 GiB for one model, the future fails as `overloaded`.
        """
        return self._call(model, feed, terms_of(priority, key, top, detect), deadline_ms, wait=False)

    def _call(
        self, model: str, feed: FeedLike, terms: Terms, deadline_ms: float | None, wait: bool
    ) -> asyncio.Future[Outputs]:
        driver, core = self._driver, self._operations.core
        future, deadline = _Call(loop=driver.loop), deadline_of(deadline_ms, clock())
        # Appending to the run that waits to be sent is one step, and needs no shield from signal handlers.
        if (stream := core.unordered.get(model)) and not self._operations.closed:
            stream.expect_next(future.complete)
            if stream.append(feed, terms, deadline):
                future.withdraw = partial(_withdraw, driver, stream, stream.next_seq - 1)
                return future
        return driver.do(self._start_call, future, model, feed, terms, deadline, wait)

    def _start_call(
        self, future: _Call, model: str, feed: FeedLike, terms: Terms, deadline: float, wait: bool
    ) -> asyncio.Future[Outputs]:
        driver, operations = self._driver, self._operations
        try:
            stream = operations.unordered_stream(model)
            if stream.full and wait:
                return driver.loop.create_task(self._call_later(model, feed, terms, deadline))
            if stream.pending >= _SUBMIT_PENDING or stream.bytes >= _SUBMIT_BYTES:
                raise InferenceError(OVERLOADED, f"{stream.pending} requests are pending; await some first")
            seq = operations.call_now(stream, feed, terms, deadline, future.complete)
            future.withdraw = partial(_withdraw, driver, stream, seq)
        except PortsNeeded:
            return driver.loop.create_task(self._call_later(model, deepcopy(feed), terms, deadline))
        except InferenceError as error:
            future.set_exception(error)
        return future

    async def _call_later(self, model: str, feed: FeedLike, terms: Terms, deadline: float) -> Outputs:
        result = await self._driver.run(self._operations.infer(model, feed, terms, deadline))
        if error := result.error:
            raise error
        return result.outputs

    async def map(
        self,
        model: str,
        feeds: Iterable[FeedLike] | AsyncIterable[FeedLike],
        *,
        deadline_ms: float | None = None,
        priority: int = 0,
        key: Key = None,
        top: int | None = None,
        detect: DetectLike = False,
        max_pending: int | None = None,
    ) -> AsyncIterator[Result]:
        """As `Client.map`, for `async for`. `feeds` may be asynchronous, and is read by a task of its own."""
        driver, operations, terms = self._driver, self._operations, terms_of(priority, key, top, detect)
        # A signal handler may raise after these are made and before `do` has returned them.
        started: list[tuple[OrderedStream, asyncio.Task[None]]] = []

        def start() -> None:
            stream = operations.open_map(model, max_pending, terms, deadline_ms)
            sender = driver.loop.create_task(self._send_all(stream, feeds))
            # The task ends the stream itself too, and one interrupt cannot prevent both.
            sender.add_done_callback(lambda _: driver.later(partial(operations.end, stream)))
            started.append((stream, sender))

        try:
            driver.do(start)
            stream, sender = started[0]
            while results := await driver.run(operations.read_run(stream)):
                for result in results:
                    yield result
            await sender
        finally:
            for stream, sender in started:
                driver.later(partial(operations.abandon, stream))
                driver.cancel(sender)

    async def _send_all(
        self, stream: OrderedStream, feeds: Iterable[FeedLike] | AsyncIterable[FeedLike]
    ) -> None:
        driver, operations = self._driver, self._operations
        terms, deadline_ms = stream.terms, stream.deadline_ms
        try:
            async for feed in feeds if isinstance(feeds, AsyncIterable) else _as_async(feeds):
                deadline = math.inf if deadline_ms is None else deadline_of(deadline_ms, clock())
                if driver.append(stream, feed, terms, deadline) is None:
                    await driver.run(operations.send_or_fail(stream, feed, deadline))
                if not stream.may_read_ahead():
                    await driver.run(operations.until(stream.may_read_ahead))
                if stream.closed:
                    raise error_of(stream.closed)
        finally:
            driver.finish(operations.end, stream)

    def stream(
        self,
        model: str,
        name: str | None = None,
        *,
        overflow: Overflow = "block",
        max_pending: int | None = None,
        results: bool = True,
        deadline_ms: float | None = None,
        priority: int = 0,
        key: Key = None,
        top: int | None = None,
        detect: DetectLike = False,
    ) -> AsyncStream:
        """As `Client.stream`. The call itself is not awaited."""
        arguments = (
            model,
            name,
            results,
            overflow,
            max_pending,
            terms_of(priority, key, top, detect),
            deadline_ms,
        )
        return self._driver.prepare(lambda: AsyncStream(self._driver, self._operations.open(*arguments)))

    def send_singly(self, target: str | AsyncStream) -> None:
        """For the gateway: each further call to a model, or request of a stream, gets a run of its own.

        A run is withdrawn only as a whole, and its results come as one outcome.
        """
        if isinstance(target, str):
            self._driver.do(lambda: self._operations.unordered_stream(target).send_singly())
        else:
            self._driver.do(target._stream.send_singly)

    def expect_any_size(self, target: str | AsyncStream) -> None:
        """For the gateway: as `send_singly`, and leave results of unknown size with the broker until read."""
        self._connections.limit_receive_queues()
        self.send_singly(target)

    def subscribe(
        self,
        stream: str,
        *,
        from_seq: int | None = None,
        epoch: str | None = None,
        lossless: bool = False,
        follow: bool = False,
        timeout_s: float | None = None,
    ) -> AsyncSubscription:
        """As `Client.subscribe`. Await the subscription, or enter it, to know that it is active."""
        driver, arguments = self._driver, (stream, from_seq, epoch, lossless, follow)
        return driver.do(lambda: AsyncSubscription(driver, self._operations.subscribe(*arguments), timeout_s))

    async def close(self, timeout_s: float | None = None) -> None:
        """As `Client.close`."""
        await self._driver.close(timeout_s)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        await self.close(1.0 if isinstance(error, asyncio.CancelledError | KeyboardInterrupt) else None)


class _Call(asyncio.Future[Outputs]):
    """The future of one call. It overrides `cancel`, as a done-callback would cost each call a loop turn."""

    withdraw: Callable[[bool], None]
    # For the gateway: `Result.version`, once the future has its outputs.
    version: str | None = None

    def complete(self, result: Result) -> None:
        if self.done():
            return
        if error := result.error:
            self.set_exception(error)
        else:
            self.version = result.version
            self.set_result(result.outputs)

    def cancel(self, msg: Any | None = None) -> bool:
        if cancelled := super().cancel(msg):
            self.withdraw(msg == DEADLINE_EXCEEDED)
        return cancelled


def _withdraw(driver: AsyncioDriver, stream: UnorderedStream, seq: int, expired: bool) -> None:
    driver.later(partial(driver.operations.core.cancel, stream, seq, expired))


async def _as_async(feeds: Iterable[FeedLike]) -> AsyncIterator[FeedLike]:
    """Yields to the loop now and then, since a plain iterable never does."""
    yielded = clock()
    for feed in feeds:
        yield feed
        if clock() - yielded > YIELD_EVERY_S:
            await asyncio.sleep(0)
            yielded = clock()
