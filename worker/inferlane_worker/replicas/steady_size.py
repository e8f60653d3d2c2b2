"""Keeps to one batch size for as long as a change would not pay, on a device where each change takes time.

CUDA keeps a convolution's plan only for the last shape. So a batch stays at the last size, with filler or in
several executions, until the time lost that way would have paid for a change there and back.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from inferlane_worker.replicas.replica import BatchClass

_DEFAULT_SIZES = (1, 4, 16, 64)
# The cost of a change is averaged over about so many changes.
_AVERAGED = 4


def default_sizes(max_batch: int | None) -> list[int]:
    most = max_batch or _DEFAULT_SIZES[-1]
    return [*(size for size in _DEFAULT_SIZES if size < most), most]


@dataclass
class _Session:
    """A model and its chains share one."""

    last: tuple[BatchClass | None, int] = (None, 0)


class SteadySize:
    def __init__(self, members: Sequence["SteadySize"] = ()) -> None:
        """A chain has `members`, on whose sessions it runs."""
        self._sessions: list[_Session] = [s for each in members for s in each._sessions] or [_Session()]
        # What an execution takes more after a change of size.
        self.change_s: float = sum(each.change_s for each in members)
        self._lost_s = 0.0

    def _last_size(self, batch_class: BatchClass) -> int:
        """0 if any session has since run something else."""
        last = {session.last for session in self._sessions}
        last_class, size = last.pop()
        return size if last_class is batch_class and not last else 0

    def choose(self, batch_class: BatchClass, sizes: Sequence[int], waiting: int) -> int:
        """The size for the next batch, when so many rows wait."""

        def total_s(size: int) -> float:
            return math.ceil(waiting / size) * batch_class.cost.expected(size)

        usable = [size for size in sizes if size <= batch_class.full] or sizes[:1]
        fitting = next((size for size in usable if size >= waiting), usable[-1])
        last = self._last_size(batch_class)
        if last in sizes and not batch_class.cost.has_timed(last):
            return last
        if not batch_class.cost.has_timed(fitting):
            return fitting
        best = min((fitting, *usable), key=total_s)
        if last not in sizes:
            return best
        if (loss_s := total_s(last) - total_s(best)) <= 0:
            self._lost_s /= 2
        elif self._lost_s + loss_s > 2 * self.change_s:
            self._lost_s = 0.0
            return best
        else:
            self._lost_s += loss_s / math.ceil(waiting / last)
        return last

    def observe(self, batch_class: BatchClass, size: int, seconds: float) -> float | None:
        """Note an execution. Returns its time without any change that it paid for, if that is known."""
        has_changed, is_new = self._last_size(batch_class) != size, size not in batch_class.planned
        batch_class.planned.add(size)
        for session in self._sessions:
            session.last = (batch_class, size)
        if not has_changed:
            return seconds
        if not batch_class.cost.has_timed(size):
            # Classes that take turns never run twice in a row.
            return None if is_new else max(seconds - self.change_s, seconds / 4)
        extra_s = max(0.0, seconds - batch_class.cost.expected(size))
        self.change_s += (extra_s - self.change_s) / (_AVERAGED if self.change_s else 1)
        return None
