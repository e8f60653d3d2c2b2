"""`Client`, for threads."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from inferlane._core.operations import Key, Steps, deadline_of, error_of, terms_of
from inferlane._io.connections import Connections, clock
from inferlane._io.future import CallFuture
from inferlane._io.signals import shield
from inferlane._io.thread_driver import ThreadDriver
from inferlane._producer.ordered import OrderedStream
from inferlane._producer.packing import FeedLike
from inferlane.result import Result
from inferlane.stream import Stream, Subscription
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.config.tables import CLIENT_ENDPOINT
from inferlane_schemas.errors import InferenceError
from inferlane_schemas.wire.common import Overflow


class Client:
    """A connection to a service. Safe to share between threads; connects, and reconnects, by itself.

    `endpoint` is a broker's, or a list of several; a host name stands for each of its addresses.
    `secret_key` is this client's key file and `broker_key` the broker's public one. A request with no
    deadline ends as `unavailable` after `unavailable_after_s` without a broker. Large tensors reach a
    broker on the same host through up to `shared_memory_mb` of shared memory.
    """

    def __init__(
        self,
        endpoint: str | list[str] | tuple[str, ...] = CLIENT_ENDPOINT,
        *,
        secret_key: str | Path | None = None,
        broker_key: str | Path | None = None,
        unavailable_after_s: float = 10.0,
        shared_memory_mb: float = 64,
    ) -> None:
        def connect() -> None:
            self._driver = ThreadDriver(
                Connections(endpoint, secret_key, broker_key, unavailable_after_s, shared_memory_mb)
            )
            self._operations = self._driver.operations
            weakref.finalize(self, self._driver.close_soon).atexit = False

        shield.call(connect)

    def wait_ready(self, model: str | None = None, timeout_s: float = 30.0) -> None:
        """Return once a worker serves the model (or every model), or raise InferenceError."""
        self._driver.run(self._operations.wait_ready(model, timeout_s))

    def status(self, timeout_s: float | None = None) -> dict[str, Any]:
        """The service's models, workers and streams, as `inferlane status --json` prints them."""
        return self._driver.run(self._operations.status_dict(timeout_s))

    def infer(
        self,
        model: str,
        feed: FeedLike,
        *,
        deadline_ms: float | None = None,
        priority: int = 0,
        key: Key = None,
        top: int | None = None,
    ) -> dict[str, Array]:
        """Run one request and return the model's outputs, or raise InferenceError."""
        deadline = deadline_of(deadline_ms, clock())
        result = self._driver.run(self._operations.infer(model, feed, terms_of(priority, key, top), deadline))
        if error := result.error:
            raise error
        return result.outputs

    def submit(
        self,
        model: str,
        feed: FeedLike,
        *,
        deadline_ms: float | None = None,
        priority: int = 0,
        key: Key = None,
        top: int | None = None,
    ) -> Future[dict[str, Array]]:
        """Like `infer`, without waiting. Callbacks run on the client's thread, and must not block."""
        driver, operations, future = self._driver, self._operations, CallFuture(self._driver)
        terms, deadline = terms_of(priority, key, top), deadline_of(deadline_ms, clock())
        driver.check_usable()
        calls = operations.core.unordered.get(model)
        try:
            if not calls or (seq := driver.join_call(calls, feed, terms, deadline, future.reply)) is None:
                calls, seq = driver.run(operations.call(model, feed, terms, deadline, future.reply))
        except InferenceError as error:
            future.set_exception(error)
        else:
            future.withdraw = partial(operations.core.cancel, calls, seq)
        return future

    def map(
        self,
        model: str,
        feeds: Iterable[FeedLike],
        *,
        deadline_ms: float | None = None,
        priority: int = 0,
        key: Key = None,
        top: int | None = None,
        max_pending: int | None = None,
    ) -> Iterator[Result]:
        """Yield a result for each feed, in order, reading at most `max_pending` feeds ahead."""
        driver, operations, terms = self._driver, self._operations, terms_of(priority, key, top)
        deadline_of(deadline_ms, 0.0)
        # A signal handler may raise after the stream is opened and before `do` has returned it.
        opened: list[OrderedStream] = []
        try:
            driver.do(lambda: opened.append(operations.open(model, None, True, "block", max_pending)))
            stream = opened[0]
            inbox, fault = stream.inbox, None
            source = iter(feeds)
            while not stream.closed:
                try:
                    feed = next(source)
                except StopIteration:
                    break
                except Exception as error:
                    # The results so far are still owed.
                    fault = error
                    break
                deadline = math.inf if deadline_ms is None else deadline_of(deadline_ms, clock())
                if driver.join(stream, feed, terms, deadline) is None:
                    driver.run(operations.send_or_fail(stream, feed, terms, deadline))
                while inbox.unread or (stream.full and not inbox.ended):
                    yield from driver.run(operations.read_run(stream, or_room=True))
            refusal = stream.closed
            driver.do(lambda: operations.end(stream))
            while results := driver.run(operations.read_run(stream)):
                yield from results
            if fault:
                raise fault
            if refusal:
                raise error_of(refusal)
        finally:
            if opened:
                # Should a handler's exception prevent the chore, the stream closes once it is idle.
                opened[0].keep_s = 0.0
                driver.later(partial(operations.abandon, opened[0]))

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
    ) -> Stream:
        """Open an ordered stream. Consumers can subscribe to one that has a name."""
        terms = terms_of(priority, key, top)
        deadline_of(deadline_ms, 0.0)

        def open_stream() -> Stream:
            state = self._operations.open(model, name, results, overflow, max_pending)
            stream = Stream(self, self._driver, state, deadline_ms, terms)
            weakref.finalize(stream, setattr, state, "keep_s", 0.0)
            return stream

        return self._driver.do(open_stream)

    def subscribe(
        self,
        stream: str,
        *,
        from_seq: int | None = None,
        epoch: str | None = None,
        lossless: bool = False,
        follow: bool = False,
        timeout_s: float | None = None,
    ) -> Subscription:
        """Receive a named stream's results, from now or from `from_seq`, until it ends."""
        driver, operations = self._driver, self._operations

        def subscribing() -> Steps[Subscription]:
            state = operations.subscribe(stream, from_seq, epoch, lossless, follow)
            subscription = Subscription(self, driver, state, timeout_s)
            weakref.finalize(subscription, driver.later, partial(operations.core.unsubscribe, state))
            made.append(subscription)
            yield from operations.until_active(state)
            return subscription

        made: list[Subscription] = []
        try:
            return driver.run(subscribing())
        except BaseException:
            # A traceback keeps the subscription alive, and a lossless one would hold up its producer.
            if made:
                made[0].close()
            raise

    def close(self, timeout_s: float | None = None) -> None:
        """Wait for the outcomes of all that was sent, at most `timeout_s`, then disconnect."""
        self._driver.close(timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close(1.0 if isinstance(error, KeyboardInterrupt) else None)
