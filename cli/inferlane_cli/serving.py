"""The processes behind `serve` and `broker`."""

import logging
import math
import os
import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from inferlane_broker.core import WorkerEvent
from inferlane_broker.server import BrokerServer
from inferlane_cli import gateway
from inferlane_cli.child import NEWS
from inferlane_cli.sizing import WorkerPlan, default_threads, plan_workers
from inferlane_cli.supervisor import Supervisor
from inferlane_schemas.config import Config, ModelConfig
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.graph import compile_graphs, function_plans
from inferlane_worker.devices import usable_cpus

log = logging.getLogger("inferlane.serve")

# An ipc path may have about 100 bytes.
_MAX_TEMP_PATH = 60


def short_temporary_folder() -> tempfile.TemporaryDirectory[str]:
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH else "/tmp"
    return tempfile.TemporaryDirectory(prefix="inferlane-", dir=parent, ignore_cleanup_errors=True)


def _handle_signals(server: BrokerServer, stop_on_eof: bool) -> None:
    def stop(*_: object) -> None:
        server.stop()

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    signal.set_wakeup_fd(server.wakeup.writer_fd, warn_on_full_buffer=False)
    if stop_on_eof:

        def stop_at_eof() -> None:
            while os.read(0, 4096):
                pass
            server.stop()
            server.stop()

        threading.Thread(target=stop_at_eof, daemon=True).start()


def _addresses(server: BrokerServer) -> str:
    workers = f", workers at {server.worker_endpoint}" if server.worker_endpoint else ""
    return f"clients at {server.endpoint}{workers}, metrics at http://{server.metrics_address}/metrics"


def run_broker(config: Config, insecure: bool) -> None:
    with closing(BrokerServer(config, insecure)) as server:
        _handle_signals(server, stop_on_eof=False)
        log.info("listening: %s", _addresses(server))
        try:
            server.run()
        finally:
            signal.set_wakeup_fd(-1)


class _UploadFolder:
    """Gives each model that Frigate has uploaded a worker of its own."""

    def __init__(self, folder: Path, device: str, configured: Iterable[str]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot use {folder} for frigate_uploads: {error.strerror}") from None
        self._folder = folder
        self._device = device
        self._served = set(configured)

    def new_plans(self) -> Iterator[WorkerPlan]:
        for path in sorted(self._folder.glob("*.onnx")):
            if path.stem not in self._served:
                self._served.add(path.stem)
                threads = default_threads(self._device, usable_cpus())
                yield WorkerPlan(
                    f"worker-for-{path.stem}", self._device, threads, {path.stem: ModelConfig(path=path)}
                )


def run_service(
    config: Config, devices: Sequence[str], workers: int | None, insecure: bool, stop_on_eof: bool
) -> None:
    settings, upload_device = config.gateway, devices[0] if devices else "cpu"
    gateway.check_extra(settings)
    uploads = None
    if settings.frigate and settings.frigate_uploads:
        uploads = _UploadFolder(settings.frigate_uploads, upload_device, config.models)
    functions = function_plans(compile_graphs(config))
    if not (config.models or functions or uploads):
        raise SetupError("the configuration names no model; add a [models.NAME] table with its path")
    plans = plan_workers({**config.models, **functions}, devices, workers, usable_cpus())
    with short_temporary_folder() as folder:
        private = f"ipc://{folder}/workers"
        for_gateway = f"ipc://{folder}/clients" if settings.wanted else None
        with closing(BrokerServer(config, insecure, private, for_gateway)) as server:
            supervisor = Supervisor(plans, private, Path(folder), server.broker.dispatcher.fleet)
            if for_gateway:
                supervisor.add_gateway(settings, for_gateway, insecure, upload_device)
            _handle_signals(server, stop_on_eof)
            # A handler, even an empty one, makes the signal wake the loop.
            signal.signal(signal.SIGCHLD, lambda *_: None)
            signal.signal(NEWS, lambda *_: None)
            signal.signal(signal.SIGHUP, lambda *_: supervisor.reload())

            def watch(events: list[WorkerEvent], now: float) -> float:
                if server.broker.admission.draining and not server.broker.counts.pending:
                    return math.inf
                for plan in uploads.new_plans() if uploads else ():
                    supervisor.add_worker(plan, required=False)
                was_ready = supervisor.all_joined
                if not was_ready and (misfits := [e.detail for e in events if e.kind == "misfit"]):
                    raise SetupError(misfits[0])
                look_again = supervisor.watch(events, now)
                if supervisor.all_joined and not was_ready:
                    places = (_addresses(server), gateway.describe(settings, supervisor.gateway_addresses))
                    names = ", ".join(map(quoted, [*config.models, *config.pipelines])) or "for uploads"
                    log.info("ready: %s; %s", names, ", ".join(filter(None, places)))
                return look_again

            try:
                server.run(watch)
            finally:
                supervisor.stop()
                signal.set_wakeup_fd(-1)
