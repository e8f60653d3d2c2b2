"""The worker without its sockets or its clock: jobs and finished runs go in, batches and answers come out."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial

from msgspec.structs import replace

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import (
    DEADLINE_EXCEEDED,
    DROPPED,
    InferenceError,
    printable,
    quoted,
)
from inferlane_schemas.wire import messages as m
from inferlane_schemas.wire.codec import Frames, encode, folded
from inferlane_transport.turns import BRIEF_S
from inferlane_worker.batching.batch import Batch, Piece, Ran
from inferlane_worker.batching.batcher import Batcher, MayStart
from inferlane_worker.batching.broker_state import Account
from inferlane_worker.batching.intake import pieces_of
from inferlane_worker.batching.policy import Served
from inferlane_worker.running.executions import Run, may_start

_TOO_LATE = m.Failure(DEADLINE_EXCEEDED, "it could not have been answered in time, so it did not run")
# Nothing runs this long before and after a job on trial: a crash would take its notice or answer with it.
_TRIAL_NOTICE_S = 0.05
# A batch's results may exceed what the broker has set aside for them by this much, and by one more result.
EXCESS_BYTES = 16 << 20
_RECALLED = m.Failure(DROPPED, "recalled by the broker")


def _give_up(piece: Piece) -> None:
    piece.account.book.fail(piece, _TOO_LATE)


def _count_running(batch: Batch | None, parts: int) -> Batch | None:
    for piece in batch.pieces if batch else ():
        if piece.whole:
            piece.account.book.count_running(piece.whole, parts)
    return batch


def _bytes_of(output: Array) -> int:
    return sum(map(len, output.flat)) if output.dtype == object else output.nbytes


def _excess(piece: Piece, size: int) -> int:
    """By how much one result of this size passes what the broker has set aside for it."""
    return max(0, size - piece.result_bytes) if piece.result_bytes and not piece.top else 0


class Worker:
    """Jobs from all brokers share its batches. Each answer goes to the account that the job came by."""

    def __init__(self, name: str, pid: int, device: str, threads: int, models: Iterable[Served]) -> None:
        self.models = {served.model.name: served for served in models}
        self.notices: list[str] = []
        # By the model's name, from `begin` to `finish`.
        self.runs: dict[str, Run] = {}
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
        self._accounts: list[Account] = []
        self._batcher = Batcher(_give_up)
        # Halves of failed batches; the last is next.
        self._retries: list[tuple[Served, list[Piece]]] = []
        # Jobs on trial, each in a batcher of its own, and when the first may run.
        self._trials: deque[tuple[Account, int, Batcher]] = deque()
        self._trial_at: float | None = None
        self._rest_until: float | None = None
        self._stalled: tuple[str, ...] = ()
        self._shared = False

    @property
    def idle(self) -> bool:
        return not (self._batcher.groups or self._retries or self._trials or self.runs)

    @property
    def has_answers(self) -> bool:
        return any(account.has_answers for account in self._accounts)

    @property
    def wake_at(self) -> float:
        if self.runs:
            return min(self._look_again_at, self._batcher.wake_at)
        return self._trial_at or self._rest_until or self._batcher.wake_at

    @property
    def vouch_s(self) -> float:
        """How long its loop may stand still: a run may hold the GIL, and so may a load."""
        limits = (served.model.config.run_timeout_s for served in self.models.copy().values())
        return max(limits, default=0.0) + m.LONGEST_LOAD_S

    def serve(
        self, served: Served, repository_version: int | None = None, generation: int | None = None
    ) -> None:
        """Offer a model, or a new version of one. Work already here finishes on the old one."""
        self.models[served.model.name] = served
        self._numbers[served.model.name] = (repository_version, generation)
        self.misfits = {name: why for name, why in self.misfits.items() if name != served.model.name}
        self._register_again()

    def withdraw(self, name: str) -> None:
        """Work already here finishes, and later jobs are given back."""
        self.models.pop(name, None)
        self._numbers.pop(name, None)
        self._register_again()

    def on_standby(self, message: m.Standby) -> None:
        self.misfits = self.misfits | {name: message.reasons[name] for name in message.misfits}
        for name, why in message.reasons.items() if self.logs_standby else ():
            self.notices.append(f"a broker sends no requests for {quoted(name)}: {printable(why)}")

    def report_reload_errors(self, errors: Mapping[str, str]) -> None:
        if errors != self._reload_errors:
            self._reload_errors = dict(errors)
            self._register_again()

    def _register_again(self) -> None:
        for account in self._accounts:
            account.must_register = True

    def open_account(self, pulse: str = "") -> Account:
        if self._accounts and not self._shared:
            self._shared = True
            self._register_again()
        self._accounts.append(Account(pulse))
        return self._accounts[-1]

    def close_account(self, account: Account) -> None:
        """Forget its work, and let go of payloads and shared memory now."""
        self._accounts.remove(account)
        self._batcher.remove(lambda piece: piece.account is account)
        self._retries = [(s, [p for p in pieces if p.account is not account]) for s, pieces in self._retries]
        if self._trials and self._trials[0][0] is account:
            self._trial_at = None
        self._trials = deque(trial for trial in self._trials if trial[0] is not account)
        account.mappings.let_go(math.inf)

    def on_jobs(self, account: Account, message: m.Jobs, frames: Frames, now: float) -> None:
        position = 0
        for job in message.jobs:
            payload = account.mappings.fill_in(job, frames[position : position + len(job.tensors)], now)
            position += len(job.tensors)
            if not (served := self.models.get(job.model)):
                account.book.answers.append(m.Answer(job.id, 0, job.count, returned=True))
                continue
            batcher = self._batcher
            served.overloaded = job.overload
            if job.on_trial:
                self._trials.append((account, job.id, batcher := Batcher(_give_up)))
            try:
                for piece, shared_values in pieces_of(account, served, job, payload, now):
                    batcher.add(served, piece, shared_values)
            except InferenceError as error:
                account.book.refuse(job.id, 0, job.count, m.Failure(error.code, error.message))

    def on_recall(self, account: Account, message: m.Recall) -> None:
        ids = set(message.ids)
        for piece in self._batcher.remove(lambda piece: piece.job in ids and piece.account is account):
            account.book.fail(piece, _RECALLED)

    def begin(self, batch: Batch, now: float) -> None:
        self.runs[batch.served.model.name] = Run(batch, now)
        self._look_again_at = math.inf
        if batch is self._ahead:
            self._ahead = None

    def watch_runs(self, now: float) -> list[Served]:
        """Call it regularly during runs. Returns the models whose runs have just passed their time limit."""
        timed_out = []
        for name, run in list(self.runs.items()):
            if run.has_timed_out(now):
                self._abandon(name)
                timed_out.append(run.batch.served)
            elif run.is_stalled(now):
                # Other workers may be idle.
                if name not in self._stalled:
                    self._stalled += (name,)
                self._give_back_waiting(run.batch)
        return timed_out

    def _abandon(self, name: str) -> None:
        """Nothing can interrupt a run inside one operator. So the model and all its work are given up."""
        batch = self.runs.pop(name).batch
        self._abandoned.add(batch)
        self._stalled = tuple(each for each in self._stalled if each != name)
        self.withdraw(name)
        pieces = [*batch.pieces]
        if self._ahead and self._ahead.served.model.name == name:
            pieces += self._ahead.pieces
            self._abandoned.add(self._ahead)
            self._ahead = None
        pieces += (piece for served, half in self._retries if served.model.name == name for piece in half)
        self._retries = [retry for retry in self._retries if retry[0].model.name != name]
        for batcher in (self._batcher, *(trial[2] for trial in self._trials)):
            pieces += batcher.remove(lambda _: True, name)
        for account in self._accounts:
            ids, running = ({p.job for p in some if p.account is account} for some in (pieces, batch.pieces))
            if ids:
                account.stuck.append(m.Stuck(sorted(ids), sorted(running)))

    def is_abandoned(self, batch: Batch) -> bool:
        return batch in self._abandoned

    def _give_back_waiting(self, batch: Batch) -> None:
        """Return the work for this batch's model that has not begun to run."""
        begun = {piece.whole for piece in batch.pieces}

        def may_go(piece: Piece) -> bool:
            return not (piece.whole and (piece.whole.parts or piece.whole in begun))

        for piece in self._batcher.remove(may_go, batch.served.model.name):
            piece.account.book.give_back(piece)

    def next_batch(self, now: float, hurry: bool = False) -> Batch | None:
        """The batch to run now, beside any that are under way."""
        if not self.runs:
            return _count_running(self._choose_batch(now, hurry, None), 1)
        batch = self._choose_batch(now, hurry, partial(may_start, self.runs, now))
        # What must wait now may start once the run ahead of it is overdue.
        waiting = {group.served.model.name for group in self._batcher.groups.values()}
        waiting.update(served.model.name for served, _ in self._retries)
        self._look_again_at = now + BRIEF_S if waiting - self.runs.keys() else math.inf
        return _count_running(batch, 1)

    def _choose_batch(self, now: float, hurry: bool, allows: MayStart | None) -> Batch | None:
        for index in reversed(range(len(self._retries))):
            if allows and not allows(self._retries[index][0], 0.0):
                continue
            served, pieces = self._retries.pop(index)
            for piece in pieces:
                if piece.deadline <= now:
                    _give_up(piece)
            if pieces := [p for p in pieces if p.deadline > now and not (p.whole and p.whole.failed)]:
                return Batch(served, pieces, sum(p.count * p.plan.rows for p in pieces), "retry", now)
        if self.runs and (self._trials or self._rest_until):
            self._batcher.wake_at = math.inf
            return None
        while self._trials:
            account, job, batcher = self._trials[0]
            if self._trial_at is None:
                account.trying, self._trial_at = job, now + _TRIAL_NOTICE_S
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

    def full_batch(self, served: Served, now: float) -> Batch | None:
        """A batch that can be taken ahead of time, since no later arrival or deadline would change it."""
        groups = self._batcher.groups.values()
        if len(groups) == 1 and not (self._retries or self._trials or self._rest_until):
            (group,) = groups
            slack_s = min(piece.deadline for piece in group.pieces) - now
            is_full = group.served is served and group.rows >= group.kind.full
            if is_full and slack_s > 3 * group.cost(group.kind.full):
                self._ahead = _count_running(self._batcher.next_batch(now), 1)
                return self._ahead
        return None

    def finish(self, batch: Batch, ran: Ran, now: float) -> None:
        served, first = batch.served, batch.pieces[0]
        if batch in self._abandoned:
            self._abandoned.remove(batch)
            return
        self.runs.pop(served.model.name, None)
        if self._stalled:
            self._stalled = tuple(name for name in self._stalled if name != served.model.name)
        _count_running(batch, -1)
        if ran.packed:
            first.account.book.add_packed(served.model, first, *ran.packed)
            self._learn(batch, ran, now)
            # A function is never run again for this, since it may have side effects.
            self._after_excess(batch, _excess(first, sum(map(len, ran.packed[1]))))
        elif ran.misshapen:
            self._unbatch(batch, ran.misshapen)
        elif ran.failure and batch.is_one_request:
            first.account.book.fail(first, ran.failure)
        elif ran.failure:
            for half in reversed(batch.halves()):
                # A broker may have been lost during the run.
                self._retries.append((served, [piece for piece in half if piece.account in self._accounts]))
        else:
            self._learn(batch, ran, now)
            self._answer(batch, ran)
        if failed := {piece.whole for piece in batch.pieces if piece.whole and piece.whole.failed}:
            self._batcher.remove(lambda piece: piece.whole in failed)

    def _answer(self, batch: Batch, ran: Ran) -> None:
        """Results that are far larger than the broker expects would pass its limit, so most go unanswered.

        Their requests are returned with the real size, and come again when the broker has room for them.
        """
        model, spare = batch.served.model, EXCESS_BYTES
        for piece, outputs in zip(batch.pieces, ran.outputs, strict=True):
            book, size = piece.account.book, sum(map(_bytes_of, outputs)) // piece.count
            if excess := _excess(piece, size):
                fitting = piece.count if piece.whole else min(piece.count, max(0, spare // excess + 1))
                spare -= fitting * excess
                if fitting < piece.count:
                    if fitting:
                        book.succeed(model, piece.take(fitting), [output[:fitting] for output in outputs])
                    book.give_back(piece, size)
                    continue
            book.succeed(model, piece, outputs)
        if spare < EXCESS_BYTES:
            self._after_excess(batch, EXCESS_BYTES - spare)

    def _after_excess(self, batch: Batch, excess: int) -> None:
        """Give back what waits here, if that would probably pass the broker's expectation by too much."""
        waiting = sum(group.rows for group in self._batcher.groups.values() if group.served is batch.served)
        if excess * (1 + waiting / batch.rows) > EXCESS_BYTES:
            self._give_back_waiting(batch)

    def _learn(self, batch: Batch, ran: Ran, now: float) -> None:
        served, first = batch.served, batch.pieces[0]
        name, kind = served.model.name, first.plan.kind
        rows, filler = batch.rows, ran.run_rows - batch.rows
        if not kind.batched and first.plan.tensors and first.plan.tensors[0].shape:
            rows = first.plan.tensors[0].shape[0]
        wait_s = max(0.0, batch.formed - first.arrived)
        first.account.reports.append(
            m.BatchReport(name, rows, filler, batch.reason, wait_s, ran.prepare_s, ran.run_s)
        )
        self._batcher.finished(batch, ran.total_s, now)
        if served.observe(kind, ran.run_rows, ran.total_s, now) and self.models.get(name) is served:
            others = sum(g.served is served and g.kind is not kind for g in self._batcher.groups.values())
            served.kinds_waiting = 1 + others
            credit = served.credit()
            for account in self._accounts:
                account.credits[name] = credit

    def _unbatch(self, batch: Batch, why: str) -> None:
        """Run this batch's requests singly, and all later ones."""
        served = batch.served
        if served.batched:
            served.stop_batching(why)
            self.notices.append(f"model {quoted(served.model.name)} now runs unbatched: {why}")
            self._register_again()
        for piece in batch.pieces:
            if piece.whole:
                piece.account.book.give_back(piece)
            elif piece.account in self._accounts:
                piece.plan = served.alone(piece.plan.tensors)
                self._batcher.add(served, piece, None)

    def outgoing(self, account: Account) -> list[Frames]:
        """The messages that are due to one broker."""
        messages = []
        if account.stuck:
            # The broker must blame these requests before it hears that their model is withdrawn.
            if answers := account.answers(self._stalled):
                messages.append(folded(answers))
            messages += map(encode, account.stuck)
            account.stuck = []
        if account.must_register:
            account.must_register = False
            messages.append(encode(self._registration(account)))
            account.has_registered = True
        if answers := account.answers(self._stalled):
            messages.append(folded(answers))
        return messages

    def _registration(self, account: Account) -> m.Register:
        offers = []
        for name, served in self.models.items():
            offer, (number, generation) = served.offer(), self._numbers.get(name, (None, None))
            offers.append(
                replace(offer, info=replace(offer.info, repository_version=number), generation=generation)
            )
        name, pid, device, threads = self._identity
        terms = (self._shared, m.DIALECT, account.pulse, self.vouch_s, self._reload_errors or None)
        return m.Register(name, pid, device, threads, offers, *terms, again=account.has_registered)

    def validate(self) -> None:
        """Raises AssertionError if its accounts are astray, or it holds work that nobody waits for."""
        waiting = [piece for _, pieces in self._retries for piece in pieces]
        for batcher in (self._batcher, *(trial[2] for trial in self._trials)):
            batcher.validate()
            waiting += (piece for group in batcher.groups.values() for piece in group.pieces)
        places = {(piece.account, piece.job, piece.whole, piece.first) for piece in waiting}
        assert len(places) == len(waiting), "a request waits twice"
        assert all(piece.account in self._accounts for piece in waiting), "it holds a lost broker's work"
