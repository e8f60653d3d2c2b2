"""The tables that `inferlane status` prints."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from inferlane_cli.output.model_summary import describe_model
from inferlane_cli.output.watching import absent_brokers, span, stream_state, worker_count
from inferlane_schemas.config.sinks import SINK_PREFIX
from inferlane_schemas.errors import printable, quoted
from inferlane_schemas.wire.status import StreamStatus

_SHOWN_STREAMS = 40


def _table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        # Text keeps users' names from being read as markup.
        table.add_row(*(Text(printable("-" if cell is None else str(cell))) for cell in row))
    return table


def _model_row(model: dict[str, Any]) -> list[object]:
    ok = model["outcomes"].get("ok", 0)
    mean = f"{model['batch_rows'] / model['batches']:.1f}" if model["batches"] else None
    errors = sum(model["outcomes"].values()) - ok
    rows = model["batch_rows"] if model["batches"] else None
    workers = "loading" if model["loading"] else worker_count(model["workers"], model["ready"])
    return [model["name"], workers, model["queued"], ok, errors, mean, model["preferred_batch"], rows]


def _worker_row(worker: dict[str, Any]) -> list[object]:
    providers = {each.removesuffix("ExecutionProvider") for each in worker["providers"].values()}
    worker = worker | {"providers": " ".join(sorted(providers))}
    return [worker[key] for key in ("name", "pid", "device", "providers", "threads", "held", "answered")]


def _stream_row(fields: dict[str, Any]) -> list[object]:
    stream = msgspec.convert(fields, StreamStatus)
    counts = (stream.published, stream.errors, stream.pending, stream.consumers)
    return [stream.name, stream.model, *counts, span(stream.lag_s), stream_state(stream).plain]


def _model_details(model: dict[str, Any]) -> Iterator[str]:
    if info := model["info"]:
        folder = f" (folder {info['repository_version']})" if "repository_version" in info else ""
        yield f"\n{printable(model['name'])}, version {printable(info['version'])}{folder}"
        yield from describe_model(info)
        yield from (printable(f"  {'chain':<8}{' > '.join(nodes)}") for nodes in model["chains"])
        if errors := [f"{code} {count}" for code, count in model["outcomes"].items() if code != "ok"]:
            yield f"  errors: {', '.join(errors)}"


def _input_problem(stream: str, why: str) -> str:
    if stream.startswith(SINK_PREFIX):
        return f"sink {quoted(stream.removeprefix(SINK_PREFIX))}: {why}"
    return f"stream {quoted(stream)} has no input: {why}"


def print_status(status: dict[str, Any], input_errors: Mapping[str, str]) -> None:
    """`input_errors` says, for each stream whose producer has no input, why not."""
    state = "ready" if status["ready"] else "not ready"
    load = f"{status['clients']} client(s), {status['pending']} pending"
    parts: list[RenderableType] = [
        Text(f"{state}, up {status['uptime_s']:.0f} s, {load}{absent_brokers(status)}\n"),
        _table(
            ("model", "workers", "queued", "ok", "errors", "mean batch", "preferred batch", "rows run"),
            map(_model_row, status["models"]),
        ),
        Text(),
        _table(
            ("worker", "pid", "device", "provider", "threads", "holds", "answered"),
            map(_worker_row, status["workers"]),
        ),
    ]
    problems = [f"reload failed: {why}" for why in status["reload_errors"].values()]
    problems += (_input_problem(name, why) for name, why in input_errors.items())
    for worker in status["workers"]:
        problems += (
            f"{worker['name']} gets no requests for {quoted(name)}: {why}"
            for name, why in worker["standby"].items()
        )
    if problems:
        parts += (Text(), *(Text(printable(line), "bold red") for line in problems))
    if streams := status["streams"]:
        headings = ("stream", "model", "published", "errors", "pending", "consumers", "lag", "state")
        parts += (Text(), _table(headings, map(_stream_row, streams[:_SHOWN_STREAMS])))
        if len(streams) > _SHOWN_STREAMS:
            parts.append(Text(f"and {len(streams) - _SHOWN_STREAMS} more; --json lists all"))
    for model in status["models"]:
        parts += map(Text, _model_details(model))
    Console().print(Group(*parts))
