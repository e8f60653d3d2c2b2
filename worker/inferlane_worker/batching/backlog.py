"""All the work that waits in a worker, and which kind goes next.

1. Halves of a failed batch. Each is halved again if it fails, until the guilty request stands alone.
2. Final retries of suspects. A worker that several brokers share may die of another's
   request, so a broker counts this crash only if the worker reported starting the job. The worker therefore
   reports, pauses, executes the job alone, and pauses again.
3. Everything else, as the `Batcher` chooses.
"""

from collections import deque
from collections.abc import Container
from typing import NamedTuple

from inferlane_worker.batching.answers import TOO_LATE, fail
from inferlane_worker.batching.batch import AnyReplica, Batch, Piece
from inferlane_worker.batching.batcher import Batcher, MayStart
from inferlane_worker.batching.broker_state import BrokerState

# The pause around a final retry. It lets the report or the answer leave before any crash could lose it.
_PAUSE_S = 0.05


class _FinalRetry(NamedTuple):
    broker: BrokerState
    job: int
    batcher: Batcher


class Backlog:
    def __init__(self) -> None:
        self.batcher = Batcher()
        # The last is next.
        self._halves: list[tuple[AnyReplica, list[Piece]]] = []
        self._finals: deque[_FinalRetry] = deque()
        # The ends of the pauses before and after a final retry, while one is in progress.
        self._final_at: float | None = None
        self._resume_at: float | None = None

    @property
    def empty(self) -> bool:
        return not (self.batcher.groups or self._halves or self._finals)

    @property
    def wake_at(self) -> float:
        return self._final_at or self._resume_at or self.batcher.wake_at

    def waiting_models(self) -> set[str]:
        names = {group.replica.model.name for group in self.batcher.groups.values()}
        return names | {replica.model.name for replica, _ in self._halves}

    def add_final_retry(self, broker: BrokerState, job: int) -> Batcher:
        """Returns the batcher for the job's pieces, which no other job shares."""
        self._finals.append(_FinalRetry(broker, job, Batcher()))
        return self._finals[-1].batcher

    def add_halves(self, batch: Batch, brokers: Container[BrokerState]) -> None:
        """Queue a failed batch again, less the pieces of any broker that was lost during the execution."""
        pieces = batch.pieces
        if len(pieces) == 1:
            pieces = [pieces[0].take(pieces[0].count // 2), pieces[0]]
        for half in (pieces[len(pieces) // 2 :], pieces[: len(pieces) // 2]):
            self._halves.append((batch.replica, [piece for piece in half if piece.broker in brokers]))

    def remove_broker(self, broker: BrokerState) -> None:
        self.batcher.remove(lambda piece: piece.broker is broker)
        self._halves = [(r, [p for p in half if p.broker is not broker]) for r, half in self._halves]
        if self._finals and self._finals[0].broker is broker:
            self._final_at = None
        self._finals = deque(final for final in self._finals if final.broker is not broker)

    def remove_model(self, name: str) -> list[Piece]:
        pieces = [piece for replica, half in self._halves if replica.model.name == name for piece in half]
        self._halves = [(replica, half) for replica, half in self._halves if replica.model.name != name]
        return pieces + [piece for each in self._batchers() for piece in each.remove(lambda _: True, name)]

    def _batchers(self) -> list[Batcher]:
        return [self.batcher, *(final.batcher for final in self._finals)]

    def next_batch(self, now: float, hurry: bool, may_start: MayStart | None) -> Batch | None:
        """`may_start` is given while executions are under way."""
        if not (self._halves or self._finals or self._resume_at):
            return self.batcher.next_batch(now, hurry, may_start)
        for index in reversed(range(len(self._halves))):
            if may_start and not may_start(self._halves[index][0], 0.0):
                continue
            replica, pieces = self._halves.pop(index)
            for piece in pieces:
                if piece.deadline <= now:
                    fail(piece, TOO_LATE)
            if pieces := [p for p in pieces if p.deadline > now and not (p.split and p.split.failed)]:
                return Batch(replica, pieces, sum(p.count * p.layout.rows for p in pieces), "retry", now)
        if may_start and (self._finals or self._resume_at):
            # A final retry must have the worker to itself, so nothing new starts.
            return self.batcher.next_batch(now, hurry, lambda *_: False)
        while self._finals:
            final = self._finals[0]
            if self._final_at is None:
                final.broker.starting_retry, self._final_at = final.job, now + _PAUSE_S
            if now < self._final_at:
                return None
            if batch := final.batcher.next_batch(now, hurry=True):
                return batch
            self._finals.popleft()
            self._final_at, self._resume_at = None, now + _PAUSE_S
        if self._resume_at and now < self._resume_at:
            return None
        self._resume_at = None
        return self.batcher.next_batch(now, hurry, may_start)

    def full_batch(self, replica: AnyReplica, now: float) -> Batch | None:
        """The replica's next batch, if it is full, nothing else waits and no deadline is near."""
        groups = self.batcher.groups.values()
        if len(groups) == 1 and not (self._halves or self._finals or self._resume_at):
            (group,) = groups
            full, slack_s = group.batch_class.full, min(piece.deadline for piece in group.pieces) - now
            if group.replica is replica and group.rows >= full and slack_s > 3 * group.cost(full):
                return self.batcher.next_batch(now)
        return None

    def validate(self, brokers: Container[BrokerState]) -> None:
        waiting = [piece for _, half in self._halves for piece in half]
        for batcher in self._batchers():
            batcher.validate()
            waiting += (piece for group in batcher.groups.values() for piece in group.pieces)
        places = {(piece.broker, piece.job, piece.split, piece.first) for piece in waiting}
        assert len(places) == len(waiting), "a request waits twice"
        assert all(piece.broker in brokers for piece in waiting), "a lost broker's work still waits"
