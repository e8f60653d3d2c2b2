"""A worker process from start to exit. Import it only after `devices.prepare_process`."""

import logging
import os
import signal
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from inferlane_schemas.config import ModelConfig
from inferlane_schemas.errors import quoted
from inferlane_schemas.transport import Credentials
from inferlane_worker.core import Worker
from inferlane_worker.link import BrokerLink
from inferlane_worker.loading.load import load_model, model_files
from inferlane_worker.loop import WorkerLoop
from inferlane_worker.reloading import Reloader, WatchedModel
from inferlane_worker.served import Served
from inferlane_worker.warmup import warm_up

log = logging.getLogger("inferlane.worker")


def load_and_warm(name: str, config: ModelConfig, device: str, threads: int) -> tuple[Served, list[Path]]:
    return warm_up(load_model(name, config, device, threads), time.monotonic), model_files(config.path)


def run_worker(
    name: str,
    models: Mapping[str, ModelConfig],
    device: str,
    threads: int,
    endpoint: str,
    credentials: Credentials | None,
) -> None:
    """Serve until SIGTERM or SIGINT. Raises SetupError or DeviceBroken."""
    watched = [
        WatchedModel(config.path, partial(load_and_warm, model, config, device, threads))
        for model, config in models.items()
    ]
    for served in (entry.served for entry in watched):
        how = "batched" if served.batched else "unbatched"
        model = served.model
        log.info("model %s on %s runs %s: %s", quoted(model.name), model.device, how, served.reason)
    devices = "+".join(dict.fromkeys(entry.served.model.device for entry in watched))

    def new_worker() -> Worker:
        return Worker(name, os.getpid(), devices, threads, [entry.served for entry in watched])

    link = BrokerLink(endpoint, credentials, new_worker, time.monotonic())
    loop = WorkerLoop(link)
    reloader = Reloader(watched, loop.switch)

    def stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        loop.stop()

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGHUP, lambda *_: reloader.ask())
    signal.set_wakeup_fd(loop.wakeup.writer_fd, warn_on_full_buffer=False)
    try:
        loop.run()
    finally:
        link.close()
        reloader.stop()
