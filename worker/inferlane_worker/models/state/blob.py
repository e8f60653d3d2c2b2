"""A stream's state as the one opaque tensor that brokers and clients hold.

A blob is the length of its description in 4 bytes, then the description, then each slot's values in C order.
The description is msgpack: a name, a dtype and a shape for each slot. Each part is padded with zeros to a
multiple of 8 bytes. Shapes are the graph's own, so a blob does not depend on whether its worker batches.

Blobs come back from clients, so nothing in one is trusted.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Annotated

import msgspec
import numpy as np

from inferlane_schemas.arrays.tensors import DTYPES, Array, dtype_name
from inferlane_schemas.wire.common import STATE, Signature, TensorSpec

_LENGTH_BYTES = 4
_ALIGNMENT = 8
# Room for a thousand slots. Longer descriptions are not decoded, which bounds what the cache holds.
_MAX_DESCRIPTION_BYTES = 64 << 10
# The limit on the product of an empty tensor's other axes, which cost nothing to send and yet size buffers.
_MAX_EMPTY_ITEMS = 1 << 25

_Shape = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(max_length=32)]
_Description = tuple[tuple[str, str, _Shape], ...]
_DECODER = msgspec.msgpack.Decoder(_Description)


class Malformed(Exception):
    """The bytes are not a blob."""


class BlobLayout:
    """Where the slots lie in all blobs that have one header."""

    def __init__(self, description: _Description) -> None:
        self.tensors: Signature = tuple(TensorSpec(*entry) for entry in description)
        encoded = msgspec.msgpack.encode(description)
        self.header = len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded
        self._places = []
        size = _aligned(len(self.header))
        for _, dtype, shape in description:
            end = size + math.prod(shape) * DTYPES[dtype].itemsize
            self._places.append((size, end, DTYPES[dtype], shape))
            size = _aligned(end)
        self.size = size
        self.spec = TensorSpec("", "uint8", (size,), None, STATE)

    def read(self, blobs: Array) -> list[Array]:
        """Views of uint8 [count,size]: for each slot, its tensors stacked on a new first axis."""
        count = len(blobs)
        return [
            blobs[:, start:end].view(dtype).reshape(count, *shape)
            for start, end, dtype, shape in self._places
        ]

    def write(self, stacks: Sequence[Array]) -> bytearray:
        count = len(stacks[0])
        data = bytearray(self.header.ljust(self.size, b"\0")) * count
        places = self.read(np.frombuffer(data, np.uint8).reshape(count, self.size))
        for place, stack in zip(places, stacks, strict=True):
            place[...] = stack
        return data


_layout = lru_cache(maxsize=256)(BlobLayout)


def write_blobs(names: Sequence[str], stacks: Sequence[Array]) -> tuple[TensorSpec, bytearray]:
    """One blob for each package in the slots' stacks, back to back."""
    layout = _layout(tuple([(n, dtype_name(s), s.shape[1:]) for n, s in zip(names, stacks, strict=True)]))
    return layout.spec, layout.write(stacks)


def alike_runs(blobs: Array) -> Iterator[tuple[int, int, bytes]]:
    """The start, the end and the header of each run of blobs that have the same header."""
    header = _header(blobs[0])
    if len(blobs) == 1 or blobs[:, : len(header)].tobytes() == header * len(blobs):
        yield 0, len(blobs), header
        return
    headers = [_header(blob) for blob in blobs]
    changes = [index for index in range(1, len(blobs)) if headers[index] != headers[index - 1]]
    for start, end in pairwise([0, *changes, len(blobs)]):
        yield start, end, headers[start]


@lru_cache(maxsize=256)
def layout_of(header: bytes, size: int) -> BlobLayout:
    """The layout of a blob of this size. Raises Malformed."""
    try:
        description = _DECODER.decode(header[_LENGTH_BYTES:])
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Malformed from None
    for _, dtype, shape in description:
        if dtype not in DTYPES or math.prod(axis or 1 for axis in shape) > max(size, _MAX_EMPTY_ITEMS):
            raise Malformed
    layout = _layout(description)
    if (layout.header, layout.size) != (header, size):
        raise Malformed
    return layout


def _header(blob: Array) -> bytes:
    length = int.from_bytes(blob[:_LENGTH_BYTES].tobytes(), "little")
    return blob[: _LENGTH_BYTES + min(length, _MAX_DESCRIPTION_BYTES)].tobytes()


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
