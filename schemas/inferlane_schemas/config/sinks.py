"""The table of one sink. docs/sinks.md describes each key."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

# A sink's health is the stream with this before the sink's name.
SINK_PREFIX = "sink:"


class SinkConfig(Struct, forbid_unknown_fields=True, kw_only=True):
    url: str
    streams: Annotated[list[str], Meta(min_length=1)]
    # How long, and how much, each stream keeps for a server that is down.
    retry_s: Annotated[float, Meta(gt=0, le=1e7)] = 300
    max_pending_mb: Annotated[int, Meta(ge=1, le=2**20)] = 32
    # About how many entries each Redis stream keeps.
    max_length: Annotated[int, Meta(ge=1, le=2**53)] = 100_000
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
