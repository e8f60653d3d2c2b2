"""Carries messages from the readers' threads through the outbox to the server."""

import threading
import time
from collections.abc import Iterable, Mapping

from inferlane_gateway.sinks.messages import Message, Position
from inferlane_gateway.sinks.outbox import Outbox
from inferlane_gateway.sinks.resume import ResumeFile
from inferlane_gateway.sinks.server import Refused, Server, ServerError

_TICK_S = 0.1


class Sender:
    def __init__(self, outbox: Outbox, server: Server, resume: ResumeFile) -> None:
        self._outbox, self._server, self._resume = outbox, server, resume
        # Guards the outbox, and is never held during a call to the server.
        self._changed = threading.Condition()
        self._is_connected = self._is_closed = False

    @property
    def trouble(self) -> str | None:
        with self._changed:
            return self._outbox.trouble

    def take(self, messages: Iterable[Message]) -> None:
        """A reader's loop."""
        for message in messages:
            with self._changed:
                while not (self._is_closed or self._outbox.accepts(message)):
                    self._changed.wait()
                if self._is_closed:
                    return
                self._outbox.add(message, time.monotonic())
                self._changed.notify_all()

    def run(self) -> None:
        """The server's loop, until `close`."""
        try:
            while not self._is_closed:
                if self._is_connected:
                    self._send()
                else:
                    self._connect()
                with self._changed:
                    if not self._is_closed:
                        self._resume.note(self._outbox.positions, time.monotonic())
                    self._changed.notify_all()
        finally:
            self._server.close()

    def close(self, flush_s: float, read_to: Mapping[str, Position]) -> None:
        """Waits at most `flush_s`, even while the server hangs. `read_to` tells which epochs have ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._outbox.is_empty, flush_s)
            self._is_closed = True
            self._outbox.close()
            self._resume.note_last(self._outbox.positions, read_to)
            self._changed.notify_all()

    def _connect(self) -> None:
        with self._changed:
            while not self._outbox.may_connect(time.monotonic()):
                if self._changed.wait_for(lambda: self._is_closed, _TICK_S):
                    return
        try:
            self._server.connect()
        except ServerError as error:
            self._disconnect()
            with self._changed:
                self._outbox.on_unreachable(error, time.monotonic())
        else:
            self._is_connected = True
            with self._changed:
                self._outbox.on_connected()

    def _send(self) -> None:
        with self._changed:
            batch = self._changed.wait_for(lambda: self._outbox.next_batch(time.monotonic()), _TICK_S)
        try:
            if not batch:
                self._server.keep_alive()
                return
            needed_seq = self._server.send(batch)
        except ServerError as error:
            if not isinstance(error, Refused):
                self._disconnect()
            if batch:
                with self._changed:
                    self._outbox.on_failed(batch, error, time.monotonic())
        else:
            with self._changed:
                self._outbox.on_sent(batch, needed_seq, time.monotonic())

    def _disconnect(self) -> None:
        self._is_connected = False
        self._server.close()
