"""Antialiased resizing, against Pillow and ffmpeg's converter used directly."""

import av
import numpy as np
import pytest
from PIL import Image

from inferlane import Frame
from tests.support.images import distance, noise, prepared

Y, U, V = noise(48, 64).clip(16, 235), noise(24, 32, seed=1), noise(24, 32, seed=2)


@pytest.mark.parametrize(
    ("name", "pillows"),
    [("nearest", 0), ("lanczos", 1), ("linear", 2), ("cubic", 3), ("area", 4)],
)
def test_each_filter_is_pillows(name, pillows):
    pixels = noise(50, 90, 3)

    ours = prepared(Frame.bgr(pixels[..., ::-1]), ("N", 12, 16, 3), interpolation=name, antialias=True)

    np.testing.assert_array_equal(ours[0], Image.fromarray(pixels).resize((16, 12), pillows))


def test_video_has_the_colours_of_ffmpegs_converter():
    planes = np.concatenate([Y, U, V], axis=None).reshape(72, 64)
    expected = av.VideoFrame.from_ndarray(planes, "yuv420p").to_ndarray(format="rgb24")

    for frame in (Frame.i420(Y, U, V), Frame.nv12(Y, np.dstack([U, V]))):
        np.testing.assert_array_equal(prepared(frame, antialias=True)[0], expected)


@pytest.mark.parametrize("matrix", ["bt601", "bt709"])
@pytest.mark.parametrize("levels", ["limited", "full"])
def test_matrix_and_range_are_followed(matrix, levels):
    frame = Frame.i420(Y, U, V, matrix=matrix, range=levels)

    assert distance(prepared(frame, antialias=True), prepared(frame)) <= 3


@pytest.mark.parametrize(
    "box", [(1, 3, 20, 21), (2, 4, 61, 43), (62, 46, 1, 1), (0, 0, 1, 47), (33, 1, 30, 2)]
)
def test_a_crop_is_resized_as_a_picture_of_its_own(box):
    x, y, width, height = box
    options = {"shape": ("N", 7, 9, 3), "resize": "center_crop", "interpolation": "cubic", "antialias": True}

    for frame in (Frame.i420(Y[:47, :63], U, V), Frame.gray(Y), Frame.rgb(noise(47, 63, 3))):
        cut = Frame.rgb(prepared(frame, antialias=True)[0, y : y + height, x : x + width])
        beside_the_whole = prepared([frame.crop(*box), frame], **options)[:1]
        for ours in (prepared(frame.crop(*box), **options), beside_the_whole):
            np.testing.assert_array_equal(ours, prepared(cut, **options))
