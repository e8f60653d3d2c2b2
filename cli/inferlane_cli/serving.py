"""The processes behind `serve` and `broker`."""

import logging
import math
import os
import signal
import tempfile
import threading
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from inferlane_broker.core import WorkerEvent
from inferlane_broker.server import BrokerServer
from inferlane_cli.sizing import plan_workers
from inferlane_cli.supervisor import Supervisor
from inferlane_schemas.config import Config
from inferlane_schemas.errors import SetupError, quoted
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


def run_service(
    config: Config, devices: Sequence[str], workers: int | None, insecure: bool, stop_on_eof: bool
) -> None:
    if not config.models:
        raise SetupError("the configuration names no model; add a [models.NAME] table with its path")
    plans = plan_workers(config.models, devices, workers, usable_cpus())
    with short_temporary_folder() as folder:
        private = f"ipc://{folder}/workers"
        with closing(BrokerServer(config, insecure, private)) as server:
            supervisor = Supervisor(plans, private, Path(folder))
            _handle_signals(server, stop_on_eof)
            # A handler, even an empty one, makes the signal wake the loop.
            signal.signal(signal.SIGCHLD, lambda *_: None)
            signal.signal(signal.SIGHUP, lambda *_: supervisor.reload())

            def watch(events: list[WorkerEvent], now: float) -> float:
                if server.broker.services.draining and not server.broker.services.pending:
                    return math.inf
                was_ready = supervisor.all_joined
                look_again = supervisor.watch(events, now)
                if supervisor.all_joined and not was_ready:
                    log.info("ready: %s; %s", ", ".join(map(quoted, config.models)), _addresses(server))
                return look_again

            try:
                server.run(watch)
            finally:
                supervisor.stop()
                signal.set_wakeup_fd(-1)
