"""Error codes, and the exceptions that carry them."""

import json
from collections.abc import Iterable
from difflib import get_close_matches

INVALID_INPUT = "invalid_input"
UNKNOWN_MODEL = "unknown_model"
TOO_LARGE = "too_large"
DEADLINE_EXCEEDED = "deadline_exceeded"
OVERLOADED = "overloaded"
DROPPED = "dropped"
MODEL_FAILED = "model_failed"
WORKER_LOST = "worker_lost"
UNAVAILABLE = "unavailable"
UNAUTHORIZED = "unauthorized"
UPSTREAM = "upstream"
NOT_ALIGNED = "not_aligned"
STATE_LOST = "state_lost"

CODES = (
    INVALID_INPUT,
    UNKNOWN_MODEL,
    TOO_LARGE,
    DEADLINE_EXCEEDED,
    OVERLOADED,
    DROPPED,
    MODEL_FAILED,
    WORKER_LOST,
    UNAVAILABLE,
    UNAUTHORIZED,
    UPSTREAM,
    NOT_ALIGNED,
    STATE_LOST,
)


class InferenceError(Exception):
    """A request ended without a result. `code` says why for programs, `message` for people."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class SetupError(Exception):
    """A process cannot start as asked. The text names the cause and the fix, and is shown as it is."""


class ProtocolError(Exception):
    """A peer sent bytes that are not a message."""


def printable(text: str) -> str:
    """Escape control characters, so that a peer's text cannot forge a log line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(name: str) -> str:
    """A user's name for something, as it is written in errors and logs."""
    return printable(json.dumps(name if len(name) <= 120 else name[:117] + "...", ensure_ascii=False))


def choices(name: str, known: Iterable[str]) -> str:
    """The advice that follows an unknown name: the nearest known one, or else the known ones."""
    by_folded = {option.casefold(): option for option in sorted(known)}
    if close := get_close_matches(name.casefold(), by_folded, n=1):
        return f"did you mean {quoted(by_folded[close[0]])}?"
    return "choose from " + ", ".join(quoted(option) for option in list(by_folded.values())[:30])
