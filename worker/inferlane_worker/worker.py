"""The worker's decisions, with no socket or clock: jobs go in, and batches and messages come out.

`on_jobs` cuts each job into pieces, which wait in the `Backlog`. The caller takes a batch from `next_batch`,
calls `begin`, executes the batch, and hands the result to `finish`. That answers the pieces, or queues them
again in halves if the execution failed. `outgoing` gives the messages that are then due to a broker.

A model has at most one execution under way, which `watch_executions` checks. When one stalls, the model's
waiting work goes back to the brokers. When one times out, the model is withdrawn and its work abandoned.

Jobs from all brokers share batches. Each request is answered once, to the broker that sent it, unless that
broker is removed first or is sent the job's id in `Stuck`.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from inferlane_schemas.errors import DROPPED, InferenceError, printable, quoted
from inferlane_schemas.wire import worker as wire
from inferlane_schemas.wire.codec import Parts, encode
from inferlane_schemas.wire.common import Failure
from inferlane_transport.segments import Attach, Create, unavailable
from inferlane_transport.turns import BRIEF_S
from inferlane_worker.batching import answers
from inferlane_worker.batching.backlog import Backlog
from inferlane_worker.batching.batch import AnyReplica, Batch, BatchResult, Piece
from inferlane_worker.batching.broker_state import BrokerState
from inferlane_worker.batching.chains import Chains, by_model
from inferlane_worker.batching.intake import pieces_of, replica_for
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.functions.function import Function
from inferlane_worker.running.executions import Execution, may_start

# A batch's results may exceed the room that the broker has reserved by this much, and by one more result.
EXCESS_BYTES = 16 << 20
_RECALLED = Failure(DROPPED, "recalled by the broker")


class Worker:
    def __init__(
        self,
        name: str,
        pid: int,
        device: str,
        threads: int,
        logs_standby: bool = True,
        clock: Callable[[], float] = float,
    ) -> None:
        """`clock` only times the models of a chain, within its execution."""
        self.models: dict[str, AnyReplica] = {}
        # Warnings for the caller to log.
        self.notices: list[str] = []
        # By model name, from `begin` to `finish`.
        self.executions: dict[str, Execution] = {}
        # Why a model does not fit a broker's pipeline. Another thread reads it, so it is only ever replaced.
        self.misfits: dict[str, str] = {}
        # The part of the registration that is the same for every broker, less the offers.
        self._about = wire.Register(name, pid, device, threads, offers=[], dialect=wire.DIALECT)
        self._logs_standby = logs_standby
        # Each model's repository version and generation.
        self._numbers: dict[str, tuple[int | None, int | None]] = {}
        self._chains = Chains(self.models, clock)
        self._brokers: list[BrokerState] = []
        self._backlog = Backlog()
        self._batcher = self._backlog.batcher
        # A batch from `take_ahead` that has yet to begin.
        self._ahead: Batch | None = None
        self._look_again_at = math.inf
        # The models and chains that each stalled execution holds up, and all of those together.
        self._held_up: dict[str, list[str]] = {}
        self._stalled: tuple[str, ...] = ()

    @property
    def idle(self) -> bool:
        return self._backlog.empty and not self.executions

    @property
    def has_answers(self) -> bool:
        return any(broker.has_answers for broker in self._brokers)

    @property
    def wake_at(self) -> float:
        return min(self._look_again_at, self._batcher.wake_at) if self.executions else self._backlog.wake_at

    @property
    def longest_silence_s(self) -> float:
        """How long a healthy worker's loop may stand still, while an execution or a load holds the GIL."""
        timeouts = (replica.run_timeout_s for replica in self.models.copy().values())
        return max(timeouts, default=0.0) + wire.LONGEST_LOAD_S

    def serve(
        self, replica: AnyReplica, repository_version: int | None = None, generation: int | None = None
    ) -> None:
        """Offer a model or function, or a new version of one. Work already here finishes on the old one."""
        name = replica.model.name
        self.models[name], self._numbers[name] = replica, (repository_version, generation)
        self.misfits = {other: why for other, why in self.misfits.items() if other != name}
        self._chains.forget(name)
        self._register_again()

    def withdraw(self, name: str) -> None:
        """Work already here finishes, and later jobs are given back."""
        self.models.pop(name, None)
        self._numbers.pop(name, None)
        self._chains.forget(name)
        self._register_again()

    def on_standby(self, message: wire.Standby) -> None:
        self.misfits = self.misfits | {name: message.reasons[name] for name in message.misfits}
        for name, why in message.reasons.items() if self._logs_standby else ():
            self.notices.append(f"a broker sends no requests for {quoted(name)}: {printable(why)}")

    def report_reload_errors(self, errors: Mapping[str, str]) -> None:
        if errors != (self._about.reload_errors or {}):
            self._about.reload_errors = dict(errors) or None
            self._register_again()

    def _register_again(self) -> None:
        for broker in self._brokers:
            broker.must_register = True

    def add_broker(
        self, pulse: str = "", attach: Attach = unavailable, create: Create = unavailable
    ) -> BrokerState:
        if self._brokers and not self._about.shared:
            self._about.shared = True
            self._register_again()
        self._brokers.append(BrokerState(pulse, attach, create))
        return self._brokers[-1]

    def remove_broker(self, broker: BrokerState) -> None:
        """Forget the broker's work, and free its payloads and shared memory now."""
        self._brokers.remove(broker)
        self._backlog.remove_broker(broker)
        broker.mappings.unmap_idle(math.inf)
        broker.may_lend.clear()
        broker.lender.arena.release()

    def on_jobs(self, broker: BrokerState, message: wire.Jobs, parts: Parts, now: float) -> None:
        position = 0
        for job in message.jobs:
            payload = broker.mappings.fill_in(job, parts[position : position + len(job.tensors)], now)
            position += len(job.tensors)
            if not (replica := self.models.get(job.model) or self._chains.replica_for(job, broker)):
                continue
            if job.may_lend:
                broker.may_lend.add(job.id)
            batcher = self._backlog.add_final_retry(broker, job.id) if job.final_retry else self._batcher
            try:
                replica = replica_for(replica, job) if replica.takes_tokens else replica
                replica.overloaded = job.overload
                for piece, shared_values in pieces_of(broker, replica, job, payload, now):
                    batcher.add(replica, piece, (id(broker), job.id) if job.alone else shared_values)
            except InferenceError as error:
                failure = Failure(error.code, error.message)
                broker.add_answer(wire.Answer(job.id, 0, job.count, (), failure, replica.model.version))

    def on_recall(self, broker: BrokerState, message: wire.Recall) -> None:
        ids = set(message.ids)
        for piece in self._batcher.remove(lambda piece: piece.job in ids and piece.broker is broker):
            answers.fail(piece, _RECALLED)

    def next_batch(self, now: float, hurry: bool = False) -> Batch | None:
        """The batch to execute now, beside any under way. With `hurry`, no batch waits for more rows."""
        if not self.executions:
            batch = self._backlog.next_batch(now, hurry, None)
        else:
            batch = self._backlog.next_batch(now, hurry, partial(may_start, self.executions, now))
            # A model that must wait now may start once the execution ahead of it is overdue.
            held_back = self._backlog.waiting_models() - self.executions.keys()
            self._look_again_at = now + BRIEF_S if held_back else math.inf
        if batch:
            answers.count_running(batch.pieces, 1)
        return batch

    def take_ahead(self, replica: AnyReplica, now: float) -> Batch | None:
        """A batch to assemble during the replica's execution, if waiting could not improve that batch."""
        if batch := self._backlog.full_batch(replica, now):
            answers.count_running(batch.pieces, 1)
            self._ahead = batch
        return batch

    def begin(self, batch: Batch, now: float) -> None:
        self.executions[batch.replica.model.name] = Execution(batch, now)
        self._look_again_at = math.inf
        if batch is self._ahead:
            self._ahead = None

    def watch_executions(self, now: float) -> list[AnyReplica]:
        """Call this regularly during executions. Returns the replicas that have just timed out."""
        timed_out = []
        for name, execution in list(self.executions.items()):
            if execution.has_timed_out(now):
                self._abandon(name, execution.batch)
                timed_out.append(execution.batch.replica)
            elif execution.is_stalled(now):
                self._stall(name, execution)
        return timed_out

    def _stall(self, name: str, execution: Execution) -> None:
        others = (
            each for each in (*self.models.values(), *self._chains.replicas()) if execution.excludes(each)
        )
        self._held_up[name] = [
            name,
            *(each.model.name for each in others if each.model.name not in self.executions),
        ]
        self._list_stalled()
        for each in self._held_up[name]:
            self._give_back_waiting(execution.batch, each)

    def _list_stalled(self) -> None:
        self._stalled = tuple(dict.fromkeys(name for names in self._held_up.values() for name in names))

    def _end_execution(self, name: str) -> None:
        self.executions.pop(name, None)
        if name in self._held_up:
            del self._held_up[name]
            self._list_stalled()

    def _abandon(self, name: str, batch: Batch) -> None:
        """Nothing can interrupt an execution inside an operator, so give up the model and all its work."""
        batch.abandoned = True
        self._end_execution(name)
        self.withdraw(name)
        pieces = batch.pieces + self._backlog.remove_model(name)
        if self._ahead and self._ahead.replica.model.name == name:
            pieces += self._ahead.pieces
            self._ahead.abandoned = True
            self._ahead = None
        for broker in self._brokers:
            ids, running = ({p.job for p in some if p.broker is broker} for some in (pieces, batch.pieces))
            if ids:
                broker.may_lend -= ids
                broker.stuck.append(wire.Stuck(sorted(ids), sorted(running)))

    def _give_back_waiting(self, batch: Batch, name: str) -> None:
        """Return this model's work that has not begun, so that other workers can take it."""
        begun = {piece.split for piece in batch.pieces}

        def may_go(piece: Piece) -> bool:
            return not (piece.split and (piece.split.outputs or piece.split in begun))

        for piece in self._batcher.remove(may_go, name):
            answers.give_back(piece)

    def finish(self, batch: Batch, result: BatchResult, now: float) -> None:
        if batch.abandoned:
            return
        replica, first, excess = batch.replica, batch.pieces[0], 0
        self._end_execution(replica.model.name)
        answers.count_running(batch.pieces, -1)
        if result.failure and batch.is_one_request:
            answers.fail(first, result.failure, replica.model.version)
        elif result.failure:
            self._backlog.add_halves(batch, self._brokers)
        elif isinstance(replica, Function):
            self._learn(batch, result, now)
            # A function may have side effects, so its result is never given back, however large.
            assert result.answer
            answer, parts = result.answer
            first.broker.add_answer(answer, parts)
            excess = answers.excess_bytes(first, sum(map(len, parts)))
        elif result.misshapen:
            self._unbatch(replica, batch, result.misshapen)
        else:
            self._learn(batch, result, now)
            excess = answers.answer_batch(replica.model, batch, result.outputs, EXCESS_BYTES)
        if excess:
            # The waiting rows will probably have results as large.
            waiting = sum(group.rows for group in self._batcher.groups.values() if group.replica is replica)
            if excess * (1 + waiting / batch.rows) > EXCESS_BYTES:
                self._give_back_waiting(batch, replica.model.name)
        if failed := {piece.split for piece in batch.pieces if piece.split and piece.split.failed}:
            self._batcher.remove(lambda piece: piece.split in failed)

    def _learn(self, batch: Batch, result: BatchResult, now: float) -> None:
        """Report a successful execution for the metrics, and update the cost estimate and the credit."""
        replica, first = batch.replica, batch.pieces[0]
        name, batch_class = replica.model.name, first.layout.batch_class
        rows, filler = batch.rows, result.executed_rows - batch.rows
        if not batch_class.batched and first.layout.tensors and first.layout.tensors[0].shape:
            rows = first.layout.tensors[0].shape[0]
        wait_s = max(0.0, batch.formed - first.arrived)
        timings = (wait_s, result.prepare_s, result.execution_s)
        report = wire.BatchReport(name, rows, filler, batch.reason, *timings)
        if replica.members:
            first.broker.reports += by_model(report, replica, result)
        else:
            first.broker.reports.append(report)
        self._batcher.finished(batch, result.total_s, now)
        refitted = replica.observe(batch_class, result.executed_rows, result.total_s, now)
        served = self.models.get(name)
        if refitted and (
            replica is served
            or (isinstance(served, ModelReplica) and replica is served.for_text)
            or self._chains.has(replica)
        ):
            others = (g for g in self._batcher.groups.values() if g.batch_class is not batch_class)
            replica.note_other_classes(sum(group.replica is replica for group in others))
            credit = replica.credit()
            for broker in self._brokers:
                broker.credits[name] = credit

    def _unbatch(self, replica: ModelReplica, batch: Batch, why: str) -> None:
        """Execute this batch's requests singly, and all the model's later ones."""
        if replica.batched:
            replica.stop_batching(why)
            self.notices.append(f"model {quoted(replica.model.name)} now runs unbatched: {why}")
            self._chains.forget(replica.model.name)
            self._register_again()
        for piece in batch.pieces:
            if piece.split:
                answers.give_back(piece)
            elif piece.broker in self._brokers:
                piece.layout = replica.alone(piece.layout.tensors)
                self._batcher.add(replica, piece, None)

    def outgoing(self, broker: BrokerState) -> list[Parts]:
        """The messages that are due to one broker."""
        messages = []
        if broker.stuck:
            # The broker must blame these requests before it hears that their model is withdrawn.
            messages = [*broker.take_answers(self._stalled), *map(encode, broker.stuck)]
            broker.stuck = []
        if broker.must_register:
            messages.append(encode(self._registration(broker)))
            broker.must_register, broker.has_registered = False, True
        return messages + broker.take_answers(self._stalled)

    def _registration(self, broker: BrokerState) -> wire.Register:
        offers = []
        for name, replica in self.models.items():
            offer, (number, generation) = replica.offer(), self._numbers[name]
            info = replace(offer.info, repository_version=number)
            offers.append(replace(offer, info=info, generation=generation))
        registration = replace(self._about, offers=offers, again=broker.has_registered)
        registration.pulse, registration.pulse_limit_s = broker.pulse, self.longest_silence_s
        return registration

    def validate(self) -> None:
        """Raises AssertionError if a count is wrong, or work waits twice or for a lost broker."""
        self._backlog.validate(self._brokers)
        for broker in self._brokers:
            broker.lender.arena.validate([])
