"""The process behind `inferlane worker`. It supervises one child for the models and one for each function."""

import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping

from inferlane_cli.reloading.rollout import Brokers
from inferlane_cli.services.worker_pool import PoolHooks, WorkerPool
from inferlane_cli.supervisor import sizing
from inferlane_cli.supervisor.supervisor import Child
from inferlane_schemas.config.load import Reading
from inferlane_schemas.errors import SetupError
from inferlane_transport.health import serve_probes
from inferlane_worker.devices.names import usable_cpus

log = logging.getLogger("inferlane.worker")


def _calls_others(child: Child) -> bool:
    return bool(child.worker and child.worker.function and child.worker.function.spec.node.calls)


class WorkerService(PoolHooks):
    """Runs a worker pool for brokers elsewhere, and answers its health checks."""

    def __init__(
        self, read: Callable[[], Reading], brokers: Brokers, device: str | None, threads: int | None
    ) -> None:
        self._read = read
        self._failure: BaseException | None = None
        self._stop_requests = 0
        # The children that the service started with. Empty until they have loaded.
        self._initial: list[Child] = []
        name = f"{socket.gethostname()}-{os.getpid()}"

        def sizer(definitions: Mapping[str, sizing.Definition], _before: object) -> list[sizing.WorkerSpec]:
            return sizing.lone_worker_specs(definitions, name, device, threads, usable_cpus())

        self._pool = WorkerPool(self, sizer, brokers, [])

    def run(self, health: str | None) -> None:
        pool = self._pool
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGHUP, lambda *_: pool.reloader.request(forced=True))
        try:
            reading = self.read()
            if health:
                address = serve_probes(health, "--health", self._is_alive, self._is_ready)
                log.info("health checks at http://%s/healthz and /readyz", address)
            pool.start(reading, self._on_loaded)
            while not (self._stop_requests or self._failure):
                time.sleep(0.1)
            if self._failure:
                raise self._failure
            self._finish()
        finally:
            pool.stop(0.0, give_up=lambda: True)

    def _finish(self) -> None:
        """Drain the functions that call others before their callees. Later pipelines call earlier ones."""
        supervisor = self._pool.supervisor
        order = {name: n for n, name in enumerate(self._pool.reloader.names)}
        self._pool.reloader.stop()
        supervisor.begin_stop()
        callers = sorted(
            filter(_calls_others, supervisor.children), key=lambda child: order.get(child.names[0], 0)
        )
        for children in (*([child] for child in reversed(callers)), supervisor.children):
            supervisor.finish(children, give_up=lambda: self._stop_requests > 1)

    def _on_signal(self, *_: object) -> None:
        self._stop_requests += 1

    def _on_loaded(self) -> None:
        self._initial = self._pool.supervisor.children.copy()

    def _is_alive(self) -> bool:
        children = self._pool.supervisor.children.copy()
        return all(process.health.alive for child in children if (process := child.process))

    def _is_ready(self) -> bool:
        """A process that a reload is starting does not count until it has served."""
        children = self._pool.supervisor.children.copy()
        serving = all(child.serving for child in children if child.ever_served or child in self._initial)
        return bool(self._initial) and not self._stop_requests and serving

    # For the reloader

    def read(self) -> Reading:
        if not sizing.definitions_in((reading := self._read()).config):
            raise SetupError(sizing.NO_MODEL)
        return reading

    def show_errors(self, errors: Mapping[str, str]) -> None:
        self._pool.rollout.show_errors(errors)

    # For the supervisor

    def repair(self, names: list[str]) -> None:
        self._pool.reloader.restore_copies(names)

    def on_refusal(self, why: str) -> None:
        self.on_fatal(SetupError(why))

    def on_fatal(self, error: BaseException) -> None:
        self._failure = self._failure or error
