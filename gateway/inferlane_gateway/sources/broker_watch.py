"""Logs that a source has no broker. Its stream cannot: each frame is dropped for the next before it fails."""

import threading

from inferlane import Client, InferenceError
from inferlane_gateway import log

# Rare, since a status lists every model and stream.
_EVERY_S = 30.0
_RETRY_S = 1.0


def watch_brokers(client: Client, stopping: threading.Event) -> None:
    """Until `stopping`, log one line when no broker answers, and one when a broker is back."""
    is_away = False
    while not stopping.is_set():
        try:
            client.status()
        except InferenceError as error:
            if not (is_away or stopping.is_set()):
                log.warning("frames are dropped: %s", error)
            is_away = True
        else:
            if is_away:
                log.info("a broker answers again")
            is_away = False
        stopping.wait(_RETRY_S if is_away else _EVERY_S)
