"""Keeps to one batch size for as long as a change would not pay, on a device where each change takes time.

CUDA keeps a convolution's plan only for the last shape. So a batch stays at the last size, with filler or in
several executions, until the time lost that way would have paid for a change there and back.
"""

import math
from collections.abc import Sequence

from inferlane_worker.replicas.replica import BatchClass

_DEFAULT_SIZES = (1, 4, 16, 64)
# The cost of a change is averaged over about so many changes.
_AVERAGED = 4


def default_sizes(max_batch: int | None) -> list[int]:
    most = max_batch or _DEFAULT_SIZES[-1]
    return [*(size for size in _DEFAULT_SIZES if size < most), most]


class SteadySize:
    def __init__(self) -> None:
        # What an execution takes more after a change of size.
        self.change_s = 0.0
        self._last: tuple[BatchClass | None, int] = (None, 0)
        self._lost_s = 0.0

    def choose(self, batch_class: BatchClass, sizes: Sequence[int], waiting: int) -> int:
        """The size for the next batch, when so many rows wait."""

        def total_s(size: int) -> float:
            return math.ceil(waiting / size) * batch_class.cost.expected(size)

        usable = [size for size in sizes if size <= batch_class.full] or sizes[:1]
        fitting = next((size for size in usable if size >= waiting), usable[-1])
        if not batch_class.cost.has_timed(fitting):
            return fitting
        best = min((fitting, *usable), key=total_s)
        last_class, last = self._last
        if last_class is not batch_class or last not in sizes:
            return best
        if (loss_s := total_s(last) - total_s(best)) <= 0:
            self._lost_s /= 2
        elif self._lost_s + loss_s > 2 * self.change_s:
            self._lost_s = 0.0
            return best
        else:
            self._lost_s += loss_s / math.ceil(waiting / last)
        return last

    def observe(self, batch_class: BatchClass, size: int, seconds: float) -> bool:
        """Note an execution. Returns whether it paid for a change, and so does not show its size's cost."""
        (last_class, last), self._last = self._last, (batch_class, size)
        if last_class is not batch_class or last == size or not batch_class.cost.has_timed(size):
            return False
        extra_s = max(0.0, seconds - batch_class.cost.expected(size))
        self.change_s += (extra_s - self.change_s) / (_AVERAGED if self.change_s else 1)
        return True
