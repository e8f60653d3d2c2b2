"""Works out when a broker's message arrived, if it was read only after an execution.

Deadlines travel as durations, and count from the arrival. The broker's clock has another origin, and may
drift or jump against this one. So the offset between them is learnt anew from each message, and an arrival is
never put outside the time for which the socket went unread.
"""

import math


class Arrivals:
    def __init__(self) -> None:
        self._offset = math.inf

    def time_of(self, sent: float, unread_since: float, now: float) -> float:
        """`sent` is on the broker's clock, and the other times on the worker's."""
        arrived = min(now, max(unread_since, sent + self._offset))
        self._offset = arrived - sent
        return arrived
