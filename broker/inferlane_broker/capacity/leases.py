"""The broker's hold on one request's shared memory.

A request can end, by its deadline or a cancellation, while a worker still reads its tensors. So the outcome
does not free the memory. Each task and each job that points into the memory holds the lease, and the client
is told when the last of them lets go.
"""

from collections.abc import Callable

from inferlane_transport.segments import Segment


class Lease:
    def __init__(self, segment: Segment | None, on_end: Callable[[bool], None]) -> None:
        """The creator is the first holder. `on_end` is told whether the memory may be used again."""
        self.segment = segment
        self.holders = 1
        self._on_end = on_end
        self._reusable = True

    def hold(self) -> None:
        self.holders += 1

    def let_go(self) -> None:
        self.holders -= 1
        if not self.holders:
            self._on_end(self._reusable)

    def forfeit(self) -> None:
        """Let go for a lost worker, which may be alive and read the memory at any later time."""
        self._reusable = False
        self.let_go()
