"""The broker's loop: sockets and the clock on one side, `Broker` on the other."""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TypeVar

import zmq

from inferlane_broker.broker import Broker
from inferlane_broker.capacity.outbox import Send
from inferlane_broker.clients.resting import QUEUED_MESSAGES
from inferlane_broker.io.connection_limit import ConnectionLimit, hang_up
from inferlane_broker.io.garbage_collection import GarbageCollector
from inferlane_broker.io.listeners import Listeners
from inferlane_broker.io.receipts import Receipts
from inferlane_broker.metrics.export import BrokerCollector
from inferlane_broker.metrics.scrape import Scrapes
from inferlane_broker.workers.fleet import WorkerEvent
from inferlane_schemas.config.tables import Config, SecurityConfig
from inferlane_schemas.errors import SetupError, printable, quoted
from inferlane_schemas.wire.codec import Parts, notice_for
from inferlane_transport import shared_memory, sockets
from inferlane_transport.health import serve_probes
from inferlane_transport.polling import Waiter, Wakeup

log = logging.getLogger("inferlane.broker")

# One socket is read for at most this many messages and this long. Then the other and the timers get a turn.
_MESSAGES_PER_TURN = 64
_READ_FOR_S = 0.005
_STUCK_AFTER_S = 30.0
# Within the 1 s that Kubernetes gives a probe by default.
_READY_WAIT_S = 0.5
_LOOK_EVERY_S = 0.05
_KEY_LENGTH = 40
T = TypeVar("T")


class BrokerServer:
    def __init__(
        self,
        config: Config,
        insecure: bool = False,
        private_endpoint: str | None = None,
        private_client_endpoint: str | None = None,
    ) -> None:
        """Bind everything. The private endpoints, for workers and for clients, are open without keys."""
        settings = config.broker
        self.broker = Broker(settings, config.models, time.monotonic(), config, secrets.token_hex(8))
        self._probe = shared_memory.create(0)
        self.broker.fleet.probe = self._probe.ref if self._probe else None
        for pipeline in self.broker.pipelines.by_name.values():
            for note in pipeline.graph.notes():
                log.warning("%s", note)
        self._was_ready = False
        self.stop_requests = 0
        self._submitted: deque[Callable[[], None]] = deque()
        self._turned = time.monotonic()
        with ExitStack() as cleanup:
            self.wakeup = cleanup.enter_context(closing(Wakeup()))
            self._receipts = Receipts()
            cleanup.callback(self._receipts.wakeup.close)
            self._listeners = listeners = cleanup.enter_context(closing(Listeners(config.security, insecure)))
            # Twice the limit, so that a request somewhat too large gets an error and not a closed connection.
            self._clients = listeners.router(2 * settings.limits().request_bytes + (4 << 20), QUEUED_MESSAGES)
            self._workers = listeners.router(-1, receive_queue=1024)
            # The sockets that may have messages. Their descriptors signal only a change, and a send can
            # consume that signal.
            self._clients_due = self._workers_due = True
            self._private = [(self._clients, private_client_endpoint), (self._workers, private_endpoint)]
            self._connection_limit = cleanup.enter_context(closing(ConnectionLimit(self._clients)))
            self._waiter = Waiter()
            wakers = (self.wakeup.fd, self._receipts.wakeup.fd, self._connection_limit.fd)
            self._fds: tuple[int, ...] = (self._clients.fileno(), self._workers.fileno(), *wakers)
            self.broker.attach = self._connection_limit.attach
            self.bind_private()
            self.endpoint = listeners.bind(self._clients, settings.bind, "clients", "--bind")
            self.worker_endpoint: str | None = None
            if settings.worker_bind:
                self.worker_endpoint = listeners.bind(
                    self._workers, settings.worker_bind, "workers", "--worker-bind"
                )
            self._scrapes = Scrapes(BrokerCollector(self.broker, time.monotonic), self.wakeup.set)
            cleanup.callback(self._scrapes.close)
            self.metrics_address = serve_probes(
                settings.metrics, "--metrics", self._is_alive, self._is_ready, self._scrapes
            )
            self._cleanup = cleanup.pop_all()

    @property
    def private_paths(self) -> list[Path]:
        return [Path(endpoint.removeprefix("ipc://")) for _, endpoint in self._private if endpoint]

    def bind_private(self) -> None:
        """Bind the private endpoints, or bind them again if their paths were deleted. Connections stay."""
        for router, endpoint in self._private:
            if endpoint:
                self._listeners.bind(router, endpoint, None, "TMPDIR")

    def read_keys(self, security: SecurityConfig) -> None:
        """A removed key's connection ends at its next message. Safe from any thread. Raises SetupError."""
        self._listeners.read_keys(security)

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """From another thread: have the loop call `function` between two turns."""
        future = Future[T]()

        def run() -> None:
            try:
                future.set_result(function())
            except SetupError as error:
                future.set_exception(error)

        self._submitted.append(run)
        self.wakeup.set()
        return future

    def _is_alive(self) -> bool:
        return time.monotonic() - self._turned < _STUCK_AFTER_S

    def _is_ready(self) -> bool:
        """Asks the loop from an HTTP thread. If the loop is slow to answer, what it last saw stands."""
        if self._is_alive() and not self.stop_requests:
            with suppress(TimeoutError):
                self._was_ready = self.submit(lambda: self.broker.ready).result(_READY_WAIT_S)
        return self._was_ready and not self.stop_requests

    def stop(self) -> None:
        """Drain and stop; a second call stops at once. Safe in a signal handler or another thread."""
        self.stop_requests += 1
        self.wakeup.set()

    def run(self, on_event: Callable[[WorkerEvent], None]) -> None:
        """Serve until stopped."""
        broker, receipts, resting = self.broker, self._receipts, self.broker.resting
        collector, self._turned, look_at = GarbageCollector(), time.monotonic(), 0.0
        scrapes, scraping = self._scrapes, False
        while self.stop_requests < 2:
            now = time.monotonic()
            if now - self._turned > broker.config.worker_timeout_s:
                log.warning("stood still for %.0f s; is it short of CPU or memory?", now - self._turned)
            self._turned = now
            while self._submitted:
                self._submitted.popleft()()
                self._clients_due = self._workers_due = True
            if self._workers_due:
                self._workers_due = self._read(self._workers, "workers", broker.on_worker)
            has_read_all = False
            if self._clients_due and now >= resting.until:
                self._clients_due = self._read(self._clients, "clients", broker.on_client)
                has_read_all = not self._clients_due
            while receipts.returned:
                broker.on_sent(*receipts.returned.popleft(), time.monotonic())
            self._flush()
            if has_read_all and now >= resting.begin_at:
                resting.begin(time.monotonic())
            while broker.fleet.events:
                on_event(broker.fleet.events.popleft())
            if scraping or scrapes.wanted:
                scraping = scrapes.work()
            if now >= look_at:
                look_at = now + _LOOK_EVERY_S
                collector.on_time(now)
                self._was_ready = broker.ready
            if self.stop_requests:
                if not broker.admission.draining:
                    log.info("stopping, with %d request(s) to finish", broker.counts.pending)
                broker.drain(now)
                if broker.drained(now):
                    return
            self._wait(now if scraping or self._workers_due else broker.next_wake(), now)

    def _wait(self, until: float, now: float) -> None:
        fds, is_eager = self._fds, self.broker.counts.pending <= 1
        clients_fd, workers_fd, wakeup_fd, _, limit_fd = fds
        if now < (rested_at := self.broker.resting.until):
            fds, is_eager, until, self._clients_due = fds[1:], False, min(until, rested_at), True
        elif self._clients_due:
            until = now
        for fd in self._waiter.wait(fds, until - time.monotonic(), is_eager):
            if fd == clients_fd:
                self._clients_due = True
            elif fd == workers_fd:
                self._workers_due = True
            elif fd == limit_fd:
                self._connection_limit.look()
            else:
                (self.wakeup if fd == wakeup_fd else self._receipts.wakeup).clear()

    def _read(
        self, router: sockets.Socket, domain: str, handle: Callable[[bytes, Parts, float], None]
    ) -> bool:
        """Returns whether messages may be left."""
        until, has_keys = 0.0, bool(self._listeners.admitted)
        for count in range(_MESSAGES_PER_TURN):
            # A receive that fails costs several times what asking does, and most turns have one message.
            if (count < 2 and not sockets.readable(router)) or (peer := sockets.next_peer(router)) is None:
                return False
            parts = self._receive_admitted(router, peer, domain) if has_keys else sockets.receive(router)
            now = time.monotonic()
            if parts:
                handle(peer, parts, now)
            if now > (until := until or now + _READ_FOR_S):
                break
        return True

    def _receive_admitted(self, router: sockets.Socket, peer: bytes, domain: str) -> Parts:
        """The peer's message, or nothing if its key is no longer admitted."""
        first = router.recv(zmq.NOBLOCK, copy=False)
        parts = [sockets.contents(first), *(sockets.receive(router) if first.more else ())]
        try:
            key = str(first.get("User-Id")).encode()
        except zmq.ZMQError:
            key = b""
        # Only a connection to a private endpoint has no key.
        if len(key) != _KEY_LENGTH or self._listeners.admits(domain, key):
            return parts
        log.warning("ended a connection whose key is no longer among the %s under [security]", domain)
        is_worker = domain == "workers"
        hang_up(int(first.get(zmq.SRCFD)), (self.worker_endpoint or "") if is_worker else self.endpoint)
        self.broker.on_unreachable(Send(is_worker, peer, []), time.monotonic())
        return []

    def _flush(self) -> None:
        again, to_clients, to_workers = True, False, False
        while again:
            again = False
            for send in self.broker.step(time.monotonic()):
                parts = send.parts
                if send.to_worker:
                    router, to_workers = self._workers, True
                else:
                    router, to_clients = self._clients, True
                try:
                    notice = notice_for(parts)
                    if send.receipt:
                        parts = [*parts[:-1], self._receipts.attach(parts[-1], send.peer, send.receipt)]
                    if notice:
                        sockets.send(router, notice, send.peer)
                    sockets.send(router, parts, send.peer)
                except zmq.ZMQError:
                    self.broker.on_unreachable(send, time.monotonic())
                    again = True
        if to_clients and not self._clients_due:
            self._clients_due = sockets.readable(self._clients)
        if to_workers and not self._workers_due:
            self._workers_due = sockets.readable(self._workers)

    def close(self) -> None:
        self._cleanup.close()


def log_event(event: WorkerEvent) -> None:
    name, detail = quoted(event.name), printable(event.detail)
    if event.kind in ("lost", "silent"):
        log.warning("worker %s is lost: %s", name, detail)
    elif event.kind == "misfit":
        log.error("%s", detail)
    elif event.kind == "standby":
        log.warning("worker %s gets no requests for %s", name, detail)
    elif event.kind == "refused":
        log.error("worker %s is refused: %s", name, detail)
    elif event.kind == "joined":
        log.info("worker %s joined, on %s", name, detail)
    else:
        log.info("worker %s left", name)
