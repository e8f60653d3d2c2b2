"""A sink's TLS settings. The server's certificate and name are always verified."""

import ssl

from inferlane_gateway.sinks.server import CLOSED_EARLY
from inferlane_schemas.config.sinks import SinkConfig
from inferlane_schemas.errors import SetupError


def tls_context(config: SinkConfig) -> ssl.SSLContext:
    """Trusts the system's authorities and `tls_ca`, as redis-py's own context does. Raises SetupError."""
    if config.tls_key and not config.tls_cert:
        raise SetupError("tls_key needs tls_cert")
    context = ssl.create_default_context()
    try:
        if config.tls_ca:
            context.load_verify_locations(config.tls_ca)
    except OSError as error:
        raise SetupError(f"cannot use tls_ca {config.tls_ca}: {error.strerror}; give a PEM file") from None
    try:
        if config.tls_cert:
            # Without a password, OpenSSL asks for one on the terminal.
            context.load_cert_chain(config.tls_cert, config.tls_key, password="")
    except OSError as error:
        raise SetupError(
            f"cannot use tls_cert {config.tls_cert} and its key: {error.strerror}; "
            "give PEM files, and a key without a passphrase"
        ) from None
    return context


def explained(error: BaseException) -> str:
    """A failed connection in words, with the fix if the certificate is at fault."""
    cause = error if isinstance(error, OSError) else error.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({cause.verify_message}); check tls_ca and the url's host"
    # A server that rejects the handshake ends it in any of these ways, by chance.
    if isinstance(cause, ssl.SSLError | ConnectionResetError | BrokenPipeError):
        return CLOSED_EARLY
    return cause.strerror if isinstance(cause, OSError) and cause.strerror else str(error)
