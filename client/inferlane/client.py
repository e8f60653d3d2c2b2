"""`Client`, for threads."""

import math
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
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
from inferlane_schemas.wire.detection import DetectLike


class Client:
    """A client of one service. Threads may share it, and it connects and reconnects by itself.

    Leaving `with` calls `close`, which after Ctrl-C waits only 1 s. A closed client raises `RuntimeError`,
    and so does one that a forked child has inherited.

    Args:
        endpoint: A broker's endpoint, or a list of several. A host name stands for each of its addresses.
        secret_key: This client's key file, for a broker that uses keys.
        broker_key: The broker's public key file.
        unavailable_after_s: A request with no deadline ends as `unavailable` after so long without a broker.
        shared_memory_mb: The shared memory for large tensors to a broker on this host. 0 turns it off.

    Raises:
        ValueError: An argument or a key file is invalid.
        OSError: The process is out of file descriptors.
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
        """Wait until a worker serves `model`, or every model. Raises `InferenceError` after `timeout_s`."""
        self._driver.run(self._operations.wait_ready(model, timeout_s))

    @property
    def max_request_bytes(self) -> int:
        """The broker's limit on one request. Until a broker has answered, none is assumed."""
        return self._operations.core.limits.request_bytes

    def status(self, timeout_s: float | None = None) -> dict[str, Any]:
        """The service's models, workers and streams, as `inferlane status --json` prints them.

        Raises `InferenceError` if no broker answers within `timeout_s`, by default `unavailable_after_s`.
        """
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
        detect: DetectLike = False,
    ) -> dict[str, Array]:
        """Send one request, and return the model's outputs by name.

        Args:
            model: The name of a model or pipeline.
            feed: Arrays by input name, batch axis included, or one bare array for a model with one input.
                A value may also be a `Frame` or a list. Nothing is cast. Arrays may be reused after the call.
            deadline_ms: With no answer by then, the request ends as `deadline_exceeded` and never runs later.
            priority: Higher goes first.
            key: A string or integer, by which a pipeline's join matches requests.
            top: Return only the `index` and `score` of this many of each row's highest scores.
            detect: Return a detector's `boxes`, `score`, `index` and `row`. A dict overrides keys of the
                model's `detect` table.

        Raises:
            InferenceError: The request ended without a result.
            ValueError: A keyword is out of range.
        """
        deadline = deadline_of(deadline_ms, clock())
        result = self._driver.run(
            self._operations.infer(model, feed, terms_of(priority, key, top, detect), deadline)
        )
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
        detect: DetectLike = False,
    ) -> Future[dict[str, Array]]:
        """Like `infer`, but return a future of the outputs. It waits if too many requests are pending.

        Cancelling the future withdraws the request. Callbacks run on the client's thread, and must not block.
        """
        driver, operations, future = self._driver, self._operations, CallFuture(self._driver)
        terms, deadline = terms_of(priority, key, top, detect), deadline_of(deadline_ms, clock())
        driver.check_usable()
        stream = operations.core.unordered.get(model)
        try:
            if not stream or (seq := driver.append_call(stream, feed, terms, deadline, future.reply)) is None:
                stream, seq = driver.run(operations.call(model, feed, terms, deadline, future.reply))
        except InferenceError as error:
            future.set_exception(error)
        else:
            future.withdraw = partial(operations.core.cancel, stream, seq)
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
        detect: DetectLike = False,
        max_pending: int | None = None,
    ) -> Iterator[Result]:
        """Yield a `Result` for each feed, in order, reading at most `max_pending` (2048) feeds ahead.

        The keywords are those of `infer`, and a deadline counts from reading its feed. A failed request gives
        a result with an `error`. An exception from `feeds` is raised after the results that precede it.
        """
        driver, operations, terms = self._driver, self._operations, terms_of(priority, key, top, detect)
        # A signal handler may raise after the stream is opened and before `do` has returned it.
        opened: list[OrderedStream] = []
        try:
            driver.do(lambda: opened.append(operations.open_map(model, max_pending, terms, deadline_ms)))
            stream = opened[0]
            inbox, source, fault = stream.inbox, iter(feeds), None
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
                if driver.append(stream, feed, terms, deadline) is None:
                    driver.run(operations.send_or_fail(stream, feed, deadline))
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
                # This is `close_when_idle` without a call, at which a handler could raise and skip both.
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
        detect: DetectLike = False,
    ) -> Stream:
        """Open an ordered stream of requests to `model`. The keywords of `infer` apply to each request.

        Args:
            name: The name by which consumers can subscribe. One producer holds a name at a time.
            overflow: What happens with `max_pending` requests unanswered: `send` waits (`"block"`) or raises
                (`"reject"`), or the oldest request that no worker has ends as `dropped` (`"drop_oldest"`).
            max_pending: By default 2048, or 8 under `"drop_oldest"`.
            results: False leaves the results to consumers. The first error of each kind is then logged.

        Raises `ValueError` for a bad keyword. The broker's refusals come later, as errors of the requests.
        """
        arguments = (
            model,
            name,
            results,
            overflow,
            max_pending,
            terms_of(priority, key, top, detect),
            deadline_ms,
        )
        return self._driver.do(lambda: Stream(self, self._driver, self._operations.open(*arguments)))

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
        """Receive the results of the named stream until it ends. The subscription may precede its producer.

        Args:
            from_seq: Start there, from the broker's replay buffer, and not from the present.
            epoch: The `Result.epoch` that `from_seq` belongs to, by default the latest.
            lossless: Slow the producer down rather than miss results.
            follow: Go on after the stream's end, with the name's next producer.
            timeout_s: The longest wait for one result.

        Raises `ValueError` for a bad keyword, and `InferenceError` if no broker accepts the subscription.
        """
        made: list[Subscription] = []

        def subscribing() -> Steps[Subscription]:
            state = self._operations.subscribe(stream, from_seq, epoch, lossless, follow)
            made.append(Subscription(self, self._driver, state, timeout_s))
            yield from self._operations.until_active(state)
            return made[0]

        try:
            return self._driver.run(subscribing())
        except BaseException:
            # A traceback keeps the subscription alive, and a lossless one would hold up its producer.
            if made:
                made[0].close()
            raise

    def close(self, timeout_s: float | None = None) -> None:
        """Wait for all outcomes and disconnect. Requests pending after `timeout_s` end as `unavailable`."""
        self._driver.close(timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.close(1.0 if isinstance(error, KeyboardInterrupt) else None)
