"""Images as a decoder or a camera gives them."""

import operator
import typing
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.lib.stride_tricks import as_strided

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import INVALID_INPUT, InferenceError, choices, quoted
from inferlane_schemas.wire import images
from inferlane_schemas.wire.sizes import describe

Bytes = bytes | bytearray | memoryview | Array


class Pixels:
    """What a frame and all its crops share. Planes are [N,H,W,C]; an encoded image is one flat plane.

    In a worker, the planes may hold only the spec's window, and `size` is known for an encoded image too.
    """

    __slots__ = ("_planes", "batch", "number", "size", "spec")

    def __init__(
        self, spec: images.ImageSpec, planes: tuple[Array, ...], size: tuple[int, int] | None = None
    ) -> None:
        self.spec, self._planes, self.size = spec, planes, size or (spec.width, spec.height)
        # If it is one image of a batch: that batch, and its place there.
        self.batch: Pixels | None = None
        self.number = 0

    def one(self, number: int) -> "Pixels":
        one = Pixels(replace(self.spec, frames=1), tuple(plane[number : number + 1] for plane in self.planes))
        one.batch, one.number = self, number
        return one

    @property
    def planes(self) -> tuple[Array, ...]:
        if not (self.batch or self)._planes:
            raise _invalid("a function's frames last only until it returns; to keep pixels, use to_planes()")
        return self._planes

    def expire(self) -> None:
        """The memory that the planes view is about to hold other frames."""
        self._planes = ()

    def cut(self, box: images.Box) -> list[Array]:
        """Views of a box of each plane, as [N,H,W,C]."""
        sent, (first, *chroma) = self.spec.sent, self.planes
        x, y, across, down = box.x - sent.x, box.y - sent.y, (box.width + 1) // 2, (box.height + 1) // 2
        halves = (plane[:, y // 2 : y // 2 + down, x // 2 : x // 2 + across] for plane in chroma)
        return [first[:, y : y + box.height, x : x + box.width], *halves]


class Frame:
    """An image, or a batch of them, that the worker turns into a model's input.

    Make one with `nv12`, `i420`, `rgb`, `bgr`, `gray`, `encoded` or `from_buffer`. A plane is uint8 and
    shaped [H,W], [H,W,C] or, for a batch, [N,H,W,C]. A frame views its pixels; sending it copies them.
    `matrix` (`"bt601"` or `"bt709"`) and `range` (`"limited"` or `"full"`) say how YUV values become colours.
    Every method raises `InferenceError` with the code `invalid_input` for a bad plane or argument.
    """

    __slots__ = ("_box", "_pixels")

    def __init__(self, pixels: Pixels, box: images.Box | None = None, /) -> None:
        if not isinstance(pixels, Pixels):
            raise TypeError("make a Frame with Frame.rgb, Frame.nv12 or another of its class methods")
        self._pixels = pixels
        self._box = box

    @classmethod
    def nv12(
        cls, y: Array, uv: Array, *, matrix: images.Matrix = "bt601", range: images.Range = "limited"
    ) -> "Frame":
        """A luma plane, and interleaved chroma of half its size each way: [H/2,W/2,2] or [H/2,W]."""
        return cls(_raw("nv12", [y, uv], matrix, range))

    @classmethod
    def i420(
        cls, y: Array, u: Array, v: Array, *, matrix: images.Matrix = "bt601", range: images.Range = "limited"
    ) -> "Frame":
        """A luma plane, and two chroma planes of half its size each way."""
        return cls(_raw("i420", [y, u, v], matrix, range))

    @classmethod
    def rgb(cls, pixels: Array) -> "Frame":
        """Three channels with red first, as Pillow gives them."""
        return cls(_raw("rgb", [pixels]))

    @classmethod
    def bgr(cls, pixels: Array) -> "Frame":
        """Three channels with blue first, as OpenCV gives them."""
        return cls(_raw("bgr", [pixels]))

    @classmethod
    def gray(cls, pixels: Array) -> "Frame":
        """One channel, from black at 0 to white at 255."""
        return cls(_raw("gray", [pixels]))

    @classmethod
    def encoded(cls, data: Bytes) -> "Frame":
        """The bytes of a JPEG or PNG file. The worker decodes them."""
        flat = _flat("encoded", data)
        if not (start := flat[:8].tobytes()).startswith((images.JPEG_START, images.PNG_START)):
            raise _invalid(f"encoded frame: expected JPEG or PNG, got bytes starting with {start!r}")
        return cls(Pixels(images.ImageSpec("encoded"), (flat,)))

    @classmethod
    def from_buffer(
        cls,
        data: Bytes,
        format: images.RawFormat,
        width: int,
        height: int,
        *,
        stride: int | None = None,
        padded_height: int | None = None,
        matrix: images.Matrix = "bt601",
        range: images.Range = "limited",
    ) -> "Frame":
        """One frame of `width` by `height` pixels in any raw `format`, with its planes in turn in `data`.

        `stride` is the bytes from one row of the first plane to the next, and `padded_height` the rows that
        are stored for it. Chroma planes have half those rows, and in I420 half the stride.
        """
        _check_choice("format", format, images.RawFormat)
        width, height = _whole("width", width, 1), _whole("height", height, 1)
        rows = height if padded_height is None else _whole("padded_height", padded_height, height)
        flat = _flat(format, data)
        planes, start = [], 0
        for name, shape in images.plane_shapes(format, width, height).items():
            step = row_bytes = shape[1] * shape[2]
            if stride is not None:
                step = (stride + 1) // 2 if name in ("u", "v") else _whole("stride", stride, row_bytes)
            # The padding after a plane's last pixel need not be there.
            if (end := start + step * (shape[0] - 1) + row_bytes) > len(flat):
                raise _invalid(
                    f"{format} frame of {width}x{height}: plane {quoted(name)} needs {end} bytes, but the "
                    f"buffer has {len(flat)}; check the size, stride and padded_height"
                )
            planes.append(as_strided(flat[start:], shape, (step, shape[2], 1), writeable=False))
            start += step * ((rows + 1) // 2 if len(planes) > 1 else rows)
        return cls(_raw(format, planes, matrix, range))

    @property
    def format(self) -> images.Format:
        """`"nv12"`, `"i420"`, `"rgb"`, `"bgr"`, `"gray"` or `"encoded"`."""
        return self._pixels.spec.format

    @property
    def width(self) -> int | None:
        """In pixels; None for a whole encoded image, whose header only the worker reads."""
        return self._box.width if self._box else self._pixels.size[0] or None

    @property
    def height(self) -> int | None:
        """In pixels; None for a whole encoded image."""
        return self._box.height if self._box else self._pixels.size[1] or None

    @property
    def origin(self) -> tuple[int, int]:
        """The x and y of a crop's first pixel in the whole frame; (0, 0) for that frame itself."""
        return (self._box.x, self._box.y) if self._box else (0, 0)

    def to_planes(self) -> list[Array]:
        """Copies of its planes as [N,H,W,C], unconverted. An encoded image gives its whole file's bytes."""
        pixels = self._pixels
        views = pixels.planes if self.format == "encoded" else pixels.cut(self._box or pixels.spec.sent)
        return [view.copy() for view in views]

    def crop(self, x: int, y: int, width: int, height: int) -> "Frame":
        """A view of a box, in pixels, that lies inside this frame. The worker checks an encoded image."""
        x, y = _whole("crop x", x, 0), _whole("crop y", y, 0)
        box = images.Box(x, y, _whole("crop width", width, 1), _whole("crop height", height, 1))
        if self.width and self.height and not images.Box(0, 0, self.width, self.height).holds(box):
            raise _invalid(f"crop {box} is outside the {self.width}x{self.height} frame")
        if self._box:
            box = images.Box(self._box.x + box.x, self._box.y + box.y, box.width, box.height)
        return Frame(self._pixels, box)

    def __repr__(self) -> str:
        return f"<Frame {describe_pixels(self._pixels)}{f', crop {self._box}' if self._box else ''}>"


def parts(frame: Frame) -> tuple[Pixels, images.Box | None]:
    """A frame's pixels and its crop, for packing."""
    return frame._pixels, frame._box


def rows_of(frame: Frame) -> list[Frame]:
    """Each image of a batch as a frame of its own."""
    pixels = frame._pixels
    if pixels.spec.frames == 1:
        return [frame]
    return [Frame(pixels.one(number), frame._box) for number in range(pixels.spec.frames)]


def describe_pixels(pixels: Pixels) -> str:
    spec = pixels.spec
    if spec.format == "encoded":
        return "encoded"
    colour = f" {spec.matrix} {spec.range}" if spec.format in images.SUBSAMPLED else ""
    return f"{f'{spec.frames} x ' if spec.frames > 1 else ''}{spec.format} {spec.width}x{spec.height}{colour}"


def _invalid(message: str) -> InferenceError:
    return InferenceError(INVALID_INPUT, message)


def _whole(name: str, value: int, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise _invalid(f"{name} must be a whole number, got {value!r}; convert with round or int") from None
    if not least <= number < 2**30:
        raise _invalid(f"{name} must be at least {least} and below 2**30, got {number}")
    return number


def _check_choice(name: str, value: str, kind: Any) -> None:
    if value not in (known := typing.get_args(kind)):
        raise _invalid(f"{name} cannot be {quoted(str(value))}; {choices(str(value), known)}")


def _flat(format: str, data: Bytes) -> Array:
    try:
        view = memoryview(data)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise _invalid(
            f"{format} frame: expected bytes or a uint8 array, got {type(data).__name__}"
        ) from None
    if view.itemsize != 1 or not view.c_contiguous:
        raise _invalid(f"{format} frame: expected a contiguous buffer of single bytes")
    return np.frombuffer(view, np.uint8)


def _raw(
    format: images.RawFormat,
    values: list[Array],
    matrix: images.Matrix = "bt601",
    range: images.Range = "limited",
) -> Pixels:
    _check_choice("matrix", matrix, images.Matrix)
    _check_choice("range", range, images.Range)
    planes: list[Array] = []
    for value, (name, (*_, channels)) in zip(values, images.plane_shapes(format, 1, 1).items(), strict=True):
        where = f"{format} frame: plane {quoted(name)}"
        planes.append(plane := _plane(where, value, channels))
        count, height, width, _ = planes[0].shape
        rows, columns, _ = images.plane_shapes(format, width, height)[name]
        if plane.shape[1:3] != (rows, columns):
            raise _invalid(
                f"{where} must be {columns}x{rows}, half of the {width}x{height} luma each way, "
                f"got {plane.shape[2]}x{plane.shape[1]}"
            )
        if len(plane) != count:
            raise _invalid(f'{where} has a batch of {len(plane)}, but plane "y" has {count}')
    return Pixels(images.ImageSpec(format, width, height, matrix, range, count), tuple(planes))


def _plane(where: str, value: object, channels: int) -> Array:
    """The plane as [N,H,W,C]."""
    if isinstance(value, Frame):
        raise _invalid(f"{where} is a Frame, and frames do not nest; pass an array")
    try:
        given = plane = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _invalid(f"{where} is not an array: {error}") from None
    if plane.ndim == 2:
        interleaved = channels == 2 and plane.shape[1] % 2 == 0
        plane = plane.reshape(len(plane), plane.shape[1] // 2, 2) if interleaved else plane[..., None]
    if plane.ndim == 3:
        plane = plane[None]
    if plane.dtype != np.uint8 or plane.ndim != 4 or plane.shape[3] != channels or not plane.size:
        raise _invalid(
            f"{where}: expected uint8 with {channels} channel(s), as [H,W,{channels}] or [N,H,W,{channels}], "
            f"got {describe(given.dtype.name, given.shape)}"
        )
    return plane
