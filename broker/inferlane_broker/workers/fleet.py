"""Takes the workers' messages, and decides which workers are alive.

A worker joins with `Register`, and is responsive while it sends messages or heartbeats. Its Python code
cannot send while some call holds the GIL, so it has a second connection, its pulse, which ZeroMQ's C code
answers. A worker that misses heartbeats is unresponsive: it keeps its jobs but gets no more, until its next
message. After `Goodbye` it is leaving: its offers are withdrawn, and it finishes its jobs.

A worker is lost when it and its pulse are silent for `worker_timeout_s`, when a send to it fails, or when it
breaks the protocol. `Recovery` then retries its jobs, and no later answer from it is accepted.
"""

import math
from collections import deque
from typing import NamedTuple

from inferlane_broker.capacity.outbox import Outbox
from inferlane_broker.pipelines.function_calls import Caller
from inferlane_broker.pipelines.registry import PipelineRegistry
from inferlane_broker.scheduling.dispatch import Dispatcher
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_broker.scheduling.worker_state import WorkerState
from inferlane_broker.workers.offers import EditFits, Offers
from inferlane_schemas.config.tables import BrokerConfig
from inferlane_schemas.errors import ProtocolError
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import (
    Failure,
    Goodbye,
    Heartbeat,
    Reset,
    SegmentRef,
    Share,
    Shared,
    Welcome,
)
from inferlane_schemas.wire.worker import DIALECT, Answers, Call, FromWorker, Pulse, Register, Stuck
from inferlane_transport.segments import Attach

# After this many missed heartbeats a worker's pulse is checked. After twice as many it gets no new work.
_DOUBT_AFTER_BEATS = 1.25
# A pulse may connect before its worker does. At least this many unclaimed pulses are remembered.
_SPARE_PULSES = 1024


class WorkerEvent(NamedTuple):
    """A worker `joined`, `left`, was `lost`, fell `silent` (and may run on), or was `refused` or put on
    `standby`. A `misfit` is a pipeline that does not fit its models."""

    kind: str
    name: str
    pid: int
    detail: str


class Fleet:
    def __init__(
        self,
        config: BrokerConfig,
        tracker: Tracker,
        dispatcher: Dispatcher,
        pipelines: PipelineRegistry,
        outbox: Outbox,
        edit_fits: EditFits,
        attach: Attach,
    ) -> None:
        self._attach = attach
        self.events: deque[WorkerEvent] = deque()
        self.beat_s = config.worker_timeout_s / 5
        # An empty segment, by which a worker learns whether it can map those that the broker holds.
        self.probe: SegmentRef | None = None
        self._config = config
        self._limits = config.limits()
        self._tracker = tracker
        self._dispatcher = dispatcher
        self._outbox = outbox
        self.offers = Offers(dispatcher, pipelines, outbox, edit_fits, self._announce)
        self._decoder = codec.from_worker()
        self._callers: dict[bytes, Caller] = {}
        # For each token, the connection of that pulse and when it last came back.
        self._pulses: dict[str, tuple[bytes, float]] = {}

    def on_message(self, peer: bytes, parts: Parts, now: float) -> bool:
        """Returns whether offers may have changed. Drops the worker before raising ProtocolError."""
        if worker := self._dispatcher.workers.get(peer):
            worker.hear(now)
            if worker.unresponsive:
                self._dispatcher.set_unresponsive(worker, False)
        try:
            message, payload = self._decoder.decode(parts)
            if worker and isinstance(message, Answers):
                self._dispatcher.on_answers(worker, message, payload, now)
            elif isinstance(message, Register) and (worker or not message.again):
                self._on_register(peer, message, now)
                return True
            elif isinstance(message, Pulse):
                self._on_pulse(peer, message.token, now)
            elif worker:
                self._on_other(worker, message, payload, now)
                return isinstance(message, Goodbye)
            else:
                self._outbox.to_worker(peer, Reset())
        except ProtocolError as error:
            if worker:
                self.lose(worker, f"it broke the protocol: {error}", now)
            self._outbox.to_worker(peer, Reset())
            raise
        return False

    def _on_other(self, worker: WorkerState, message: FromWorker, payload: Parts, now: float) -> None:
        match message:
            case Call():
                self._callers[worker.peer].on_call(message, payload, now)
            case Shared() | Heartbeat():
                worker.on_report(message)
            case Share():
                worker.segment = self._attach(message.segment)
                self._outbox.to_worker(worker.peer, Shared(worker.segment is not None))
            case Stuck():
                self._dispatcher.on_stuck(worker, message, now)
            case Goodbye():
                self.offers.withdraw_all(worker, now + self._config.unavailable_after_s, now)
                self._outbox.to_worker(worker.peer, Goodbye())

    def _on_register(self, peer: bytes, registration: Register, now: float) -> None:
        if peer not in self._dispatcher.workers:
            beat_ms, silence_ms = self.beat_s * 1000, self._config.client_timeout_s * 1000
            welcome = Welcome(beat_ms, silence_ms, self._limits, self.probe, dialect=DIALECT)
            self._outbox.welcome_worker(peer, welcome)
            if registration.dialect != DIALECT:
                # The worker learns the same from the welcome.
                why = "worker and broker are of different releases; install the same one for both"
                self._announce("refused", registration, why)
                return
            self._announce("joined", registration, registration.device)
            self._callers[peer] = Caller(peer, self._tracker, self._outbox, self._limits)
        worker = self._dispatcher.register(peer, registration, now)
        if not worker.leaving:
            self.offers.replace(worker, registration.offers, now + self._config.unavailable_after_s, now)

    def _on_pulse(self, peer: bytes, token: str, now: float) -> None:
        self._pulses[token] = (peer, now)
        if len(self._pulses) > len(self._dispatcher.workers) + 2 * _SPARE_PULSES:
            used = {worker.registration.pulse for worker in self._dispatcher.workers.values()}
            for spare in [each for each in self._pulses if each not in used][:-_SPARE_PULSES]:
                del self._pulses[spare]

    def _announce(self, kind: str, worker: Register | None, detail: str) -> None:
        name, pid = (worker.name, worker.pid) if worker else ("", 0)
        self.events.append(WorkerEvent(kind, name, pid, detail))

    def fail_calls_to(self, model: str, failure: Failure, now: float) -> None:
        for caller in self._callers.values():
            caller.fail_calls_to(model, failure, now)

    def lose(self, worker: WorkerState, why: str, now: float, kind: str = "lost") -> None:
        if worker.leaving and not worker.dispatched_jobs:
            kind = "left"
        else:
            self._dispatcher.stats.count_restart()
        self._announce(kind, worker.registration, why)
        # Its requests are blamed first, since the withdrawal of its offers may start them again.
        self._dispatcher.lose(worker, now)
        self.offers.withdraw_all(worker, math.inf, now)
        self._pulses.pop(worker.registration.pulse, None)
        self._callers.pop(worker.peer).leave(now)

    def tick(self, stood_still: bool, now: float) -> None:
        """Check each worker's liveness. If the broker itself `stood_still`, silence is not counted."""
        timeout_s = self._config.worker_timeout_s
        for worker in list(self._dispatcher.workers.values()):
            if stood_still:
                worker.excuse_silence(now)
            token = worker.registration.pulse
            pulse, pulse_at = self._pulses.get(token, (b"", -math.inf))
            if worker.is_lost(pulse_at, timeout_s, now):
                self.lose(worker, f"it was silent for {timeout_s:g} s", now, "silent")
                self._outbox.to_worker(worker.peer, Reset())
                continue
            missed = (now - worker.heard - worker.grace_s) / (self.beat_s * _DOUBT_AFTER_BEATS)
            if missed > 1 and pulse:
                self._outbox.to_worker(pulse, Pulse(token))
            if missed > 2 and not worker.unresponsive:
                self._dispatcher.set_unresponsive(worker, True)
            if worker.take_heartbeat(self.beat_s * 0.9, now):
                self._outbox.to_worker(worker.peer, Heartbeat())

    def reload_errors(self) -> dict[str, str]:
        reports = (worker.registration.reload_errors for worker in self._dispatcher.workers.values())
        return {name: why for errors in reports if errors for name, why in errors.items()}
