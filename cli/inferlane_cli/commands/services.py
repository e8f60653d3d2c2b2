"""The commands that run a service: `serve`, `broker` and `worker`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from inferlane_cli import options as o
from inferlane_cli.commands import gateway
from inferlane_cli.output.logs import set_up_logs
from inferlane_schemas.config.load import Reading, read_sources
from inferlane_schemas.config.tables import WORKER_ENDPOINT, BrokerConfig, Config
from inferlane_schemas.config.toml import load_config


def _set_addresses(
    settings: BrokerConfig, bind: str | None, worker_bind: str | None, metrics: str | None
) -> None:
    settings.bind = bind or settings.bind
    settings.worker_bind = worker_bind or settings.worker_bind
    settings.metrics = metrics or settings.metrics


def serve(
    sources: o.Sources,
    bind: o.Bind = None,
    worker_bind: Annotated[
        str | None, Option(metavar="EP", help="Also take workers from elsewhere here.")
    ] = None,
    metrics: o.Metrics = None,
    workers: Annotated[
        int | None,
        Option(min=1, max=1024, metavar="N", help="Workers for each device. Default: by the usable CPUs."),
    ] = None,
    device: Annotated[list[str] | None, Option(metavar="D", help=o.DEVICE_HELP + " May be repeated.")] = None,
    http: gateway.Http = None,
    grpc: gateway.Grpc = None,
    frigate: gateway.Frigate = None,
    imagezmq: gateway.ImageZmq = None,
    insecure: o.Insecure = False,
    log_json: o.LogJson = False,
    stop_on_eof: Annotated[bool, Option("--stop-on-eof", hidden=True)] = False,
) -> None:
    """Run a broker and supervised workers. Ctrl-C finishes what is pending, then stops."""
    from inferlane_cli.services.serve import run_service

    def read() -> Reading:
        config = (reading := read_sources(sources)).config
        _set_addresses(config.broker, bind, worker_bind, metrics)
        config.gateway = gateway.with_flags(
            config.gateway, http=http, grpc=grpc, frigate=frigate, imagezmq=imagezmq
        )
        return reading

    set_up_logs("serve", as_json=log_json)
    run_service(read, device or [], workers, insecure, stop_on_eof)


def broker(
    config: Annotated[Path | None, Argument(metavar="[CONFIG.toml]")] = None,
    bind: o.Bind = None,
    worker_bind: Annotated[
        str | None, Option(metavar="EP", help=f"Where workers connect. Default: {WORKER_ENDPOINT}.")
    ] = None,
    metrics: o.Metrics = None,
    insecure: o.Insecure = False,
    log_json: o.LogJson = False,
) -> None:
    """Run a broker alone, for workers that you start yourself."""
    from inferlane_cli.services.broker import run_broker

    def read() -> Reading:
        reading = Reading(load_config(config), True, [config.absolute()]) if config else Reading(Config())
        settings = reading.config.broker
        _set_addresses(settings, bind, worker_bind or settings.worker_bind or WORKER_ENDPOINT, metrics)
        return reading

    set_up_logs("broker", as_json=log_json)
    run_broker(read, insecure)


def worker(
    sources: o.Sources,
    broker: Annotated[
        list[str] | None,
        Option(
            metavar="EP",
            help=f"A broker's endpoint for workers; may be repeated. Default: {WORKER_ENDPOINT}.",
        ),
    ] = None,
    device: Annotated[str | None, Option(metavar="D", help=o.DEVICE_HELP)] = None,
    threads: Annotated[
        int | None, Option(min=1, max=4096, metavar="N", help="Default: all usable CPUs.")
    ] = None,
    health: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Serve /healthz and /readyz here.")
    ] = None,
    key: o.Key = None,
    broker_key: o.BrokerKey = None,
    log_json: o.LogJson = False,
) -> None:
    """Run one worker, for a broker that runs elsewhere."""
    from inferlane_cli.services.worker import run_lone_worker

    set_up_logs("worker", as_json=log_json)
    run_lone_worker(
        partial(read_sources, sources), broker or [WORKER_ENDPOINT], device, threads, key, broker_key, health
    )
