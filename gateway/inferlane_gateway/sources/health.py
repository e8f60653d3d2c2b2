"""Whether a source gives frames, why not, and when it should connect again."""

_FIRST_BACKOFF_S = 0.25
# With 5 s for an attempt that gets no answer, this leaves 3 s of the 10 in which a camera must be back.
_MAX_BACKOFF_S = 2.0
# A connection that gave frames for this long resets the backoff.
_STEADY_S = 5.0
# Longer than a healthy camera takes to connect and send a key frame.
_NO_FRAME_S = 6.0
# Well beyond the time limits of connecting and reading.
_HUNG_S = 30.0


class Health:
    def __init__(self, now: float) -> None:
        self._failure: str | None = None
        self._backoff_s = _FIRST_BACKOFF_S
        self._frame_at = self._progress_at = now
        self._steady_at: float | None = None

    def on_progress(self, now: float) -> None:
        """The decoder has come back for another packet."""
        self._progress_at = now

    def on_frame(self, now: float) -> None:
        self._failure, self._frame_at = None, now
        if self._steady_at is None:
            self._steady_at = now + _STEADY_S
        elif now >= self._steady_at:
            self._backoff_s = _FIRST_BACKOFF_S

    def on_failure(self, why: str, now: float) -> float:
        """Returns how long to wait before the next connection."""
        self._failure, self._progress_at, self._steady_at = why, now, None
        wait_s, self._backoff_s = self._backoff_s, min(_MAX_BACKOFF_S, 2 * self._backoff_s)
        return wait_s

    def trouble(self, now: float) -> str | None:
        """Why there are no frames, or None if there are."""
        is_overdue = now - self._frame_at > _NO_FRAME_S
        return self._failure or ("no frame has come that can be decoded" if is_overdue else None)

    def is_hung(self, now: float) -> bool:
        return now - self._progress_at > _HUNG_S
