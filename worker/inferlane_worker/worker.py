"""The worker without its sockets or its clock: jobs and finished runs go in, batches and answers come out."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial

from msgspec.structs import replace

from inferlane_schemas.errors import (
    DROPPED,
    InferenceError,
    printable,
    quoted,
)
from inferlane_schemas.wire.codec import Parts, encode
from inferlane_schemas.wire.common import Failure
from inferlane_schemas.wire.worker import (
    DIALECT,
    LONGEST_LOAD_S,
    Answer,
    BatchReport,
    Jobs,
    Recall,
    Register,
    Standby,
    Stuck,
)
from inferlane_transport.segments import Attach, unavailable
from inferlane_transport.turns import BRIEF_S
from inferlane_worker.batching import answers
from inferlane_worker.batching.batch import Batch, BatchResult, Piece
from inferlane_worker.batching.batcher import Batcher, MayStart
from inferlane_worker.batching.broker_state import BrokerState
from inferlane_worker.batching.intake import pieces_of
from inferlane_worker.batching.policy import BatchPolicy
from inferlane_worker.running.executions import Execution, may_start

# Nothing runs this long before and after a job on trial: a crash would take its notice or answer with it.
_TRIAL_NOTICE_S = 0.05
# A batch's results may exceed what the broker has set aside for them by this much, and by one more result.
EXCESS_BYTES = 16 << 20
_RECALLED = Failure(DROPPED, "recalled by the broker")


def _count_running(batch: Batch | None, change: int) -> Batch | None:
    answers.count_running(batch.pieces if batch else [], change)
    return batch


class Worker:
    """Jobs from all brokers share its batches. Each answer goes to the account that the job came by."""

    def __init__(self, name: str, pid: int, device: str, threads: int, models: Iterable[BatchPolicy]) -> None:
        self.models = {policy.model.name: policy for policy in models}
        self.notices: list[str] = []
        # By the model's name, from `begin` to `finish`.
        self.executions: dict[str, Execution] = {}
        self._abandoned: set[Batch] = set()
        # A batch that was taken ahead of time, and has yet to begin.
        self._ahead: Batch | None = None
        self._look_again_at = math.inf
        # Each model's repository version and generation.
        self._numbers: dict[str, tuple[int | None, int | None]] = {}
        self._reload_errors: dict[str, str] = {}
        self.logs_standby = True
        # Replaced, never changed: another thread reads it.
        self.misfits: dict[str, str] = {}
        self._identity = (name, pid, device, threads)
        self._brokers: list[BrokerState] = []
        self._batcher = Batcher()
        # Halves of failed batches; the last is next.
        self._retries: list[tuple[BatchPolicy, list[Piece]]] = []
        # Jobs on trial, each in a batcher of its own, and when the first may run.
        self._trials: deque[tuple[BrokerState, int, Batcher]] = deque()
        self._trial_at: float | None = None
        self._rest_until: float | None = None
        self._stalled: tuple[str, ...] = ()
        self._shared = False

    @property
    def idle(self) -> bool:
        return not (self._batcher.groups or self._retries or self._trials or self.executions)

    @property
    def has_answers(self) -> bool:
        return any(broker.has_answers for broker in self._brokers)

    @property
    def wake_at(self) -> float:
        if self.executions:
            return min(self._look_again_at, self._batcher.wake_at)
        return self._trial_at or self._rest_until or self._batcher.wake_at

    @property
    def vouch_s(self) -> float:
        """How long its loop may stand still: a run may hold the GIL, and so may a load."""
        limits = (policy.model.config.run_timeout_s for policy in self.models.copy().values())
        return max(limits, default=0.0) + LONGEST_LOAD_S

    def serve(
        self, policy: BatchPolicy, repository_version: int | None = None, generation: int | None = None
    ) -> None:
        """Offer a model, or a new version of one. Work already here finishes on the old one."""
        self.models[policy.model.name] = policy
        self._numbers[policy.model.name] = (repository_version, generation)
        self.misfits = {name: why for name, why in self.misfits.items() if name != policy.model.name}
        self._register_again()

    def withdraw(self, name: str) -> None:
        """Work already here finishes, and later jobs are given back."""
        self.models.pop(name, None)
        self._numbers.pop(name, None)
        self._register_again()

    def on_standby(self, message: Standby) -> None:
        self.misfits = self.misfits | {name: message.reasons[name] for name in message.misfits}
        for name, why in message.reasons.items() if self.logs_standby else ():
            self.notices.append(f"a broker sends no requests for {quoted(name)}: {printable(why)}")

    def report_reload_errors(self, errors: Mapping[str, str]) -> None:
        if errors != self._reload_errors:
            self._reload_errors = dict(errors)
            self._register_again()

    def _register_again(self) -> None:
        for broker in self._brokers:
            broker.must_register = True

    def add_broker(self, pulse: str = "", attach: Attach = unavailable) -> BrokerState:
        if self._brokers and not self._shared:
            self._shared = True
            self._register_again()
        self._brokers.append(BrokerState(pulse, attach))
        return self._brokers[-1]

    def remove_broker(self, broker: BrokerState) -> None:
        """Forget its work, and let go of payloads and shared memory now."""
        self._brokers.remove(broker)
        self._batcher.remove(lambda piece: piece.broker is broker)
        self._retries = [(s, [p for p in pieces if p.broker is not broker]) for s, pieces in self._retries]
        if self._trials and self._trials[0][0] is broker:
            self._trial_at = None
        self._trials = deque(trial for trial in self._trials if trial[0] is not broker)
        broker.mappings.let_go(math.inf)

    def on_jobs(self, broker: BrokerState, message: Jobs, parts: Parts, now: float) -> None:
        position = 0
        for job in message.jobs:
            payload = broker.mappings.fill_in(job, parts[position : position + len(job.tensors)], now)
            position += len(job.tensors)
            if not (policy := self.models.get(job.model)):
                broker.add_answer(Answer(job.id, 0, job.count, returned=True))
                continue
            batcher = self._batcher
            policy.overloaded = job.overload
            if job.on_trial:
                self._trials.append((broker, job.id, batcher := Batcher()))
            try:
                for piece, shared_values in pieces_of(broker, policy, job, payload, now):
                    batcher.add(policy, piece, shared_values)
            except InferenceError as error:
                broker.add_answer(Answer(job.id, 0, job.count, error=Failure(error.code, error.message)))

    def on_recall(self, broker: BrokerState, message: Recall) -> None:
        ids = set(message.ids)
        for piece in self._batcher.remove(lambda piece: piece.job in ids and piece.broker is broker):
            answers.fail(piece, _RECALLED)

    def begin(self, batch: Batch, now: float) -> None:
        self.executions[batch.policy.model.name] = Execution(batch, now)
        self._look_again_at = math.inf
        if batch is self._ahead:
            self._ahead = None

    def watch_runs(self, now: float) -> list[BatchPolicy]:
        """Call it regularly during runs. Returns the models whose runs have just passed their time limit."""
        timed_out = []
        for name, execution in list(self.executions.items()):
            if execution.has_timed_out(now):
                self._abandon(name)
                timed_out.append(execution.batch.policy)
            elif execution.is_stalled(now):
                # Other workers may be idle.
                if name not in self._stalled:
                    self._stalled += (name,)
                self._give_back_waiting(execution.batch)
        return timed_out

    def _abandon(self, name: str) -> None:
        """Nothing can interrupt a run inside one operator. So the model and all its work are given up."""
        batch = self.executions.pop(name).batch
        self._abandoned.add(batch)
        self._stalled = tuple(each for each in self._stalled if each != name)
        self.withdraw(name)
        pieces = [*batch.pieces]
        if self._ahead and self._ahead.policy.model.name == name:
            pieces += self._ahead.pieces
            self._abandoned.add(self._ahead)
            self._ahead = None
        pieces += (piece for policy, half in self._retries if policy.model.name == name for piece in half)
        self._retries = [retry for retry in self._retries if retry[0].model.name != name]
        for batcher in (self._batcher, *(trial[2] for trial in self._trials)):
            pieces += batcher.remove(lambda _: True, name)
        for broker in self._brokers:
            ids, running = ({p.job for p in some if p.broker is broker} for some in (pieces, batch.pieces))
            if ids:
                broker.stuck.append(Stuck(sorted(ids), sorted(running)))

    def is_abandoned(self, batch: Batch) -> bool:
        return batch in self._abandoned

    def _give_back_waiting(self, batch: Batch) -> None:
        """Return the work for this batch's model that has not begun to run."""
        begun = {piece.split for piece in batch.pieces}

        def may_go(piece: Piece) -> bool:
            return not (piece.split and (piece.split.outputs or piece.split in begun))

        for piece in self._batcher.remove(may_go, batch.policy.model.name):
            answers.give_back(piece)

    def next_batch(self, now: float, hurry: bool = False) -> Batch | None:
        """The batch to run now, beside any that are under way."""
        if not self.executions:
            return _count_running(self._choose_batch(now, hurry, None), 1)
        batch = self._choose_batch(now, hurry, partial(may_start, self.executions, now))
        # What must wait now may start once the run ahead of it is overdue.
        waiting = {group.policy.model.name for group in self._batcher.groups.values()}
        waiting.update(policy.model.name for policy, _ in self._retries)
        self._look_again_at = now + BRIEF_S if waiting - self.executions.keys() else math.inf
        return _count_running(batch, 1)

    def _choose_batch(self, now: float, hurry: bool, allows: MayStart | None) -> Batch | None:
        for index in reversed(range(len(self._retries))):
            if allows and not allows(self._retries[index][0], 0.0):
                continue
            policy, pieces = self._retries.pop(index)
            for piece in pieces:
                if piece.deadline <= now:
                    answers.fail(piece, answers.TOO_LATE)
            if pieces := [p for p in pieces if p.deadline > now and not (p.split and p.split.failed)]:
                return Batch(policy, pieces, sum(p.count * p.layout.rows for p in pieces), "retry", now)
        if self.executions and (self._trials or self._rest_until):
            self._batcher.wake_at = math.inf
            return None
        while self._trials:
            broker, job, batcher = self._trials[0]
            if self._trial_at is None:
                broker.trying, self._trial_at = job, now + _TRIAL_NOTICE_S
            if now < self._trial_at:
                return None
            if batch := batcher.next_batch(now, hurry=True):
                return batch
            self._trials.popleft()
            self._trial_at, self._rest_until = None, now + _TRIAL_NOTICE_S
        if self._rest_until and now < self._rest_until:
            return None
        self._rest_until = None
        return self._batcher.next_batch(now, hurry, allows)

    def full_batch(self, policy: BatchPolicy, now: float) -> Batch | None:
        """A batch that can be taken ahead of time, since no later arrival or deadline would change it."""
        groups = self._batcher.groups.values()
        if len(groups) == 1 and not (self._retries or self._trials or self._rest_until):
            (group,) = groups
            slack_s = min(piece.deadline for piece in group.pieces) - now
            is_full = group.policy is policy and group.rows >= group.batch_class.full
            if is_full and slack_s > 3 * group.cost(group.batch_class.full):
                self._ahead = _count_running(self._batcher.next_batch(now), 1)
                return self._ahead
        return None

    def finish(self, batch: Batch, result: BatchResult, now: float) -> None:
        policy, first = batch.policy, batch.pieces[0]
        if batch in self._abandoned:
            self._abandoned.remove(batch)
            return
        self.executions.pop(policy.model.name, None)
        if self._stalled:
            self._stalled = tuple(name for name in self._stalled if name != policy.model.name)
        _count_running(batch, -1)
        if result.packed:
            tensors, parts = result.packed
            first.broker.add_answer(
                Answer(first.job, first.first, 1, tensors, None, policy.model.version), parts
            )
            self._learn(batch, result, now)
            # A function is never run again for this, since it may have side effects.
            self._after_excess(batch, answers.excess_bytes(first, sum(map(len, result.packed[1]))))
        elif result.misshapen:
            self._unbatch(batch, result.misshapen)
        elif result.failure and batch.is_one_request:
            answers.fail(first, result.failure)
        elif result.failure:
            for half in reversed(batch.halves()):
                # A broker may have been lost during the run.
                self._retries.append((policy, [piece for piece in half if piece.broker in self._brokers]))
        else:
            self._learn(batch, result, now)
            if excess := answers.answer_batch(policy.model, batch, result.outputs, EXCESS_BYTES):
                self._after_excess(batch, excess)
        if failed := {piece.split for piece in batch.pieces if piece.split and piece.split.failed}:
            self._batcher.remove(lambda piece: piece.split in failed)

    def _after_excess(self, batch: Batch, excess: int) -> None:
        """Give back what waits here, if that would probably pass the broker's expectation by too much."""
        waiting = sum(group.rows for group in self._batcher.groups.values() if group.policy is batch.policy)
        if excess * (1 + waiting / batch.rows) > EXCESS_BYTES:
            self._give_back_waiting(batch)

    def _learn(self, batch: Batch, result: BatchResult, now: float) -> None:
        policy, first = batch.policy, batch.pieces[0]
        name, batch_class = policy.model.name, first.layout.batch_class
        rows, filler = batch.rows, result.run_rows - batch.rows
        if not batch_class.batched and first.layout.tensors and first.layout.tensors[0].shape:
            rows = first.layout.tensors[0].shape[0]
        wait_s = max(0.0, batch.formed - first.arrived)
        first.broker.reports.append(
            BatchReport(name, rows, filler, batch.reason, wait_s, result.prepare_s, result.run_s)
        )
        self._batcher.finished(batch, result.total_s, now)
        if (
            policy.observe(batch_class, result.run_rows, result.total_s, now)
            and self.models.get(name) is policy
        ):
            others = sum(
                g.policy is policy and g.batch_class is not batch_class for g in self._batcher.groups.values()
            )
            policy.classes_waiting = 1 + others
            credit = policy.credit()
            for broker in self._brokers:
                broker.credits[name] = credit

    def _unbatch(self, batch: Batch, why: str) -> None:
        """Run this batch's requests singly, and all later ones."""
        policy = batch.policy
        if policy.batched:
            policy.stop_batching(why)
            self.notices.append(f"model {quoted(policy.model.name)} now runs unbatched: {why}")
            self._register_again()
        for piece in batch.pieces:
            if piece.split:
                answers.give_back(piece)
            elif piece.broker in self._brokers:
                piece.layout = policy.alone(piece.layout.tensors)
                self._batcher.add(policy, piece, None)

    def outgoing(self, broker: BrokerState) -> list[Parts]:
        """The messages that are due to one broker."""
        messages = []
        if broker.stuck:
            # The broker must blame these requests before it hears that their model is withdrawn.
            messages += broker.take_answers(self._stalled)
            messages += map(encode, broker.stuck)
            broker.stuck = []
        if broker.must_register:
            broker.must_register = False
            messages.append(encode(self._registration(broker)))
            broker.has_registered = True
        messages += broker.take_answers(self._stalled)
        return messages

    def _registration(self, broker: BrokerState) -> Register:
        offers = []
        for name, policy in self.models.items():
            offer, (number, generation) = policy.offer(), self._numbers.get(name, (None, None))
            offers.append(
                replace(offer, info=replace(offer.info, repository_version=number), generation=generation)
            )
        name, pid, device, threads = self._identity
        terms = (self._shared, DIALECT, broker.pulse, self.vouch_s, self._reload_errors or None)
        return Register(name, pid, device, threads, offers, *terms, again=broker.has_registered)

    def validate(self) -> None:
        """Raises AssertionError if its accounts are astray, or it holds work that nobody waits for."""
        waiting = [piece for _, pieces in self._retries for piece in pieces]
        for batcher in (self._batcher, *(trial[2] for trial in self._trials)):
            batcher.validate()
            waiting += (piece for group in batcher.groups.values() for piece in group.pieces)
        places = {(piece.broker, piece.job, piece.split, piece.first) for piece in waiting}
        assert len(places) == len(waiting), "a request waits twice"
        assert all(piece.broker in self._brokers for piece in waiting), "it holds a lost broker's work"
