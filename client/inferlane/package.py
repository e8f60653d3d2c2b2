"""A caller's feed as a signature and bytes, checked against the broker's limits before anything is sent."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferlane.packing import pack_value
from inferlane_schemas.errors import INVALID_INPUT, InferenceError
from inferlane_schemas.layout import STRING, check_request_bytes, package_sizes
from inferlane_schemas.messages import Limits, Port, Signature

# A dict of named tensors or frames, or one alone for a model with one input.
FeedLike = Any


class PortsNeeded(Exception):
    """Only the model's declared rank says whether a list's items are to be joined or stacked."""


def _is_list_of_tensors(value: object) -> bool:
    return isinstance(value, list | tuple) and (not value or isinstance(value[0], np.ndarray))


class Packer:
    """Remembers the last signature, since a stream's next package nearly always has the same."""

    def __init__(self) -> None:
        self.tensors: Signature = ()
        self.size = 0
        # Whether packages of this signature are all of one size, and so may share a run.
        self.joinable = True
        self._like: list[tuple[str, np.dtype[Any], tuple[int, ...]]] | None = None

    def pack(self, feed: FeedLike, limits: Limits, ports: Sequence[Port] | None) -> list[bytes]:
        """Copy out the feed's bytes; `tensors` and `size` then describe them."""
        if type(feed) is not dict:
            feed = feed if isinstance(feed, Mapping) else {"": feed}
        if (like := self._like) and len(like) == len(feed):
            parts = []
            for name, dtype, shape in like:
                value = feed.get(name)
                if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                    break
                parts.append(value.tobytes())
            else:
                return parts
        if ports is None and any(map(_is_list_of_tensors, feed.values())):
            raise PortsNeeded
        return self._pack_anew(feed, limits, ports or ())

    def _pack_anew(self, feed: Mapping[str, Any], limits: Limits, ports: Sequence[Port]) -> list[bytes]:
        for name in feed:
            check_text("an input's name", name)
        check_request_bytes(sum(v.nbytes for v in feed.values() if isinstance(v, np.ndarray)), limits)
        by_name = {port.name: port for port in ports}
        if len(required := [port for port in ports if not port.optional]) == 1:
            by_name[""] = required[0]
        packed = [pack_value(name, value, by_name.get(name)) for name, value in feed.items()]
        tensors = tuple(spec for spec, _ in packed)
        package_sizes(tensors, limits)
        size = sum(len(data) for _, data in packed)
        check_request_bytes(size, limits)
        self.tensors, self.size = tensors, size
        self.joinable = all(spec.dtype != STRING for spec in tensors)
        plain = self.joinable and all(type(v) is np.ndarray and v.dtype.isnative for v in feed.values())
        self._like = (
            [(name, v.dtype, v.shape) for name, v in feed.items()] if plain and np.little_endian else None
        )
        return [data for _, data in packed]


def check_text(what: str, text: object) -> None:
    if not isinstance(text, str):
        raise InferenceError(INVALID_INPUT, f"{what} must be text, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InferenceError(INVALID_INPUT, f"{what} is not valid Unicode: {text!a}") from None
