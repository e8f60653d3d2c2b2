"""The small HTTP server behind `/healthz`, `/readyz` and a broker's `/metrics`."""

import socket
import threading
from collections.abc import Callable, Iterable
from socketserver import ThreadingMixIn
from typing import Any, Protocol
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.types import WSGIApplication

from inferlane_schemas.errors import SetupError, quoted
from inferlane_transport.addresses import Address

_UNAVAILABLE = "503 Service Unavailable"


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True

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


class Metrics(Protocol):
    app: WSGIApplication

    def refresh(self) -> bool: ...


def serve_probes(
    address: str,
    flag: str,
    alive: Callable[[], bool],
    ready: Callable[[], bool],
    metrics: Metrics | None = None,
) -> str:
    """Serve from a thread until the process ends, and return the bound address. Errors name `flag`."""
    parsed = Address.parse(address)
    purpose, checks = flag.lstrip("-"), {"/healthz": alive, "/readyz": ready}
    if not (parsed.host and parsed.has_port_number):
        raise SetupError(f"{quoted(address)} is not an address for {purpose}; write HOST:PORT")

    def app(environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        status = "404 Not Found"
        if metrics and path == "/metrics":
            if metrics.refresh():
                return metrics.app(environ, start_response)
            status = _UNAVAILABLE
        elif path in checks:
            status = "200 OK" if checks[path]() else _UNAVAILABLE
        start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
        return [status[4:].encode() + b"\n"]

    kind = _Server6 if parsed.is_ipv6 else _Server
    try:
        server = make_server(parsed.host, int(parsed.port), app, kind, _QuietHandler)
    except OSError as error:
        raise SetupError(
            f"cannot serve {purpose} on {address}: {error.strerror}; choose another address with {flag}"
        ) from None
    threading.Thread(target=server.serve_forever, args=(3600,), name=purpose, daemon=True).start()
    return str(Address(parsed.host, str(server.server_port)))
