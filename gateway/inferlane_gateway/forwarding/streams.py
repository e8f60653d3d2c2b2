"""Ordered streams for callers that send one request at a time and each want its own outcome."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import cast

from inferlane import AsyncClient, AsyncStream, InferenceError, Result
from inferlane_gateway.forwarding.catalog import Catalog
from inferlane_schemas.errors import OVERLOADED, UNAVAILABLE
from inferlane_schemas.wire.common import Overflow

MAX_STREAMS = 2048
IDLE_S = 60.0
_MAX_REPORTS = 256


@dataclass(slots=True)
class Entry:
    """A request; or, with an InferenceError for its feed, a place in the stream for one that was bad."""

    feed: object
    meta: object = None
    deadline_ms: float | None = None
    priority: int = 0
    # Its caller often gives up, and it must then be withdrawn whatever was sent with it.
    impatient: bool = False


class Lane:
    """One stream. A single task sends, so entries keep their order whichever callers go away."""

    def __init__(self, more_is_coming: Callable[[], bool]) -> None:
        self.ended = False
        self._more_is_coming = more_is_coming
        self._idle_timer: asyncio.TimerHandle | None = None
        self._unsent: asyncio.Queue[tuple[Entry, asyncio.Future[Result]] | None] = asyncio.Queue()
        self._unanswered: deque[asyncio.Future[Result]] = deque()

    @property
    def unsent(self) -> int:
        return self._unsent.qsize()

    def submit(self, entry: Entry) -> asyncio.Future[Result]:
        future = asyncio.get_running_loop().create_future()
        self._unsent.put_nowait((entry, future))
        return future

    def report(self, error: InferenceError) -> None:
        """An entry whose outcome nobody awaits. It is left out when many are already waiting."""
        if self.unsent < _MAX_REPORTS:
            self.submit(Entry(InferenceError(error.code, error.message))).add_done_callback(
                asyncio.Future.exception
            )

    def end(self) -> None:
        if not self.ended:
            self.ended = True
            self._unsent.put_nowait(None)

    async def run(self, stream: AsyncStream) -> None:
        sender = asyncio.create_task(self._send_all(stream))
        try:
            while await self._pass_on_result(stream):
                pass
        finally:
            # If the broker closed the stream, what is left to send fails with the broker's reason.
            self.end()
            await sender

    async def _pass_on_result(self, stream: AsyncStream) -> bool:
        """One result to an iterator, since an iterator keeps its last result while it awaits the next."""
        async with aclosing(cast(AsyncGenerator[Result, None], stream.results())) as results:
            result = await anext(results, None)
        if result and not (future := self._unanswered.popleft()).done():
            future.set_result(result)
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

    async def _send(self, stream: AsyncStream, entry: Entry, future: asyncio.Future[Result]) -> None:
        self._unanswered.append(future)
        try:
            if isinstance(entry.feed, InferenceError):
                await stream.skip(meta=entry.meta, error=entry.feed)
            else:
                # The client makes its own copy, so the entry lets go of this one.
                feed, entry.feed = entry.feed, None
                await stream.send(
                    feed, meta=entry.meta, deadline_ms=entry.deadline_ms, priority=entry.priority
                )
        except (InferenceError, RuntimeError) as error:
            _fail(self._unanswered.pop(), error)

    def fail(self, error: Exception) -> None:
        self.ended = True
        while self._unanswered:
            _fail(self._unanswered.pop(), error)
        while not self._unsent.empty():
            if waiting := self._unsent.get_nowait():
                _fail(waiting[1], error)


class Streams:
    def __init__(
        self, client: AsyncClient, catalog: Catalog, has_waiting: Callable[[str, str], bool]
    ) -> None:
        """`has_waiting` says whether requests for a model and name wait for room, which keeps it open."""
        self._client = client
        self._catalog = catalog
        self._has_waiting = has_waiting
        self._lanes: dict[tuple[str, str], tuple[Lane, asyncio.Task[None]]] = {}
        # For each name that is published, the model of its stream.
        self._published: dict[str, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def lane(self, model: str, name: str, overflow: Overflow = "block", restart: bool = False) -> Lane:
        """The open stream of this model and name, or a new one. An empty name is not published."""
        lane, before = self._lanes.get((model, name), (None, None))
        if lane and restart:
            lane.end()
        if lane and not lane.ended:
            return lane
        if len(self._tasks) >= MAX_STREAMS:
            raise InferenceError(OVERLOADED, f"the gateway has {MAX_STREAMS} streams open; end some")
        lane = Lane(partial(self._has_waiting, model, name))
        task = asyncio.create_task(self._run(lane, model, name, overflow, before))
        self._lanes[model, name] = lane, task
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return lane

    async def _run(
        self, lane: Lane, model: str, name: str, overflow: Overflow, before: asyncio.Task[None] | None
    ) -> None:
        if before:
            # Opening a name again would drop what its last stream still has pending.
            await before
        if (other := self._published.get(name)) and other not in self._catalog.models:
            # The name's model has been removed, so consumers follow the name to this one.
            old_lane, old_task = self._lanes[other, name]
            old_lane.end()
            await old_task
        # Callers may use one sequence id with several models, but a name has one producer: the first.
        published = name if name and name not in self._published else None
        if published:
            self._published[published] = model
        cause: Exception = InferenceError(UNAVAILABLE, "the stream was closed")
        try:
            stream = self._client.stream(model, published, overflow=overflow)
            self._client.expect_any_size(stream)
            await lane.run(stream)
        except (InferenceError, RuntimeError) as error:
            cause = error
        finally:
            lane.fail(cause)
            if published:
                del self._published[published]
            if self._lanes[model, name][0] is lane:
                del self._lanes[model, name]

    def end_removed(self) -> None:
        for (model, _), (lane, _) in self._lanes.items():
            if not self._catalog.knows(model):
                lane.end()

    async def end_all(self, timeout_s: float) -> None:
        for lane, _ in self._lanes.values():
            lane.end()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_s)


def _fail(future: asyncio.Future[Result], error: Exception) -> None:
    if not future.done():
        future.set_exception(
            error if isinstance(error, InferenceError) else InferenceError(UNAVAILABLE, str(error))
        )
