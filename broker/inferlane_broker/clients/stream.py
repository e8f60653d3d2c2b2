"""One producer's stream on one connection. It admits runs as tasks, and passes their outcomes to `Delivery`.

A stream is listening at first, and takes runs in order of `seq`. It is paused when a run does not fit, its
windows are still taking the last run, or another stream has its name. It then ignores runs until the client
has confirmed a `Resume`. The run with `end` makes it ending: no run may follow, and an end marker follows the
last outcome. If the producer disconnects, a named stream finishes its requests for its consumers. Any other
is abandoned, which fails all that is pending.

Each admitted request is in one of the stream's tasks or in its reorder buffer, and is charged to `usage`
until its outcome has left.
"""

import math
from bisect import bisect
from functools import partial
from itertools import accumulate

from inferlane_broker.capacity.admission import Admission, Usage
from inferlane_broker.capacity.leases import Lease, leased_at
from inferlane_broker.capacity.outbox import Outbox
from inferlane_broker.clients.overflow import Backlog
from inferlane_broker.clients.resting import Resting
from inferlane_broker.clients.run_checks import ContentChecks, check_position
from inferlane_broker.counters import OK, RequestCounts
from inferlane_broker.outcomes.delivery import Delivery
from inferlane_broker.outcomes.ordering import RUN_OVERHEAD_BYTES, meta_bytes, pending_outcome
from inferlane_broker.pipelines.inlets.sender import Sender
from inferlane_broker.pipelines.registry import PipelineRegistry
from inferlane_broker.scheduling.task import Flow, Readers, State, Task
from inferlane_broker.scheduling.tracker import Tracker
from inferlane_broker.state.steps import Steps
from inferlane_broker.state.store import UNKNOWN, Saved, StateRoom, StateStore
from inferlane_schemas import errors
from inferlane_schemas.wire.client import Allow, Open, Outcome, Pause, Restore, Resume, Run, Stateful
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Failure, Limits
from inferlane_schemas.wire.sizes import check_run
from inferlane_schemas.wire.worker import Answer, Origin
from inferlane_transport.segments import Segment

_FULL = "the broker's queues are full; send less, add workers, or raise max_queue_mb and max_queue_requests"
_GONE = Failure(errors.DROPPED, "its producer went away before it was answered")
_CANCELLED = Failure(errors.DROPPED, "cancelled by its sender")
_EXPIRED = Failure(errors.DEADLINE_EXCEEDED, "its sender stopped waiting for it")
# This many failed requests may wait for their turn in a stream although the broker is full.
_MAX_WAITING_ERRORS = 16
# Larger results always have room reserved, so that they are not computed for a reader who has stopped.
_COVERED_BYTES = 4096
_QUEUED = State.QUEUED


class Stream:
    def __init__(
        self,
        limits: Limits,
        admission: Admission,
        tracker: Tracker,
        outbox: Outbox,
        counts: RequestCounts,
        pipelines: PipelineRegistry,
        state_room: StateRoom,
        resting: Resting,
        opening: Open,
        parts: Parts,
        peer: bytes,
        client: str,
        now: float,
    ) -> None:
        """Raises InferenceError if the opening's snapshot or state cannot be taken."""
        saved = state_room.read(parts[0]) if parts else None
        self.client = client
        self.opening = opening
        self.usage = Usage()
        self.next_seq = opening.seq
        self.ending = False
        self._limits = limits
        self._contents = ContentChecks(limits)
        self._admission = admission
        self._tracker = tracker
        self._outbox = outbox
        self._counts = counts
        self._resting = resting
        self._tasks: dict[Task, None] = {}
        self._settled_at = now
        # From a pause until the client's resume, runs are ignored. The client sends them again.
        self._listening = True
        self._cancelled: dict[Failure, list[tuple[int, int]]] = {}
        drops = opening.overflow == "drop_oldest"
        self._backlog = Backlog(tracker, opening.max_pending) if drops else None
        affinity = opening.name or (opening.ordered and opening.epoch) or client
        self.flow = Flow(opening.model, opening.max_pending if drops else math.inf, affinity)
        self._sender = Sender(inlet, self) if (inlet := pipelines.inlets.get(opening.model)) else None
        self._state_room = state_room
        # Made once the stream has state, or has something that state would depend on.
        self._steps: Steps | None = None
        self._paused_for_sender = False
        self._asked_for = -1
        annotate = self._sender.annotate if self._sender and opening.rebuilds else None
        self.delivery = Delivery(
            opening, peer, self.usage, admission, outbox, annotate, annotate and self._ask_for_more
        )
        if saved:
            self._keep_state(saved)
        self.follow_sites(tracker.catalog.state_sites.get(opening.model, ()), now)

    # State

    def _keep_state(self, saved: Saved | None = None) -> Steps:
        if not self._steps:
            if saved is None:
                # A producer with no state may have reset it at any earlier seq.
                seq = self.opening.seq
                saved = Saved(UNKNOWN if seq and not self.opening.keeps_state else {}, since=seq)
            store = StateStore(self._state_room, self.usage, saved, bool(self.opening.name))
            self._steps = Steps(self._tracker, store, self.flow)
            self.delivery.save_state_with(store.save)
        return self._steps

    def follow_sites(self, sites: tuple[str, ...], now: float) -> None:
        """From now on, the stream's model has state at these sites."""
        opening, peer = self.opening, self.delivery.peer
        if opening.ordered and sites != (self._steps.sites if self._steps else ()):
            if sites and peer and opening.keeps_state:
                self._outbox.to_client(peer, Stateful(opening.stream))
            self._keep_state().follow(sites, [task.carrier or task for task in self._tasks], now)

    # Runs

    def on_run(
        self, run: Run, parts: Parts, segment: Segment | None, lease: Lease | None, now: float
    ) -> None:
        if not self._listening:
            return
        if self.ending:
            raise errors.ProtocolError("a run came after the end of the stream")
        check_position(run, self.next_seq, self.opening.ordered)
        if self._sender and self._sender.busy:
            self._paused_for_sender = True
            self.pause(run.seq)
            return
        if run.end:
            self._end(now)
            return
        count, admission = run.count, self._admission
        size, failure = self._contents.check(run, parts, segment, lease)
        if not (failure or run.skip) and (failure := self.refusal(now)):
            size = 0
        covered = size // count if size < _COVERED_BYTES * count else _COVERED_BYTES
        size += meta_bytes(run.meta) + RUN_OVERHEAD_BYTES if run.meta else RUN_OVERHEAD_BYTES
        if self._sender and not admission.has_room(self.usage, count, size):
            self._sender.give_up_waiting(partial(admission.is_overrun, self.usage), now)
        if not admission.admits(self, count, size):
            if not (admission.draining or failure or run.skip):
                failure = self._overflow(count, size, now)
            if admission.draining or not (
                (failure and self._may_wait(count)) or admission.admits(self, count, size)
            ):
                admission.pause(self, count, size)
                self.pause(run.seq)
                return
        self.next_seq = run.seq + count
        if self.delivery.named:
            self.delivery.expect(self.next_seq, now)
        unit_bytes = -(-size // count)
        deadline = math.inf if run.ttl_ms is None else now + run.ttl_ms / 1000
        task = Task(
            self,
            self.flow,
            run.seq,
            count,
            run.tensors,
            parts,
            run.meta,
            unit_bytes,
            run.priority,
            now,
            deadline,
        )
        self._tasks[task] = None
        admission.charge(self.usage, count, unit_bytes * count)
        self._counts.admitted(count)
        if run.end_segment and self.opening.ordered:
            self._keep_state().store.end_segments(run.seq, count)
        if failure or run.skip:
            if self._sender and run.end_segment:
                self._sender.end_segments(run.seq, count, now)
            self._tracker.end(task, Answer(0, 0, count, error=failure), [], now)
            return
        pause_s = now - self._settled_at if len(self._tasks) == 1 else 0.0
        task.unread_s = self._resting.on_run(self.opening.model, run, pause_s if self.opening.name else None)
        task.reduction, task.key, task.timestamp = run.detect or run.top, run.key, run.timestamp
        if lease and run.offsets:
            task.share(leased_at(lease, run.offsets))
        if self._sender:
            task.end_segment = run.end_segment
            self._sender.add(task, now)
            self._ask_for_more()
        else:
            task.covered = covered
            # This is `submit`, less the cost of two calls for every request.
            if self._steps:
                self._steps.add(task, now)
            else:
                self._tracker.move(task, _QUEUED)
            if self._backlog and task in self._tasks:
                self._backlog.add(task, now)

    def _end(self, now: float) -> None:
        self.ending = True
        if named := self.delivery.named:
            named.stats.ended(now)
        self.flush(now)
        if self._steps:
            self._steps.store.end_segments(self.next_seq - 1, 1)
        self.delivery.put(self._end_marker(self.next_seq), [], 0, now)

    def _end_marker(self, seq: int) -> Outcome:
        return Outcome(self.opening.stream, seq, 0, epoch=self.opening.epoch, end=True)

    def flush(self, now: float) -> None:
        """Run the open windows."""
        if self._sender:
            self._sender.flush(now)

    def refusal(self, now: float) -> Failure | None:
        catalog, model = self._tracker.catalog, self.opening.model
        if model in catalog.known and model not in catalog.functions:
            return None
        if self.opening.served_before and model not in catalog.functions and model not in catalog.removed:
            return None
        return catalog.refusal(model, now)

    # A full broker

    def is_awaited(self) -> bool:
        return self._sender is not None and self._sender.is_awaited()

    def _ask_for_more(self) -> None:
        """Tell a producer that its limit on pending requests must not hold back the next one."""
        peer, seq = self.delivery.peer, self.next_seq
        wanted = self.opening.rebuilds and seq != self._asked_for
        if peer and wanted and self._sender and self._sender.blocked_request():
            self._asked_for = seq
            self._outbox.outcome(peer, Outcome(self.opening.stream, seq, 0, awaiting=True), [])

    def _overflow(self, count: int, size: int, now: float) -> Failure | None:
        """Apply the stream's policy to a run that does not fit. A failure ends the run itself."""
        if self._backlog:
            self._backlog.make_room(lambda: 0 if self._admission.admits(self, count, size) else count, now)
        if self.opening.overflow == "block" or self._admission.admits(self, count, size):
            return None
        return Failure(errors.DROPPED if self._backlog else errors.OVERLOADED, _FULL)

    def _may_wait(self, count: int) -> bool:
        """Whether a full broker admits a failed run: its outcome leaves at once, or few others wait."""
        waiting = self.delivery.order.requests
        return not waiting or waiting + count <= _MAX_WAITING_ERRORS

    def pause(self, seq: int) -> None:
        """Refuse runs from `seq` on, until `resume`."""
        self._listening = False
        if self.delivery.peer:
            self._outbox.to_client(self.delivery.peer, Pause(self.opening.stream, seq))

    def resume(self) -> None:
        if self.delivery.peer:
            self._outbox.to_client(self.delivery.peer, Resume(self.opening.stream))

    def on_resumed(self) -> None:
        self._listening = True

    # The producer's other messages

    def on_restore(self, kept: Restore, parts: Parts, now: float) -> None:
        """Raises InferenceError."""
        opening = self.opening
        if (
            not opening.rebuilds
            or self.next_seq != opening.seq
            or (opening.ordered and kept.seq >= opening.seq)
        ):
            raise errors.InferenceError(
                errors.INVALID_INPUT, "kept requests lie before the stream's seq, and precede its runs"
            )
        check_run(kept.tensors, 1, parts, self._limits)
        if self._sender:
            self._sender.restore(kept, parts, now)

    def on_flush(self, now: float) -> None:
        # After a pause, items that the producer counts as sent have yet to come.
        if self._listening:
            self.flush(now)

    def on_allow(self, message: Allow, now: float) -> None:
        if self._sender:
            self._sender.confirm(message.received, message.answered)
        self.delivery.allow(message.bytes, now)

    def cancel_soon(self, seq: int, count: int, expired: bool) -> None:
        """Note a client's cancellation. Many come together, and are then applied in one pass."""
        self._cancelled.setdefault(_EXPIRED if expired else _CANCELLED, []).append((seq, seq + count))

    def apply_cancellations(self, now: float) -> None:
        while self._cancelled:
            failure, ranges = self._cancelled.popitem()
            self._cancel(sorted(ranges), failure, now)

    def _cancel(self, ranges: list[tuple[int, int]], failure: Failure, now: float) -> None:
        starts, ends = [start for start, _ in ranges], list(accumulate((end for _, end in ranges), max))
        for task in list(self._tasks):
            index = bisect(starts, task.seq)
            if index and task.seq + task.count <= ends[index - 1]:
                self._tracker.fail(task, failure, now)

    def fail_all(self, failure: Failure, now: float) -> None:
        for task in list(self._tasks):
            self._tracker.fail(task, failure, now)

    def lose_producer(self, may_return: bool, now: float) -> None:
        self._admission.forget(self)
        if self._sender:
            self._sender.leave(may_return, now)
        self.delivery.lose_producer(now)

    def stop_waiting(self, now: float) -> None:
        if self._sender:
            self._sender.stop_waiting(_GONE, now)

    def abandon(self, now: float, end_seq: int | None = None) -> None:
        """Fail every pending request. With `end_seq`, consumers are also told that the stream ends there."""
        if self._sender:
            self._sender.discard(_GONE, now)
        self.fail_all(_GONE, now)
        self.delivery.release(now, force=True)
        if (named := self.delivery.named) and end_seq is not None and not self.delivery.ended:
            named.stats.ended(now)
            named.publish(pending_outcome(self._end_marker(max(end_seq, self.next_seq)), []), now)
        self.delivery.publish_to(None)
        if self._steps:
            self._steps.store.replace_all({})

    # As the `Source` of windows and joins

    def is_next(self, seq: int) -> bool:
        return self.delivery.is_next(seq)

    def has_room_for(self, size: int) -> bool:
        return self._admission.has_room(self.usage, 0, size) or self.is_awaited()

    def charge_for(self, request: Task, size: int) -> None:
        """Charge a window's last request for the whole window, until that request ends."""
        request.unit_bytes += size
        self._admission.charge(self.usage, 0, size)

    def submit(self, task: Task, now: float) -> None:
        if self._steps:
            self._steps.add(task, now)
        else:
            self._tracker.submit(task)

    def on_runnable(self, request: Task, now: float) -> None:
        if self._backlog:
            self._backlog.add(request, now)

    def send_snapshot(self) -> None:
        if (peer := self.delivery.peer) and self._sender and self.opening.rebuilds and self.opening.ordered:
            position = Outcome(self.opening.stream, self.delivery.order.next_seq, 0)
            self._outbox.outcome(peer, self._sender.annotate(position), [])

    def on_caught_up(self) -> None:
        self._ask_for_more()
        if self._paused_for_sender:
            self._paused_for_sender = False
            self.resume()

    # As the `Owner` of tasks

    def adopt(self, task: Task) -> None:
        self._tasks[task] = None
        if self._backlog:
            self._backlog.adopt(task)

    def readers(self, task: Task) -> Readers:
        return ((self.delivery, task.seq),)

    def origin(self, task: Task) -> Origin:
        return Origin(
            self.opening.name or None, task.seq, task.meta[0] if task.meta else None, task.timestamp
        )

    def settle(self, task: Task, answer: Answer, parts: Parts, now: float) -> None:
        opening, delivery, count = self.opening, self.delivery, task.count
        del self._tasks[task]
        self._settled_at = now
        if self._backlog:
            self._backlog.remove(task)
        if self._steps and not self._steps.sites and answer.tensors:
            self._steps.on_result_without_state()
        withdrawn = delivery.peer is None and delivery.named is None
        self._counts.ended(count, withdrawn)
        if not withdrawn:
            self._tracker.catalog.stats_for(opening.model).ended(
                answer.error.code if answer.error else OK, count, now - task.arrived
            )
        outcome = Outcome(
            opening.stream,
            task.seq,
            count,
            answer.tensors,
            answer.error,
            task.meta,
            answer.version,
            opening.epoch,
        )
        delivery.put(outcome, parts, count * task.unit_bytes, now)

    def validate(self) -> tuple[int, int]:
        """Returns the stream's pending requests, and the bytes that it holds."""
        pending = size = running = 0
        for task in self._tasks:
            assert task.state not in (State.NEW, State.DONE), f"a stream holds a task that is {task.state!r}"
            pending += task.count
            size += task.count * task.unit_bytes
            running += task.count * (task.state in (State.HELD, State.EXECUTING))
        order = self.delivery.order
        assert self.usage.requests == pending + order.requests, "a stream has lost count of its requests"
        assert self._sender or running == self.flow.running, "a flow has lost count of what runs"
        assert self.delivery.behind == order.ready(), "an outcome has its turn, and nothing will send it"
        if self._backlog:
            self._backlog.validate()
        size += self._steps.validate() if self._steps else 0
        return pending, size + order.held_bytes() + (self._sender.validate() if self._sender else 0)
