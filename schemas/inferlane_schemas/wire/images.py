"""How a uint8 tensor's bytes are images, and what preparation did to them. Needs no numpy.

docs/protocol-images.md describes the same for other languages.
"""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from inferlane_schemas.errors import INVALID_INPUT, TOO_LARGE, InferenceError, quoted

MAX_PIXELS = 1 << 26
MAX_ROWS = 4096

RawFormat = Literal["nv12", "i420", "rgb", "bgr", "gray"]
Format = Literal[RawFormat, "encoded"]
Matrix = Literal["bt601", "bt709"]
Range = Literal["limited", "full"]
Size = Annotated[int, Meta(ge=0, le=2**31)]

SUBSAMPLED = ("nv12", "i420")
JPEG_START = b"\xff\xd8\xff"
PNG_START = b"\x89PNG\r\n\x1a\n"


class Box(Struct, frozen=True, array_like=True, gc=False):
    """A rectangle of pixels."""

    x: Size
    y: Size
    width: Size
    height: Size

    def holds(self, other: "Box") -> bool:
        """Whether `other` has pixels, all of them inside this box."""
        return (
            self.x <= other.x < other.x + other.width <= self.x + self.width
            and self.y <= other.y < other.y + other.height <= self.y + self.height
        )

    def __str__(self) -> str:
        return f"{self.width}x{self.height} at ({self.x}, {self.y})"


class Crop(Struct, frozen=True, array_like=True, gc=False):
    """One row: a box of one of the payload's frames, or all of that frame."""

    frame: Size
    box: Box | None = None


class ImageSpec(Struct, frozen=True, omit_defaults=True, gc=False):
    """`frames` equally described frames, back to back. Every box is in the whole frame's coordinates."""

    format: Format
    # Of the whole frame. Encoded frames say their own size, and leave these at 0.
    width: Size = 0
    height: Size = 0
    matrix: Matrix = "bt601"
    range: Range = "limited"
    frames: Size = 1
    # The part of each frame that the payload holds, if not all of it.
    window: Box | None = None
    # The rows, in order. Without crops, each frame is one row.
    crops: tuple[Crop, ...] = ()
    # The bytes of each encoded frame.
    lengths: tuple[Size, ...] = ()
    # The sender had a list, so a function that takes frames gets one, even of one row.
    listed: bool = False

    @property
    def sent(self) -> Box:
        return self.window or Box(0, 0, self.width, self.height)


class Transform(Struct, frozen=True, array_like=True, gc=False):
    """For one row: the box `source` of the frame was scaled to fill the box `target` of the tensor."""

    source: Box
    target: Box


def image_rows(image: ImageSpec) -> int:
    """How many rows of the model's input one package becomes."""
    return len(image.crops) or image.frames


def plane_shapes(format: Format, width: int, height: int) -> dict[str, tuple[int, int, int]]:
    """A raw frame's planes in payload order, each as rows, columns and channels."""
    half = ((height + 1) // 2, (width + 1) // 2)
    if format == "nv12":
        return {"y": (height, width, 1), "uv": (*half, 2)}
    if format == "i420":
        return {"y": (height, width, 1), "u": (*half, 1), "v": (*half, 1)}
    return {format: (height, width, 1 if format == "gray" else 3)}


def frame_bytes(format: Format, width: int, height: int) -> int:
    return sum(map(math.prod, plane_shapes(format, width, height).values()))


def check_image(name: str, dtype: str, shape: tuple[int, ...], image: ImageSpec) -> None:
    """Check a peer's description against itself and against the tensor that carries it."""
    where = f"image {quoted(name)}" if name else "image"
    if (count := max(image.frames, len(image.crops))) > MAX_ROWS:
        raise InferenceError(
            TOO_LARGE, f"{where} has {count} frames or crops; the limit is {MAX_ROWS}; send fewer at a time"
        )
    if image.width * image.height > MAX_PIXELS:
        raise InferenceError(
            TOO_LARGE, f"{where} is {image.width}x{image.height}; the limit is {MAX_PIXELS} pixels"
        )
    if fault := _layout_fault(image) or _crop_fault(image):
        raise InferenceError(INVALID_INPUT, f"{where}: {fault}")
    sent = image.sent
    size = sum(image.lengths) or image.frames * frame_bytes(image.format, sent.width, sent.height)
    if dtype != "uint8" or shape != (size,):
        raise InferenceError(
            INVALID_INPUT,
            f"{where}: expected uint8 [{size}] for {image.frames} {image.format} frame(s), "
            f"got {quoted(dtype)} {list(shape[:8])}; send the planes with no padding between rows",
        )


def _layout_fault(image: ImageSpec) -> str | None:
    if image.frames < 1:
        return "frames must be at least 1"
    if image.format == "encoded":
        if len(image.lengths) != image.frames or not all(image.lengths):
            return f"lengths must give the bytes of each of the {image.frames} encoded frame(s)"
        return "encoded frames take no window, width or height" if image.sent != Box(0, 0, 0, 0) else None
    if image.lengths:
        return "only encoded frames take lengths"
    if not Box(0, 0, image.width, image.height).holds(image.sent):
        return f"the pixels sent, {image.sent}, are empty or outside the {image.width}x{image.height} frame"
    if image.format in SUBSAMPLED and (image.sent.x % 2 or image.sent.y % 2):
        return f"the window of an {image.format} frame must start at even coordinates, got {image.sent}"
    return None


def _crop_fault(image: ImageSpec) -> str | None:
    sent = image.sent
    for index, crop in enumerate(image.crops):
        if crop.frame >= image.frames:
            return f"crop {index} is of frame {crop.frame}, but there are {image.frames} frame(s)"
        if crop.box and not (crop.box.width and crop.box.height):
            return f"crop {index}, {crop.box}, is empty"
        if crop.box and image.format != "encoded" and not sent.holds(crop.box):
            return f"crop {index}, {crop.box}, is outside the pixels sent, {sent}"
    return None
