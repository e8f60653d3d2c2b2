"""`inferlane status`."""

import json
import time
from collections.abc import Iterable
from typing import Any

import msgspec
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from inferlane import Client
from inferlane_cli.output.watching import (
    REFRESH_S,
    absent_brokers,
    span,
    stream_state,
    watch_status,
    worker_count,
)
from inferlane_schemas.errors import printable, quoted
from inferlane_schemas.wire.sizes import describe
from inferlane_schemas.wire.status import StreamStatus

_SHOWN_STREAMS = 40
_SHOWN_LABELS = 2


def show_status(client: Client, as_json: bool, watch: bool) -> None:
    if as_json:
        print(json.dumps(client.status()), flush=True)
        while watch:
            time.sleep(REFRESH_S)
            print(json.dumps(client.status()), flush=True)
    elif watch:
        watch_status(client)
    else:
        Console().print(render(client.status()))


def _table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        # Text keeps users' names from being read as markup.
        table.add_row(*(Text(printable("-" if cell is None else str(cell))) for cell in row))
    return table


def describe_model(info: dict[str, Any]) -> list[str]:
    """The lines that `status` and `check` share."""
    lines = [
        f"  {kind:<8}{printable(port['name'])}: {describe(port['dtype'], port['shape'])}"
        + (" (optional)" if port["optional"] else " (a list)" if port["listed"] else "")
        for kind in ("input", "output")
        for port in info[f"{kind}s"]
    ]
    for each in info.get("preparations", ()):
        how = (
            f"refused: {each['refusal']}"
            if each.get("refusal")
            else f"{each['steps']}; from {each['origin']}"
        )
        lines.append(printable(f"  {'frames':<8}{each['input']}: {how}"))
    if labels := info.get("labels"):
        first = ", ".join(map(quoted, labels[:_SHOWN_LABELS])) + ", ..." * (len(labels) > _SHOWN_LABELS)
        lines.append(f"  {'labels':<8}{len(labels)}: {first}")
    lines += [printable(f"  {'note':<8}{note}") for note in info.get("notes", ())]
    verdict = f"batched, up to {info['max_batch']} rows" if info["batched"] else "unbatched"
    return [*lines, f"  {verdict}: {printable(info['batching_reason'])}"]


def _model_row(model: dict[str, Any]) -> list[object]:
    ok = model["outcomes"].get("ok", 0)
    mean = f"{model['batch_rows'] / model['batches']:.1f}" if model["batches"] else None
    errors = sum(model["outcomes"].values()) - ok
    workers = "loading" if model["loading"] else worker_count(model["workers"], model["ready"])
    return [model["name"], workers, model["queued"], ok, errors, mean, model["preferred_batch"]]


def _worker_row(worker: dict[str, Any]) -> list[object]:
    worker = worker | {"providers": " ".join(sorted(set(worker["providers"].values())))}
    return [worker[key] for key in ("name", "pid", "device", "providers", "threads", "held", "answered")]


def _stream_row(fields: dict[str, Any]) -> list[object]:
    stream = msgspec.convert(fields, StreamStatus)
    counts = (stream.published, stream.errors, stream.pending, stream.consumers)
    return [stream.name, stream.model, *counts, span(stream.lag_s), stream_state(stream).plain]


def render(status: dict[str, Any]) -> Group:
    state = "ready" if status["ready"] else "not ready"
    load = f"{status['clients']} client(s), {status['pending']} pending"
    parts: list[RenderableType] = [
        Text(f"{state}, up {status['uptime_s']:.0f} s, {load}{absent_brokers(status)}\n"),
        _table(
            ("model", "workers", "queued", "ok", "errors", "mean batch", "preferred batch"),
            map(_model_row, status["models"]),
        ),
        Text(),
        _table(
            ("worker", "pid", "device", "provider", "threads", "holds", "answered"),
            map(_worker_row, status["workers"]),
        ),
    ]
    troubles = [f"reload failed: {why}" for why in status["reload_errors"].values()]
    for worker in status["workers"]:
        troubles += (
            f"{worker['name']} gets no requests for {quoted(name)}: {why}"
            for name, why in worker["standby"].items()
        )
    if troubles:
        parts += (Text(), *(Text(printable(line), "bold red") for line in troubles))
    if streams := status["streams"]:
        headings = ("stream", "model", "published", "errors", "pending", "consumers", "lag", "state")
        parts += (Text(), _table(headings, map(_stream_row, streams[:_SHOWN_STREAMS])))
        if len(streams) > _SHOWN_STREAMS:
            parts.append(Text(f"and {len(streams) - _SHOWN_STREAMS} more; --json lists all"))
    for model in status["models"]:
        if info := model["info"]:
            errors = [f"{code} {count}" for code, count in model["outcomes"].items() if code != "ok"]
            folder = f" (folder {info['repository_version']})" if "repository_version" in info else ""
            lines = [
                f"\n{printable(model['name'])}, version {printable(info['version'])}{folder}",
                *describe_model(info),
            ]
            parts.append(Text("\n".join([*lines, *([f"  errors: {', '.join(errors)}"] if errors else [])])))
    return Group(*parts)
