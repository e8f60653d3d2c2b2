"""Where the processes' logs go, and what they look like."""

import json
import logging
import re
import sys
import threading
from collections import Counter
from datetime import UTC, datetime
from types import TracebackType

# A warning or an error is written at most this often in a window. Further repeats are only counted.
REPEATS = 10
WINDOW_S = 60.0
_MAX_KINDS = 256


class _JsonFormatter(logging.Formatter):
    def __init__(self, source: str) -> None:
        super().__init__()
        self._source = source

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "source": self._source,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class RepeatLimiter(logging.Handler):
    """Rate-limits warnings and errors that differ only in their numbers, and passes other records on."""

    def __init__(self, target: logging.Handler, window_s: float = WINDOW_S) -> None:
        super().__init__()
        self.target = target
        self._window_s = window_s
        self._counts: Counter[str] = Counter()
        self._last_left_out: dict[str, tuple[int, str]] = {}
        self._timer: threading.Timer | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if not (logging.WARNING <= record.levelno < logging.CRITICAL and self._is_repeat(record)):
                self.target.handle(record)
        except Exception:
            self.handleError(record)

    def _is_repeat(self, record: logging.LogRecord) -> bool:
        if not self._timer:
            self._timer = threading.Timer(self._window_s, self.flush)
            self._timer.daemon = True
            self._timer.start()
        message = record.getMessage()
        kind = re.sub(r"\d+", "0", message[:500])
        if kind not in self._counts and len(self._counts) >= _MAX_KINDS:
            kind = f"{record.pathname}:{record.lineno}"
        self._counts[kind] += 1
        if self._counts[kind] > REPEATS:
            self._last_left_out[kind] = (record.levelno, message)
        return kind in self._last_left_out

    def flush(self) -> None:
        """End the window, and log the counts. `logging` also calls this when the process exits."""
        assert self.lock
        with self.lock:
            if self._timer:
                self._timer.cancel()
            for kind, (level, message) in self._last_left_out.items():
                text = f"{message} (the last of {self._counts[kind] - REPEATS} left out as repeats)"
                self.target.handle(logging.LogRecord("inferlane", level, "", 0, text, None, None))
            self._timer, self._counts, self._last_left_out = None, Counter(), {}


def _log_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    logging.getLogger("inferlane").critical("uncaught %r", error, exc_info=(kind, error, trace))


def _log_uncaught_in_thread(what: threading.ExceptHookArgs) -> None:
    if what.exc_value and not isinstance(what.exc_value, SystemExit):
        _log_uncaught(what.exc_type, what.exc_value, what.exc_traceback)


def set_up_logs(source: str, level: int = logging.INFO, as_json: bool = False) -> None:
    output = logging.StreamHandler()
    output.setFormatter(
        _JsonFormatter(source)
        if as_json
        else logging.Formatter(
            "%(asctime)s %(levelname)-7s %(source)s: %(message)s", "%H:%M:%S", defaults={"source": source}
        )
    )
    # As `lastResort`, the handler also gets the warnings of libraries and of users' functions.
    logging.lastResort = handler = RepeatLimiter(output)
    logger = logging.getLogger("inferlane")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)
    if as_json:
        logging.captureWarnings(True)
        logging.getLogger("py.warnings").addHandler(handler)
        sys.excepthook, threading.excepthook = _log_uncaught, _log_uncaught_in_thread


def logs_are_json() -> bool:
    handler = logging.lastResort
    return isinstance(handler, RepeatLimiter) and isinstance(handler.target.formatter, _JsonFormatter)
