"""Encoded images as a viewer shows them: upright, in 8 bits, over white. Needs the vision extra."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base

from inferlane_schemas.arrays.image_samples import visible
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import INVALID_INPUT, TOO_LARGE, InferenceError, printable
from inferlane_schemas.wire.codec import Buffer
from inferlane_schemas.wire.images import JPEG_START, MAX_PIXELS, PNG_START

# By EXIF orientation. From 5 up, width and height change places.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Photo:
    """An image whose header has been read. Only with `any_format` may it be other than JPEG or PNG."""

    def __init__(self, data: Buffer, *, any_format: bool = False) -> None:
        self._image: Image.Image
        self._data = data
        with _decoding():
            if data[: len(JPEG_START)] == JPEG_START:
                self._image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
            elif data[: len(PNG_START)] == PNG_START:
                self._image = PngImagePlugin.PngImageFile(io.BytesIO(data))
            elif any_format:
                self._image = Image.open(io.BytesIO(data), formats=("BMP", "GIF", "PPM", "TIFF", "WEBP"))
            else:
                raise ValueError(f"expected JPEG or PNG, got bytes starting with {bytes(data[:8])!r}")
        width, height = self._image.size
        if width * height > MAX_PIXELS:
            raise InferenceError(
                TOO_LARGE, f"the image is {width}x{height}; the limit is {MAX_PIXELS} pixels; scale it down"
            )
        self._orientation = _orientation(self._image)
        self.width, self.height = (height, width) if self._orientation >= 5 else (width, height)

    def count_pages(self) -> int:
        """The pages or animation frames in the file. `pixels` gives the first."""
        with _decoding():
            return int(getattr(self._image, "n_frames", 1))

    def pixels(self) -> Array:
        """uint8 [H,W,3] in RGB order, or [H,W,1] for a grey image."""
        with _decoding():
            image = visible(self._image, self._data)
            if self._orientation in _UPRIGHT:
                image = image.transpose(_UPRIGHT[self._orientation])
            return np.atleast_3d(np.asarray(image))


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    # Pillow's parsers raise a dozen unrelated exception types on damaged files.
    except Exception as error:
        reason = printable(str(error)[:200])
        if isinstance(error, UnidentifiedImageError):
            reason = "its format, or the layout of its samples, is not one that we read; save it as PNG"
        raise InferenceError(INVALID_INPUT, f"cannot decode the image: {reason}") from None


def _orientation(image: Image.Image) -> int:
    # Not `getexif`, which decodes all of a PNG to look for metadata behind its pixels.
    exif = Image.Exif()
    with suppress(Exception):
        exif.load(image.info.get("exif", b""))
        if isinstance(orientation := exif.get(Base.Orientation), int) and orientation in _UPRIGHT:
            return orientation
    return 1
