"""Chooses each batch: its size, its rows, and when it leaves.

Pieces wait in groups that may share a batch, so a different shape never closes someone else's batch. A group
exists while it has pieces, and keeps them by priority and then deadline. `add` puts a piece in, and
`next_batch` goes through the groups, most urgent first. It fails the pieces that cannot be on time,
and asks whether the group should wait for more rows (`_leave_at`). If not, it takes the largest batch that
still meets the deadlines in it (`_form`), up to the full size that policy.py derives from measured cost.
"""

import math
from bisect import insort
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from inferlane_worker.batching.answers import TOO_LATE, fail
from inferlane_worker.batching.batch import AnyReplica, Batch, Piece
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.replicas.replica import BatchClass

# Deadlines allow for an execution this many times longer than expected, and for its answer's way back.
_SAFETY, _RETURN_S = 1.1, 0.001
# A cost that rules requests out is measured again after this long, or after ten times that cost if longer.
_DOUBT_AFTER_S = 5.0
# With no wait configured, a batch may wait for callers that were just answered. It waits for a share of the
# last execution's time, up to a limit, and not at all after a brief execution.
_REGROUP_SHARE, _REGROUP_MAX_S, _REGROUP_MIN_COST_S = 0.1, 0.003, 0.002
# Under overload a larger batch wins if its estimated throughput is above this share of the smaller one's.
# A size that never ran would keep a bad estimate.
_BENEFIT = 0.7

_rank = attrgetter("rank")
# Whether an execution of this replica, expected to take so many seconds, may start now.
MayStart = Callable[[AnyReplica, float], bool]


@dataclass(eq=False, slots=True)
class Group:
    """Waiting pieces that may share a batch."""

    replica: AnyReplica
    batch_class: BatchClass
    key: Hashable
    pieces: list[Piece] = field(default_factory=list)
    rows: int = 0

    def cost(self, rows: int) -> float:
        """The time to allow for a batch. The margin grows where executions overrun their estimates."""
        cost, replica = self.batch_class.cost, self.replica
        expected_s = cost.expected(replica.filled(rows))
        return expected_s * (_SAFETY + 3 * cost.overrun) + replica.change_s + _RETURN_S

    @property
    def next_batch_s(self) -> float:
        return self.batch_class.cost.expected(min(self.rows, self.batch_class.full))


@dataclass(slots=True)
class _Regroup:
    """The batch class whose callers were answered at `since` and may return, and the rows to wait for."""

    batch_class: BatchClass | None = None
    rows: int = 0
    since: float = -math.inf
    until: float = -math.inf


class Batcher:
    def __init__(self) -> None:
        self.groups: dict[Hashable, Group] = {}
        self.wake_at = math.inf
        self._regroup = _Regroup()

    def add(self, replica: AnyReplica, piece: Piece, shared_values: Hashable) -> None:
        key = (piece.layout.batch_class, shared_values)
        if not (group := self.groups.get(key)):
            group = self.groups[key] = Group(replica, piece.layout.batch_class, key)
        insort(group.pieces, piece, key=_rank)
        group.rows += (rows := piece.count * piece.layout.rows)
        replica.note_arrival(rows, piece.arrived)
        if piece.arrived < self._regroup.since and group.batch_class is self._regroup.batch_class:
            # It waited in the socket during that batch, so it is none of those callers.
            self._regroup.rows += rows

    def remove(self, unwanted: Callable[[Piece], bool], only: str | None = None) -> list[Piece]:
        """Take out the unwanted pieces, of all models or `only` the one named."""
        groups = [group for group in self.groups.values() if only in (None, group.replica.model.name)]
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
        """Record running plus queued rows, so that the next batch can wait briefly for those callers."""
        if seconds >= _REGROUP_MIN_COST_S:
            batch_class = batch.pieces[0].layout.batch_class
            rows = batch.rows + sum(g.rows for g in self.groups.values() if g.batch_class is batch_class)
            self._regroup = _Regroup(
                batch_class, rows, now, now + min(seconds * _REGROUP_SHARE, _REGROUP_MAX_S)
            )

    def next_batch(self, now: float, hurry: bool = False, may_start: MayStart | None = None) -> Batch | None:
        """The batch to run now. If there is none, `wake_at` is when to ask again."""
        self.wake_at = math.inf
        groups = list(self.groups.values())
        if may_start:
            groups = [group for group in groups if may_start(group.replica, group.next_batch_s)]
        if len(groups) > 1:
            groups.sort(key=lambda group: group.pieces[0].rank)
        for group in groups:
            has_deadlines = any(piece.deadline < math.inf for piece in group.pieces)
            if has_deadlines:
                for piece in self._remove(group, partial(self._is_hopeless, group, now)):
                    fail(piece, TOO_LATE)
            if not group.pieces:
                continue
            leave_at, reason = self._leave_at(group, has_deadlines, now)
            if leave_at <= now or hurry:
                return self._form(group, reason, has_deadlines, now)
            self.wake_at = min(self.wake_at, leave_at)
        return None

    @staticmethod
    def _is_hopeless(group: Group, now: float, piece: Piece) -> bool:
        left_s = piece.deadline - now
        if (split := piece.split) and left_s < split.needs_s and not split.has_begun:
            return True
        if left_s <= 0 or left_s >= group.cost(piece.layout.rows):
            return left_s <= 0
        best_s = group.batch_class.cost.at_best(piece.layout.rows)
        return left_s < best_s and now - group.replica.measured < max(_DOUBT_AFTER_S, 10 * best_s)

    def _leave_at(self, group: Group, has_deadlines: bool, now: float) -> tuple[float, str]:
        replica, batch_class, rows = group.replica, group.batch_class, group.rows
        if rows >= batch_class.full:
            return now, "full"
        if replica.max_wait_s is not None:
            leave_at = min(piece.born for piece in group.pieces) + replica.max_wait_s
        else:
            awaited, leave_at = self._regroup, self._regroup.until
            expects_more = now < leave_at and awaited.batch_class is batch_class and rows < awaited.rows
            # Waiting pays only if no other group needs the device, and more rows would cost little.
            if not expects_more or len(self.groups) > 1 or group.cost(2 * rows) > 1.5 * group.cost(rows):
                return now, "ready"
        if has_deadlines:
            # Leave in time to end with a tenth of each request's allowed time to spare.
            needed_s = 1.5 * group.cost(rows) + 0.002
            latest = min(0.9 * p.deadline + 0.1 * p.born - needed_s for p in group.pieces)
            if latest < leave_at:
                return latest, "deadline"
        return leave_at, "waited"

    def _form(self, group: Group, reason: str, has_deadlines: bool, now: float) -> Batch:
        replica, batch_class = group.replica, group.batch_class
        limit, size = batch_class.full, 0
        if replica.sizes and isinstance(replica, ModelReplica):
            if replica.steady and batch_class.batched:
                limit = size = replica.steady.choose(batch_class, replica.sizes, group.rows)
            elif group.rows < limit:
                limit = min(limit, replica.size_for(group.rows))
        chosen, rows = self._choose(group, limit, now if has_deadlines else None)
        if has_deadlines and rows < min(limit, group.rows):
            falling_behind = group.rows >= 2 * rows and replica.arrival_rate(now) > rows / group.cost(rows)
            if replica.overloaded or falling_behind:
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
        # One request may have more rows than that size, and a deadline may call for a smaller one.
        size = 0 if rows > size or reason == "deadline" else size
        return Batch(replica, pieces, rows, reason, now, size=size)

    def _choose(
        self, group: Group, limit: int, now: float | None, at_least_s: float = 0.0
    ) -> tuple[list[tuple[Piece, int]], int]:
        """Take pieces in rank order while all stay on time, skipping any with under `at_least_s` to go."""
        chosen: list[tuple[Piece, int]] = []
        rows, left_s = 0, math.inf
        for piece in group.pieces:
            each = piece.layout.rows
            count = min(piece.count, (limit - rows) // each) or int(not rows)
            if now is not None and count:
                own_s = piece.deadline - now
                # Leaving out the rest of a request would waste what has been done for it.
                if own_s < at_least_s and not (piece.split and piece.split.has_begun):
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
        # Nothing is expected to be on time, or ruled out. The latest deadline has the best chance.
        piece = max(group.pieces, key=attrgetter("deadline"))
        return [(piece, 1)], piece.layout.rows

    def _choose_for_overload(
        self, group: Group, limit: int, chosen: list[tuple[Piece, int]], rows: int, now: float
    ) -> tuple[list[tuple[Piece, int]], int]:
        """Leave out the pieces with the nearest deadlines, where that makes a larger batch."""
        priority = chosen[0][0].priority
        while limit > rows:
            other, other_rows = self._choose(group, limit, now, at_least_s=group.cost(limit))
            is_better = other_rows / group.cost(other_rows) > _BENEFIT * rows / group.cost(rows)
            if other_rows > rows and is_better and other[0][0].priority >= priority:
                chosen, rows = other, other_rows
            limit = limit * 3 // 4
        return chosen, rows
