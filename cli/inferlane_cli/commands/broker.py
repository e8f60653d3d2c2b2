"""`inferlane broker`: the flags. The process is in `services/broker.py`."""

from typing import Annotated

from typer import Option

from inferlane_cli import options as o
from inferlane_cli.output.logs import set_up_logs
from inferlane_schemas.config.load import Reading
from inferlane_schemas.config.tables import WORKER_ENDPOINT, Config
from inferlane_schemas.config.toml import load_config


def broker(
    config: o.ConfigFile = None,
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
        for_workers = worker_bind or settings.worker_bind or WORKER_ENDPOINT
        reading.config.broker = o.with_flags(settings, bind=bind, worker_bind=for_workers, metrics=metrics)
        return reading

    set_up_logs("broker", as_json=log_json)
    run_broker(read, insecure)
