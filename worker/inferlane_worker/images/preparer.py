"""Checks packages of frames for one input of a model, and writes their prepared rows into a batch."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.config.tables import ImageConfig
from inferlane_schemas.errors import INVALID_INPUT, TOO_LARGE, InferenceError, SetupError, choices, quoted
from inferlane_schemas.extras import vision_extra
from inferlane_schemas.wire.codec import Buffer
from inferlane_schemas.wire.common import TensorSpec
from inferlane_schemas.wire.images import Box, Crop, Transform, check_image, plane_shapes
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import ITEM_BYTES, describe
from inferlane_worker.images.geometry import fixed_size, place, tensor_sizes
from inferlane_worker.images.rules import Rule
from inferlane_worker.images.target import resolve

if TYPE_CHECKING:
    from inferlane_schemas.arrays.image_decoding import Photo

# A few bytes of header can ask for any amount of memory and time, so both are limited for each package.
MAX_PREPARED_BYTES = 1 << 30
MAX_SOURCE_PIXELS = 1 << 30


def check_images(model: str, inputs: Sequence[Port], images: Mapping[str, ImageConfig]) -> None:
    """Check a model's image tables at load, and import the libraries before a request waits for them."""
    ports = {port.name: port for port in inputs}
    for name, config in images.items():
        if name not in ports:
            raise SetupError(
                f"model {quoted(model)} has images for unknown input {quoted(name)}; {choices(name, ports)}"
            )
        try:
            resolve(ports[name], config)
        except ValueError as error:
            raise SetupError(f"model {quoted(model)} images for input {quoted(name)}: {error}") from None
    if images:
        _import_libraries()


def preload_libraries() -> None:
    """For a model that is likely to get frames. Without the vision extra, it still serves tensors."""
    with suppress(SetupError):
        _import_libraries()


def _import_libraries() -> None:
    with vision_extra("a worker that prepares images"):
        import_module("inferlane_schemas.arrays.image_decoding")
        import_module("inferlane_worker.images.pixels")


def encoded_size(name: str, data: Buffer) -> tuple[int, int]:
    """The width and height in the header of one of an input's encoded images. Raises InferenceError."""
    try:
        _import_libraries()
        from inferlane_schemas.arrays.image_decoding import Photo

        photo = Photo(data)
    except SetupError as error:
        raise InferenceError(INVALID_INPUT, f"input {quoted(name)} cannot take a frame: {error}") from None
    except InferenceError as error:
        raise InferenceError(error.code, f"input {quoted(name)}: {error.message}") from None
    return photo.width, photo.height


class ImagePreparer:
    """Serves every package with this TensorSpec, from any thread. Raises only InferenceError.

    `rows` and `dtype` describe what one package becomes. So does `shape`, rows first, unless it depends on
    the headers of encoded images: then it is None, and `shape_of` gives it for each package.
    """

    def __init__(
        self, port: Port, config: ImageConfig | None, spec: TensorSpec, rule: Rule | None = None
    ) -> None:
        assert spec.image is not None
        check_image(port.name, spec.dtype, spec.shape, spec.image)
        self._where = f"input {quoted(port.name)}"
        try:
            self._target = resolve(port, config or ImageConfig(), rule)
            _import_libraries()
        except (ValueError, SetupError) as error:
            raise self._refusal(f"cannot take a frame: {error}") from None
        from inferlane_worker.images.pixels import prepare

        self._prepare = prepare
        self._image = image = spec.image
        self._crops = image.crops or tuple(map(Crop, range(image.frames)))
        # A payload is its encoded images, or else its frames' planes, one after another.
        self._shapes = [*plane_shapes(image.format, image.sent.width, image.sent.height).values()]
        self._starts = (0, *accumulate(image.lengths or map(math.prod, self._shapes)))
        self.rows = len(self._crops)
        self.dtype = self._target.dtype
        self.shape: tuple[int, ...] | None = None
        self._transforms: tuple[Transform, ...] | None = None
        if image.format != "encoded":
            self.shape, self._transforms = self._lay_out([image.sent] * image.frames)
        elif size := fixed_size(self._target):
            self.shape = self._checked_shape(*size)

    def shape_of(self, payload: Buffer) -> tuple[int, ...]:
        """The prepared shape of one package. Reads headers at most, and refuses faults that they show."""
        return self._measure(payload)[0]

    def write(self, payload: Buffer, out: Array, first: int = 0) -> tuple[Transform, ...]:
        """Prepare one package's rows from `first` on, as many as `out` has, and return their transforms.

        `out` is a slice of the batch buffer. After an error, such as a damaged JPEG, it is undefined.
        """
        rows = slice(first, first + len(out))
        transforms = self._measure(payload)[1][rows]
        frame, planes = None, []
        # By frame, so that each is decoded once in whatever order its crops come.
        crops = self._crops[rows]
        for number, index in sorted([(crop.frame, index) for index, crop in enumerate(crops)]):
            if number != frame:
                frame, planes = number, self._planes(payload, number)
            sent = self._image.sent
            box = crops[index].box or Box(sent.x, sent.y, planes[0].shape[1], planes[0].shape[0])
            self._prepare(planes, self._image, box, transforms[index], self._target, out[index])
        return transforms

    def _measure(self, payload: Buffer) -> tuple[tuple[int, ...], tuple[Transform, ...]]:
        if self.shape and self._transforms:
            return self.shape, self._transforms
        photos = (self._photo(payload, frame) for frame in range(self._image.frames))
        return self._lay_out([Box(0, 0, photo.width, photo.height) for photo in photos])

    def _lay_out(self, frames: Sequence[Box]) -> tuple[tuple[int, ...], tuple[Transform, ...]]:
        boxes = [crop.box or frames[crop.frame] for crop in self._crops]
        sizes = tensor_sizes(self._target, boxes)
        size = sizes[0]
        for row, (crop, box, own) in enumerate(zip(self._crops, boxes, sizes, strict=True)):
            if not (frame := frames[crop.frame]).holds(box):
                raise self._refusal(f"crop {row}, {box}, is outside the {frame.width}x{frame.height} image")
            if own != size:
                raise self._refusal(
                    f"item {row} becomes {own[0]}x{own[1]} but item 0 becomes {size[0]}x{size[1]}; "
                    "send them apart, or set width and height in the model's images table"
                )
        pixels = max(sum(box.width * box.height for box in group) for group in (frames, boxes))
        if pixels > MAX_SOURCE_PIXELS:
            advice = f"the limit is {MAX_SOURCE_PIXELS}; send fewer at a time"
            raise self._refusal(f"the frames or crops cover {pixels} pixels; {advice}", TOO_LARGE)
        return self._checked_shape(*size), tuple(place(self._target, box, *size) for box in boxes)

    def _checked_shape(self, width: int, height: int) -> tuple[int, ...]:
        shape = (self.rows, *self._target.row_shape(width, height))
        if math.prod(shape) * ITEM_BYTES[self.dtype] > MAX_PREPARED_BYTES:
            advice = f"the limit is {MAX_PREPARED_BYTES} bytes; send fewer or smaller ones"
            raise self._refusal(f"the images would become {describe(self.dtype, shape)}; {advice}", TOO_LARGE)
        return shape

    def _planes(self, payload: Buffer, frame: int) -> list[Array]:
        if self._image.format == "encoded":
            photo = self._photo(payload, frame)
            try:
                return [photo.pixels()]
            except InferenceError as error:
                raise self._about_frame(frame, error) from None
        first = frame * self._starts[-1]
        places = zip(self._shapes, self._starts, strict=False)
        return [np.ndarray(shape, np.uint8, payload, first + start) for shape, start in places]

    def _photo(self, payload: Buffer, frame: int) -> "Photo":
        from inferlane_schemas.arrays.image_decoding import Photo

        try:
            return Photo(memoryview(payload)[self._starts[frame] : self._starts[frame + 1]])
        except InferenceError as error:
            raise self._about_frame(frame, error) from None

    def _about_frame(self, frame: int, error: InferenceError) -> InferenceError:
        which = f"frame {frame}: " if self._image.frames > 1 else ""
        return self._refusal(which + error.message, error.code)

    def _refusal(self, reason: str, code: str = INVALID_INPUT) -> InferenceError:
        return InferenceError(code, f"{self._where}: {reason}")
