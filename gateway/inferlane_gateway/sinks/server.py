"""What a sink needs of a server, and the ways in which a server fails."""

from collections.abc import Sequence
from typing import Protocol

from inferlane_gateway.sinks.messages import Message

# The longest wait for a connection or a reply.
TIMEOUT_S = 5.0
CLOSED_EARLY = (
    "it closed the connection before the login; "
    "check the url's scheme and port, and whether the server needs tls_cert"
)


class ServerError(Exception):
    """The connection is lost, or none could be made. Subclasses say more."""


class NoReply(ServerError):
    def __init__(self) -> None:
        super().__init__(f"no reply within {TIMEOUT_S:g} s")


class Refused(ServerError):
    """The server takes nothing of this stream for now. The connection is still good."""


class TooLarge(Refused):
    """The message is over a limit that the server has stated."""


class Server(Protocol):
    """One thread makes all calls. All but `close` raise `ServerError`."""

    def connect(self) -> None:
        """Returns once the server has answered, and has accepted the credentials."""

    def send(self, batch: Sequence[Message]) -> int:
        """Publish consecutive messages of one stream and epoch. Returns the seq that the server needs next.

        A server that keeps positions takes nothing unless the batch starts at that seq.
        """

    def keep_alive(self) -> None:
        """Called often while there is nothing to send."""

    def close(self) -> None: ...
