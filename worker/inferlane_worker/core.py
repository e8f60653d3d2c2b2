"""The worker without its socket or its clock: jobs and finished runs go in, batches and answers come out."""

from collections.abc import Iterable

from inferlane_schemas import messages as m
from inferlane_schemas.codec import Frames, encode
from inferlane_schemas.errors import (
    DEADLINE_EXCEEDED,
    DROPPED,
    InferenceError,
    quoted,
)
from inferlane_worker.answers import AnswerBook
from inferlane_worker.batcher import Batcher
from inferlane_worker.intake import pieces_of
from inferlane_worker.mappings import Mappings
from inferlane_worker.served import Served
from inferlane_worker.work import Batch, Piece, Ran

_TOO_LATE = m.Failure(DEADLINE_EXCEEDED, "it could not have been answered in time, so it did not run")
_STALLED_AFTER_S = 0.2
_RECALLED = m.Failure(DROPPED, "recalled by the broker")


class Worker:
    """One connection's worth of work. After a reconnection, job ids mean nothing: make a new one."""

    def __init__(self, name: str, pid: int, device: str, threads: int, models: Iterable[Served]) -> None:
        self.models = {served.model.name: served for served in models}
        self.notices: list[str] = []
        self._identity = (name, pid, device, threads)
        self.mappings = Mappings()
        self._book = AnswerBook()
        self._batcher = Batcher(lambda piece: self._book.fail(piece, _TOO_LATE))
        # Halves of failed batches; the last is next.
        self._retries: list[tuple[Served, list[Piece]]] = []
        self._reports: list[m.BatchReport] = []
        self._credits: dict[str, m.Credit] = {}
        self._must_register = True
        self._stalled = self._said_stalled = False

    @property
    def idle(self) -> bool:
        return not (self._batcher.groups or self._retries)

    @property
    def has_answers(self) -> bool:
        return bool(self._book.answers)

    @property
    def wake_at(self) -> float:
        return self._batcher.wake_at

    def serve(self, served: Served) -> None:
        """Switch to a new version. Work already here finishes on the old one."""
        self.models[served.model.name] = served
        self._must_register = True

    def abandon(self) -> None:
        """Let go of payloads and shared memory now, and not at some later garbage collection."""
        self._batcher.groups.clear()
        self._retries.clear()
        self.mappings = Mappings()

    def on_jobs(self, message: m.Jobs, frames: Frames, now: float) -> None:
        position = 0
        for job in message.jobs:
            payload = self.mappings.fill_in(job, frames[position : position + len(job.tensors)], now)
            position += len(job.tensors)
            served = self.models[job.model]
            served.overloaded = job.overload
            try:
                for piece, shared_values in pieces_of(served, job, payload, now):
                    self._batcher.add(served, piece, shared_values)
            except InferenceError as error:
                self._book.refuse(job.id, 0, job.count, m.Failure(error.code, error.message))

    def on_recall(self, message: m.Recall) -> None:
        ids = set(message.ids)
        for piece in self._batcher.remove(lambda piece: piece.job in ids):
            self._book.fail(piece, _RECALLED)

    def still_running(self, batch: Batch, seconds: float) -> None:
        """If the run is far overdue, give back all that waits behind it: other workers may be idle."""
        if seconds > max(_STALLED_AFTER_S, 4 * batch.pieces[0].plan.kind.cost.expected(batch.rows)):
            self._stalled = True
            begun = {piece.whole for piece in batch.pieces}
            for piece in self._batcher.remove(
                lambda p: not (p.whole and (p.whole.parts or p.whole in begun))
            ):
                self._book.give_back(piece)

    def next_batch(self, now: float, hurry: bool = False) -> Batch | None:
        while self._retries:
            served, pieces = self._retries.pop()
            for piece in pieces:
                if piece.deadline <= now:
                    self._book.fail(piece, _TOO_LATE)
            if pieces := [p for p in pieces if p.deadline > now and not (p.whole and p.whole.failed)]:
                return Batch(served, pieces, sum(p.count * p.plan.rows for p in pieces), "retry", now)
        return self._batcher.next_batch(now, hurry)

    def full_batch(self, now: float) -> Batch | None:
        """A batch that can be taken ahead of time, since no later arrival or deadline would change it."""
        groups = self._batcher.groups.values()
        if len(groups) == 1 and not self._retries:
            (group,) = groups
            slack_s = min(piece.deadline for piece in group.pieces) - now
            if group.rows >= group.kind.full and slack_s > 3 * group.cost(group.kind.full):
                return self._batcher.next_batch(now)
        return None

    def finish(self, batch: Batch, ran: Ran, now: float) -> None:
        served, first = batch.served, batch.pieces[0]
        self._stalled = False
        if ran.packed:
            self._book.add_packed(served.model, first, *ran.packed)
            self._learn(batch, ran, now)
        elif ran.misshapen:
            self._unbatch(batch, ran.misshapen)
        elif ran.failure and batch.is_one_request:
            self._book.fail(first, ran.failure)
        elif ran.failure:
            self._retries += ((served, half) for half in reversed(batch.halves()))
        else:
            for piece, outputs in zip(batch.pieces, ran.outputs, strict=True):
                self._book.succeed(served.model, piece, outputs)
            self._learn(batch, ran, now)
        if failed := {piece.whole for piece in batch.pieces if piece.whole and piece.whole.failed}:
            self._batcher.remove(lambda piece: piece.whole in failed)

    def _learn(self, batch: Batch, ran: Ran, now: float) -> None:
        served, first = batch.served, batch.pieces[0]
        name, kind = served.model.name, first.plan.kind
        rows, filler = batch.rows, ran.run_rows - batch.rows
        if not kind.batched and first.plan.tensors and first.plan.tensors[0].shape:
            rows = first.plan.tensors[0].shape[0]
        wait_s = max(0.0, batch.formed - first.arrived)
        self._reports.append(
            m.BatchReport(name, rows, filler, batch.reason, wait_s, ran.prepare_s, ran.run_s)
        )
        self._batcher.finished(batch, ran.total_s, now)
        if served.observe(kind, ran.run_rows, ran.total_s, now) and self.models[name] is served:
            others = sum(g.served is served and g.kind is not kind for g in self._batcher.groups.values())
            served.kinds_waiting = 1 + others
            self._credits[name] = served.credit()

    def _unbatch(self, batch: Batch, why: str) -> None:
        """Run this batch's requests singly, and all later ones."""
        served = batch.served
        if served.batched:
            served.stop_batching(why)
            self.notices.append(f"model {quoted(served.model.name)} now runs unbatched: {why}")
            self._must_register = True
        for piece in batch.pieces:
            if piece.whole:
                self._book.give_back(piece)
            else:
                piece.plan = served.alone(piece.plan.tensors)
                self._batcher.add(served, piece, None)

    def outgoing(self) -> list[Frames]:
        """The messages that are due to the broker."""
        messages = []
        if self._must_register:
            self._must_register = False
            messages.append(encode(m.Register(*self._identity, [s.offer() for s in self.models.values()])))
        if self._book.answers or self._reports or self._stalled != self._said_stalled:
            self._said_stalled = self._stalled
            book, self._book = self._book, AnswerBook()
            messages.append(
                encode(
                    m.Answers(book.answers, self._reports, self._credits or None, self._stalled), book.payload
                )
            )
            self._reports, self._credits = [], {}
        return messages
