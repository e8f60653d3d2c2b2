"""The messages between a supervisor and its child processes. Each is one line of JSON."""

import os
from pathlib import Path
from typing import Any

import msgspec

from inferlane_schemas.config.sinks import SinkConfig
from inferlane_schemas.config.tables import GatewayConfig, SourceConfig
from inferlane_schemas.errors import quoted
from inferlane_worker.assignment import Quit, WorkerAssignment, WorkerReport


class GatewayAssignment(msgspec.Struct, frozen=True, tag=True):
    endpoint: str
    settings: GatewayConfig
    insecure: bool
    # Where uploaded models run.
    device: str
    name: str = "gateway"


class Dialing(msgspec.Struct, frozen=True):
    """How a source or a sink reaches the brokers."""

    endpoints: list[str]
    key: Path | None = None
    broker_key: Path | None = None


class SourceAssignment(msgspec.Struct, frozen=True, tag=True):
    source: str
    config: SourceConfig
    dialing: Dialing

    @property
    def name(self) -> str:
        return f"source {quoted(self.source)}"


class SinkAssignment(msgspec.Struct, frozen=True, tag=True):
    sink: str
    config: SinkConfig
    dialing: Dialing
    # Where it may note its position, for the process that replaces it.
    resume: Path

    @property
    def name(self) -> str:
        return f"sink {quoted(self.sink)}"


Connector = SourceAssignment | SinkAssignment
Assignment = WorkerAssignment | GatewayAssignment | Connector


class Start(msgspec.Struct):
    """The first message that a child gets."""

    assignment: Assignment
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


Instruction = WorkerAssignment | Quit
Report = WorkerReport | Listening | Uploaded


def encode(message: Start | Instruction | Report) -> bytes:
    # Paths go as bytes, since a file's name need not be valid Unicode.
    return msgspec.json.encode(message, enc_hook=lambda path: os.fsencode(path).hex()) + b"\n"


def decode(line: bytes, kind: Any) -> Any:
    return msgspec.json.decode(line, type=kind, dec_hook=lambda _, raw: Path(os.fsdecode(bytes.fromhex(raw))))
