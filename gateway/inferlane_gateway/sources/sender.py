"""A source's named stream, which outlasts its connections to the camera."""

import threading
import time

from inferlane import Client, Frame, InferenceError, Stream
from inferlane_gateway import log
from inferlane_gateway.sources.timing import Timestamps
from inferlane_schemas.config.tables import SourceConfig


class Sender:
    """Any thread may call it."""

    def __init__(self, name: str, config: SourceConfig, client: Client) -> None:
        self._name = name
        self._config = config
        self._client = client
        self._lock = threading.Lock()
        self._stream: Stream | None = None
        self._refusal: str | None = None
        # Timestamps start at the Unix time, so they rise across restarts, but ignore a clock that is set.
        self._origin = time.time() - time.monotonic()
        self._timestamps = Timestamps()

    def keep_open(self) -> None:
        """Open the stream, or open it anew if it was refused, as while another producer has its name."""
        config = self._config
        with self._lock:
            self._stream = self._stream or self._client.stream(
                config.model,
                self._name,
                overflow="drop_oldest",
                max_pending=1,
                results=False,
                priority=config.priority,
                top=config.top,
                detect=config.detect,
            )

    def send(self, frame: Frame, pts: float, read_at: float) -> None:
        """`read_at` is on the monotonic clock."""
        with self._lock:
            age_s, limit_ms = time.monotonic() - read_at, self._config.deadline_ms
            try:
                if self._stream:
                    self._stream.send(
                        frame,
                        meta={"time": time.time() - age_s, "pts": pts},
                        deadline_ms=None if limit_ms is None else limit_ms - 1000 * age_s,
                        timestamp=self._origin + self._timestamps.next(pts, read_at),
                    )
            except InferenceError as refusal:
                self._warn(refusal)
                # If only this frame was refused, the stream goes on, and its consumers learn why.
                self._skip(refusal)

    def report(self, error: str) -> None:
        with self._lock:
            self._skip(error)

    def end(self) -> None:
        with self._lock:
            self._end()

    def _end(self) -> None:
        if self._stream:
            self._stream.end()
        self._stream = None

    def _skip(self, error: str | InferenceError) -> None:
        try:
            if self._stream:
                self._stream.skip(meta={"time": time.time()}, error=error)
        except InferenceError as refusal:
            self._warn(refusal)
            self._end()

    def _warn(self, refusal: InferenceError) -> None:
        if self._refusal != refusal.code:
            log.warning("%s", refusal)
        self._refusal = refusal.code
