"""Accepts HTTP connections, limits their number, and closes idle ones.

asyncio's own server has no limit. Once out of descriptors, it logs a traceback for every waiting caller.
"""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress

from inferlane_gateway import log
from inferlane_gateway.protocols.oip import limits
from inferlane_gateway.protocols.oip.connections import Connection

_ACCEPTS_PER_TURN = 64
_RETRY_S = 0.1
# A connection that is newer than this may have a request that has not been read yet.
_NEW_CONNECTION_S = 1.0


class Listener:
    """The listening socket and its open connections. At the limit, it pauses accepting."""

    def __init__(
        self, listener: socket.socket, handlers: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        self._listener = listener
        self._handlers = handlers
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._limit = limits.http_connections()
        # Each connection has a task, from its acceptance until it has closed.
        self._tasks: dict[Connection, asyncio.Task[None]] = {}
        self._resuming: asyncio.TimerHandle | None = None
        self._is_behind = False
        self._sweeper = asyncio.create_task(self._sweep())
        listener.setblocking(False)
        self._resume()

    def close(self) -> None:
        """aiohttp closes the connections that are open."""
        self._loop.remove_reader(self._listener)
        self._sweeper.cancel()
        if self._resuming:
            self._resuming.cancel()

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        if len(self._tasks) >= self._limit:
            self._make_room(f"it has {self._limit} connections, the most that it may have")
            return
        for _ in range(min(_ACCEPTS_PER_TURN, self._limit - len(self._tasks))):
            try:
                accepted, _ = self._listener.accept()
            except BlockingIOError:
                self._is_behind = False
                return
            except ConnectionAbortedError:
                continue
            except OSError as error:
                self._make_room(str(error.strerror))
                return
            connection = Connection(self._handlers())
            self._tasks[connection] = self._loop.create_task(self._serve(connection, accepted))

    async def _serve(self, connection: Connection, accepted: socket.socket) -> None:
        try:
            # Failed TLS handshakes are routine on a public port, so they are not logged.
            with suppress(OSError):
                await self._loop.connect_accepted_socket(lambda: connection, accepted, ssl=self._tls)
                await connection.closed.wait()
        finally:
            del self._tasks[connection]

    def _make_room(self, why: str) -> None:
        """Close the connections that have been idle longest. Callers wait in the backlog meanwhile."""
        if not self._is_behind:
            self._is_behind = True
            log.warning("HTTP callers wait while the gateway closes idle connections: %s", why)
        self._close_idle(_NEW_CONNECTION_S, at_most=_ACCEPTS_PER_TURN)
        self._loop.remove_reader(self._listener)
        self._resuming = self._loop.call_later(_RETRY_S, self._resume)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(limits.HTTP_IDLE_S / 10)
            self._close_idle(limits.HTTP_IDLE_S)

    def _close_idle(self, seconds: float, at_most: int | None = None) -> None:
        now = time.monotonic()
        idle = (connection for connection in self._tasks if connection.is_idle_for(seconds, now))
        for connection in sorted(idle, key=lambda connection: connection.idle_since)[:at_most]:
            if connection.is_open:
                connection.abort()
            else:
                self._tasks[connection].cancel()
