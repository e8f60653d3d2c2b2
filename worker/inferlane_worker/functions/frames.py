"""Frames on their way into a function and out of it.

A function with `frames` gets views of its job's payload. If it returns those frames or crops of them, the
answer only describes the rows, and the broker takes the pixels from the input that it still holds.
"""

from itertools import accumulate
from typing import Any

import numpy as np
from msgspec.structs import replace

from inferlane_schemas.arrays.frame import Frame, Pixels, parts
from inferlane_schemas.arrays.inputs import pack_value, window_of
from inferlane_schemas.arrays.tensors import pack
from inferlane_schemas.wire.codec import Buffer
from inferlane_schemas.wire.common import TensorSpec
from inferlane_schemas.wire.images import Crop, ImageSpec, check_image, frame_bytes, plane_shapes
from inferlane_worker.images.preparer import encoded_size


def _frames_in(value: object) -> list[Any]:
    """A frame or a list of frames as a list, and anything else as an empty one."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    return items if any(isinstance(item, Frame) for item in items) else []


def pack_any(name: str, value: object) -> tuple[TensorSpec, Buffer]:
    """Raises InferenceError."""
    return pack_value(name, value, None) if _frames_in(value) else pack(name, value)


def _pixels(name: str, image: ImageSpec, payload: Buffer, first: int, count: int) -> Pixels:
    """`count` of the payload's frames, which is 1 if they are encoded."""
    if image.format == "encoded":
        starts = (0, *accumulate(image.lengths))
        data = memoryview(payload)[starts[first] : starts[first + 1]]
        return Pixels(ImageSpec("encoded"), (np.frombuffer(data, np.uint8),), encoded_size(name, data))
    sent, planes = image.sent, []
    size = frame_bytes(image.format, sent.width, sent.height)
    start = first * size
    for height, width, channels in plane_shapes(image.format, sent.width, sent.height).values():
        strides = (size, width * channels, channels, 1)
        planes.append(np.ndarray((count, height, width, channels), np.uint8, payload, start, strides))
        start += height * width * channels
    return Pixels(replace(image, frames=count, crops=(), listed=False), tuple(planes))


def _is_small_part(image: ImageSpec) -> bool:
    """Whether to copy the crops out, as the next worker may get the whole payload through a socket."""
    if image.format == "encoded" or not (window := window_of(image)):
        return False
    used, sent = len({crop.frame for crop in image.crops}), image.sent
    return 4 * used * window.width * window.height < image.frames * sent.width * sent.height


class GivenFrames:
    """The frames of one call."""

    def __init__(self) -> None:
        # For each: the index and the spec of the job's tensor that it is in, and its first frame there.
        self._places: dict[Pixels, tuple[int, TensorSpec, int]] = {}
        # For each frame that `pack` has described, in order: the job's tensor, if it left the bytes there.
        self._passed: list[int | None] = []

    def unpack(self, index: int, spec: TensorSpec, payload: Buffer) -> Frame | list[Frame]:
        """One frame, or a list if that is what was sent. Raises InferenceError."""
        image = spec.image
        assert image
        rows = image.crops or tuple(map(Crop, range(image.frames)))
        box = rows[0].box
        is_batch = not image.listed and rows == tuple(Crop(number, box) for number in range(image.frames))
        count = image.frames if is_batch and image.format != "encoded" else 1
        pixels: dict[int, Pixels] = {}
        for first in {0} if count > 1 else {row.frame for row in rows}:
            pixels[first] = _pixels(spec.name, image, payload, first, count)
            self._places[pixels[first]] = (index, spec, first)
        frames = [Frame(pixels[row.frame], row.box or image.window) for row in rows[::count]]
        return frames if image.listed or len(frames) > 1 else frames[0]

    def pack(self, name: str, value: object) -> tuple[TensorSpec, Buffer]:
        """As `pack_any`, but frames that cover much of one of the job's tensors get no bytes."""
        spec, index = self._by_reference(name, value) or (None, None)
        packed = (spec, b"") if spec else pack_any(name, value)
        if packed[0].image:
            self._passed.append(index)
        return packed

    def _by_reference(self, name: str, value: object) -> tuple[TensorSpec, int] | None:
        rows = [parts(item) if isinstance(item, Frame) else None for item in _frames_in(value)]
        places = [row and self._places.get(row[0].batch or row[0]) for row in rows]
        if not (places and (place := places[0]) and all(each and each[0] == place[0] for each in places)):
            return None
        index, given, _ = place
        assert given.image
        crops = tuple(
            Crop(self._places[pixels.batch or pixels][2] + pixels.number + offset, box)
            for pixels, box in filter(None, rows)
            for offset in range(pixels.spec.frames)
        )
        image = replace(given.image, crops=crops, listed=not isinstance(value, Frame))
        if _is_small_part(image):
            return None
        check_image(name, given.dtype, given.shape, image)
        return TensorSpec(name, given.dtype, given.shape, image), index

    def passed(self, tensors: tuple[TensorSpec, ...]) -> list[int | None] | None:
        """`Answer.passed` for these outputs."""
        indexes = iter(self._passed)
        return [next(indexes) if spec.image else None for spec in tensors] if self._passed else None

    def expire(self) -> None:
        for pixels in self._places:
            pixels.expire()
