"""A second connection to a broker, which shows that this process runs even while some call holds the GIL.

`zmq.proxy` sends each message straight back, in C and without the GIL. A frozen process echoes nothing.
"""

import secrets
import threading
from contextlib import suppress

import zmq

from inferlane_schemas.wire.codec import encode
from inferlane_schemas.wire.worker import Pulse
from inferlane_transport.dialing import BrokerSocket, Credentials


class PulseConnection:
    def __init__(self, endpoint: str, credentials: Credentials | None) -> None:
        self.token = secrets.token_hex(8)
        # Ending a context is the one way to stop a plain proxy, so each pulse has its own.
        self._context = zmq.Context()
        self._connection = BrokerSocket(self._context, endpoint, credentials, send_queue=16)
        self._connection.socket.disable_monitor()
        # Once the context is ending, no option can be set any more.
        self._connection.socket.linger = self._connection.monitor.linger = 0
        self._connection.send(encode(Pulse(self.token)))
        threading.Thread(target=self._echo, name="pulse", daemon=True).start()

    def _echo(self) -> None:
        with suppress(zmq.ContextTerminated):
            zmq.proxy(self._connection.socket, self._connection.socket)
        self._connection.monitor.close()
        self._connection.socket.close()

    def close(self) -> None:
        self._context.term()
