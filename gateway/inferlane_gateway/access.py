"""Where the gateway may listen, and who may call it."""

import errno
import hmac
import os
import socket
import ssl
from dataclasses import dataclass

from inferlane_gateway import log
from inferlane_schemas.config.tables import GatewayConfig
from inferlane_schemas.errors import SetupError, quoted
from inferlane_transport.addresses import Address

TOKEN_VARIABLE = "INFERLANE_TOKEN"
NO_TOKEN = 'a valid token is needed; send the header "authorization: Bearer TOKEN"'


@dataclass(frozen=True, repr=False)
class Tls:
    context: ssl.SSLContext
    certificate: bytes
    key: bytes


class Access:
    """The token and the TLS files, and the checks on listening beyond loopback."""

    def __init__(self, config: GatewayConfig, insecure: bool) -> None:
        self._insecure = insecure
        self._token = _read_token(config)
        self.tls = _read_tls(config)

    def admits(self, authorization: str) -> bool:
        if not self._token:
            return True
        scheme, _, token = authorization.partition(" ")
        given = token.strip().encode(errors="replace")
        return scheme.lower() == "bearer" and hmac.compare_digest(given, self._token)

    def listen(self, address: str, flag: str) -> socket.socket:
        """A listening socket for HTTP or gRPC. An address without a host is on loopback."""
        asked = Address.parse(address)
        if not asked.has_port_number or "/" in asked.host:
            raise SetupError(f"{quoted(address)} is not an address for {flag}; write HOST:PORT")
        try:
            family, *_, resolved = socket.getaddrinfo(
                asked.host or "127.0.0.1",
                int(asked.port),
                socket.AF_INET6 if asked.is_ipv6 else socket.AF_INET,
                socket.SOCK_STREAM,
            )[0]
            if not Address(str(resolved[0]), asked.port).is_loopback:
                self._check_exposure(address)
            return socket.create_server(resolved, family=family, backlog=1024)
        except (OSError, UnicodeError) as error:
            raise cannot_listen(address, error, flag) from None

    def _check_exposure(self, address: str) -> None:
        if not (self._token or self._insecure):
            raise SetupError(
                f"{address} can be reached from other machines, and no token is set; set {TOKEN_VARIABLE} "
                "or token_file under [gateway], or pass --insecure on a trusted network"
            )
        if self._token and not self.tls:
            log.warning("%s has no TLS, so the token travels in the clear; set tls_cert and tls_key", address)

    def check_open_endpoint(self, endpoint: str, flag: str) -> None:
        """For protocols without authentication, which may listen beyond loopback only with --insecure."""
        if not (self._insecure or Address.of_endpoint(endpoint).is_loopback):
            raise SetupError(
                f"{endpoint} can be reached from other machines, and clients of {flag} cannot "
                "authenticate; pass --insecure on a trusted network"
            )


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return str(Address(host, str(port)))


def cannot_listen(address: str, error: Exception, flag: str) -> SetupError:
    number = getattr(error, "errno", None) or 0
    cause = os.strerror(number) if number > 0 else "no such host"
    fix = "stop what uses it, or choose" if number == errno.EADDRINUSE else "choose"
    return SetupError(f"cannot listen on {address}: {cause}; {fix} another with {flag}")


def _read_token(config: GatewayConfig) -> bytes | None:
    if config.token_file:
        try:
            token, source = config.token_file.read_bytes().strip(), str(config.token_file)
        except OSError as error:
            raise SetupError(f"cannot read token file {config.token_file}: {error.strerror}") from None
    elif TOKEN_VARIABLE in os.environ:
        token, source = os.fsencode(os.environ[TOKEN_VARIABLE]).strip(), TOKEN_VARIABLE
    else:
        return None
    if not token or not all(32 < byte < 127 for byte in token):
        raise SetupError(f"{source} must hold one word of ASCII; make a token with `openssl rand -hex 32`")
    return token


def _read_tls(config: GatewayConfig) -> Tls | None:
    if not (config.tls_cert or config.tls_key):
        return None
    if not (config.tls_cert and config.tls_key):
        raise SetupError("TLS needs both a certificate and its key; set tls_cert and tls_key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        tls = Tls(context, config.tls_cert.read_bytes(), config.tls_key.read_bytes())
        context.load_cert_chain(config.tls_cert, config.tls_key, password="")
    except ssl.SSLError:
        raise SetupError(
            f"{config.tls_cert} and {config.tls_key} are not a PEM certificate and its unencrypted key"
        ) from None
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}") from None
    return tls
