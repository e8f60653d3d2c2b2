"""Sends each admitted request to the broker once the memory budget has room for its result.

`submit` sends most requests at once. The others pass through these states:

1. Queued. The request is in up to three queues: one for its caller and model, one for its sequence (the
   requests of a named stream), and one for its gRPC streaming call.
2. Eligible. It is first in all its queues. When memory is freed, `_review` sends those that fit, by priority.
3. Sent. `_finish` takes its outcome from the client, updates the forecast and resolves the future.

A waiting request also ends if it expires, is cancelled, or its model becomes unavailable. Every queue is in
the order of submission, so the oldest request is always eligible and the queues cannot deadlock.
"""

import asyncio
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from inferlane import AsyncClient, InferenceError, Result
from inferlane_gateway.forwarding.forecast import Forecast, SizeHint, size_of
from inferlane_gateway.forwarding.model_cache import ModelCache
from inferlane_gateway.forwarding.sequences import Key, Sequence, StreamPosition
from inferlane_gateway.forwarding.streams import RESTART_REFUSED, Request, Streams, bare_error
from inferlane_gateway.memory.budget import OVERHEAD_BYTES, MemoryBudget, Reservation, ResultFit
from inferlane_schemas.config.tables import GatewayConfig
from inferlane_schemas.errors import DEADLINE_EXCEEDED, STATE_LOST, UNAVAILABLE, quoted

# Small requests free little memory each, so they trigger a review at most this often.
_SMALL_FREES_S = 0.02
_REFRESH_S = 2.0
CALLER_LEFT = "the caller of an earlier step left without that step's response"


@dataclass(slots=True)
class Outcome:
    """How a request ended. `was_sent` is false if it ended while it waited in the gateway."""

    outputs: dict[str, Any]
    error: InferenceError | None = None
    seq: int | None = None
    was_sent: bool = True
    # The hash of the model file that gave the outputs.
    version: str | None = None
    # The sequence whose state this request has changed.
    sequence: Sequence | None = None

    def check(self) -> None:
        """Raise the error, if the request has no result to give."""
        if self.error:
            raise bare_error(self.error)
        if self.sequence and self.sequence.why_lost:
            raise self.sequence.tell(self.sequence.sender)

    def failure(self, error: InferenceError) -> InferenceError:
        """What to answer when `error` prevents a response. A step that has run must not look undone."""
        if self.error or not self.sequence:
            return bare_error(error)
        self.sequence.lose(f"a step ran, but its response failed ({error})")
        return self.sequence.tell(self.sequence.sender)

    def take(self) -> dict[str, Any]:
        """Raise the error, or return the outputs and forget them, so that the caller can free them."""
        outputs, self.outputs = self.outputs, {}
        self.check()
        return outputs


@dataclass(slots=True)
class _SequenceProgress:
    """The state of a sequence that has requests at the broker."""

    running: int = 0
    last_ended: Reservation | None = None


class PendingRequest(asyncio.Future[Outcome]):
    """A request, and the future of its outcome. Outside a sequence, cancelling withdraws the request."""

    reservation: Reservation
    model: str
    request: Request
    position: StreamPosition | None
    hint: SizeHint
    queues: list[Hashable]
    deadline: float = math.inf
    timer: asyncio.TimerHandle | None = None
    sent: asyncio.Future[Any] | None = None
    # In a sequence: done once the request has ended at the broker, even if its caller has gone.
    ended: asyncio.Future[None] | None = None
    sequence: Sequence | None = None
    forwarder: "Forwarder"

    def cancel(self, msg: Any | None = None) -> bool:
        if (cancelled := super().cancel(msg)) and not self.position:
            self.forwarder.withdraw(self, msg)
        return cancelled


class Forwarder:
    """What all protocols share: the client, the model cache, the budget and the waiting requests."""

    def __init__(self, client: AsyncClient, config: GatewayConfig) -> None:
        self.client = client
        self.models = ModelCache(client)
        self.budget = MemoryBudget(config.max_request_mb << 20, config.max_pending_mb << 20, self._on_freed)
        self.streams = Streams(client, self.models, self.budget, lambda key: key in self._queues)
        self._loop = asyncio.get_running_loop()
        self._forecasts: dict[str, Forecast] = {}
        self._queues: dict[Hashable, OrderedDict[PendingRequest, None]] = {}
        # By model: the requests that wait only for room, oldest first, each with its priority.
        self._eligible: defaultdict[str, dict[PendingRequest, int]] = defaultdict(dict)
        self._running: Counter[str] = Counter()
        self._sequences: dict[Key, _SequenceProgress] = {}
        self._review_soon = False
        self._review_later: asyncio.TimerHandle | None = None

    def submit(
        self,
        reservation: Reservation,
        model: str,
        request: Request,
        position: StreamPosition | None = None,
        call: Hashable = None,
    ) -> PendingRequest:
        """Requests with the same `call` are sent in order. Errors come in the outcome, and are not raised."""
        pending = PendingRequest(loop=self._loop)
        pending.forwarder, pending.reservation, pending.model = self, reservation, model
        pending.request, pending.position = request, position
        forecast = self._forecast(model)
        pending.hint = forecast.hint(request.feed, size_of(request.feed) or reservation.request)
        pending.queues = [] if call is None else [call]
        if position:
            # Senders without a name share one stream, but have no order among themselves.
            if position.stream:
                pending.queues.append((model, position.stream))
            pending.ended = self._loop.create_future()
            reservation.hold_until(pending.ended)
        cost = self._cost(pending, forecast)
        if cost > OVERHEAD_BYTES:
            pending.queues.append((reservation.caller, model))
        if any(map(self._queues.__contains__, pending.queues)) or (
            cost > OVERHEAD_BYTES and (self._eligible[model] or self._fit(pending, cost) is not ResultFit.YES)
        ):
            self._enqueue(pending)
        else:
            self._send(pending, cost)
        return pending

    def withdraw(self, pending: PendingRequest, reason: object = None) -> None:
        if pending.sent:
            pending.sent.cancel(reason)
        else:
            self._dequeue(pending)
            pending.request.feed = None

    def refuse_start(self, key: Key) -> None:
        """End the sequence that a refused request was to replace, so that its state is not continued."""
        last = next(reversed(self._queues.get(key, {})), None)
        if last and last.position:
            last.position = replace(last.position, last=True)
        else:
            self.streams.end(key, RESTART_REFUSED)

    async def watch(self) -> None:
        """Follow the models that the broker adds, replaces and removes, until cancelled."""
        while True:
            await asyncio.sleep(_REFRESH_S)
            with suppress(InferenceError):
                await self.models.refresh()
            self.clean_up()

    def clean_up(self) -> None:
        """Forget removed models, and drop timed-out responses that block waiting requests."""
        for model in self._eligible.keys() | self._forecasts.keys():
            if self._eligible[model]:
                self.budget.drop_stale(model, self._loop.time())
            elif not (self.models.knows(model) or self._running[model]):
                del self._eligible[model], self._running[model]
                self._forecasts.pop(model, None)
        self.streams.end_removed()

    # Waiting

    def _enqueue(self, pending: PendingRequest) -> None:
        if (deadline_ms := pending.request.deadline_ms) is not None:
            pending.deadline = self._loop.time() + deadline_ms / 1000
            pending.timer = self._loop.call_at(pending.deadline, self._expire, pending)
        for key in pending.queues:
            self._queues.setdefault(key, OrderedDict())[pending] = None
        self._promote(pending)

    def _promote(self, pending: PendingRequest) -> None:
        if all(next(iter(self._queues[key])) is pending for key in pending.queues):
            self._eligible[pending.model][pending] = pending.request.priority
            self._schedule_review()

    def _dequeue(self, pending: PendingRequest) -> None:
        if pending.timer:
            pending.timer.cancel()
        if self._eligible[pending.model].pop(pending, None) is not None:
            self._schedule_review()
        for key in pending.queues:
            del self._queues[key][pending]
        for key in pending.queues:
            if queue := self._queues[key]:
                self._promote(next(iter(queue)))
            else:
                del self._queues[key]

    def _expire(self, pending: PendingRequest) -> None:
        text = (
            f"the gateway had no room for a result of model {quoted(pending.model)} in time; "
            "read earlier responses, or raise max_pending_mb under [gateway]"
        )
        self._give_up(pending, InferenceError(DEADLINE_EXCEEDED, text))

    def _give_up(self, pending: PendingRequest, error: InferenceError) -> None:
        """End a waiting request. In a sequence it is still sent, as a skip, so that it keeps its `seq`."""
        if pending.position:
            pending.request.feed = error
            pending.reservation.shrink()
            self._schedule_review()
        else:
            self.withdraw(pending)
        if not pending.done():
            pending.set_result(Outcome({}, error, was_sent=False))

    def _on_freed(self, size: int) -> None:
        if not self._queues:
            return
        if size > OVERHEAD_BYTES:
            self._schedule_review()
        elif not self._review_later:
            self._review_later = self._loop.call_later(_SMALL_FREES_S, self._review)

    def _schedule_review(self) -> None:
        if not self._review_soon:
            self._review_soon = True
            self._loop.call_soon(self._review)

    def _review(self) -> None:
        self._review_soon = False
        if self._review_later:
            self._review_later.cancel()
            self._review_later = None
        for model in list(self._eligible):
            while self._eligible[model] and self._send_what_fits(model):
                pass

    def _send_what_fits(self, model: str) -> bool:
        forecast, any_sent, passed_over = self._forecast(model), False, False
        room_is_coming = self._running[model] and not forecast.windowed
        for pending in sorted(self._eligible[model], key=self._eligible[model].__getitem__, reverse=True):
            # Once a request is passed over, later ones wait too, or smaller ones would starve it. This holds
            # only while sent requests will free room: nobody should wait for a reader that may have stopped.
            if passed_over and not pending.position:
                continue
            cost = self._cost(pending, forecast)
            fit = self._fit(pending, cost)
            if (fit is ResultFit.YES and not passed_over) or self._completes_window(pending, forecast):
                self._dequeue(pending)
                self._send(pending, cost)
                any_sent = True
            elif fit is ResultFit.BUDGET_FULL and room_is_coming:
                passed_over = True
        return any_sent and not passed_over

    def _forecast(self, model: str) -> Forecast:
        info, forecast, budget = self.models.infos.get(model), self._forecasts.get(model), self.budget
        if not forecast or forecast.info is not info:
            forecast = self._forecasts[model] = Forecast(info, budget.total_bytes, budget.unknown_size_cost)
        return forecast

    def _cost(self, pending: PendingRequest, forecast: Forecast) -> int:
        if isinstance(pending.request.feed, InferenceError):
            return 0
        if not forecast.windowed:
            return forecast.cost(pending.hint)
        # Each open window keeps one request at the broker. Reserving extra for it would cap open windows.
        progress = self._progress(pending)
        return forecast.cost(pending.hint, may_grow=bool(progress and progress.running > 1))

    def _fit(self, pending: PendingRequest, cost: int) -> ResultFit:
        return self.budget.fit_of_result(pending.reservation.caller, pending.model, cost)

    def _progress(self, pending: PendingRequest) -> _SequenceProgress | None:
        return self._sequences.get((pending.model, pending.position.stream)) if pending.position else None

    def _completes_window(self, pending: PendingRequest, forecast: Forecast) -> bool:
        """A window's newest request ends only when the next arrives, so the next is sent without room."""
        progress = self._progress(pending)
        if not (progress and progress.running == 1 and (forecast.windowed or not forecast.has_result)):
            return False
        return not (progress.last_ended and progress.last_ended.unread)

    # Sending

    def _send(self, pending: PendingRequest, cost: int) -> None:
        model, position, request = pending.model, pending.position, pending.request
        if pending.timer:
            request.deadline_ms = max(0.0, pending.deadline - self._loop.time()) * 1000
        pending.reservation.expect_result(model, cost)
        self._running[model] += 1
        sent: asyncio.Future[Any]
        try:
            if position:
                self._sequences.setdefault((model, position.stream), _SequenceProgress()).running += 1
                is_awaited = not (pending.done() or isinstance(request.feed, InferenceError))
                sender = self.streams.open(model, position, is_awaited=is_awaited)
                sent = sender.submit(request)
                if position.stream:
                    pending.sequence = sender.sequence
                if position.last:
                    sender.sequence.end("it has ended with sequence_end")
            else:
                feed, request.feed = request.feed, None
                if not self._forecast(model).is_certain(pending.hint):
                    self.client.expect_any_size(model)
                elif request.often_cancelled:
                    self.client.send_singly(model)
                sent = self.client.submit(
                    model,
                    feed,
                    deadline_ms=request.deadline_ms,
                    priority=request.priority,
                    detect=request.detect,
                )
        except (InferenceError, RuntimeError) as error:
            sent = self._loop.create_future()
            sent.set_exception(error)
        pending.sent = sent
        sent.add_done_callback(partial(self._finish, pending))

    def _finish(self, pending: PendingRequest, sent: asyncio.Future[Any]) -> None:
        model, pending.sent = pending.model, None
        self._running[model] -= 1
        if pending.position and (progress := self._progress(pending)):
            progress.running -= 1
            progress.last_ended = pending.reservation
            if not progress.running:
                del self._sequences[model, pending.position.stream]
        if self._eligible[model]:
            self._schedule_review()
        if sent.cancelled():
            return
        outcome = _outcome_of(sent)
        size = size_of(outcome.outputs)
        if not (outcome.error or isinstance(pending.request.feed, InferenceError)):
            self._forecast(model).learn(pending.hint, outcome.outputs, size, self._loop.time())
        pending.reservation.set_unread(size)
        if pending.ended:
            pending.ended.set_result(None)
        has_changed_state = not outcome.error or outcome.error.code == STATE_LOST
        if has_changed_state and self.models.may_have_state(model):
            outcome.sequence = pending.sequence
        if not pending.done():
            pending.set_result(outcome)
        elif outcome.sequence:
            outcome.sequence.lose(CALLER_LEFT)
        if outcome.error and outcome.error.code == UNAVAILABLE and not self.models.is_served(model):
            self._end_waiting(model, outcome.error)

    def _end_waiting(self, model: str, error: InferenceError) -> None:
        """Fail the model's waiting requests that have no deadline. Each would only time out in its turn."""
        for pending in dict.fromkeys(chain.from_iterable(self._queues.values())):
            if pending.model == model and not pending.timer:
                self._give_up(pending, error)


def _outcome_of(sent: asyncio.Future[Any]) -> Outcome:
    try:
        if failure := sent.exception():
            return Outcome({}, bare_error(failure))
        if isinstance(result := sent.result(), Result):
            return Outcome(_detached(result.outputs), result.error, result.seq, version=result.version)
        return Outcome(_detached(result), version=getattr(sent, "version", None))
    except InferenceError as error:
        return Outcome({}, bare_error(error))


def _detached(value: Any) -> Any:
    """Copy outputs that are views of a batch's buffer, or one slow reader would keep the whole buffer."""
    if isinstance(value, dict):
        return {name: _detached(output) for name, output in value.items()}
    if type(value) is list:
        return list(map(_detached, value))
    if value is not None and type(value.base) is np.ndarray and value.base.nbytes > value.nbytes:
        return value.copy()
    return value
