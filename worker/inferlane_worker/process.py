"""A worker process from start to exit. Import it only after `devices.prepare_process`."""

import logging
import os
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from inferlane_schemas.addresses import Addresses
from inferlane_schemas.config import ModelConfig
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.graph import FunctionPlan
from inferlane_schemas.probes import serve_probes
from inferlane_schemas.transport import Credentials
from inferlane_worker.core import Worker
from inferlane_worker.devices import usable_cpus
from inferlane_worker.functions import Function
from inferlane_worker.links import Links
from inferlane_worker.loading.load import load_model, model_files
from inferlane_worker.loop import WorkerLoop
from inferlane_worker.reloading import Reloader, WatchedModel, stamp
from inferlane_worker.served import Served
from inferlane_worker.warmup import warm_up

log = logging.getLogger("inferlane.worker")


def load_and_warm(name: str, config: ModelConfig, device: str, threads: int) -> tuple[Served, list[Path]]:
    return warm_up(load_model(name, config, device, threads), time.monotonic), model_files(config.path)


def _load_all(models: Mapping[str, ModelConfig], device: str, threads: int) -> list[WatchedModel]:
    """Side by side; but they are warmed one at a time, since that is also when their cost is measured."""
    stamps = [stamp([config.path]) for config in models.values()]
    with ThreadPoolExecutor(usable_cpus()) as pool:
        loaded = list(pool.map(lambda name: load_model(name, models[name], device, threads), models))
    return [
        WatchedModel(
            warm_up(model, time.monotonic),
            model_files(model.config.path),
            before,
            partial(load_and_warm, model.name, model.config, device, threads),
        )
        for model, before in zip(loaded, stamps, strict=True)
    ]


def _run_beside(loop: WorkerLoop, links: Links) -> None:
    try:
        with closing(links):
            loop.run()
    except BaseException as error:
        log.error("%s", error, exc_info=not isinstance(error, SetupError))
        os._exit(1)


def run_worker(
    name: str,
    models: Mapping[str, ModelConfig],
    device: str,
    threads: int,
    endpoints: str | Sequence[str],
    credentials: Credentials | None,
    function_plans: Mapping[str, FunctionPlan] | None = None,
    health: str | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT. Raises SetupError."""
    addresses = Addresses(endpoints)
    connected: list[Links] = []
    if health:
        served_at = serve_probes(
            health,
            "--health",
            alive=lambda: all(links.alive(time.monotonic()) for links in connected),
            ready=lambda: bool(connected) and all(links.serving and not links.leaving for links in connected),
        )
        log.info("health checks at http://%s/healthz and /readyz", served_at)
    functions = [Function(function, plan, device) for function, plan in (function_plans or {}).items()]
    watched = _load_all(models, device, threads)
    for served in (entry.served for entry in watched):
        how, model = "batched" if served.batched else "unbatched", served.model
        log.info("model %s on %s runs %s: %s", quoted(model.name), model.device, how, served.reason)
    devices = "+".join(dict.fromkeys(entry.served.model.device for entry in watched)) or device

    def connect(label: str, offered: list[Served]) -> tuple[WorkerLoop, Links]:
        worker = Worker(label, os.getpid(), devices, threads, offered)
        connected.append(Links(addresses, credentials, worker, time.monotonic()))
        return WorkerLoop(connected[-1]), connected[-1]

    loop, links = connect(
        name, [*(entry.served for entry in watched), *(f for f in functions if not f.level)]
    )
    # A function that calls others waits for them, so it cannot have the loop that they need. Each level of
    # callers has a loop and a connection of its own, and waits only for lower levels.
    others = {}
    for level in sorted({function.level for function in functions} - {0}):
        callers: list[Served] = [function for function in functions if function.level == level]
        beside = connect(f"{name}/callers-{level}", callers)
        for function in functions:
            if function.level == level:
                function.caller = beside[0].call
        others[beside[0]] = threading.Thread(target=_run_beside, args=beside, daemon=True)
        others[beside[0]].start()
    reloader = Reloader(watched, loop.switch)

    def stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        threading.Thread(target=stop_in_turn, daemon=True).start()

    def stop_in_turn() -> None:
        for other, thread in reversed(others.items()):
            other.stop()
            thread.join()
        loop.stop()

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGHUP, lambda *_: reloader.ask())
    signal.set_wakeup_fd(loop.wakeup.writer_fd, warn_on_full_buffer=False)
    try:
        loop.run()
    finally:
        links.close()
        reloader.stop()
