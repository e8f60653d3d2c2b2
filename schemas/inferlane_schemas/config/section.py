"""What the tables of the configuration file are made of."""

from typing import Annotated

from msgspec import Meta, Struct

Positive = Annotated[int, Meta(ge=1, le=2**31)]


class Section(Struct, forbid_unknown_fields=True, kw_only=True):
    """A table of the file."""
