import subprocess
import sys

import numpy as np
import pytest

from inferlane import Frame
from inferlane.transform import Transform
from inferlane_schemas.arrays.inputs import pack_value
from inferlane_schemas.errors import InferenceError


def zeros(*shape):
    return np.zeros(shape, np.uint8)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Frame.nv12(np.zeros((4, 4)), zeros(2, 2, 2)), 'plane "y": expected uint8 .* got float64'),
        (lambda: Frame.nv12(zeros(4, 4, 3), zeros(2, 2, 2)), 'plane "y": .* 1 channel'),
        (lambda: Frame.nv12(zeros(4, 4), zeros(2, 2, 1)), 'plane "uv": .* 2 channel'),
        (lambda: Frame.nv12(zeros(4, 4), zeros(4, 2, 2)), 'plane "uv" must be 2x2'),
        (lambda: Frame.nv12(zeros(2, 4, 4, 1), zeros(3, 2, 2, 2)), 'plane "uv" has a batch of 3'),
        (lambda: Frame.i420(zeros(3, 5), zeros(2, 3), zeros(1, 2)), 'plane "v" must be 3x2'),
        (lambda: Frame.nv12(zeros(4, 4), Frame.gray(zeros(2, 2))), 'plane "uv" .* do not nest'),
        (lambda: Frame.nv12(zeros(4, 4), zeros(2, 4), matrix="709"), 'did you mean "bt709"'),
        (lambda: Frame.rgb(zeros(4, 4)), "3 channel"),
        (lambda: Frame.gray(zeros(0, 4)), r"got uint8 \[0,4\]"),
        (lambda: Frame.encoded(b"GIF89a"), "expected JPEG or PNG"),
        (lambda: Frame.encoded(b""), "expected JPEG or PNG"),
        (lambda: Frame.encoded("cat.jpg"), "expected bytes"),
        (lambda: Frame.from_buffer(bytes(22), "nv12", 5, 3), 'plane "uv" needs 27 bytes, .* has 22'),
        (lambda: Frame.from_buffer(bytes(99), "rgb", 4, 2, stride=8), "stride must be at least 12"),
        (lambda: Frame.from_buffer(bytes(99), "i420", 4, 4, padded_height=2), "padded_height"),
        (lambda: Frame.gray(zeros(4, 4)).crop(1, 1, 4, 1), "outside the 4x4"),
        (lambda: Frame.gray(zeros(4, 4)).crop(0, 0, 2, 2).crop(1, 1, 2, 1), "outside the 2x2"),
        (lambda: Frame.gray(zeros(4, 4)).crop(-1, 0, 2, 2), "crop x must be at least 0"),
        (lambda: Frame.gray(zeros(4, 4)).crop(0, 0, 0, 2), "crop width"),
        (lambda: Frame.gray(zeros(4, 4)).crop(0.5, 0, 2, 2), "whole number"),
    ],
)
def test_a_fault_names_its_plane_or_argument(make, text):
    with pytest.raises(InferenceError, match=text) as caught:
        make()
    assert caught.value.code == "invalid_input"


@pytest.mark.parametrize("format", ["nv12", "i420"])
def test_a_padded_buffer_gives_the_same_request_as_its_planes(format):
    data = np.random.default_rng(0).integers(0, 256, 16 * 12, np.uint8)
    y, chroma = data[:128].reshape(8, 16)[:5, :7], data[128:]
    if format == "nv12":
        planes = Frame.nv12(y, chroma.reshape(4, 16)[:3, :8])
    else:
        planes = Frame.i420(y, *chroma.reshape(2, 4, 8)[:, :3, :4])

    buffer = Frame.from_buffer(data.tobytes(), format, 7, 5, stride=16, padded_height=8)

    assert pack_value("x", buffer, None) == pack_value("x", planes, None)


def test_crops_are_views_and_compose():
    pixels = zeros(6, 6)
    crop = Frame.gray(pixels).crop(x=1, y=2, width=5, height=4).crop(np.int64(2), 1, 2, 1)
    pixels[3, 3:5] = 7, 9

    assert (crop.format, crop.width, crop.height) == ("gray", 2, 1)
    assert pack_value("x", crop, None)[1] == bytes([7, 9])


def test_boxes_map_back_through_a_letterboxed_crop():
    transform = Transform(source=(100, 50, 1280, 720), target=(0, 140, 640, 360))

    assert transform.to_source([[0, 0, 320, 320]]).tolist() == [[100, 50, 740, 410]]
    assert transform.to_source([0, 0], clip=False).tolist() == [100, -230]
    assert transform.to_source(np.empty((0, 4))).shape == (0, 4)
    with pytest.raises(ValueError, match="pairs"):
        transform.to_source([[0, 0, 1, 1, 0.9]])


def test_frames_and_readers_load_no_heavy_library():
    code = (
        "import sys, inferlane.files, inferlane_schemas.arrays.inputs, inferlane_worker.images.preparer\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout

    assert not {"cv2", "PIL", "av", "onnx", "onnxruntime"} & set(loaded.split())
