"""The process behind `inferlane broker`, and the part of it that `serve` shares."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import asdict

from inferlane_broker.io.listeners import read_admitted
from inferlane_broker.io.server import BrokerServer, log_event
from inferlane_broker.workers.fleet import WorkerEvent
from inferlane_cli.reloading.reloader import POLL_S, Reloader, ReloadHooks
from inferlane_cli.reloading.rollout import Versions
from inferlane_cli.supervisor.sizing import NO_MODEL
from inferlane_schemas.config.load import Reading
from inferlane_schemas.config.tables import Config, SecurityConfig
from inferlane_schemas.errors import SetupError
from inferlane_worker.assignment import stamp

log = logging.getLogger("inferlane.serve")
Read = Callable[[], Reading]


def _fixed_settings(config: Config, with_gateway: bool) -> dict[str, object]:
    """The settings that a reload cannot change."""
    settings: dict[str, object] = {f"broker.{key}": value for key, value in asdict(config.broker).items()}
    if with_gateway:
        settings |= {f"gateway.{key}": value for key, value in asdict(config.gateway).items()}
    return settings | {"security.key": config.security and config.security.key}


def _key_files(security: SecurityConfig) -> list[Path]:
    places = [*security.clients, *security.workers]
    return [*places, *(file for place in places if place.is_dir() for file in sorted(place.glob("*")))]


class BrokerService(ReloadHooks):
    """Runs the broker's loop on the main thread. Other threads reach the broker through `call_on_loop`."""

    with_gateway = False

    def __init__(self, read: Read, server: BrokerServer, config: Config) -> None:
        self.server = server
        self._read = read
        self._started_with = _fixed_settings(config, self.with_gateway)
        self._security = config.security
        self._keys_lock = threading.Lock()
        self._had_models = bool(config.models or config.pipelines)
        self._failure: BaseException | None = None
        self._ended = False

    def read(self) -> Reading:
        reading = self._read()
        # An editor may have emptied the file before it writes it anew.
        if self._had_models and not (reading.config.models or reading.config.pipelines):
            raise SetupError(NO_MODEL)
        if security := reading.config.security:
            reading.watched += _key_files(security)
            read_admitted(security)
        return reading

    def needs_restart(self, config: Config) -> str | None:
        now = _fixed_settings(config, self.with_gateway)
        changed = ", ".join(key for key, value in now.items() if value != self._started_with[key])
        return f"the change to {changed} needs a restart; the rest is in effect" if changed else None

    def apply(self, config: Config, versions: Versions) -> None:
        self.call_on_loop(partial(self._configure, config, versions))
        self._had_models = bool(config.models or config.pipelines)
        self._security = config.security or self._security
        self._read_keys()

    def _configure(self, config: Config, versions: Versions) -> None:
        self.server.broker.configure(config, time.monotonic())
        if why := self.server.broker.waiting_edit:
            log.warning("%s", why)

    def _read_keys(self) -> None:
        # `read` reports the keys that cannot be read.
        with self._keys_lock, suppress(SetupError):
            if self._security:
                self.server.read_keys(self._security)

    def _watch_keys(self) -> None:
        """Apply changes to the key files at once, even while models load or the configuration is broken."""
        seen = taken = None
        while self._security and not self._ended:
            time.sleep(POLL_S)
            with suppress(OSError):
                earlier, seen = seen, stamp(_key_files(self._security))
                if seen == earlier != taken:
                    taken = seen
                    self._read_keys()

    def show_errors(self, errors: Mapping[str, str]) -> None:
        self.server.broker.show_reload_errors(errors)

    def call_on_loop(self, action: Callable[[], None]) -> None:
        """Have the loop's thread call `action`, and wait until it has or the loop ends. Raises SetupError."""
        future = self.server.submit(action)
        while not wait([future], 0.1).done:
            if self._ended:
                return
        future.result()

    def on_fatal(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.stop_at_once()

    def stop(self) -> None:
        """Called in a signal handler."""
        self.server.stop()

    def stop_at_once(self) -> None:
        """The first request to stop starts a drain, and the second cuts it short."""
        self.server.stop()
        self.server.stop()

    def describe(self) -> str:
        server = self.server
        workers = f", workers at {server.worker_endpoint}" if server.worker_endpoint else ""
        return f"clients at {server.endpoint}{workers}, metrics at http://{server.metrics_address}/metrics"

    def handle_signals(self, reloader: Reloader) -> None:
        signal.signal(signal.SIGINT, lambda *_: self.stop())
        signal.signal(signal.SIGTERM, lambda *_: self.stop())
        signal.signal(signal.SIGHUP, lambda *_: reloader.request(forced=True))
        signal.set_wakeup_fd(self.server.wakeup.writer_fd, warn_on_full_buffer=False)

    def on_event(self, event: WorkerEvent) -> None:
        log_event(event)

    def run_loop(self) -> None:
        threading.Thread(target=self._watch_keys, name="keys", daemon=True).start()
        try:
            self.server.run(self.on_event)
        finally:
            self._ended = True
            signal.set_wakeup_fd(-1)
        if self._failure:
            raise self._failure


def run_broker(read: Read, insecure: bool) -> None:
    reading = read()
    with closing(BrokerServer(reading.config, insecure)) as server:
        service = BrokerService(read, server, reading.config)
        reloader = Reloader(service, None, None)
        reloader.start(reading)
        service.handle_signals(reloader)
        log.info("listening: %s", service.describe())
        threading.Thread(target=reloader.run, name="reloader", daemon=True).start()
        try:
            service.run_loop()
        finally:
            reloader.stop()
