"""`inferlane status --watch`: what changed between two statuses, on one screen."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from inferlane import Client
from inferlane_schemas.errors import InferenceError, printable
from inferlane_schemas.wire.status import ModelStatus, Status, StreamStatus, WorkerStatus

REFRESH_S = 1.0
_ANSWER_S = 2.0
_LATE_S = 1.0
# As in deploy/prometheus/alerts.yml.
_SILENT_S = 30.0
_BAR_CELLS = 10
_FIGURE_CELLS = 7
_NAME_CELLS = 12
_NAMES = ("model", "worker", "stream", "device", "provider")
# For each table, by its first heading: the columns to drop on a narrow terminal, in this order.
_OPTIONAL_COLUMNS = {
    "model": ("batch", "workers", "errors/s", "queued"),
    "worker": ("provider", "memory", "holds", "device"),
    "stream": ("model", "pending", "errors/s"),
}

Row = Sequence[str | Text]


@dataclass(frozen=True)
class Snapshot:
    status: Status
    at: float
    # Names the brokers that did not answer.
    warning: str = ""
    # The addresses of those that did.
    brokers: frozenset[str] = frozenset()


def absent_brokers(status: dict[str, Any]) -> str:
    absent = [broker["address"] for broker in status["brokers"] if not broker["answered"]]
    return printable(f"; no answer from {', '.join(absent)}") if absent else ""


def watch_status(client: Client) -> None:
    console, before = Console(), None
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            view: RenderableType
            try:
                fields = client.status(_ANSWER_S)
            except InferenceError as error:
                view, before = Text(f"{printable(error.message)}\nStill trying; Ctrl-C quits.", "red"), None
            else:
                status = msgspec.convert({"id": 0, **fields}, Status)
                answered = frozenset(broker["address"] for broker in fields["brokers"] if broker["answered"])
                now = Snapshot(status, time.monotonic(), absent_brokers(fields), answered)
                view, before = render(now, before, *console.size), now
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view, "")
            time.sleep(REFRESH_S)


def render(now: Snapshot, before: Snapshot | None, width: int, height: int) -> Group:
    """Rows with a problem come first, so that they are the last to be left out of a short screen."""
    if not before or before.brokers != now.brokers:
        # Totals over different brokers give no rate.
        before = now
    status, earlier, seconds = now.status, before.status, now.at - before.at
    models = {model.name: model for model in earlier.models}
    workers = {(worker.name, worker.pid): worker for worker in earlier.workers}
    streams = {stream.name: stream for stream in earlier.streams}
    rows = (
        [
            _model_row(model, models.get(model.name, model), seconds)
            for model in sorted(status.models, key=lambda model: (model.ready, model.name))
        ],
        [
            _worker_row(worker, workers.get((worker.name, worker.pid), worker), seconds)
            for worker in sorted(status.workers, key=lambda w: (w.stalled_s < _LATE_S, w.name, w.pid))
        ],
        [
            _stream_row(stream, streams.get(stream.name, stream), seconds)
            for stream in sorted(status.streams, key=_urgency)
        ],
    )
    headings = (
        ("model", "workers", "ok/s", "errors/s", "queued", "latency", "batch", "state"),
        ("worker", "device", "provider", "busy", "req/s", "holds", "memory"),
        ("stream", "model", "ok/s", "errors/s", "pending", "lag", "state"),
    )
    parts: list[RenderableType] = [_summary(status, now.warning)]
    # The summary takes a line, and each table a blank one and its headings.
    shares = _share([len(table) for table in rows], height - 1 - 2 * len(rows))
    for names, table, share in zip(headings, rows, shares, strict=True):
        shown = table if len(table) <= share else table[: max(0, share - 1)]
        parts += (Text(), _table(names, shown, width))
        if len(shown) < len(table):
            parts.append(Text(f"and {len(table) - len(shown)} more", "dim"))
    return Group(*parts)


def _share(wanted: list[int], lines: int) -> list[int]:
    """Divide the lines equally, with what one table does not need going to the others."""
    shares = [0] * len(wanted)
    for done, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[index] = min(wanted[index], max(0, lines) // (len(wanted) - done))
        lines -= shares[index]
    return shares


def _table(headings: Sequence[str], rows: Sequence[Row], width: int) -> Table:
    """To fit, names are cut short, and then columns are left out. A figure is never cut."""
    # Text keeps users' names from being read as markup.
    cells = [[c if isinstance(c, Text) else Text(printable(c)) for c in row] for row in rows]
    widths = {
        heading: max(len(heading), 0 if heading in _NAMES else _FIGURE_CELLS, *(r[i].cell_len for r in cells))
        for i, heading in enumerate(headings)
    }

    def excess() -> int:
        return sum(widths.values()) + 2 * (len(widths) - 1) - width

    for name in sorted(widths.keys() & _NAMES, key=lambda name: (name == headings[0], name)):
        widths[name] = min(widths[name], max(_NAME_CELLS, widths[name] - excess()))
    for heading in _OPTIONAL_COLUMNS[headings[0]]:
        if excess() > 0:
            del widths[heading]
    table = Table(box=None, pad_edge=False, header_style="bold cyan")
    for heading, size in widths.items():
        is_words = heading in (*_NAMES, "busy", "state")
        table.add_column(heading, justify="left" if is_words else "right", width=size, no_wrap=True)
    for row in cells:
        table.add_row(*(cell for heading, cell in zip(headings, row, strict=True) if heading in widths))
    return table


def _summary(status: Status, warning: str) -> Text:
    up = timedelta(seconds=int(status.uptime_s))
    return Text.assemble(
        ("ready", "bold green") if status.ready else ("not ready", "bold red"),
        f", up {up}, {status.clients} client(s), {status.pending:,} pending",
        (", a reload failed" if status.reload_errors else "", "bold red"),
        (warning, "bold red"),
        no_wrap=True,
    )


def _quotient(amount: float, per: float, show: Callable[[float], str]) -> str:
    """A dash at the first snapshot, or when a broker's restart has reset its counts."""
    return show(amount / per) if per > 0 and amount >= 0 else "-"


def _rate(count: int, seconds: float) -> str:
    return _quotient(count, seconds, "{:,.0f}".format)


def _error_rate(count: int, seconds: float) -> Text:
    return Text(_rate(count, seconds), "red" if count > 0 else "dim")


def span(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.{1 if 0 < seconds < 0.01 else 0}f} ms"
    return f"{seconds:.{1 if seconds < 10 else 0}f} s"


def worker_count(workers: int, ready: bool) -> str:
    """A dash for a ready pipeline, which has no workers of its own."""
    return "-" if ready and not workers else str(workers)


def _model_row(model: ModelStatus, was: ModelStatus, seconds: float) -> Row:
    ended = sum(model.outcomes.values()) - sum(was.outcomes.values())
    new = {code: count - was.outcomes.get(code, 0) for code, count in model.outcomes.items()}
    ok = new.pop("ok", 0)
    if not model.ready:
        state = Text("no worker", "red")
    elif ended > ok >= 0 and new:
        state = Text(printable(max(new, key=new.__getitem__)), "red")
    else:
        state = Text("ready", "green")
    return (
        model.name,
        worker_count(model.workers, model.ready),
        _rate(ok, seconds),
        _error_rate(ended - ok, seconds),
        f"{model.queued:,}",
        _quotient(model.duration_s - was.duration_s, ended, span),
        _quotient(model.batch_rows - was.batch_rows, model.batches - was.batches, "{:.1f}".format),
        state,
    )


def _bar(share: float) -> str:
    share = min(1.0, share)
    return f"{'█' * round(share * _BAR_CELLS):░<{_BAR_CELLS}} {share:4.0%}"


def _worker_row(worker: WorkerStatus, was: WorkerStatus, seconds: float) -> Row:
    providers = {provider.removesuffix("ExecutionProvider") for provider in worker.providers.values()}
    return (
        worker.name,
        worker.device,
        " ".join(sorted(providers)),
        Text(f"no answer for {span(worker.stalled_s)}", "yellow")
        if worker.stalled_s >= _LATE_S
        else _quotient(worker.busy_s - was.busy_s, seconds, _bar),
        _rate(worker.answered - was.answered, seconds),
        f"{worker.held:,}",
        f"{worker.memory_bytes / 1e6:,.0f} MB",
    )


def stream_state(stream: StreamStatus) -> Text:
    """What a stream waits for, if it is late; or else whether it fails, or has input."""
    if stream.lag_s >= _LATE_S:
        if stream.blocked:
            return Text("late: consumer", "red")
        return Text("late: queued" if stream.queued else "late: running", "red")
    if stream.failing and stream.idle_s is not None and stream.idle_s < _SILENT_S:
        return Text(f"failing: {printable(stream.failing)}", "red")
    if stream.idle_s is not None and stream.idle_s >= _SILENT_S:
        return Text(f"silent {span(stream.idle_s)}", "yellow")
    if stream.consumer_lag:
        return Text(f"{stream.consumer_lag:,} unread", "yellow")
    if stream.idle_s is None:
        return Text("ended" if stream.published else "no producer", "dim")
    return Text("live", "green")


def _urgency(stream: StreamStatus) -> tuple[int, str]:
    return ("red", "yellow", "green", "dim").index(str(stream_state(stream).style)), stream.name


def _stream_row(stream: StreamStatus, was: StreamStatus, seconds: float) -> Row:
    errors = stream.errors - was.errors
    return (
        stream.name,
        stream.model or "-",
        _rate(stream.published - was.published - errors, seconds),
        _error_rate(errors, seconds),
        f"{stream.pending:,}",
        span(stream.lag_s),
        stream_state(stream),
    )
