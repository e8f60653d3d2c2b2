"""The process behind `inferlane serve`: a broker, with supervised workers and perhaps a gateway."""

import logging
import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from inferlane_broker.io.server import BrokerServer
from inferlane_broker.scheduling.catalog import InService
from inferlane_broker.workers.fleet import WorkerEvent
from inferlane_cli.reloading.rollout import Versions
from inferlane_cli.services.broker import BrokerCommand, Read
from inferlane_cli.services.worker_pool import WorkerPool
from inferlane_cli.supervisor.messages import GatewayAssignment, Listening, Report, Uploaded
from inferlane_cli.supervisor.private_folder import PrivateFolder
from inferlane_cli.supervisor.sizing import NO_MODEL, Definition, WorkerSpec, definitions_in, worker_specs
from inferlane_cli.supervisor.supervisor import CLEAN_UP_S
from inferlane_schemas.config.load import Reading
from inferlane_schemas.config.tables import Config, ModelConfig
from inferlane_schemas.errors import SetupError, quoted
from inferlane_worker.devices.names import usable_cpus

log = logging.getLogger("inferlane.serve")

_WORKERS, _CLIENTS = "workers", "clients"


def _upload_folder(config: Config) -> Path | None:
    """Where the gateway puts the models that Frigate uploads."""
    if not (config.gateway.frigate and (folder := config.gateway.frigate_uploads)):
        return None
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot use {folder} for frigate_uploads: {error.strerror}") from None
    return folder


class _Serve(BrokerCommand):
    with_gateway = True

    def __init__(
        self,
        read: Read,
        server: BrokerServer,
        config: Config,
        folder: PrivateFolder,
        devices: Sequence[str],
        workers: int | None,
    ) -> None:
        super().__init__(read, server, config)
        self._config = config
        self._folder = folder
        self._uploads = _upload_folder(config)
        self._gateway_description = ""
        self._is_ready = False

        def planner(definitions: Mapping[str, Definition], before: Sequence[WorkerSpec]) -> list[WorkerSpec]:
            return worker_specs(definitions, devices, workers, usable_cpus(), before)

        self._pool = WorkerPool(
            self, planner, [f"ipc://{folder.path / _WORKERS}"], None, [folder.path], has_own_broker=True
        )

    def run(self, reading: Reading, gateway_orders: GatewayAssignment | None) -> None:
        pool, server = self._pool, self.server
        self.handle_signals(pool.reloader)
        try:
            if gateway_orders:
                pool.supervisor.add(gateway_orders)
            pool.start(reading, self._announce)
            self.run_loop()
        finally:
            pool.stop(CLEAN_UP_S, impatient=lambda: server.stop_requests > 1)

    def _announce(self) -> None:
        supervisor = self._pool.supervisor
        posts = list(supervisor.posts)
        if not supervisor.wait_for(
            lambda: all(post.ever_served for post in posts) or any(p.trouble for p in posts), None
        ):
            return
        if trouble := next((post.trouble for post in posts if post.trouble), None):
            raise SetupError(trouble)
        # The broker reports a misfit in the turn in which the last worker joined, so let that turn end.
        self.ask_broker(lambda: None)
        if not self._failure:
            self._is_ready, config = True, self._config
            served = [name for name in config.models if name in self._pool.reloader.names]
            places = (self.describe(), self._gateway_description)
            names = ", ".join(map(quoted, [*served, *config.pipelines])) or "for uploads"
            log.info("ready: %s; %s", names, ", ".join(filter(None, places)))

    def on_event(self, event: WorkerEvent) -> None:
        supervisor = self._pool.supervisor
        # Its own workers pass through standby in every change of a signature.
        if event.kind != "standby" or all(post.orders.name != event.name for post in supervisor.posts.copy()):
            super().on_event(event)
        if event.kind == "silent":
            supervisor.kill(event.name, event.pid)
        elif event.kind == "misfit" and not self._is_ready:
            self.on_fatal(SetupError(event.detail))

    # For the reloader

    def read(self) -> Reading:
        reading = super().read()
        # A worker that has lost its connection needs the path again, as a new one does.
        reading.watched += self.server.private_paths
        with suppress(OSError):
            self.repair([])
        if self._uploads:
            reading.watched.append(self._uploads)
        elif not definitions_in(reading.config):
            raise SetupError(NO_MODEL)
        return reading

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
            self.ask_broker(self.server.bind_private)
        self._pool.reloader.restore_copies(names)

    def on_expected(self, names: frozenset[str]) -> None:
        self.server.broker.expect(names)

    def on_failed_start(self) -> None:
        self.server.submit(self.server.broker.on_failed_start)

    def on_report(self, report: Report) -> None:
        if isinstance(report, Uploaded):
            self._pool.reloader.ask(forced=False)
        elif isinstance(report, Listening):
            self._gateway_description = report.description

    def on_refusal(self, why: str) -> None:
        """Its own broker refuses a worker only if the package was upgraded under it. The rest serve on."""


def _stop_at_eof(server: BrokerServer) -> None:
    while os.read(0, 4096):
        pass
    server.stop()
    server.stop()


def run_service(
    read: Read,
    reading: Reading,
    devices: Sequence[str],
    workers: int | None,
    insecure: bool,
    stop_on_eof: bool,
) -> None:
    """Serve `reading` until stopped. Each reload calls `read` for a newer one."""
    config = reading.config
    if not (definitions_in(config) or _upload_folder(config)):
        raise SetupError(NO_MODEL)
    with PrivateFolder.for_sockets() as folder:
        orders = None
        if config.gateway.wanted:
            endpoint, device = f"ipc://{folder.path / _CLIENTS}", devices[0] if devices else "cpu"
            orders = GatewayAssignment(endpoint, config.gateway, insecure, device)
        private = f"ipc://{folder.path / _WORKERS}"
        with closing(BrokerServer(config, insecure, private, orders.endpoint if orders else None)) as server:
            if stop_on_eof:
                threading.Thread(target=_stop_at_eof, args=(server,), daemon=True).start()
            _Serve(read, server, config, folder, devices, workers).run(reading, orders)
