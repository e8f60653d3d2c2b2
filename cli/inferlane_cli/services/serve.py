"""The process behind `inferlane serve`: a broker, with supervised workers, gateway, sources and sinks."""

import logging
import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from inferlane_broker.io.server import BrokerServer
from inferlane_broker.scheduling.catalog import InService
from inferlane_broker.workers.fleet import WorkerEvent
from inferlane_cli.reloading.rollout import Brokers, Sizer, Versions
from inferlane_cli.services.broker import BrokerService, Read
from inferlane_cli.services.connectors import Connectors, check_connectors
from inferlane_cli.services.sink_files import SinkFiles
from inferlane_cli.services.worker_pool import PoolHooks, WorkerPool
from inferlane_cli.supervisor.messages import Dialing, GatewayAssignment, Listening, Report, Uploaded
from inferlane_cli.supervisor.private_folder import PrivateFolder
from inferlane_cli.supervisor.sizing import NO_MODEL, Definition, WorkerSpec, definitions_in, worker_specs
from inferlane_cli.supervisor.supervisor import CLEAN_UP_S
from inferlane_schemas.config.load import Reading
from inferlane_schemas.config.tables import Config, ModelConfig
from inferlane_schemas.errors import SetupError, quoted
from inferlane_worker.devices.names import usable_cpus

log = logging.getLogger("inferlane.serve")

_WORKERS, _CLIENTS = "workers", "clients"
_DRAIN_POLL_S = 0.02


def _upload_folder(config: Config) -> Path | None:
    """Where the gateway puts the models that Frigate uploads."""
    if not (config.gateway.frigate and (folder := config.gateway.frigate_uploads)):
        return None
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot use {folder} for frigate_uploads: {error.strerror}") from None
    return folder


class ServeService(BrokerService, PoolHooks):
    """Connects the broker to its own workers: it kills silent ones, and switches versions in one step."""

    with_gateway = True

    def __init__(
        self, read: Read, server: BrokerServer, reading: Reading, folder: PrivateFolder, sizer: Sizer
    ) -> None:
        super().__init__(read, server, config := reading.config)
        self._config = config
        self._folder = folder
        self._uploads = _upload_folder(config)
        self._gateway_description = ""
        self._is_ready = False
        brokers = Brokers([f"ipc://{folder.path / _WORKERS}"], is_local=True)
        self._pool = WorkerPool(self, sizer, brokers, [folder.path])
        dialing = Dialing([f"ipc://{folder.path / _CLIENTS}"])
        files = SinkFiles(next(iter(reading.watched), Path()), lambda: folder.path)
        self._connectors = Connectors(self._pool.supervisor, dialing, files)
        self._is_stopping = False

    def run(self, reading: Reading, gateway: GatewayAssignment | None, stop_on_eof: bool) -> None:
        pool, server = self._pool, self.server
        if stop_on_eof:
            threading.Thread(target=self._stop_at_eof, daemon=True).start()
        self.handle_signals(pool.reloader)
        try:
            if gateway:
                pool.supervisor.add(gateway)
            # The reloader starts the sources once the models have loaded.
            self._connectors.follow(replace(reading.config, sources={}))
            pool.start(reading, self._announce)
            self.run_loop()
        finally:
            pool.stop(CLEAN_UP_S, give_up=lambda: server.stop_requests > 1)

    def stop(self) -> None:
        if self._is_stopping:
            self.stop_at_once()
        elif self._connectors:
            threading.Thread(target=self._stop_in_order, name="stopping", daemon=True).start()
        else:
            self.server.stop()
        self._is_stopping = True

    def _stop_in_order(self) -> None:
        """The broker's loop runs until the sinks have ended, so that they get all that it finishes."""
        log.info("stopping the sources, then the broker's requests, then the sinks")
        self._connectors.stop(give_up=lambda: self._ended, between=self._drain)
        self.server.stop()

    def _drain(self) -> None:
        broker, drained = self.server.broker, threading.Event()

        def look() -> None:
            broker.drain(now := time.monotonic())
            if broker.drained(now):
                drained.set()

        while not (self._ended or drained.wait(_DRAIN_POLL_S)):
            self.call_on_loop(look)

    def _stop_at_eof(self) -> None:
        while os.read(0, 4096):
            pass
        self.stop_at_once()

    def _announce(self) -> None:
        supervisor = self._pool.supervisor
        children = list(supervisor.children)
        if not supervisor.wait_for(
            lambda: all(c.ever_served for c in children) or any(c.error for c in children), None
        ):
            return
        if error := next((child.error for child in children if child.error), None):
            raise SetupError(error)
        # The broker checks the pipelines in the loop turn in which the last worker joins. Wait for that turn.
        self.call_on_loop(lambda: None)
        if not self._failure:
            self._is_ready, config = True, self._config
            served = [name for name in config.models if name in self._pool.reloader.names]
            places = (self.describe(), self._gateway_description)
            names = ", ".join(map(quoted, [*served, *config.pipelines])) or "for uploads"
            log.info("ready: %s; %s", names, ", ".join(filter(None, places)))

    def on_event(self, event: WorkerEvent) -> None:
        supervisor = self._pool.supervisor
        # Our own workers pass through standby whenever a model's ports change, so that is not logged.
        own_names = (child.assignment.name for child in supervisor.children.copy())
        if event.kind != "standby" or event.name not in own_names:
            super().on_event(event)
        if event.kind == "silent":
            supervisor.kill(event.name, event.pid)
        elif event.kind == "misfit" and not self._is_ready:
            self.on_fatal(SetupError(event.detail))

    # For the reloader

    def read(self) -> Reading:
        reading = super().read()
        check_connectors(reading.config)
        # Watch the private sockets' paths, and restore them if removed: workers need them to reconnect.
        reading.watched += self.server.private_paths
        with suppress(OSError):
            self.repair([])
        if self._uploads:
            reading.watched.append(self._uploads)
        elif not definitions_in(reading.config):
            raise SetupError(NO_MODEL)
        return reading

    def apply(self, config: Config, versions: Versions) -> None:
        super().apply(config, versions)
        self._connectors.follow(config)

    def _configure(self, config: Config, versions: Versions) -> None:
        chosen = {
            name: InService(each.generation, each.loaded.info)
            for name, each in versions.items()
            if each.loaded
        }
        self.server.broker.switch(config, chosen, time.monotonic())

    def extra_models(self) -> Mapping[str, ModelConfig]:
        paths = sorted(self._uploads.glob("*.onnx")) if self._uploads else []
        return {path.stem: ModelConfig(path=path, workers=1) for path in paths}

    # For the supervisor

    def repair(self, names: list[str]) -> None:
        self._folder.ensure()
        if not all(path.exists() for path in self.server.private_paths):
            self.call_on_loop(self.server.bind_private)
        self._pool.reloader.restore_copies(names)

    def on_expected(self, names: frozenset[str]) -> None:
        self.server.broker.expect(names)

    def on_failed_start(self) -> None:
        self.server.submit(self.server.broker.on_failed_start)

    def on_report(self, report: Report) -> None:
        if isinstance(report, Uploaded):
            self._pool.reloader.request(forced=False)
        elif isinstance(report, Listening):
            self._gateway_description = report.description


def run_service(
    read: Read, reading: Reading, devices: list[str], workers: int | None, insecure: bool, stop_on_eof: bool
) -> None:
    """Serve `reading` until stopped. Each reload calls `read` for a newer one."""

    def sizer(definitions: Mapping[str, Definition], before: Sequence[WorkerSpec]) -> list[WorkerSpec]:
        return worker_specs(definitions, devices, workers, usable_cpus(), before)

    config = reading.config
    if not (definitions_in(config) or _upload_folder(config)):
        raise SetupError(NO_MODEL)
    check_connectors(config)
    with PrivateFolder.for_sockets() as folder:
        for_workers, for_clients = (f"ipc://{folder.path / name}" for name in (_WORKERS, _CLIENTS))
        gateway = None
        if config.gateway.wanted:
            gateway = GatewayAssignment(
                for_clients, config.gateway, insecure, devices[0] if devices else "cpu"
            )
        with closing(BrokerServer(config, insecure, for_workers, for_clients)) as server:
            ServeService(read, server, reading, folder, sizer).run(reading, gateway, stop_on_eof)
