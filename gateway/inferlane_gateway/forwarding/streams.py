"""Ordered streams whose requests arrive one at a time, and each need a future for their own outcome."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import cast

from inferlane import AsyncClient, AsyncStream, InferenceError, Result
from inferlane_gateway.forwarding.model_cache import ModelCache
from inferlane_gateway.forwarding.sequences import EndedSequences, Key, Sequence, StreamPosition
from inferlane_gateway.memory.budget import STOPPING, MemoryBudget
from inferlane_schemas.errors import OVERLOADED, UNAVAILABLE
from inferlane_schemas.wire.common import PIPELINE, Overflow
from inferlane_schemas.wire.detection import DetectLike

MAX_STREAMS = 2048
IDLE_S = 60.0
_MAX_REPORTS = 256
RESTART_REFUSED = "a sequence_start ended it, and was then refused"
_REMOVED = "the model was out of service"


@dataclass(slots=True)
class Request:
    """What to send. A `feed` that is an InferenceError is sent as a skip, which keeps its `seq`."""

    feed: object
    deadline_ms: float | None = None
    priority: int = 0
    # Travel in a run of its own, since the client can only withdraw a whole run.
    often_cancelled: bool = False
    # In a stream: leave no state for the next request.
    end_segment: bool = False
    # Outside a stream: ask for boxes.
    detect: DetectLike = False


class StreamSender:
    """Sends one stream. A single task does so, and requests keep their order even if callers go away.

    The stream ends with its `sequence`. It ends by itself once it has been quiet for `IDLE_S`, unless
    `is_in_use` objects. That function is told whether any request is in flight.
    """

    def __init__(
        self,
        key: Key,
        sender: Hashable,
        on_end: Callable[[Sequence], None],
        is_in_use: Callable[[bool], bool],
    ) -> None:
        self.sequence = Sequence(key, sender, self._end)
        self._on_end = on_end
        self._is_in_use = is_in_use
        self._loop = asyncio.get_running_loop()
        self._last_active = self._loop.time()
        self._idle_timer = self._loop.call_later(IDLE_S, self._end_if_idle)
        self._unsent: asyncio.Queue[tuple[Request, asyncio.Future[Result]] | None] = asyncio.Queue()
        self._in_flight: deque[asyncio.Future[Result]] = deque()

    @property
    def unsent(self) -> int:
        return self._unsent.qsize()

    def submit(self, request: Request) -> asyncio.Future[Result]:
        """Do not cancel the future: a request cannot be withdrawn from a stream."""
        future, self._last_active = self._loop.create_future(), self._loop.time()
        self._unsent.put_nowait((request, future))
        return future

    def report(self, error: InferenceError) -> None:
        """Send an error as a skip that nobody awaits, unless many requests are already waiting."""
        if self.unsent < _MAX_REPORTS:
            self.submit(Request(bare_error(error))).add_done_callback(asyncio.Future.exception)

    def _end(self) -> None:
        self._idle_timer.cancel()
        self._unsent.put_nowait(None)
        self._on_end(self.sequence)

    def _end_if_idle(self) -> None:
        if self.unsent or self._is_in_use(bool(self._in_flight)):
            self._last_active = self._loop.time()
        if (left_s := self._last_active + IDLE_S - self._loop.time()) > 0:
            self._idle_timer = self._loop.call_later(left_s, self._end_if_idle)
        else:
            self.sequence.end(f"it was idle for {IDLE_S:g} s")

    async def run(self, stream: AsyncStream, after_step: Callable[[], Awaitable[None]]) -> None:
        """`after_step` is awaited for each outcome without an error, before that is passed on."""
        sending = asyncio.create_task(self._send_all(stream))
        try:
            while await self._pass_on_outcome(stream, after_step):
                pass
        finally:
            # If the broker closed the stream, what is left to send fails with the broker's reason.
            self.sequence.end("the broker closed its stream")
            await sending

    async def _pass_on_outcome(self, stream: AsyncStream, after_step: Callable[[], Awaitable[None]]) -> bool:
        """Use a new iterator each time, since an iterator keeps its last result while it awaits the next."""
        async with aclosing(cast(AsyncGenerator[Result, None], stream.results())) as results:
            result = await anext(results, None)
        if result:
            if not result.error:
                await after_step()
            self._last_active = self._loop.time()
            self._in_flight.popleft().set_result(result)
        return result is not None

    async def _send_all(self, stream: AsyncStream) -> None:
        while waiting := await self._unsent.get():
            await self._send(stream, *waiting)
            del waiting
        await stream.end()

    async def _send(self, stream: AsyncStream, request: Request, future: asyncio.Future[Result]) -> None:
        self._in_flight.append(future)
        try:
            if isinstance(request.feed, InferenceError):
                await stream.skip(error=request.feed)
            else:
                # The client makes its own copy, so the request lets go of this one.
                feed, request.feed = request.feed, None
                await stream.send(
                    feed,
                    deadline_ms=request.deadline_ms,
                    priority=request.priority,
                    end_segment=request.end_segment,
                )
        except (InferenceError, RuntimeError) as error:
            self._in_flight.pop().set_exception(bare_error(error))

    def fail(self, error: Exception) -> None:
        self.sequence.end(f"its stream failed ({error})")
        while self._in_flight:
            self._in_flight.pop().set_exception(bare_error(error))
        while not self._unsent.empty():
            if waiting := self._unsent.get_nowait():
                waiting[1].set_exception(bare_error(error))


class Streams:
    """The open streams. One stays open while `has_waiting(key)` reports requests for it."""

    def __init__(
        self,
        client: AsyncClient,
        models: ModelCache,
        budget: MemoryBudget,
        has_waiting: Callable[[Key], bool],
    ) -> None:
        self._client = client
        self._models = models
        self._budget = budget
        self._has_waiting = has_waiting
        self._senders: dict[Key, tuple[StreamSender, asyncio.Task[None]]] = {}
        self._ended = EndedSequences()
        # For each name that is published, the key of its stream.
        self._published: dict[str, Key] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def open(
        self, model: str, position: StreamPosition, overflow: Overflow = "block", is_awaited: bool = True
    ) -> StreamSender:
        """The stream for a request: the open one of its model and name, or a new one.

        Raises `state_lost` if the request continues a state that is gone. That counts as telling the caller,
        provided that the request `is_awaited`. An empty name is not published.
        """
        key, may_have_state = (model, position.stream), self._models.may_have_state(model)
        sender, before = self._senders.get(key, (None, None))
        if sender and position.first:
            # The reason is forgotten below, unless the new stream cannot be opened.
            sender.sequence.end(RESTART_REFUSED)
        elif sender and may_have_state and position.stream and sender.sequence.sender != position.sender:
            sender.sequence.end("another connection has sent under its name; give each sender its own")
        if sender and not sender.sequence.why_ended:
            return sender
        missed = self._ended.missed_by(model, position) if may_have_state else None
        if missed and self._models.has_state(model):
            raise missed.tell(position.sender) if is_awaited and not position.last else missed.error()
        if len(self._tasks) >= MAX_STREAMS:
            raise InferenceError(OVERLOADED, f"the gateway has {MAX_STREAMS} streams open; end some")
        self._ended.forget(key)
        sender = StreamSender(key, position.sender, self._ended.add, partial(self._is_in_use, key))
        task = asyncio.create_task(self._run(sender, overflow, before, missed))
        self._senders[key] = sender, task
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return sender

    def _is_in_use(self, key: Key, has_in_flight: bool) -> bool:
        """A slow step keeps its state. A pipeline's does not, as its window may be waiting for the end."""
        info = self._models.infos.get(key[0])
        is_stepping = has_in_flight and info is not None and info.stateful and info.provider != PIPELINE
        return is_stepping or self._has_waiting(key)

    async def _run(
        self,
        sender: StreamSender,
        overflow: Overflow,
        before: asyncio.Task[None] | None,
        missed: Sequence | None,
    ) -> None:
        key = sender.sequence.key
        model, name = key[0], str(key[1])
        if before:
            # Opening a name again would drop what its last stream still has pending.
            await before
        if (other := self._published.get(name)) and other[0] not in self._models.listed:
            # The name's model has been removed, so consumers follow the name to this one.
            old_sender, old_task = self._senders[other]
            old_sender.sequence.end(_REMOVED)
            await old_task
        # Callers may use one sequence id with several models, but a name has one producer: the first.
        published = name if name and name not in self._published else None
        if published:
            self._published[published] = key
        cause: Exception = InferenceError(UNAVAILABLE, "the stream was closed")
        try:
            stream = self._client.stream(model, published, overflow=overflow)
            self._client.expect_any_size(stream)
            await sender.run(stream, partial(self._check_state, sender.sequence, stream, missed))
        except (InferenceError, RuntimeError) as error:
            cause = error
        finally:
            sender.fail(cause)
            self._budget.count_state(sender.sequence, 0)
            if published:
                del self._published[published]
            if self._senders[key][0] is sender:
                del self._senders[key]

    async def _check_state(self, sequence: Sequence, stream: AsyncStream, missed: Sequence | None) -> None:
        """After a step has run. `missed` is what the stream should have continued, if its model has state."""
        model = sequence.key[0]
        await self._models.describe(model)
        if missed and self._models.may_have_state(model):
            sequence.lose(missed.why_lost or missed.why_ended)
        if not self._budget.count_state(sequence, stream.state_bytes):
            sequence.lose(
                "the gateway has no room for it; end other sequences, or raise max_pending_mb under [gateway]"
            )

    def end(self, key: Key, why: str) -> None:
        if key in self._senders:
            self._senders[key][0].sequence.end(why)

    def end_removed(self) -> None:
        for key in self._senders:
            if not self._models.knows(key[0]):
                self.end(key, _REMOVED)

    async def end_all(self, timeout_s: float) -> None:
        for key in self._senders:
            self.end(key, STOPPING)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_s)


def bare_error(error: BaseException) -> InferenceError:
    """A copy without the traceback, which would keep a request's tensors alive."""
    if isinstance(error, InferenceError):
        return InferenceError(error.code, error.message)
    return InferenceError(UNAVAILABLE, str(error))
