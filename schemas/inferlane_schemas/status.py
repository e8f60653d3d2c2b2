"""A broker's answer to `Ask`, which `inferlane status` shows."""

from inferlane_schemas.messages import Message, ModelInfo, Number, Record


class ModelStatus(Record, frozen=True, omit_defaults=False):
    name: str
    ready: bool
    workers: int
    queued: int
    outcomes: dict[str, int]
    batches: int
    batch_rows: int
    largest_batch: int
    preferred_batch: int | None
    info: ModelInfo | None


class WorkerStatus(Record, frozen=True, omit_defaults=False):
    name: str
    pid: int
    device: str
    threads: int
    providers: dict[str, str]
    versions: dict[str, str]
    held: int
    answered: int
    memory_bytes: int


class StreamStatus(Record, frozen=True, omit_defaults=False):
    name: str
    model: str | None
    published: int
    pending: int
    consumers: int


class Status(Message, omit_defaults=False):
    id: Number
    ready: bool
    uptime_s: float
    clients: int
    received: int
    pending: int
    models: list[ModelStatus]
    workers: list[WorkerStatus]
    streams: list[StreamStatus]
