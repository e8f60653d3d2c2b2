"""The lines that pass between a supervisor and its child processes."""

import os
from pathlib import Path
from typing import Any

import msgspec

from inferlane_schemas.config.tables import GatewayConfig
from inferlane_worker.orders import Quit, WorkerOrders, WorkerReport


class GatewayAssignment(msgspec.Struct, frozen=True, tag=True):
    endpoint: str
    settings: GatewayConfig
    insecure: bool
    # Where uploaded models run.
    device: str
    name: str = "gateway"


class Start(msgspec.Struct):
    """A child's first line."""

    orders: WorkerOrders | GatewayAssignment
    # The supervisor's temporary folders, for the child to remove if the supervisor is killed.
    folders: list[Path]
    log_level: int
    log_json: bool


class Listening(msgspec.Struct, tag=True):
    """The gateway's addresses, by the names of their settings and as text for the log."""

    addresses: dict[str, str]
    description: str


class Uploaded(msgspec.Struct, tag=True):
    """The gateway has put a model in the folder for uploads."""


Order = WorkerOrders | Quit
Report = WorkerReport | Listening | Uploaded


def encode(line: Start | Order | Report) -> bytes:
    # Paths go as bytes, since a file's name need not be valid Unicode.
    return msgspec.json.encode(line, enc_hook=lambda path: os.fsencode(path).hex()) + b"\n"


def decode(line: bytes, kind: Any) -> Any:
    return msgspec.json.decode(line, type=kind, dec_hook=lambda _, raw: Path(os.fsdecode(bytes.fromhex(raw))))
