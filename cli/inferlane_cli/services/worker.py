"""`inferlane worker`, which supervises one process for the models and one for each function."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Mapping, Sequence

from inferlane_cli.reloading.rollout import Versions
from inferlane_cli.services.worker_pool import WorkerPool
from inferlane_cli.supervisor.messages import Report
from inferlane_cli.supervisor.sizing import (
    NO_MODEL,
    Definition,
    WorkerSpec,
    definitions_in,
    lone_worker_specs,
)
from inferlane_cli.supervisor.supervisor import Post
from inferlane_schemas.config.load import Reading
from inferlane_schemas.config.tables import Config, ModelConfig
from inferlane_schemas.errors import SetupError
from inferlane_transport.dialing import Credentials
from inferlane_transport.health import serve_probes
from inferlane_worker.devices.names import usable_cpus
from inferlane_worker.orders import WorkerOrders

log = logging.getLogger("inferlane.worker")


def _calls_others(post: Post) -> bool:
    function = post.orders.function if isinstance(post.orders, WorkerOrders) else None
    return function is not None and bool(function.spec.node.calls)


class WorkerService:
    def __init__(
        self,
        read: Callable[[], Reading],
        brokers: list[str],
        credentials: Credentials | None,
        device: str | None,
        threads: int | None,
    ) -> None:
        self._read = read
        self._failure: BaseException | None = None
        self._stop_requests = 0
        self._stopping = threading.Event()
        # The posts that it started with, once they have loaded.
        self._first: list[Post] = []
        name = f"{socket.gethostname()}-{os.getpid()}"

        def planner(definitions: Mapping[str, Definition], _: Sequence[WorkerSpec]) -> list[WorkerSpec]:
            return lone_worker_specs(definitions, name, device, threads, usable_cpus())

        self._pool = WorkerPool(self, planner, brokers, credentials, [], has_own_broker=False)

    def run(self, health: str | None) -> None:
        pool = self._pool
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGHUP, lambda *_: pool.reloader.ask(forced=True))
        try:
            reading = self.read()
            if health:
                address = serve_probes(health, "--health", self._is_alive, self._is_ready)
                log.info("health checks at http://%s/healthz and /readyz", address)
            pool.start(reading, self._on_loaded)
            while not (self._stop_requests or self._stopping.wait(0.1)):
                pass
            if self._failure:
                raise self._failure
            self._finish()
        finally:
            pool.stop(0.0, impatient=lambda: True)

    def _finish(self) -> None:
        """A function that calls others leaves before they do. Later pipelines call earlier ones."""
        supervisor, order = (
            self._pool.supervisor,
            {name: n for n, name in enumerate(self._pool.reloader.names)},
        )
        self._pool.reloader.stop()
        supervisor.begin_stop()
        callers = sorted(
            filter(_calls_others, supervisor.posts), key=lambda post: order.get(post.names[0], 0)
        )
        for posts in (*([post] for post in reversed(callers)), supervisor.posts):
            supervisor.finish(posts, impatient=lambda: self._stop_requests > 1)

    def _on_signal(self, *_: object) -> None:
        self._stop_requests += 1

    def _on_loaded(self) -> None:
        self._first = self._pool.supervisor.posts.copy()

    def _is_alive(self) -> bool:
        return all(
            process.health.alive for post in self._pool.supervisor.posts.copy() if (process := post.process)
        )

    def _is_ready(self) -> bool:
        """A process that a reload is starting does not count until it has served."""
        posts = [
            post for post in self._pool.supervisor.posts.copy() if post.ever_served or post in self._first
        ]
        return bool(self._first) and not self._stop_requests and all(post.serving for post in posts)

    # For the reloader

    def read(self) -> Reading:
        if not definitions_in((reading := self._read()).config):
            raise SetupError(NO_MODEL)
        return reading

    def extra_models(self) -> Mapping[str, ModelConfig]:
        return {}

    def needs_restart(self, config: Config) -> str | None:
        return None

    def apply(self, config: Config, versions: Versions) -> None:
        """Its brokers read their own configuration."""

    def show_errors(self, errors: Mapping[str, str]) -> None:
        self._pool.rollout.show_errors(errors)

    # For the supervisor

    def repair(self, names: list[str]) -> None:
        self._pool.reloader.restore_copies(names)

    def on_refusal(self, why: str) -> None:
        self.on_fatal(SetupError(why))

    def on_expected(self, names: frozenset[str]) -> None:
        """Its brokers cannot know."""

    def on_failed_start(self) -> None:
        """Only brokers have metrics."""

    def on_report(self, report: Report) -> None:
        """Only a gateway reports more than its supervisor needs."""

    def on_fatal(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._stopping.set()
