"""Decides which waiting rows run next, and when.

Pieces wait in groups that may share a batch, so a different shape never closes someone else's batch. The
group with the most urgent piece goes first. Its batch is the largest that still meets the deadlines in it.
"""

import math
from bisect import insort
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import attrgetter

from inferlane_worker.batching.answers import TOO_LATE, fail
from inferlane_worker.batching.batch import Batch, Piece
from inferlane_worker.batching.policy import BatchClass, BatchPolicy

# A run is planned to take this much longer than expected, or more where runs vary, and its answer to need
# this long to get back.
_SAFETY = 1.1
_RETURN_S = 0.001
# A cost that rules requests out is put to the test again after this long, or ten runs' time if longer.
_DOUBT_AFTER_S = 5.0
# With no wait configured, a batch waits at most this share of its cost for callers that were just answered.
_REGROUP_SHARE = 0.1
_REGROUP_MAX_S = 0.003
_REGROUP_MIN_COST_S = 0.002
# Under overload a larger batch gets the benefit of the doubt: a size that is not run keeps a bad estimate.
_BENEFIT = 0.7

_rank = attrgetter("rank")
# Whether a run of this model that takes so long may start now.
MayStart = Callable[[BatchPolicy, float], bool]


@dataclass(eq=False, slots=True)
class Group:
    policy: BatchPolicy
    batch_class: BatchClass
    key: Hashable
    pieces: list[Piece] = field(default_factory=list)
    rows: int = 0

    def cost(self, rows: int) -> float:
        cost = self.batch_class.cost
        return cost.expected(self.policy.filled(rows)) * (_SAFETY + 3 * cost.overrun) + _RETURN_S


class Batcher:
    def __init__(self) -> None:
        self.groups: dict[Hashable, Group] = {}
        self.wake_at = math.inf
        self._crowd: tuple[BatchClass | None, int, float] = (None, 0, 0.0)

    def add(self, policy: BatchPolicy, piece: Piece, shared_values: Hashable) -> None:
        key = (piece.layout.batch_class, shared_values)
        if not (group := self.groups.get(key)):
            group = self.groups[key] = Group(policy, piece.layout.batch_class, key)
        insort(group.pieces, piece, key=_rank)
        group.rows += piece.count * piece.layout.rows
        policy.note_arrival(piece.count * piece.layout.rows, piece.arrived)

    def remove(self, unwanted: Callable[[Piece], bool], only: str | None = None) -> list[Piece]:
        """`only` names a model."""
        groups = [group for group in self.groups.values() if only in (None, group.policy.model.name)]
        return [piece for group in groups for piece in self._remove(group, unwanted)]

    def validate(self) -> None:
        for key, group in self.groups.items():
            assert group.pieces and group.key == key, "an empty group is kept"
            assert group.rows == sum(p.count * p.layout.rows for p in group.pieces), "a group has lost count"

    def _remove(self, group: Group, unwanted: Callable[[Piece], bool]) -> list[Piece]:
        kept: list[Piece] = []
        removed: list[Piece] = []
        for piece in group.pieces:
            (removed if unwanted(piece) else kept).append(piece)
        group.pieces = kept
        group.rows -= sum(piece.count * piece.layout.rows for piece in removed)
        if not kept:
            del self.groups[group.key]
        return removed

    def finished(self, batch: Batch, seconds: float, now: float) -> None:
        """Note how many rows were about at once. Their senders, just answered, may be back in a moment."""
        if seconds >= _REGROUP_MIN_COST_S:
            batch_class = batch.pieces[0].layout.batch_class
            crowd = batch.rows + sum(
                group.rows for group in self.groups.values() if group.batch_class is batch_class
            )
            self._crowd = (batch_class, crowd, now + min(seconds * _REGROUP_SHARE, _REGROUP_MAX_S))

    def next_batch(self, now: float, hurry: bool = False, may_start: MayStart | None = None) -> Batch | None:
        """The batch to run now. If there is none, `wake_at` is when to ask again."""
        self.wake_at = math.inf
        groups = list(self.groups.values())
        if may_start:
            groups = [
                g
                for g in groups
                if may_start(g.policy, g.batch_class.cost.expected(min(g.rows, g.batch_class.full)))
            ]
        if len(groups) > 1:
            groups.sort(key=lambda group: group.pieces[0].rank)
        for group in groups:
            urgent = any(piece.deadline < math.inf for piece in group.pieces)
            if urgent:
                self._shed(group, now)
            if not group.pieces:
                continue
            leave_at, reason = self._leave_at(group, urgent, now)
            if leave_at <= now or hurry:
                return self._form(group, reason, urgent, now)
            self.wake_at = min(self.wake_at, leave_at)
        return None

    def _shed(self, group: Group, now: float) -> None:
        for piece in self._remove(group, lambda piece: self._is_hopeless(group, piece, now)):
            fail(piece, TOO_LATE)

    @staticmethod
    def _is_hopeless(group: Group, piece: Piece, now: float) -> bool:
        left_s = piece.deadline - now
        if left_s <= 0 or left_s >= group.cost(piece.layout.rows):
            return left_s <= 0
        best_s = group.batch_class.cost.at_best(piece.layout.rows)
        return left_s < best_s and now - group.policy.measured < max(_DOUBT_AFTER_S, 10 * best_s)

    def _leave_at(self, group: Group, urgent: bool, now: float) -> tuple[float, str]:
        policy, batch_class = group.policy, group.batch_class
        if group.rows >= batch_class.full:
            return now, "full"
        if policy.max_wait_s is not None:
            leave_at = min(piece.born for piece in group.pieces) + policy.max_wait_s
        else:
            crowd_kind, crowd, leave_at = self._crowd
            if (
                leave_at <= now
                or crowd_kind is not batch_class
                or group.rows >= crowd
                or len(self.groups) > 1
            ):
                return now, "ready"
            if group.cost(2 * group.rows) > 1.5 * group.cost(group.rows):
                return now, "ready"
        if urgent:
            run_s = 1.5 * group.cost(group.rows) + 0.002
            latest = min(0.9 * p.deadline + 0.1 * p.born - run_s for p in group.pieces)
            if latest < leave_at:
                return latest, "deadline"
        return leave_at, "waited"

    def _form(self, group: Group, reason: str, urgent: bool, now: float) -> Batch:
        policy, batch_class = group.policy, group.batch_class
        limit = batch_class.full
        if batch_class.batched and policy.sizes and group.rows < limit:
            limit = min(limit, policy.size_for(group.rows))
        chosen, rows = self._choose(group, limit, now if urgent else None)
        if urgent and rows < min(limit, group.rows):
            falling_behind = group.rows >= 2 * rows and policy.arriving(now) > rows / group.cost(rows)
            if policy.overloaded or falling_behind:
                chosen, rows = self._choose_for_overload(group, limit, chosen, rows, now)
            if rows < min(limit, group.rows):
                reason = "deadline"
        pieces = []
        for piece, count in chosen:
            if count < piece.count:
                pieces.append(piece.take(count))
            else:
                pieces.append(piece)
                group.pieces.remove(piece)
        group.rows -= rows
        if not group.pieces:
            del self.groups[group.key]
        return Batch(policy, pieces, rows, reason, now)

    def _choose(
        self, group: Group, limit: int, now: float | None, at_least_s: float = 0.0
    ) -> tuple[list[tuple[Piece, int]], int]:
        """Take pieces in rank order, for as long as all those taken stay on time."""
        chosen: list[tuple[Piece, int]] = []
        rows, left_s = 0, math.inf
        for piece in group.pieces:
            each = piece.layout.rows
            count = min(piece.count, (limit - rows) // each) or int(not rows)
            if now is not None and count:
                own_s = piece.deadline - now
                if own_s < at_least_s:
                    continue
                while count and group.cost(rows + count * each) > min(left_s, own_s):
                    count -= count // 8 or 1
                left_s = min(left_s, own_s) if count else left_s
            if count:
                chosen.append((piece, count))
                rows += count * each
                if rows >= limit:
                    break
        if chosen or at_least_s:
            return chosen, rows
        # Nothing is expected to be on time, yet nothing is ruled out: the latest has the best chance.
        piece = max(group.pieces, key=attrgetter("deadline"))
        return [(piece, 1)], piece.layout.rows

    def _choose_for_overload(
        self, group: Group, limit: int, chosen: list[tuple[Piece, int]], rows: int, now: float
    ) -> tuple[list[tuple[Piece, int]], int]:
        """Leave out the most pressed pieces, where that makes a larger batch."""
        priority = chosen[0][0].priority
        while limit > rows:
            other, other_rows = self._choose(group, limit, now, at_least_s=group.cost(limit))
            better = other_rows > rows and other_rows / group.cost(other_rows) > _BENEFIT * rows / group.cost(
                rows
            )
            if better and other[0][0].priority >= priority:
                chosen, rows = other, other_rows
            limit = limit * 3 // 4
        return chosen, rows
