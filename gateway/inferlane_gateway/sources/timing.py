"""When a recording's packets are read, which frames are sent, and what their timestamps are."""

import math

# A recording that is this late, or whose clock jumps this far ahead, goes on from the present.
_LATE_S = 1.0
_JUMP_S = 10.0
# Timestamps follow the video's own clock while that stays this close to the time of reading.
_DRIFT_S = 1.0
_LEAST_STEP_S = 1e-4


class Playback:
    """Plays a recording in real time."""

    def __init__(self) -> None:
        self._origin = -math.inf

    def wait_s(self, position_s: float, now: float) -> float:
        """How long until the packet at this position is due."""
        if not -_LATE_S <= self._origin + position_s - now <= _JUMP_S:
            self._origin = now - position_s
        return max(0.0, self._origin + position_s - now)


class FrameRate:
    """Chooses at most `fps` frames a second, or all of them.

    A frame may be half a period late without delaying the next. So jitter costs no frames, even from a camera
    whose own rate is `fps`.
    """

    def __init__(self, fps: float | None) -> None:
        self._period_s = 1 / fps if fps else 0.0
        self._due = -math.inf

    def wants(self, now: float, has_newer: bool) -> bool:
        """A frame gives way to a newer one that waits to be decoded, as long as that costs no turn."""
        return now >= self._due + (self._period_s / 2 if has_newer else 0)

    def on_sent(self, now: float) -> None:
        self._due = max(self._due, now - self._period_s / 2) + self._period_s


class Timestamps:
    """Times that only rise, spaced as in the video. Frames that arrive in a burst were not filmed in one."""

    def __init__(self) -> None:
        self._offset = self._pts = self._last = -math.inf

    def next(self, pts: float, read_at: float) -> float:
        if pts <= self._pts or abs(self._offset + pts - read_at) > _DRIFT_S:
            self._offset = max(read_at, self._last + _LEAST_STEP_S) - pts
        self._pts, self._last = pts, self._offset + pts
        return self._last
