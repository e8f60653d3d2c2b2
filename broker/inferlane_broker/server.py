"""The broker's loop: sockets and the clock on one side, `Broker` on the other."""

import logging
import secrets
import time
from collections.abc import Callable

import zmq

from inferlane_broker.core import Broker, WorkerEvent
from inferlane_broker.listeners import Listeners
from inferlane_broker.metrics import metrics_app
from inferlane_broker.receipts import Receipts
from inferlane_schemas import segments, transport
from inferlane_schemas.codec import Frames, notice_for
from inferlane_schemas.config import Config
from inferlane_schemas.errors import printable, quoted
from inferlane_schemas.probes import serve_probes
from inferlane_schemas.waiting import Waiter
from inferlane_schemas.wakeup import Wakeup

log = logging.getLogger("inferlane.broker")

# Messages read from one socket before the other socket and the timers get their turn.
_MESSAGES_PER_TURN = 64
_STUCK_AFTER_S = 30.0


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
        self.broker.probe = segments.create(0)
        for pipeline in self.broker.pipelines.by_name.values():
            for note in pipeline.graph.notes():
                log.warning("%s", note)
        self.wakeup = Wakeup()
        self._receipts = Receipts()
        self._stop_requests = 0
        self._turned = time.monotonic()
        self._listeners = listeners = Listeners(config.security, insecure)
        try:
            # Twice the limit, so that a request somewhat too large gets an error and not a closed connection.
            self._clients = listeners.router(2 * settings.limits().request_bytes + (4 << 20), receive_queue=8)
            self._workers = listeners.router(-1, receive_queue=1024)
            if private_client_endpoint:
                listeners.bind(self._clients, private_client_endpoint, None, "TMPDIR")
            self.endpoint = listeners.bind(self._clients, settings.bind, "clients", "--bind")
            self.worker_endpoint: str | None = None
            if private_endpoint:
                listeners.bind(self._workers, private_endpoint, None, "TMPDIR")
            if settings.worker_bind:
                self.worker_endpoint = listeners.bind(
                    self._workers, settings.worker_bind, "workers", "--worker-bind"
                )
            self.metrics_address = serve_probes(
                settings.metrics,
                "--metrics",
                self._is_alive,
                lambda: self.broker.ready,
                metrics_app(self.broker),
            )
        except BaseException:
            listeners.close()
            raise

    def _is_alive(self) -> bool:
        return time.monotonic() - self._turned < _STUCK_AFTER_S

    def stop(self) -> None:
        """Drain and stop; a second call stops at once. Safe in a signal handler or another thread."""
        self._stop_requests += 1
        self.wakeup.set()

    def run(self, watch: Callable[[list[WorkerEvent], float], float] | None = None) -> None:
        """Serve until stopped. `watch` hears of workers and of wake-ups, and says when to call it next."""
        waiter, receipts = Waiter(), self._receipts
        fds = (self._clients.fileno(), self._workers.fileno(), self.wakeup.fd, receipts.wakeup.fd)
        broker, watch_at, self._turned = self.broker, 0.0, time.monotonic()
        while self._stop_requests < 2:
            now = time.monotonic()
            if now - self._turned > broker.config.worker_timeout_s:
                log.warning("stood still for %.0f s; is it short of CPU or memory?", now - self._turned)
            self._turned = now
            self._read(self._workers, broker.on_worker)
            self._read(self._clients, broker.on_client)
            while receipts.returned:
                broker.on_sent(*receipts.returned.popleft(), time.monotonic())
            self._flush()
            if broker.events or now >= watch_at:
                events, broker.events = broker.events, []
                for event in events:
                    _log_event(event)
                watch_at = watch(events, now) if watch else float("inf")
            if self._stop_requests:
                if not broker.admission.draining:
                    log.info("stopping, with %d request(s) to finish", broker.counts.pending)
                broker.drain(now)
                if broker.drained(now):
                    return
            # The descriptors signal only changes, and a send may have swallowed one.
            if not (transport.readable(self._workers) or transport.readable(self._clients)):
                wait_s = min(broker.next_wake(), watch_at) - time.monotonic()
                ready = waiter.wait(fds, wait_s, eager=broker.counts.pending <= 1)
                if receipts.wakeup.fd in ready:
                    receipts.wakeup.clear()
                if self.wakeup.fd in ready:
                    self.wakeup.clear()
                    watch_at = 0.0

    @staticmethod
    def _read(router: transport.Socket, handle: Callable[[bytes, Frames, float], None]) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if not transport.readable(router):
                return
            peer, *frames = transport.receive(router)
            handle(bytes(peer), frames, time.monotonic())

    def _flush(self) -> None:
        again = True
        while again:
            again = False
            for send in self.broker.step(time.monotonic()):
                router = self._workers if send.to_worker else self._clients
                frames = [send.peer, *send.frames]
                if send.receipt:
                    frames[-1] = self._receipts.attach(frames[-1], send.peer, send.receipt)
                try:
                    if notice := notice_for(send.frames):
                        transport.send(router, [send.peer, *notice])
                    transport.send(router, frames)
                except zmq.ZMQError:
                    self.broker.on_unreachable(send, time.monotonic())
                    again = True

    def close(self) -> None:
        self._listeners.close()
        self.wakeup.close()
        self._receipts.wakeup.close()


def _log_event(event: WorkerEvent) -> None:
    name, detail = quoted(event.name), printable(event.detail)
    if event.kind in ("lost", "silent"):
        log.warning("worker %s is lost: %s", name, detail)
    elif event.kind == "misfit":
        log.error("%s", detail)
    elif event.kind == "joined":
        log.info("worker %s joined, on %s", name, detail)
    else:
        log.info("worker %s left", name)
