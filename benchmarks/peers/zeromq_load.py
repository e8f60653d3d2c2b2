"""Loads a broker through load.c, as lightly as the peers are loaded over HTTP.

This module speaks just enough of ZeroMQ's wire protocol, ZMTP 3.0, to open the connections and to frame the
requests. load.c then sends them.
"""

import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np

from benchmarks.peers.http_load import HttpLoad
from benchmarks.peers.processes import HOST
from benchmarks.peers.traces import Trace
from benchmarks.peers.workloads import Workload
from inferlane_schemas.arrays.tensors import pack
from inferlane_schemas.wire import codec
from inferlane_schemas.wire.client import Hello, Open, Outcome, Outcomes, Requests, Run
from inferlane_schemas.wire.common import Goodbye

_MORE, _LONG, _COMMAND = 1, 2, 4
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
_READY = b"\x05READY\x0bSocket-Type" + len("DEALER").to_bytes(4) + b"DEALER"
# msgpack gives this number four bytes, which load.c overwrites.
_ANY_SEQ = 1 << 31


def _framed(parts: codec.Parts) -> bytes:
    flags = [_MORE] * (len(parts) - 1) + [0]
    return b"".join(
        bytes([flag | _LONG]) + len(part).to_bytes(8) + part for flag, part in zip(flags, parts, strict=True)
    )


def _messages(source: BinaryIO) -> Iterator[codec.Parts]:
    parts = []
    while flags := source.read(1):
        parts.append(source.read(int.from_bytes(source.read(8 if flags[0] & _LONG else 1))))
        if not flags[0] & _MORE:
            yield parts
            parts = []


def request(feed: Mapping[str, np.ndarray]) -> bytes:
    tensors, payload = zip(*(pack(*pair) for pair in feed.items()), strict=True)
    return _framed(codec.encode(Requests([Run(0, _ANY_SEQ, 1, tensors)]), payload, packs=True))


def outcome_of(response: bytes) -> tuple[Outcome, np.ndarray]:
    """The response's outcome, and the float32 values of its first output."""
    decoded = map(codec.to_client().decode, _messages(BytesIO(response)))
    message, parts = next(pair for pair in decoded if isinstance(pair[0], Outcomes))
    return message.outcomes[0], np.frombuffer(parts[0], np.float32)


def _greet(connection: socket.socket) -> None:
    connection.sendall(_GREETING + bytes([_COMMAND, len(_READY)]) + _READY)
    with connection.makefile("rb") as source:
        source.read(len(_GREETING))
        next(replies := _messages(source))
        connection.sendall(_framed(codec.encode(Hello(secrets.token_hex(8), packed=True))))
        next(replies)


@contextmanager
def greeted(port: int, count: int, opening: Open) -> Iterator[list[int]]:
    """The descriptors of that many connections, each a client of its own with this stream open."""
    with ExitStack() as stack:
        opened = [stack.enter_context(socket.create_connection((HOST, port))) for _ in range(count)]
        for connection in opened:
            _greet(connection)
            connection.sendall(_framed(codec.encode(opening)))
            stack.callback(connection.sendall, _framed(codec.encode(Goodbye())))
        yield [connection.fileno() for connection in opened]


class ZeroMqLoad(HttpLoad):
    def __init__(self, side: str, work: Workload, port: int, folder: Path) -> None:
        super().__init__(side, work, port, [request(work.feed(item)) for item in work.items], folder)

    @staticmethod
    def values_of(response: bytes) -> np.ndarray:
        return outcome_of(response)[1]

    def run(self, connections: int, seconds: float, schedule: np.ndarray | None = None) -> Trace:
        with greeted(self._port, connections, Open(0, self._work.path.stem, ordered=False)) as fds:
            return self._generate(connections, seconds, schedule, fds)
