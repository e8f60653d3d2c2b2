"""From a file's samples to 8-bit grey or RGB over white, as its format's specification defines them.

Pillow unpacks samples, but for some it leaves depth, polarity or transparency to its caller. A few layouts
it misreads without an error. Those are settled here, or refused with ValueError. Needs the vision extra.
"""

import io
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin
from PIL.ExifTags import Base

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.wire.codec import Buffer

# Values of TIFF's tags.
_WHITE_IS_ZERO, _YCBCR = 0, 6
_SIGNED = 2
_SEPARATE_PLANES = 2
_UNCOMPRESSED, _OLD_JPEG = 1, 6
_CMYK_INKS = 1
# The place of the bit depth in a PNG file, whose first chunk is always its header.
_PNG_DEPTH_AT = 24


def visible(image: Image.Image, data: Buffer) -> Image.Image:
    """The image in mode L or RGB. `data` is the file that it was opened from."""
    if reason := _uncertainty(image):
        raise ValueError(f"{reason}; save it as PNG, or send its values as an array")
    if isinstance(image, PngImagePlugin.PngImageFile) and image.mode != "P" and "transparency" in image.info:
        return _without_key_colour(image, data)
    if image.mode == "F" or image.mode.startswith("I"):
        return Image.fromarray(_deep_grey(image))
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.has_transparency_data:
        straight = image.convert("LA") if image.mode == "La" else image
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), straight.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _uncertainty(image: Image.Image) -> str | None:
    """Why the image cannot be read with certainty, if so."""
    is_jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)
    if is_jpeg and image.mode == "CMYK" and "adobe" not in image.info:
        return "it is a four-channel JPEG with no Adobe marker to say what the channels are"
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return None
    tags = image.tag_v2
    photometric = tags.get(Base.PhotometricInterpretation)
    compression = tags.get(Base.Compression, _UNCOMPRESSED)
    if photometric is None and compression != _OLD_JPEG:
        return "the TIFF has no PhotometricInterpretation to say whether 0 is black or white"
    if _SIGNED in tags.get(Base.SampleFormat, ()):
        return "the TIFF holds signed integers, which have no defined black and white"
    if image.mode == "CMYK" and tags.get(Base.InkSet, _CMYK_INKS) != _CMYK_INKS:
        return "the TIFF's inks are not CMYK"
    in_planes = tags.get(Base.PlanarConfiguration) == _SEPARATE_PLANES
    if in_planes and image.mode in ("LA", "La", "PA"):
        return "a TIFF with one plane for its pixels and another for their alpha is not read"
    if compression != _UNCOMPRESSED:
        swapped = image.mode == "F" and tags.prefix == TiffImagePlugin.MM
        return "compressed big-endian floats in a TIFF are not read" if swapped else None
    if photometric == _YCBCR and image.mode != "L":
        return "uncompressed YCbCr in a TIFF is not read"
    if in_planes and not _has_plain_planes(image):
        return "uncompressed planes in a TIFF are read only with 8 bits a sample, as grey, RGB or CMYK"
    return None


def _has_plain_planes(image: TiffImagePlugin.TiffImageFile) -> bool:
    """Pillow reads each uncompressed plane as plain bytes, whatever the tags say."""
    tags = image.tag_v2
    return (
        set(tags.get(Base.BitsPerSample, ())) == {8}
        and tags.get(Base.PhotometricInterpretation) != _WHITE_IS_ZERO
        and tags.get(Base.FillOrder, 1) == 1
        and image.mode != "LAB"
    )


def _deep_grey(image: Image.Image) -> Array:
    """Grey of more than 8 bits. Pillow gives its samples as they are stored, and would clip them at 255."""
    tags: Any = getattr(image, "tag_v2", {})
    samples = np.asarray(image)
    if image.mode == "F":
        if not (samples.min() >= 0 and samples.max() <= 1):
            raise ValueError(
                f"its floats run from {samples.min():g} to {samples.max():g}, and only 0 (black) to "
                "1 (white) is read; scale them, or send them as an array"
            )
        grey: Array = np.rint(samples * 255).astype(np.uint8)
    else:
        # Pillow has unsigned 32-bit samples as signed ones. The cast keeps their top byte all the same.
        grey = (samples >> (tags.get(Base.BitsPerSample, (16,))[0] - 8)).astype(np.uint8)
    return 255 - grey if tags.get(Base.PhotometricInterpretation) == _WHITE_IS_ZERO else grey


def _without_key_colour(image: PngImagePlugin.PngImageFile, data: Buffer) -> Image.Image:
    """A PNG may name one colour as transparent, at the file's own depth, which Pillow may not keep."""
    depth, key = data[_PNG_DEPTH_AT], image.info.pop("transparency")
    pixels = np.atleast_3d(np.array(visible(image, data)))
    if depth == 1:
        samples, key = pixels, 255 * bool(key)
    elif depth <= 8:
        samples = pixels >> (8 - depth)
    elif image.mode == "RGB":
        samples = pixels.astype(np.uint16) << 8 | _low_bytes(data)
    else:
        samples = np.atleast_3d(np.asarray(image))
    pixels[(samples == np.asarray(key)).all(axis=2)] = 255
    return Image.fromarray(pixels if image.mode == "RGB" else pixels[..., 0])


def _low_bytes(data: Buffer) -> Array:
    """Pillow keeps the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one."""
    image = PngImagePlugin.PngImageFile(io.BytesIO(data))
    image.tile = [tile._replace(args="RGB;16L") for tile in image.tile]
    return np.asarray(image)
