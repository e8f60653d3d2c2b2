"""Turns one input of a request (an array, a frame, or a list of either) into a tensor on the wire."""

import io
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec.structs import replace

from inferlane_schemas.arrays.frame import Frame, Pixels, describe_pixels, parts
from inferlane_schemas.arrays.tensors import DTYPES, Array, dtype_name, pack
from inferlane_schemas.errors import INVALID_INPUT, TOO_LARGE, InferenceError, quoted
from inferlane_schemas.wire.codec import Buffer
from inferlane_schemas.wire.common import TensorSpec
from inferlane_schemas.wire.images import (
    SUBSAMPLED,
    Box,
    Crop,
    ImageSpec,
    check_image,
    frame_bytes,
    plane_shapes,
)
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import describe

# Gives a place for this many bytes, or None to have them in a new `bytes`.
Allocate = Callable[[int], memoryview | None]
# Crops of different frames are sent with the box around them all, which can be far more than they hold.
_MAX_BYTES = 2 << 30


def pack_value(
    name: str, value: object, port: Port | None, allocate: Allocate = lambda _: None
) -> tuple[TensorSpec, Buffer]:
    """Describe an array, a Frame, or a list of either as one batch, and copy out its bytes once."""
    if type(value) is np.ndarray and (dtype := DTYPES.get(dtype_name(value))) is not None:
        return TensorSpec(name, dtype_name(value), value.shape), _join([value], dtype, allocate)
    if isinstance(value, Frame):
        pixels, box = parts(value)
        if box or pixels.spec.frames > 1 or pixels.spec.format == "encoded":
            return _pack_frames(name, [value], False, allocate)
        size = sum([plane.size for plane in pixels.planes])
        return _whole_frame(name, size, pixels.spec), _join(pixels.planes, DTYPES["uint8"], allocate)
    if isinstance(value, list | tuple):
        if not value and port and port.shape:
            # No detections, say: there is no item to take a dtype and shape from.
            sizes = [size if isinstance(size, int) else 1 for size in port.shape[1:]]
            return TensorSpec(name, port.dtype, (0, *sizes)), b""
        kinds = set(map(type, value))
        if Frame in kinds:
            return _pack_frames(name, value, True, allocate)
        if any(issubclass(kind, np.ndarray) for kind in kinds):
            return _pack_arrays(name, value, port, allocate)
        if value and isinstance(value[0], list | tuple) and value[0] and isinstance(value[0][0], Frame):
            raise _mismatch(name, 0, "a list of frames", "frames do not nest; pass one flat list")
    return pack(name, value)


@lru_cache(maxsize=64)
def _whole_frame(name: str, size: int, image: ImageSpec) -> TensorSpec:
    """A camera's frames all have one description, so it is made and checked once."""
    check_image(name, "uint8", (size,), image)
    return TensorSpec(name, "uint8", (size,), image)


def whole_planes(value: object, spec: TensorSpec) -> Sequence[Array] | None:
    """If the value is one whole raw frame that `spec` describes: its planes, in the order of their bytes."""
    if type(value) is not Frame:
        return None
    pixels, box = parts(value)
    return pixels.planes if not box and pixels.spec == spec.image and pixels.spec.frames == 1 else None


def _mismatch(name: str, index: int, got: str, advice: str) -> InferenceError:
    where = f"input {quoted(name)}: " if name else ""
    return InferenceError(INVALID_INPUT, f"{where}item {index} is {got}; {advice}")


def _pack_arrays(
    name: str, items: Sequence[Any], port: Port | None, allocate: Allocate
) -> tuple[TensorSpec, Buffer]:
    first = items[0]
    for index, item in enumerate(items):
        if not isinstance(item, np.ndarray):
            raise _mismatch(name, index, f"of type {type(item).__name__}", "the other items are arrays")
        if item.shape != first.shape or _kind(item) != _kind(first):
            advice = f"item 0 is {describe(_kind(first), first.shape)}, and a batch's items must be alike"
            raise _mismatch(name, index, describe(_kind(item), item.shape), advice)
    if _has_batch_axis(first, port):
        shape = (len(items) * len(first), *first.shape[1:])
    else:
        shape = (len(items), *first.shape)
    if (dtype := first.dtype.name) not in DTYPES:
        return pack(name, np.stack(items).reshape(shape))
    return TensorSpec(name, dtype, shape), _join(items, DTYPES[dtype], allocate)


def _kind(array: Array) -> str:
    return "string" if array.dtype.kind in "OUST" else array.dtype.name


def _has_batch_axis(item: Array, port: Port | None) -> bool:
    if port and port.shape and len(port.shape) - item.ndim in (0, 1):
        return item.ndim == len(port.shape)
    # If the model declares no rank, [1] is one class and [1,H,W] one channel.
    return item.ndim not in (0, 1, 3) and len(item) == 1


def _pack_frames(
    name: str, items: Sequence[Any], listed: bool, allocate: Allocate
) -> tuple[TensorSpec, Buffer]:
    # Each set of pixels is sent once, however many crops share it. The value is its first frame's number.
    sources: dict[Pixels, int] = {}
    crops: list[Crop] = []
    frames = 0
    for index, item in enumerate(items):
        if not isinstance(item, Frame):
            raise _mismatch(name, index, f"of type {type(item).__name__}", "the other items are frames")
        pixels, box = parts(item)
        if pixels not in sources:
            first = next(iter(sources), pixels)
            if replace(pixels.spec, frames=first.spec.frames, window=first.spec.window) != first.spec:
                advice = f"item 0 is {describe_pixels(first)}, and a batch's frames must be alike"
                raise _mismatch(name, index, describe_pixels(pixels), advice)
            sources[pixels] = frames
            frames += pixels.spec.frames
        crops += (Crop(sources[pixels] + offset, box) for offset in range(pixels.spec.frames))

    image = next(iter(sources)).spec
    plain = len(crops) == frames and not any(crop.box for crop in crops)
    image = replace(image, frames=frames, crops=() if plain else tuple(crops), listed=listed)
    if image.format == "encoded":
        pieces = [source.planes[0] for source in sources]
        image = replace(image, lengths=tuple(map(len, pieces)))
    else:
        image = replace(image, window=window_of(image))
        sent = image.sent
        if (size := frames * frame_bytes(image.format, sent.width, sent.height)) > _MAX_BYTES:
            raise InferenceError(TOO_LARGE, f"these frames would take {size} bytes; send fewer at a time")
        pieces = [piece for source in sources for piece in _cut(source, image.sent)]
    shape = (sum(piece.size for piece in pieces),)
    check_image(name, "uint8", shape, image)
    # Encoded images stay out of shared memory: a decoder must never see bytes that can change under it.
    data = _join(pieces, DTYPES["uint8"], (lambda _: None) if image.lengths else allocate)
    return TensorSpec(name, "uint8", shape, image), data


def window_of(image: ImageSpec) -> Box | None:
    """The smallest box around all crops that starts on a chroma sample."""
    boxes = [crop.box or image.sent for crop in image.crops]
    if not boxes:
        return None
    box = _around(boxes)
    left, top = (box.x % 2, box.y % 2) if image.format in SUBSAMPLED else (0, 0)
    return Box(box.x - left, box.y - top, box.width + left, box.height + top)


def _around(boxes: Sequence[Box]) -> Box:
    x, y = min(box.x for box in boxes), min(box.y for box in boxes)
    return Box(x, y, max(b.x + b.width for b in boxes) - x, max(b.y + b.height for b in boxes) - y)


def _cut(pixels: Pixels, window: Box) -> list[Array]:
    """Views of the window in payload order: frame by frame, plane by plane."""
    planes = (pixels if pixels.spec.sent.holds(window) else _widened(pixels, window)).cut(window)
    return [plane[frame] for frame in range(pixels.spec.frames) for plane in planes]


def _widened(pixels: Pixels, window: Box) -> Pixels:
    """A function's crop may have come without the rest of its frame, which no row then reads."""
    spec = replace(pixels.spec, window=_around([window, pixels.spec.sent]))
    shapes = plane_shapes(spec.format, spec.sent.width, spec.sent.height).values()
    widened = Pixels(spec, tuple(np.zeros((spec.frames, *shape), np.uint8) for shape in shapes))
    for place, plane in zip(widened.cut(pixels.spec.sent), pixels.planes, strict=True):
        place[...] = plane
    return widened


def _join(pieces: Sequence[Array], dtype: np.dtype[Any], allocate: Allocate) -> Buffer:
    size = sum(piece.nbytes for piece in pieces)
    if (place := allocate(size)) is not None:
        copy_into(place, pieces, dtype)
        return place
    if len(pieces) == 1 and pieces[0].dtype == dtype:
        return pieces[0].tobytes()
    if all(piece.flags.c_contiguous and piece.dtype == dtype for piece in pieces):
        return b"".join([piece.data for piece in pieces])
    # BytesIO lends out its buffer and then gives it away, which fills a `bytes` with no second copy.
    buffer = io.BytesIO(bytes(size))
    with buffer.getbuffer() as view:
        copy_into(view, pieces, dtype)
    return buffer.getvalue()


def copy_into(view: memoryview, pieces: Sequence[Array], dtype: np.dtype[Any]) -> None:
    offset = 0
    for piece in pieces:
        np.ndarray(piece.shape, dtype, view, offset)[...] = piece
        offset += piece.nbytes
