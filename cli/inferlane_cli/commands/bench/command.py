"""The flags of `inferlane bench`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from inferlane_cli import options as o
from inferlane_schemas.errors import SetupError


def bench(
    source: Annotated[
        str,
        Argument(metavar="MODEL", help="A model or configuration file; with --connect, a served name."),
    ],
    samples: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Files, a folder or a glob; may be repeated. Default: a made-up input."),
    ] = None,
    deadline_ms: Annotated[
        float | None,
        o.number("MS", 0.001, 600_000, "Find the highest rate at which 99% are answered in this time."),
    ] = None,
    seconds: Annotated[float, o.number("S", 0.01, 600, "For each rate.")] = 2,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the sweep: .png, .svg or .pdf.")] = None,
    name: o.ModelName = None,
    workers: Annotated[int | None, Option(min=1, max=1024, metavar="N", help="As for serve.")] = None,
    device: Annotated[list[str] | None, Option(metavar="D", help="As for serve.")] = None,
    precision: o.Precision = None,
    connect: Annotated[
        list[str] | None, Option(metavar="EP", help="Load this running service, in place of a private one.")
    ] = None,
    json: o.Json = False,
    key: o.Key = None,
    broker_key: o.BrokerKey = None,
) -> None:
    """Measure a model's latency at rising load, and the highest rate that meets a deadline."""
    from inferlane_cli.commands.bench.report import run_bench
    from inferlane_cli.commands.bench.target import private_target, running_target
    from inferlane_cli.output.plotting import check_plot

    if plot:
        check_plot(plot)
    if connect and (name or workers or device or precision):
        raise SetupError(
            "--model, --workers, --device and --precision are for a private service; drop them or --connect"
        )
    if not connect and (key or broker_key):
        raise SetupError("keys are for a running service; give its endpoint with --connect")
    with (
        running_target(source, connect, key, broker_key)
        if connect
        else private_target(Path(source), name, device or [], workers, precision)
    ) as target:
        met = run_bench(target, samples or [], deadline_ms, seconds, plot, json)
    raise Exit(0 if met else 1)
