"""`/metrics`, `/healthz` and `/readyz`."""

import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from inferlane_broker.core import Broker
from inferlane_broker.metrics import BrokerCollector
from inferlane_schemas.errors import SetupError, quoted


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingWSGIServer):
    def server_bind(self) -> None:
        # The base class looks up the host's full name here, which can stall a start for seconds.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scraper that hangs up or times out is not worth a traceback."""


class _Server6(_Server):
    address_family = socket.AF_INET6


class MetricsServer:
    def __init__(self, address: str, broker: Broker, is_alive: Callable[[], bool]) -> None:
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise SetupError(f"{quoted(address)} is not an address for metrics; write HOST:PORT")
        registry = CollectorRegistry()
        registry.register(BrokerCollector(broker))
        ProcessCollector(namespace="inferlane_broker", registry=registry)
        self._metrics = make_wsgi_app(registry)
        self._checks: dict[str, Callable[[], bool]] = {"/healthz": is_alive, "/readyz": lambda: broker.ready}
        kind = _Server6 if host.startswith("[") else _Server
        try:
            self._server = make_server(host.strip("[]"), int(port), self._app, kind, _QuietHandler)
        except OSError as error:
            raise SetupError(
                f"cannot serve metrics on {address}: {error.strerror}; choose another address with --metrics"
            ) from None
        self.address = f"{host}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(3600,), name="metrics", daemon=True).start()

    def _app(self, environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        if path == "/metrics":
            body: Iterable[bytes] = self._metrics(environ, start_response)
            return body
        if path not in self._checks:
            status = "404 Not Found"
        else:
            status = "200 OK" if self._checks[path]() else "503 Service Unavailable"
        start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
        return [status[4:].encode() + b"\n"]
