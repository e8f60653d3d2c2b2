"""Sends each admitted request to the broker once there is room for its result.

A request that must wait stands in up to three lines: that of its connection and model, that of its sequence,
and that of the streaming call which answers in order. It is eligible when it is first in all of them. Every
line is in the order of admission, so the oldest request is always eligible and lines cannot block each other.
"""

import asyncio
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from itertools import count
from operator import itemgetter
from typing import Any

import numpy as np

from inferlane import AsyncClient, InferenceError, Result
from inferlane_gateway.forwarding.catalog import Catalog
from inferlane_gateway.forwarding.forecast import Basis, Forecast, size_of
from inferlane_gateway.forwarding.streams import Entry, Streams
from inferlane_gateway.memory.budget import OVERHEAD_BYTES, Claim, Fit, Room
from inferlane_schemas.errors import DEADLINE_EXCEEDED, UNAVAILABLE, quoted

# Small requests free a few bytes each. Those who wait are looked at for them only this often.
_SMALL_FREES_S = 0.02


@dataclass(slots=True, frozen=True)
class Place:
    """Where a request goes in an ordered stream."""

    stream: str
    first: bool = False
    last: bool = False


@dataclass(slots=True)
class Answer:
    outputs: dict[str, Any]
    error: InferenceError | None = None
    seq: int | None = None
    was_sent: bool = True
    # The hash of the model file that gave the outputs.
    version: str | None = None

    def take(self) -> dict[str, Any]:
        """Raise the error, or give the outputs away, so that they are freed when the taker drops them."""
        if self.error:
            raise InferenceError(self.error.code, self.error.message)
        outputs, self.outputs = self.outputs, {}
        return outputs


@dataclass(slots=True)
class _Progress:
    """Of a sequence that has requests at the broker."""

    running: int = 0
    last_answered: Claim | None = None


class Ticket(asyncio.Future[Answer]):
    """A request, and the future of its answer. Outside a sequence, cancelling withdraws the request."""

    claim: Claim
    model: str
    entry: Entry
    place: Place | None
    basis: Basis
    lines: list[Hashable]
    deadline: float = math.inf
    timer: asyncio.TimerHandle | None = None
    sent: asyncio.Future[Any] | None = None
    # For a request in a sequence: done once it has run, whether or not its caller is still there.
    ended: asyncio.Future[None] | None = None
    dispatcher: "Dispatcher"

    def cancel(self, msg: Any | None = None) -> bool:
        if (cancelled := super().cancel(msg)) and not self.place:
            self.dispatcher.withdraw(self, msg)
        return cancelled


class Dispatcher:
    def __init__(self, client: AsyncClient, catalog: Catalog, room: Room) -> None:
        self.streams = Streams(client, catalog, lambda model, name: (model, name) in self._lines)
        self._client = client
        self._catalog = catalog
        self._room = room
        self._loop = asyncio.get_running_loop()
        self._forecasts: dict[str, Forecast] = {}
        self._lines: dict[Hashable, OrderedDict[Ticket, None]] = {}
        # By model: the requests that wait for room alone, each with its rank.
        self._eligible: defaultdict[str, dict[Ticket, tuple[int, int]]] = defaultdict(dict)
        self._turns = count()
        self._running: Counter[str] = Counter()
        self._sequences: dict[tuple[str, str], _Progress] = {}
        self._review_soon = False
        self._review_later: asyncio.TimerHandle | None = None
        room.on_freed = self._on_freed

    def submit(
        self, claim: Claim, model: str, entry: Entry, place: Place | None = None, call: Hashable = None
    ) -> Ticket:
        """Requests with the same `call` are sent in their order. Errors come in the answer."""
        ticket = Ticket(loop=self._loop)
        ticket.dispatcher, ticket.claim, ticket.model = self, claim, model
        ticket.entry, ticket.place = entry, place
        forecast = self._forecast(model)
        ticket.basis = forecast.basis(entry.feed, size_of(entry.feed) or claim.request)
        ticket.lines = [] if call is None else [call]
        if place:
            # Senders without a name share one stream, but have no order among themselves.
            if place.stream:
                ticket.lines.append((model, place.stream))
            ticket.ended = self._loop.create_future()
            claim.keep_for(ticket.ended)
        cost = self._cost(ticket, forecast)
        if cost > OVERHEAD_BYTES:
            ticket.lines.append((claim.caller, model))
        if any(map(self._lines.__contains__, ticket.lines)) or (
            cost > OVERHEAD_BYTES and (self._eligible[model] or self._fit(ticket, cost) is not Fit.YES)
        ):
            self._enqueue(ticket)
        else:
            self._send(ticket, cost)
        return ticket

    def withdraw(self, ticket: Ticket, reason: object = None) -> None:
        if ticket.sent:
            ticket.sent.cancel(reason)
        else:
            self._dequeue(ticket)
            ticket.entry.feed = None

    def tend(self) -> None:
        """Call it every few seconds. It lets go of removed models, and of readers that stopped long ago."""
        for model in self._eligible.keys() | self._forecasts.keys():
            if self._eligible[model]:
                self._room.drop_stale(model, self._loop.time())
            elif not (self._catalog.knows(model) or self._running[model]):
                del self._eligible[model], self._running[model]
                self._forecasts.pop(model, None)
        self.streams.end_removed()

    # Waiting

    def _enqueue(self, ticket: Ticket) -> None:
        if (deadline_ms := ticket.entry.deadline_ms) is not None:
            ticket.deadline = self._loop.time() + deadline_ms / 1000
            ticket.timer = self._loop.call_at(ticket.deadline, self._expire, ticket)
        for key in ticket.lines:
            self._lines.setdefault(key, OrderedDict())[ticket] = None
        self._promote(ticket)

    def _promote(self, ticket: Ticket) -> None:
        if all(next(iter(self._lines[key])) is ticket for key in ticket.lines):
            self._eligible[ticket.model].setdefault(ticket, (-ticket.entry.priority, next(self._turns)))
            self._schedule_review()

    def _dequeue(self, ticket: Ticket) -> None:
        if ticket.timer:
            ticket.timer.cancel()
        if self._eligible[ticket.model].pop(ticket, None):
            self._schedule_review()
        for key in ticket.lines:
            del self._lines[key][ticket]
        for key in ticket.lines:
            if line := self._lines[key]:
                self._promote(next(iter(line)))
            else:
                del self._lines[key]

    def _expire(self, ticket: Ticket) -> None:
        text = (
            f"the gateway had no room for a result of model {quoted(ticket.model)} in time; "
            "read earlier answers, or raise max_pending_mb under [gateway]"
        )
        self._give_up(ticket, InferenceError(DEADLINE_EXCEEDED, text))

    def _give_up(self, ticket: Ticket, error: InferenceError) -> None:
        """End a waiting request. In a sequence it keeps its place, which needs no room."""
        if ticket.place:
            ticket.entry.feed = error
            ticket.claim.shrink()
            self._schedule_review()
        else:
            self.withdraw(ticket)
        if not ticket.done():
            ticket.set_result(Answer({}, error, was_sent=False))

    def _on_freed(self, size: int) -> None:
        if not self._lines:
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
        for ticket, _ in sorted(self._eligible[model].items(), key=itemgetter(1)):
            # Room that running requests give back is kept for the one passed over, or smaller ones would
            # starve it. With none running, only readers hold the room, and nobody waits for them needlessly.
            if passed_over and not ticket.place:
                continue
            cost = self._cost(ticket, forecast)
            fit = self._fit(ticket, cost)
            if (fit is Fit.YES and not passed_over) or self._completes_window(ticket, forecast):
                self._dequeue(ticket)
                self._send(ticket, cost)
                any_sent = True
            elif fit is Fit.ROOM_FULL and room_is_coming:
                passed_over = True
        return any_sent and not passed_over

    def _forecast(self, model: str) -> Forecast:
        info, forecast = self._catalog.infos.get(model), self._forecasts.get(model)
        if not forecast or forecast.info is not info:
            forecast = self._forecasts[model] = Forecast(info, self._room.total_bytes, self._room.jump_cost)
        return forecast

    def _cost(self, ticket: Ticket, forecast: Forecast) -> int:
        if isinstance(ticket.entry.feed, InferenceError):
            return 0
        if not forecast.windowed:
            return forecast.cost(ticket.basis)
        # Every open window keeps a request at the broker. Room for a jump in each would limit their number.
        progress = self._progress(ticket)
        return forecast.cost(ticket.basis, may_jump=bool(progress and progress.running > 1))

    def _fit(self, ticket: Ticket, cost: int) -> Fit:
        return self._room.fit_of_result(ticket.claim.caller, ticket.model, cost)

    def _progress(self, ticket: Ticket) -> _Progress | None:
        return self._sequences.get((ticket.model, ticket.place.stream)) if ticket.place else None

    def _completes_window(self, ticket: Ticket, forecast: Forecast) -> bool:
        """A window's newest item is answered only once the next has come, so the next goes without room."""
        progress = self._progress(ticket)
        if not (progress and progress.running == 1 and (forecast.windowed or not forecast.answered)):
            return False
        return not (progress.last_answered and progress.last_answered.unread)

    # Running

    def _send(self, ticket: Ticket, cost: int) -> None:
        model, place, entry = ticket.model, ticket.place, ticket.entry
        if ticket.timer:
            entry.deadline_ms = max(0.0, ticket.deadline - self._loop.time()) * 1000
        ticket.claim.reserve(model, cost)
        self._running[model] += 1
        sent: asyncio.Future[Any]
        try:
            if place:
                self._sequences.setdefault((model, place.stream), _Progress()).running += 1
                lane = self.streams.lane(model, place.stream, restart=place.first)
                sent = lane.submit(entry)
                if place.last:
                    lane.end()
            else:
                feed, entry.feed = entry.feed, None
                if not self._forecast(model).is_certain(ticket.basis):
                    self._client.expect_any_size(model)
                elif entry.impatient:
                    self._client.send_singly(model)
                sent = self._client.submit(
                    model, feed, deadline_ms=entry.deadline_ms, priority=entry.priority
                )
        except (InferenceError, RuntimeError) as error:
            sent = self._loop.create_future()
            sent.set_exception(error)
        ticket.sent = sent
        sent.add_done_callback(partial(self._finish, ticket))

    def _finish(self, ticket: Ticket, sent: asyncio.Future[Any]) -> None:
        model, ticket.sent = ticket.model, None
        self._running[model] -= 1
        if ticket.place and (progress := self._progress(ticket)):
            progress.running -= 1
            progress.last_answered = ticket.claim
            if not progress.running:
                del self._sequences[model, ticket.place.stream]
        if self._eligible[model]:
            self._schedule_review()
        if sent.cancelled():
            return
        answer = _answer_of(sent)
        size = size_of(answer.outputs)
        if not (answer.error or isinstance(ticket.entry.feed, InferenceError)):
            self._forecast(model).learn(ticket.basis, answer.outputs, size, self._loop.time())
        ticket.claim.settle(size)
        if ticket.ended:
            ticket.ended.set_result(None)
        if not ticket.done():
            ticket.set_result(answer)
        if answer.error and answer.error.code == UNAVAILABLE and not self._catalog.is_served(model):
            self._end_waiting(model, answer.error)

    def _end_waiting(self, model: str, error: InferenceError) -> None:
        """With no worker, each request in its turn would wait as long again for the same error."""
        waiting = {ticket: None for line in self._lines.values() for ticket in line if ticket.model == model}
        for ticket in waiting:
            if not ticket.timer:
                self._give_up(ticket, error)


def _answer_of(sent: asyncio.Future[Any]) -> Answer:
    try:
        if fault := sent.exception():
            if isinstance(fault, InferenceError):
                # A new error has no traceback, which would keep the request's tensors alive.
                return Answer({}, InferenceError(fault.code, fault.message))
            return Answer({}, InferenceError(UNAVAILABLE, str(fault)))
        if isinstance(result := sent.result(), Result):
            return Answer(_detached(result.outputs), result.error, result.seq, version=result.version)
        return Answer(_detached(result), version=getattr(sent, "version", None))
    except InferenceError as error:
        return Answer({}, InferenceError(error.code, error.message))


def _detached(outputs: dict[str, Any]) -> dict[str, Any]:
    """Results of one batch may be views of one buffer, and a slow reader's view would keep all of it."""
    return {name: _own(value) for name, value in outputs.items()}


def _own(value: Any) -> Any:
    if type(value) is list:
        return list(map(_own, value))
    if value is not None and type(value.base) is np.ndarray and value.base.nbytes > value.nbytes:
        return value.copy()
    return value
