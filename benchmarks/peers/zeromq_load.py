"""Loads a broker through load.c, as lightly as the peers are loaded over HTTP.

This module speaks just enough of ZeroMQ's wire protocol, ZMTP 3.0, to open the connections and to frame the
requests. load.c then sends them.
"""

import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack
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
from inferlane_schemas.wire.client import Hello, Open, Outcomes, Requests, Run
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


class ZeroMqLoad(HttpLoad):
    def __init__(self, side: str, work: Workload, port: int, folder: Path) -> None:
        def request(item: np.ndarray) -> bytes:
            tensors, payload = zip(*(pack(*pair) for pair in work.feed(item).items()), strict=True)
            return _framed(codec.encode(Requests([Run(0, _ANY_SEQ, 1, tensors)]), payload, packs=True))

        super().__init__(side, work, port, [*map(request, work.items)], folder)

    @staticmethod
    def values_of(response: bytes) -> np.ndarray:
        decoded = map(codec.to_client().decode, _messages(BytesIO(response)))
        return next(
            np.frombuffer(parts[0], np.float32) for each, parts in decoded if isinstance(each, Outcomes)
        )

    def _greet(self, connection: socket.socket) -> None:
        connection.sendall(_GREETING + bytes([_COMMAND, len(_READY)]) + _READY)
        with connection.makefile("rb") as source:
            source.read(len(_GREETING))
            next(replies := _messages(source))
            connection.sendall(_framed(codec.encode(Hello(secrets.token_hex(8), packed=True))))
            next(replies)
        connection.sendall(_framed(codec.encode(Open(0, self._work.path.stem, ordered=False))))

    def run(self, connections: int, seconds: float, schedule: np.ndarray | None = None) -> Trace:
        with ExitStack() as stack:
            opened = [
                stack.enter_context(socket.create_connection((HOST, self._port))) for _ in range(connections)
            ]
            for connection in opened:
                self._greet(connection)
                stack.callback(connection.sendall, _framed(codec.encode(Goodbye())))
            return self._generate(connections, seconds, schedule, [each.fileno() for each in opened])
