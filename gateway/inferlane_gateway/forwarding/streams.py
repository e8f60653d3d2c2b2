"""Ordered streams whose requests arrive one at a time, and each need a future for their own outcome."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import cast

from inferlane import AsyncClient, AsyncStream, InferenceError, Result
from inferlane_gateway.forwarding.model_cache import ModelCache
from inferlane_schemas.errors import OVERLOADED, UNAVAILABLE
from inferlane_schemas.wire.common import Overflow

MAX_STREAMS = 2048
IDLE_S = 60.0
_MAX_REPORTS = 256


@dataclass(slots=True)
class Request:
    """What to send. A `feed` that is an InferenceError is sent as a skip, which keeps its `seq`."""

    feed: object
    deadline_ms: float | None = None
    priority: int = 0
    # Travel in a run of its own, since the client can only withdraw a whole run.
    often_cancelled: bool = False


class StreamSender:
    """Sends one stream. A single task does so, and requests keep their order even if callers go away."""

    def __init__(self, more_is_coming: Callable[[], bool]) -> None:
        self.ended = False
        self._more_is_coming = more_is_coming
        self._idle_timer: asyncio.TimerHandle | None = None
        self._unsent: asyncio.Queue[tuple[Request, asyncio.Future[Result]] | None] = asyncio.Queue()
        self._in_flight: deque[asyncio.Future[Result]] = deque()

    @property
    def unsent(self) -> int:
        return self._unsent.qsize()

    def submit(self, request: Request) -> asyncio.Future[Result]:
        """Do not cancel the future: a request cannot be withdrawn from a stream."""
        future = asyncio.get_running_loop().create_future()
        self._unsent.put_nowait((request, future))
        return future

    def report(self, error: InferenceError) -> None:
        """Send an error as a skip that nobody awaits, unless many requests are already waiting."""
        if self.unsent < _MAX_REPORTS:
            self.submit(Request(bare_error(error))).add_done_callback(asyncio.Future.exception)

    def end(self) -> None:
        if not self.ended:
            self.ended = True
            self._unsent.put_nowait(None)

    async def run(self, stream: AsyncStream) -> None:
        sending = asyncio.create_task(self._send_all(stream))
        try:
            while await self._pass_on_outcome(stream):
                pass
        finally:
            # If the broker closed the stream, what is left to send fails with the broker's reason.
            self.end()
            await sending

    async def _pass_on_outcome(self, stream: AsyncStream) -> bool:
        """Use a new iterator each time, since an iterator keeps its last result while it awaits the next."""
        async with aclosing(cast(AsyncGenerator[Result, None], stream.results())) as results:
            result = await anext(results, None)
        if result:
            self._in_flight.popleft().set_result(result)
        return result is not None

    def _end_when_idle(self) -> None:
        self._idle_timer = asyncio.get_running_loop().call_later(IDLE_S, self._on_idle)

    def _on_idle(self) -> None:
        if self._more_is_coming():
            self._end_when_idle()
        else:
            self.end()

    async def _send_all(self, stream: AsyncStream) -> None:
        while True:
            self._end_when_idle()
            waiting = await self._unsent.get()
            if self._idle_timer:
                self._idle_timer.cancel()
            if not waiting:
                await stream.end()
                return
            await self._send(stream, *waiting)
            del waiting

    async def _send(self, stream: AsyncStream, request: Request, future: asyncio.Future[Result]) -> None:
        self._in_flight.append(future)
        try:
            if isinstance(request.feed, InferenceError):
                await stream.skip(error=request.feed)
            else:
                # The client makes its own copy, so the request lets go of this one.
                feed, request.feed = request.feed, None
                await stream.send(feed, deadline_ms=request.deadline_ms, priority=request.priority)
        except (InferenceError, RuntimeError) as error:
            self._in_flight.pop().set_exception(bare_error(error))

    def fail(self, error: Exception) -> None:
        self.ended = True
        while self._in_flight:
            self._in_flight.pop().set_exception(bare_error(error))
        while not self._unsent.empty():
            if waiting := self._unsent.get_nowait():
                waiting[1].set_exception(bare_error(error))


class Streams:
    """The open streams. One stays open while `has_waiting(model, name)` reports requests for it."""

    def __init__(
        self, client: AsyncClient, models: ModelCache, has_waiting: Callable[[str, str], bool]
    ) -> None:
        self._client = client
        self._models = models
        self._has_waiting = has_waiting
        self._senders: dict[tuple[str, str], tuple[StreamSender, asyncio.Task[None]]] = {}
        # For each name that is published, the model of its stream.
        self._published: dict[str, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def open(
        self, model: str, name: str, overflow: Overflow = "block", restart: bool = False
    ) -> StreamSender:
        """The open stream of this model and name, or a new one. An empty name is not published."""
        sender, before = self._senders.get((model, name), (None, None))
        if sender and restart:
            sender.end()
        if sender and not sender.ended:
            return sender
        if len(self._tasks) >= MAX_STREAMS:
            raise InferenceError(OVERLOADED, f"the gateway has {MAX_STREAMS} streams open; end some")
        sender = StreamSender(partial(self._has_waiting, model, name))
        task = asyncio.create_task(self._run(sender, model, name, overflow, before))
        self._senders[model, name] = sender, task
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return sender

    async def _run(
        self,
        sender: StreamSender,
        model: str,
        name: str,
        overflow: Overflow,
        before: asyncio.Task[None] | None,
    ) -> None:
        if before:
            # Opening a name again would drop what its last stream still has pending.
            await before
        if (other := self._published.get(name)) and other not in self._models.listed:
            # The name's model has been removed, so consumers follow the name to this one.
            old_sender, old_task = self._senders[other, name]
            old_sender.end()
            await old_task
        # Callers may use one sequence id with several models, but a name has one producer: the first.
        published = name if name and name not in self._published else None
        if published:
            self._published[published] = model
        cause: Exception = InferenceError(UNAVAILABLE, "the stream was closed")
        try:
            stream = self._client.stream(model, published, overflow=overflow)
            self._client.expect_any_size(stream)
            await sender.run(stream)
        except (InferenceError, RuntimeError) as error:
            cause = error
        finally:
            sender.fail(cause)
            if published:
                del self._published[published]
            if self._senders[model, name][0] is sender:
                del self._senders[model, name]

    def end_removed(self) -> None:
        for (model, _), (sender, _) in self._senders.items():
            if not self._models.knows(model):
                sender.end()

    async def end_all(self, timeout_s: float) -> None:
        for sender, _ in self._senders.values():
            sender.end()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_s)


def bare_error(error: BaseException) -> InferenceError:
    """A copy without the traceback, which would keep a request's tensors alive."""
    if isinstance(error, InferenceError):
        return InferenceError(error.code, error.message)
    return InferenceError(UNAVAILABLE, str(error))
