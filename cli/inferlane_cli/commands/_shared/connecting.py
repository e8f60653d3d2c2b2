"""A command's client: it fails quickly if no broker answers, and is closed however the command ends."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from inferlane import Client
from inferlane_schemas.config.tables import CLIENT_ENDPOINT
from inferlane_schemas.errors import UNKNOWN_MODEL, InferenceError, SetupError, choices, quoted

# Long enough for a service that was started just before the command.
_CONNECT_TIMEOUT_S = 3.0


class _Terminated(BaseException):
    """Like KeyboardInterrupt, for the signal whose number it carries."""


def _terminate(number: int, _frame: object) -> None:
    raise _Terminated(number)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Let SIGTERM and SIGHUP leave the block as Ctrl-C does, and only then end the process.

    A signal that is ignored, as SIGHUP is under nohup, stays ignored.
    """
    # Windows has no SIGHUP.
    stopping = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    numbers = [n for n in stopping if signal.getsignal(n) == signal.SIG_DFL]
    try:
        try:
            for number in numbers:
                signal.signal(number, _terminate)
            yield
        finally:
            for number in numbers:
                signal.signal(number, signal.SIG_DFL)
    except _Terminated as stop:
        # Dying of the signal tells a supervisor why, and does not wait to flush into a full pipe.
        number = stop.args[0]
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        # A container's first process cannot die of its own signal.
        raise SystemExit(128 + number) from None


@contextmanager
def connected(endpoints: list[str] | None, key: Path | None, broker_key: Path | None) -> Iterator[Client]:
    try:
        client = Client(endpoints or CLIENT_ENDPOINT, secret_key=key, broker_key=broker_key)
    except ValueError as error:
        raise SetupError(str(error)) from None
    try:
        client.status(timeout_s=_CONNECT_TIMEOUT_S)
        yield client
    except BaseException:
        client.close(timeout_s=0)
        raise
    client.close()


def wait_for_model(client: Client, model: str) -> dict[str, Any]:
    """Wait until the model is served, and return its `info` from the status."""
    status = client.status()
    known = [entry["name"] for entry in status["models"]]
    # A broker that has just started may not have heard from every worker yet.
    if known and model not in known and status["uptime_s"] > 2:
        raise InferenceError(UNKNOWN_MODEL, f"no model is called {quoted(model)}; {choices(model, known)}")
    client.wait_ready(model, timeout_s=30 if model in known else 5)
    return next(dict(entry["info"]) for entry in client.status()["models"] if entry["name"] == model)
