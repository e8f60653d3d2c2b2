"""Sends files on one thread, and shows the results on another."""

import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from inferlane import Client, Frame, InferenceError, Stream
from inferlane.files import Item
from inferlane.files._inputs import check_text_options
from inferlane_cli.commands.send.job import SERVICE_FAULTS, Job
from inferlane_cli.commands.send.pending import MAX_REQUESTS, Kept, Pending, Sent
from inferlane_cli.commands.send.timeline import Timeline, is_video_frame, with_video_ends
from inferlane_cli.output.printing import Printer
from inferlane_schemas.config.urls import expanded, scheme_of, shown
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.wire.common import PIPELINE
from inferlane_schemas.wire.detection import Detect
from inferlane_schemas.wire.model_info import ModelInfo

if TYPE_CHECKING:
    from inferlane_cli.output.drawing.canvas import Canvas

_PROGRESS_S = 2.0
# When stopped early, requests already sent get this long to reach the stream's consumers as results.
_GRACE_S = 1.0
_AXIS = "([0-9]{1,12}|-1|[A-Za-z])"


def parse_shape(text: str | None) -> list[int | str] | None:
    if text is None:
        return None
    compact = re.sub(r"[\s\[\]()]", "", text)
    axes = compact.split("," if "," in compact else "x")
    if not all(re.fullmatch(_AXIS, axis) for axis in axes):
        raise SetupError(
            f"--shape {quoted(text)} is not a shape; write it as 1,3,224,224, with N for a free axis"
        )
    return [axis if axis.isalpha() else int(axis) for axis in axes]


def parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"([0-9]{1,6})\s*[xX,]\s*([0-9]{1,6})", text.strip())):
        raise SetupError(f"--size {quoted(text)} is not a size; write it as 1920x1080")
    return int(found[1]), int(found[2])


def check_spelling(decimal: str | None, encoding: str) -> None:
    try:
        check_text_options(decimal, encoding)
    except ValueError as error:
        raise SetupError(str(error)) from None


def with_secrets(model: str, files: list[str]) -> list[str]:
    """Fill in each URL's `${NAME}`, which keeps a password out of the list of processes."""
    if scheme_of(model):
        raise SetupError(f"{shown(model)} is not a model's name; give the model first, and then the URL")

    def filled(url: str) -> str:
        try:
            return expanded(url)
        except SetupError as error:
            raise SetupError(f"{shown(url)}: {error}") from None

    return [filled(file) if scheme_of(file) else file for file in files]


def request_limit(client: Client, chunk: int | None) -> int:
    """The bytes that the broker takes in one request, which a chunk of float32 samples must fit."""
    limit = client.max_request_bytes
    if chunk and chunk > (most := limit // 4):
        raise SetupError(
            f"--chunk {chunk} is more than the {most} samples that a request holds; "
            "lower it, or raise max_request_mb in the broker's configuration"
        )
    return limit


def prepare_names(client: Client, info: ModelInfo, detect: Detect | None, printer: Printer) -> None:
    """Raises SetupError for labels that do not fit the model."""
    printer.names.use_client(client, info.name)
    printer.names.remember(info)
    if detect:
        printer.names.check_detector(info, detect.kind or info.detector)
    elif printer.top:
        printer.names.check(info)


def send_files(
    client: Client,
    model: str,
    info: ModelInfo,
    items: Iterable[Item],
    name: str | None,
    deadline_ms: float | None,
    detect: Detect | None,
    printer: Printer,
    canvas: "Canvas | None",
    job: Job | None,
) -> None:
    if info.stateful:
        items = with_video_ends(items)
    # Consumers and output files need the whole outputs, and not only their top.
    top = printer.leave_top_to_worker(info) if not name and info.provider != PIPELINE else None
    stream = client.stream(
        model,
        name or None,
        deadline_ms=deadline_ms,
        max_pending=MAX_REQUESTS,
        top=top,
        detect=detect or False,
    )
    pending = Pending()
    faults: list[Exception] = []
    try:
        threading.Thread(
            target=_send_all, args=(stream, items, pending, bool(canvas), job, faults), daemon=True
        ).start()
        with _progress(printer):
            for result in stream.results():
                kept, single, ends_segment = pending.take()
                source = result.meta["source"]
                stem = f"{result.seq:06d}-{Path(source).stem}"
                reading = printer.read(result, source, stem)
                if job and not job.add(result, reading, single, ends_segment):
                    continue
                printer.print(result, reading, source)
                if canvas and kept:
                    canvas.add(kept.frame, reading.detections, kept.time_s, stem)
    except BaseException:
        # The sending thread may be waiting for room or for a file, and consumers wait for the stream's end.
        stream.end()
        client.close(_GRACE_S)
        raise
    if faults:
        raise faults[0]


@contextmanager
def _progress(printer: Printer) -> Iterator[None]:
    """Print progress regularly, even while no result arrives. On a terminal the results show it already."""
    started, finished = time.monotonic(), threading.Event()

    def report() -> None:
        while not finished.wait(_PROGRESS_S) and (printer.quiet or not sys.stdout.isatty()):
            rate = printer.shown / (time.monotonic() - started)
            sys.stderr.write(f"{printer.shown:,} done, {printer.failures:,} failed, {rate:,.1f} a second\n")

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()


def _send_all(
    stream: Stream,
    items: Iterable[Item],
    pending: Pending,
    keep_frames: bool,
    job: Job | None,
    faults: list[Exception],
) -> None:
    timeline = Timeline()
    with stream:
        try:
            for number, item in enumerate(items):
                kept = Kept(item.feed, timeline.time_of(item)) if isinstance(item.feed, Frame) else None
                timestamp = kept.time_s if kept and is_video_frame(item) else None
                # The timeline has seen the frames that are done, so the others keep their timestamps.
                if job and number < job.first_to_send:
                    continue
                pending.add(Sent(kept if keep_frames else None, item.is_row or bool(kept), item.end_segment))
                meta: dict[str, object] = {"source": item.source.encode(errors="backslashreplace").decode()}
                if item.pts is not None:
                    meta["pts"] = item.pts
                if item.id is not None:
                    meta["id"] = item.id
                if item.error is not None:
                    stream.skip(meta=meta, error=item.error)
                    continue
                try:
                    stream.send(item.feed, meta=meta, timestamp=timestamp, end_segment=item.end_segment)
                except InferenceError as refusal:
                    if job and refusal.code in SERVICE_FAULTS:
                        raise
                    stream.skip(meta=meta, error=str(refusal), end_segment=item.end_segment)
        except Exception as fault:
            faults.append(fault)
