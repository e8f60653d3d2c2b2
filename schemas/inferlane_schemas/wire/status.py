"""A broker's reply to `Ask`, which `inferlane status` shows, and the merging of several brokers' replies."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TypeVar

from msgspec import field
from msgspec.structs import replace

from inferlane_schemas.wire.common import Message, Number, Record
from inferlane_schemas.wire.model_info import ModelInfo

# Stands in for a model's name where an error concerns the configuration as a whole.
CONFIGURATION = "(configuration)"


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
    # The time from admission to outcome, summed over all requests.
    duration_s: float = 0.0
    # It has no worker, and `serve` is starting one.
    loading: bool = False
    # For a pipeline: the nodes of each chain, which one worker runs without sending on what lies between.
    chains: tuple[tuple[str, ...], ...] = ()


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
    busy_s: float = 0.0
    # How long it has held work without answering any.
    stalled_s: float = 0.0
    # The models that it offers but gets no requests for, each with the reason.
    standby: dict[str, str] = field(default_factory=dict)


class StreamStatus(Record, frozen=True, omit_defaults=False):
    name: str
    model: str | None
    published: int
    pending: int
    consumers: int
    errors: int = 0
    # Of those pending, the requests that wait for a worker.
    queued: int = 0
    # The age of the oldest request whose outcome has not been published.
    lag_s: float = 0.0
    # The time since the last request. None before the first producer, and after the end.
    idle_s: float | None = None
    # Results that the slowest consumer has yet to take.
    consumer_lag: int = 0
    # A lossless consumer is holding up the producer.
    blocked: bool = False
    # The latest error code, if its last few outcomes were all errors. Drops do not count.
    failing: str | None = None
    # The time since the producer ended the stream. None again once another producer starts.
    ended_s: float | None = None


class Status(Message, omit_defaults=False):
    """The broker's reply to the `Ask` with this `id`. `streams` is filled only if the client asked for it."""

    id: Number
    ready: bool
    uptime_s: float
    clients: int
    received: int
    pending: int
    models: list[ModelStatus]
    workers: list[WorkerStatus]
    streams: list[StreamStatus]
    # Why the last change to a model, or to the `CONFIGURATION`, is not in effect.
    reload_errors: dict[str, str] = field(default_factory=dict)


_Part = TypeVar("_Part", ModelStatus, WorkerStatus, StreamStatus)


def merge(statuses: Sequence[Status]) -> Status:
    """One or more brokers' statuses as one. A worker or a stream that several know is listed once."""
    if len(statuses) == 1:
        return statuses[0]
    workers = [_one_worker(same) for same in _grouped(status.workers for status in statuses)]
    models = [_one_model(same, workers) for same in _grouped(status.models for status in statuses)]
    streams = [_one_stream(same) for same in _grouped(status.streams for status in statuses)]
    return Status(
        id=statuses[0].id,
        ready=any(status.ready for status in statuses),
        uptime_s=max(status.uptime_s for status in statuses),
        # A client connects to every broker.
        clients=max(status.clients for status in statuses),
        received=sum(status.received for status in statuses),
        pending=sum(status.pending for status in statuses),
        models=sorted(models, key=lambda model: model.name),
        workers=workers,
        streams=sorted(streams, key=lambda stream: stream.name),
        reload_errors={name: why for status in statuses for name, why in status.reload_errors.items()},
    )


def _grouped(lists: Iterable[list[_Part]]) -> Iterable[list[_Part]]:
    groups: dict[tuple[str, int], list[_Part]] = {}
    for part in chain.from_iterable(lists):
        # Every `serve` gives its workers the same names.
        groups.setdefault((part.name, part.pid if isinstance(part, WorkerStatus) else 0), []).append(part)
    return groups.values()


def _one_worker(same: list[WorkerStatus]) -> WorkerStatus:
    return replace(
        same[0],
        providers={name: provider for worker in same for name, provider in worker.providers.items()},
        versions={name: version for worker in same for name, version in worker.versions.items()},
        held=sum(worker.held for worker in same),
        answered=sum(worker.answered for worker in same),
        memory_bytes=max(worker.memory_bytes for worker in same),
        busy_s=sum(worker.busy_s for worker in same),
        stalled_s=max(worker.stalled_s for worker in same),
        standby={name: why for worker in same for name, why in worker.standby.items()},
    )


def _one_model(same: list[ModelStatus], workers: list[WorkerStatus]) -> ModelStatus:
    name = same[0].name
    return ModelStatus(
        name=name,
        ready=any(model.ready for model in same),
        workers=sum(name in worker.providers for worker in workers),
        queued=sum(model.queued for model in same),
        outcomes=dict(sum((Counter(model.outcomes) for model in same), Counter[str]())),
        batches=sum(model.batches for model in same),
        batch_rows=sum(model.batch_rows for model in same),
        largest_batch=max(model.largest_batch for model in same),
        preferred_batch=max((model.preferred_batch for model in same if model.preferred_batch), default=None),
        info=max(same, key=lambda model: (model.ready, model.info is not None)).info,
        duration_s=sum(model.duration_s for model in same),
        loading=any(model.loading for model in same) and not any(model.ready for model in same),
        chains=max(model.chains for model in same),
    )


def _news_age_s(stream: StreamStatus) -> float:
    return next((age for age in (stream.idle_s, stream.ended_s) if age is not None), math.inf)


def _one_stream(same: list[StreamStatus]) -> StreamStatus:
    """Brokers still list a stream that has left them. Its state comes from the one that saw it last."""
    latest = min(same, key=lambda stream: (_news_age_s(stream), stream.model is None))
    return replace(
        latest,
        published=sum(stream.published for stream in same),
        pending=sum(stream.pending for stream in same),
        consumers=max(stream.consumers for stream in same),
        errors=sum(stream.errors for stream in same),
        queued=sum(stream.queued for stream in same),
        lag_s=max(stream.lag_s for stream in same),
        consumer_lag=max(stream.consumer_lag for stream in same),
        blocked=any(stream.blocked for stream in same),
    )
