import msgspec
import pytest

from inferlane_schemas.errors import InferenceError
from inferlane_schemas.wire.images import (
    Box,
    Crop,
    ImageSpec,
    Transform,
    check_image,
    frame_bytes,
    image_rows,
)


def test_odd_sizes_round_chroma_up():
    assert frame_bytes("nv12", 5, 3) == frame_bytes("i420", 5, 3) == 27


def test_the_wire_form_is_the_documented_one():
    image = ImageSpec(
        "nv12", 1920, 1080, "bt709", window=Box(64, 32, 5, 3), crops=(Crop(0, Box(65, 33, 4, 2)),)
    )
    plain = {
        "format": "nv12",
        "width": 1920,
        "height": 1080,
        "matrix": "bt709",
        "window": [64, 32, 5, 3],
        "crops": [[0, [65, 33, 4, 2]]],
    }
    transform = Transform(Box(0, 0, 1920, 1080), Box(0, 140, 640, 360))

    assert msgspec.msgpack.encode(image) == msgspec.msgpack.encode(plain)
    assert msgspec.msgpack.encode(transform) == msgspec.msgpack.encode(
        [[0, 0, 1920, 1080], [0, 140, 640, 360]]
    )
    assert {msgspec.convert(plain, ImageSpec)} == {image}
    check_image("x", "uint8", (27,), image)


def test_rows_are_crops_or_else_frames():
    assert image_rows(ImageSpec("gray", 4, 4, frames=3)) == 3
    assert image_rows(ImageSpec("gray", 4, 4, frames=3, crops=(Crop(2), Crop(0)))) == 2


@pytest.mark.parametrize(
    ("image", "size", "code", "text"),
    [
        (ImageSpec("nv12", 5, 3), 22, "invalid_input", r"expected uint8 \[27\]"),
        (ImageSpec("rgb", 0, 3), 0, "invalid_input", "empty"),
        (ImageSpec("gray", 4, 4, frames=0), 0, "invalid_input", "at least 1"),
        (ImageSpec("gray", 4, 4, window=Box(3, 0, 2, 2)), 4, "invalid_input", "outside the 4x4"),
        (ImageSpec("i420", 4, 4, window=Box(1, 0, 2, 2)), 6, "invalid_input", "even"),
        (ImageSpec("gray", 4, 4, crops=(Crop(1),)), 16, "invalid_input", "crop 0 is of frame 1"),
        (ImageSpec("gray", 4, 4, crops=(Crop(0), Crop(0, Box(1, 1, 4, 1)))), 16, "invalid_input", "crop 1"),
        (ImageSpec("gray", 4, 4, lengths=(3,)), 3, "invalid_input", "only encoded"),
        (ImageSpec("encoded", frames=2, lengths=(9,)), 9, "invalid_input", "lengths"),
        (ImageSpec("encoded", 4, 4, lengths=(9,)), 9, "invalid_input", "no window, width"),
        (ImageSpec("encoded", lengths=(9,), crops=(Crop(0, Box(0, 0, 0, 1)),)), 9, "invalid_input", "empty"),
        (ImageSpec("gray", 2**20, 2**20), 1, "too_large", "pixels"),
        (ImageSpec("gray", 1, 1, crops=(Crop(0),) * 4097), 1, "too_large", "4097"),
    ],
)
def test_a_description_that_does_not_hold_is_refused(image, size, code, text):
    with pytest.raises(InferenceError, match=text) as caught:
        check_image("x", "uint8", (size,), image)
    assert caught.value.code == code
