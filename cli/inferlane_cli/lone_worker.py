"""The process behind `inferlane worker`."""

import os
import socket
from pathlib import Path

from inferlane_cli.sizing import default_threads, devices_of
from inferlane_schemas.config import Config
from inferlane_schemas.errors import SetupError
from inferlane_schemas.graph import compile_graphs, function_plans
from inferlane_schemas.keys import read_credentials
from inferlane_schemas.transport import check_endpoint
from inferlane_worker.devices import prepare_process, usable_cpus


def run_lone_worker(
    config: Config,
    brokers: list[str],
    device: str | None,
    threads: int | None,
    key: Path | None,
    broker_key: Path | None,
    health: str | None,
) -> None:
    functions = function_plans(compile_graphs(config))
    if not (config.models or functions):
        raise SetupError("the configuration names no model; add a [models.NAME] table with its path")
    if device is None:
        device, *others = dict.fromkeys(d for model in config.models.values() for d in devices_of(model)) or [
            "cpu"
        ]
        if others:
            raise SetupError(
                f"a worker has one device; choose with --device from {', '.join([device, *others])}"
            )
    for broker in brokers:
        check_endpoint(broker)
    credentials = read_credentials(key, broker_key)
    threads = threads or default_threads(device, usable_cpus())
    prepare_process(device)
    from inferlane_worker.process import run_worker

    run_worker(
        f"{socket.gethostname()}-{os.getpid()}",
        config.models,
        device,
        threads,
        brokers,
        credentials,
        functions,
        health,
    )
