"""`inferlane send`: files go out on one thread while results are shown on another."""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from inferlane import Client, InferenceError, Stream
from inferlane.files import Item, read_inputs
from inferlane_cli.printing import Printer
from inferlane_schemas.errors import UNKNOWN_MODEL, choices, quoted
from inferlane_schemas.messages import Port

# Requests sent and not yet shown.
_AHEAD = 256


def model_inputs(client: Client, model: str) -> tuple[Port, ...]:
    status = client.status()
    known = [entry["name"] for entry in status["models"]]
    # A young broker may not have heard from every worker yet.
    if known and model not in known and status["uptime_s"] > 2:
        raise InferenceError(UNKNOWN_MODEL, f"no model is called {quoted(model)}; {choices(model, known)}")
    client.wait_ready(model, timeout_s=30 if model in known else 5)
    info = next(entry["info"] for entry in client.status()["models"] if entry["name"] == model)
    return msgspec.convert(info["inputs"], tuple[Port, ...])


def send_files(
    client: Client,
    model: str,
    files: Sequence[str],
    name: str | None,
    deadline_ms: float | None,
    printer: Printer,
) -> None:
    items = read_inputs(files, model_inputs(client, model))
    stream = client.stream(model, name or None, deadline_ms=deadline_ms, max_pending=_AHEAD)
    room = threading.Semaphore(_AHEAD)
    faults: list[Exception] = []
    threading.Thread(target=_send_all, args=(stream, items, room, faults), daemon=True).start()
    for result in stream.results():
        room.release()
        source = result.meta["source"]
        printer.show(result, source, f"{result.seq:06d}-{Path(source).stem}")
    if faults:
        raise faults[0]


def _send_all(
    stream: Stream, items: Iterable[Item], room: threading.Semaphore, faults: list[Exception]
) -> None:
    with stream:
        try:
            for item in items:
                room.acquire()
                meta = {"source": item.source.encode(errors="backslashreplace").decode()}
                try:
                    if item.error is None:
                        stream.send(item.feed, meta=meta)
                        continue
                    error = item.error
                except InferenceError as refusal:
                    error = str(refusal)
                stream.skip(meta=meta, error=error)
        except Exception as fault:
            faults.append(fault)
