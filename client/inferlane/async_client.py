"""`AsyncClient`: what `Client` offers, under asyncio. The calls are documented on `Client`."""

from __future__ import annotations

import asyncio
import math
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from inferlane._core.operations import Key, deadline_of, error_of, terms_of
from inferlane._io.asyncio_driver import AsyncioDriver
from inferlane._io.connections import clock
from inferlane._io.pausable_connections import PausableConnections
from inferlane._io.signals import shield
from inferlane._producer.ordered import OrderedStream
from inferlane._producer.packing import FeedLike, PortsNeeded
from inferlane._producer.pending_run import Terms
from inferlane._producer.unordered import MAX_BYTES, MAX_PENDING, UnorderedStream
from inferlane.async_stream import AsyncStream, AsyncSubscription
from inferlane.result import Result
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.config.tables import CLIENT_ENDPOINT
from inferlane_schemas.errors import DEADLINE_EXCEEDED, OVERLOADED, InferenceError
from inferlane_schemas.wire.common import Overflow

Outputs = dict[str, Array]
# `submit` cannot wait for room, so it is allowed this many times the room before it refuses.
_SUBMIT_ALLOWANCE = 8


class AsyncClient:
    """A connection to a service, for the tasks of one event loop."""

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
            PausableConnections, endpoint, secret_key, broker_key, unavailable_after_s, shared_memory_mb
        )
        self._driver = AsyncioDriver(self._connections)
        self._operations = self._driver.operations

    async def wait_ready(self, model: str | None = None, timeout_s: float = 30.0) -> None:
        await self._driver.run(self._operations.wait_ready(model, timeout_s))

    async def status(self, timeout_s: float | None = None) -> dict[str, Any]:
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
    ) -> Outputs:
        return await self._call(model, feed, terms_of(priority, key, top), deadline_ms, wait=True)

    def submit(
        self,
        model: str,
        feed: FeedLike,
        *,
        deadline_ms: float | None = None,
        priority: int = 0,
        key: Key = None,
        top: int | None = None,
    ) -> asyncio.Future[Outputs]:
        """Send now, and return a future to await. Cancelling it withdraws the request."""
        return self._call(model, feed, terms_of(priority, key, top), deadline_ms, wait=False)

    def _call(
        self, model: str, feed: FeedLike, terms: Terms, deadline_ms: float | None, wait: bool
    ) -> asyncio.Future[Outputs]:
        driver, core = self._driver, self._operations.core
        future, deadline = _Call(loop=driver.loop), deadline_of(deadline_ms, clock())
        # Joining the run that waits to be sent is one step, and needs no shield from signal handlers.
        if (calls := core.unordered.get(model)) and not self._operations.closed:
            calls.expect_next(future.complete)
            if calls.join(feed, terms, deadline):
                future.withdraw = partial(_withdraw, driver, calls, calls.next_seq - 1)
                return future
        return driver.do(self._start_call, future, model, feed, terms, deadline, wait)

    def _start_call(
        self, future: _Call, model: str, feed: FeedLike, terms: Terms, deadline: float, wait: bool
    ) -> asyncio.Future[Outputs]:
        driver, operations = self._driver, self._operations
        try:
            calls = operations.calls_for(model)
            if calls.full and wait:
                return driver.loop.create_task(self._call_later(model, feed, terms, deadline))
            if (
                calls.pending >= _SUBMIT_ALLOWANCE * MAX_PENDING
                or calls.bytes >= _SUBMIT_ALLOWANCE * MAX_BYTES
            ):
                raise InferenceError(OVERLOADED, f"{calls.pending} requests are pending; await some first")
            seq = operations.call_now(calls, feed, terms, deadline, future.complete)
            future.withdraw = partial(_withdraw, driver, calls, seq)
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
        max_pending: int | None = None,
    ) -> AsyncIterator[Result]:
        driver, operations = self._driver, self._operations
        terms = terms_of(priority, key, top)
        # A signal handler may raise after these are made and before `do` has returned them.
        started: list[tuple[OrderedStream, asyncio.Task[None]]] = []

        def start() -> None:
            stream = operations.open(model, None, True, "block", max_pending)
            sender = driver.loop.create_task(self._send_all(stream, feeds, deadline_ms, terms))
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
        self,
        stream: OrderedStream,
        feeds: Iterable[FeedLike] | AsyncIterable[FeedLike],
        deadline_ms: float | None,
        terms: Terms,
    ) -> None:
        driver, operations = self._driver, self._operations
        try:
            async for feed in feeds if isinstance(feeds, AsyncIterable) else _as_async(feeds):
                deadline = math.inf if deadline_ms is None else deadline_of(deadline_ms, clock())
                if driver.join(stream, feed, terms, deadline) is None:
                    await driver.run(operations.send_or_fail(stream, feed, terms, deadline))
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
    ) -> AsyncStream:
        terms = terms_of(priority, key, top)
        deadline_of(deadline_ms, 0.0)

        def open_stream() -> AsyncStream:
            state = self._operations.open(model, name, results, overflow, max_pending)
            stream = AsyncStream(self._driver, state, deadline_ms, terms)
            weakref.finalize(stream, setattr, state, "keep_s", 0.0)
            return stream

        return self._driver.prepare(open_stream)

    def send_singly(self, target: str | AsyncStream) -> None:
        """For the gateway: each further call to a model, or request of a stream, gets a run of its own.

        A run is withdrawn only as a whole, and its results come as one outcome.
        """
        self._driver.do(self._separate_runs, target)

    def expect_any_size(self, target: str | AsyncStream) -> None:
        """As `send_singly`, for results of unknown size, of which the gateway must hold few."""

        def narrow() -> None:
            self._separate_runs(target)
            self._connections.narrow()

        self._driver.do(narrow)

    def _separate_runs(self, target: str | AsyncStream) -> None:
        stream = self._operations.calls_for(target) if isinstance(target, str) else target._stream
        stream.run_packages = 1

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
        """Await the subscription, or enter it with `async with`, to know that it is active."""
        driver, operations = self._driver, self._operations

        def open_subscription() -> AsyncSubscription:
            state = operations.subscribe(stream, from_seq, epoch, lossless, follow)
            subscription = AsyncSubscription(driver, state, timeout_s)
            weakref.finalize(subscription, driver.later, partial(operations.core.unsubscribe, state))
            return subscription

        return driver.do(open_subscription)

    async def close(self, timeout_s: float | None = None) -> None:
        await self._driver.close(timeout_s)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.close(1.0 if isinstance(error, asyncio.CancelledError | KeyboardInterrupt) else None)


class _Call(asyncio.Future[Outputs]):
    """Overriding `cancel` spares every request the loop turn that a done-callback would take."""

    withdraw: Callable[[bool], None]
    # As `Result.version`, once it has its outputs.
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


def _withdraw(driver: AsyncioDriver, calls: UnorderedStream, seq: int, expired: bool) -> None:
    driver.later(partial(driver.operations.core.cancel, calls, seq, expired))


async def _as_async(feeds: Iterable[FeedLike]) -> AsyncIterator[FeedLike]:
    """Lets the loop turn now and then, since a plain iterable never does."""
    turned = clock()
    for feed in feeds:
        yield feed
        if clock() - turned > 0.001:
            await asyncio.sleep(0)
            turned = clock()
