"""Where the processes' logs go, and what they look like."""

import json
import logging
from datetime import UTC, datetime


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


def set_up_logs(source: str, level: int = logging.INFO, as_json: bool = False) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _JsonFormatter(source)
        if as_json
        else logging.Formatter(
            "%(asctime)s %(levelname)-7s %(source)s: %(message)s", "%H:%M:%S", defaults={"source": source}
        )
    )
    logger = logging.getLogger("inferlane")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)


def logs_are_json() -> bool:
    return any(isinstance(h.formatter, _JsonFormatter) for h in logging.getLogger("inferlane").handlers)
