"""The table of one sink."""

from typing import Annotated

from msgspec import Meta, Struct


class SinkConfig(Struct, forbid_unknown_fields=True, kw_only=True):
    url: str
    streams: Annotated[list[str], Meta(min_length=1)]
