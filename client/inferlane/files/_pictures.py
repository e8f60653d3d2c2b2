"""Image files and raw YUV, as frames."""

from collections.abc import Iterator
from pathlib import Path

from inferlane.files._paths import log
from inferlane_schemas.arrays.frame import Frame
from inferlane_schemas.errors import InferenceError, printable
from inferlane_schemas.extras import vision_extra
from inferlane_schemas.wire.images import JPEG_START, PNG_START, Matrix, Range, RawFormat, frame_bytes


def read_image(path: Path) -> Frame:
    """JPEG and PNG travel as they are, whatever the suffix says. Other formats are decoded here."""
    data = path.read_bytes()
    if not data:
        raise ValueError("the file is empty")
    if data.startswith((JPEG_START, PNG_START)):
        _report_pages(path, _png_pages(data) if data.startswith(PNG_START) else 1)
        return Frame.encoded(data)
    with vision_extra("reading images other than JPEG and PNG"):
        from inferlane_schemas.arrays.image_decoding import Photo
    photo = Photo(data, any_format=True)
    pixels = photo.pixels()
    try:
        _report_pages(path, photo.count_pages())
    except InferenceError:
        log.warning("%s: read the first page, and left out the rest, which are damaged", printable(str(path)))
    return Frame.gray(pixels) if pixels.shape[2] == 1 else Frame.rgb(pixels)


def _png_pages(data: bytes) -> int:
    """An animated PNG counts its frames in a chunk before its pixels. Finding it must not need Pillow."""
    at = len(PNG_START)
    while (kind := data[at + 4 : at + 8]) not in (b"acTL", b"IDAT", b""):
        at += 12 + int.from_bytes(data[at : at + 4])
    return int.from_bytes(data[at + 8 : at + 12]) if kind == b"acTL" else 1


def _report_pages(path: Path, pages: int) -> None:
    if pages > 1:
        log.warning("%s: read the first of %d pages, and left out %d", printable(str(path)), pages, pages - 1)


def read_yuv(
    path: Path, size: tuple[int, int] | None, format: RawFormat, matrix: Matrix, range: Range
) -> Iterator[Frame]:
    if size is None or min(size) < 1:
        raise ValueError("raw video has no header; give its width and height as the size")
    length, real = frame_bytes(format, *size), path.stat().st_size
    if not real or real % length:
        raise ValueError(
            f"expected {length} bytes, or a multiple, for {size[0]}x{size[1]} {format} frames, got {real}; "
            "check the size and pixel format"
        )
    with path.open("rb") as file:
        while data := file.read(length):
            yield Frame.from_buffer(data, format, *size, matrix=matrix, range=range)
