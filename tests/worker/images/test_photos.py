import contextlib
import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from inferlane import Frame
from inferlane_schemas.errors import InferenceError
from inferlane_schemas.wire.images import PNG_START
from tests.support.images import distance, noise, planned, prepared, saved

PHOTO = Image.fromarray(noise(12, 20, 3))


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_photos_are_turned_upright(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(PHOTO, format, exif=exif)

    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))

    np.testing.assert_array_equal(prepared(Frame.encoded(data))[0], upright)


@pytest.mark.parametrize(
    ("data", "rgb"),
    [
        (saved(Image.new("L", (4, 4), 90), "JPEG"), (90, 90, 90)),
        (saved(Image.new("1", (4, 4), 1), "PNG"), (255, 255, 255)),
        (saved(Image.new("I;16", (4, 4), 100 * 257), "PNG"), (100, 100, 100)),
        (cv2.imencode(".png", np.full((4, 4, 3), (2570, 5140, 51400), np.uint16))[1], (200, 20, 10)),
        (saved(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "PNG"), (255, 127, 127)),
        (saved(Image.new("LA", (4, 4), (0, 0)), "PNG"), (255, 255, 255)),
        (saved(Image.new("RGB", (4, 4), (0, 102, 51)).convert("P"), "PNG"), (0, 102, 51)),
        (saved(Image.new("P", (4, 4), 0), "PNG", transparency=0), (255, 255, 255)),
        (saved(Image.new("L", (4, 4), 90), "JPEG", exif=b"Exif\0\0damaged!"), (90, 90, 90)),
    ],
    ids=["grey", "1-bit", "grey-16", "rgb-16", "cmyk", "alpha", "grey-alpha", "palette", "keyed", "bad-exif"],
)
def test_every_kind_of_photo_becomes_its_visible_colour(data, rgb):
    assert distance(prepared(Frame.encoded(data)), np.full((1, 4, 4, 3), rgb)) <= 1


def test_photos_of_different_sizes_and_their_crops_share_a_request():
    first, second = Frame.encoded(saved(PHOTO, "PNG")), Frame.encoded(saved(PHOTO.crop((0, 0, 3, 2)), "PNG"))

    out = prepared([first.crop(5, 1, 3, 2), second, first.crop(17, 10, 3, 2)])

    pixels = np.asarray(PHOTO)
    np.testing.assert_array_equal(out, [pixels[1:3, 5:8], pixels[:2, :3], pixels[10:, 17:]])
    with pytest.raises(InferenceError, match=r"crop 0, .* outside the 3x2 image"):
        prepared(second.crop(1, 0, 3, 2))


def test_the_shape_comes_from_the_header_and_damage_shows_on_writing():
    preparer, payload = planned(Frame.encoded(saved(PHOTO, "PNG")[:200]))

    assert (preparer.shape, preparer.shape_of(payload)) == (None, (1, 12, 20, 3))
    with pytest.raises(InferenceError, match=r"invalid_input: .* truncated"):
        preparer.write(payload, np.empty((1, 12, 20, 3), np.uint8))


def test_a_decompression_bomb_is_refused_from_its_header():
    data = bytearray(saved(PHOTO, "PNG"))
    data[16:24] = struct.pack(">II", 50_000, 50_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    preparer, payload = planned(Frame.encoded(data), ("N", 3, 8, 8))

    with pytest.raises(InferenceError, match=r"too_large: .* 50000x50000"):
        preparer.shape_of(payload)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_damaged_bytes_give_an_image_or_an_inference_error(format):
    rng, whole, decoded = np.random.default_rng(0), saved(PHOTO, format), 0
    for _ in range(150):
        data = bytearray(whole)
        data[rng.integers(8, len(data))] = rng.integers(256)
        with contextlib.suppress(InferenceError):
            decoded += len(prepared(Frame.encoded(data), ("N", 3, 8, 8)))
    assert decoded < 150


def png(depth, samples, key):
    """One row of grey samples or RGB triples, in which `key` is transparent."""
    values = np.array(samples)
    bits = "".join(f"{value:0{depth}b}" for value in values.ravel())
    row = int(bits.ljust(-(-len(bits) // 8) * 8, "0"), 2).to_bytes(-(-len(bits) // 8))
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", len(values), 1, depth, 2 * (values.ndim - 1), 0, 0, 0),
        b"tRNS" + np.array(key, ">u2").tobytes(),
        b"IDAT" + zlib.compress(b"\0" + row),
        b"IEND",
    ]
    return PNG_START + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


@pytest.mark.parametrize(
    ("depth", "samples", "key", "shown"),
    [
        (1, [0, 1], 0, [255, 255]),
        (1, [0, 1], 1, [0, 255]),
        (2, [0, 1, 2], 1, [0, 255, 170]),
        (4, [0, 5, 6], 5, [0, 255, 102]),
        (8, [0, 5, 6], 5, [0, 255, 6]),
        (16, [0x0040, 0x4040, 0x4041], 0x4040, [0, 255, 64]),
        (8, [[1, 2, 3], [1, 2, 4]], [1, 2, 3], [[255] * 3, [1, 2, 4]]),
        (
            16,
            [[0x1001, 0x2002, 0x3003], [0x1001, 0x2002, 0x3004]],
            [0x1001, 0x2002, 0x3003],
            [[255] * 3, [16, 32, 48]],
        ),
        (16, [[0, 0, 0], [1, 0, 0]], [0, 0, 0], [[255] * 3, [0, 0, 0]]),
    ],
)
def test_a_transparent_colour_is_matched_at_the_depth_of_the_file(depth, samples, key, shown):
    expected = np.broadcast_to(np.reshape(shown, (len(shown), -1)), (len(shown), 3))

    np.testing.assert_array_equal(prepared(Frame.encoded(png(depth, samples, key)))[0, 0], expected)


def test_a_four_channel_jpeg_that_does_not_name_its_channels_is_refused():
    data = saved(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG").replace(b"Adobe", b"Other")

    with pytest.raises(InferenceError, match="no Adobe marker"):
        prepared(Frame.encoded(data))
