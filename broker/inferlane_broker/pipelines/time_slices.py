"""Spreads the work on large fan-outs over many turns of the broker's loop, so that none of them is long."""

from collections.abc import Callable, Iterable
from typing import Any

# The steps in one turn. A step, such as starting one member, takes about 20 microseconds.
STEPS_PER_TURN = 128
# Passing on or freeing this many tensors counts as one step.
TENSORS_PER_STEP = 16


class TimeSlices:
    def __init__(self) -> None:
        self._steps_left = STEPS_PER_TURN
        self._waiting: dict[Callable[[float], None], None] = {}
        self._garbage: list[dict[Any, Any]] = []

    @property
    def unfinished(self) -> bool:
        return bool(self._waiting or self._garbage)

    def take_step(self, resume: Callable[[float], None]) -> bool:
        """Whether this turn has room for one more step. If not, `resume` is called in a later turn."""
        if self._steps_left > 0:
            self._steps_left -= 1
            return True
        self._waiting[resume] = None
        return False

    def free_later(self, tables: Iterable[dict[Any, Any]]) -> None:
        self._garbage += tables

    def take_turn(self, now: float) -> None:
        """Begin a turn. A fan-out that uses it up goes to the back, so that fan-outs take turns."""
        self._steps_left = STEPS_PER_TURN
        while self._waiting and self._steps_left > 0:
            resume = next(iter(self._waiting))
            del self._waiting[resume]
            resume(now)
        if self._garbage:
            table = self._garbage[-1]
            for _ in range(min(len(table), STEPS_PER_TURN * TENSORS_PER_STEP)):
                table.popitem()
            if not table:
                self._garbage.pop()
