import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from inferlane import Frame
from inferlane import Transform as Mapper
from tests.support.images import distance, noise, planned, prepared

Y, U, V = noise(23, 31).clip(16, 235), noise(12, 16, seed=1), noise(12, 16, seed=2)
FRAMES = [Frame.nv12(Y, np.dstack([U, V])), Frame.i420(Y, U, V), Frame.bgr(noise(23, 31, 3)), Frame.gray(Y)]


@st.composite
def boxes(draw):
    x, y = draw(st.integers(0, 30)), draw(st.integers(0, 22))
    return x, y, draw(st.integers(1, 31 - x)), draw(st.integers(1, 23 - y))


@pytest.mark.parametrize(
    ("yuv", "options"),
    [((81, 90, 240), {}), ((63, 102, 240), {"matrix": "bt709"}), ((76, 85, 255), {"range": "full"})],
)
def test_matrix_and_range_travel_with_the_frame(yuv, options):
    planes = [np.full((side, side), value, np.uint8) for side, value in zip((4, 2, 2), yuv, strict=True)]

    assert distance(prepared(Frame.i420(*planes, **options))[0, 0, 0], np.array([255, 0, 0])) <= 1


def test_nv12_matches_opencv():
    data = noise(36, 32).clip(16, 235)

    ours = prepared(Frame.from_buffer(data, "nv12", 32, 24))[0]

    assert distance(ours, cv2.cvtColor(data, cv2.COLOR_YUV2RGB_NV12)) <= 1


@given(st.sampled_from(FRAMES), boxes())
def test_a_crop_is_exactly_that_part_of_the_whole(frame, box):
    x, y, width, height = box

    np.testing.assert_array_equal(
        prepared(frame.crop(*box)), prepared(frame)[:, y : y + height, x : x + width]
    )


@given(
    st.sampled_from(FRAMES), st.lists(boxes(), min_size=1, max_size=4), st.sampled_from(["linear", "area"])
)
def test_crops_in_a_list_equal_crops_sent_alone(frame, boxes, interpolation):
    crops = [frame.crop(*box) for box in boxes]
    options = {"shape": ("N", 3, 6, 8), "interpolation": interpolation}

    np.testing.assert_array_equal(prepared(crops, **options), [prepared(c, **options)[0] for c in crops])


@pytest.mark.parametrize(
    "box", [(0, 0, 64, 64), (0, 0, 40, 40), (1, 3, 60, 60), (2, 1, 61, 59), (5, 7, 9, 11)]
)
@pytest.mark.parametrize("interpolation", ["linear", "area"])
def test_resizing_planes_first_keeps_chroma_in_place(box, interpolation):
    # So steep that chroma one pixel out of place is off by 5 levels.
    ramp = np.tile(np.arange(32, dtype=np.uint8) * 6 + 32, (32, 1))
    frame = Frame.i420(np.full((64, 64), 128, np.uint8), ramp, ramp.T).crop(*box)
    options = {"shape": ("N", 15, 15, 3), "interpolation": interpolation}

    ours, converted_first = prepared(frame, **options), prepared(Frame.rgb(prepared(frame)), **options)

    error = ours.astype(int) - converted_first
    assert np.abs(error).max() <= 7
    assert np.abs(error.mean(axis=(0, 1, 2))).max() < 1


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int16", "int64"])
@pytest.mark.parametrize("shape", [("N", 3, 5, 7), ("N", 5, 7, 3)])
def test_colour_mean_std_dtype_and_layout(dtype, shape):
    rgb, mean, std = noise(5, 7, 3), [128, 120, 110], [1, 2, 4]
    expected = (rgb[None, :, :, ::-1] - np.array(mean)) / std

    out = prepared(Frame.rgb(rgb), shape, dtype, color="bgr", mean=mean, std=std)

    expected = expected.transpose(0, 3, 1, 2) if shape[1] == 3 else expected
    np.testing.assert_array_equal(out, np.rint(expected) if "int" in dtype else expected)


def test_without_a_table_floats_are_rgb_from_0_to_1():
    rgb = noise(4, 4, 3)

    out = prepared(Frame.bgr(rgb[..., ::-1]), ("N", 3, 4, 4), "float32")

    np.testing.assert_allclose(out[0], rgb.transpose(2, 0, 1) / 255, atol=1e-6)


@pytest.mark.parametrize("shape", [("N", 1, 2, 2), ("N", 2, 2, 1)])
def test_an_input_of_one_channel_gets_luma(shape):
    red = np.full((2, 2, 3), (255, 0, 0), np.uint8)
    yuv = Frame.nv12(np.full((2, 2), 81, np.uint8), np.array([[90, 240]], np.uint8))

    for frame in (Frame.rgb(red), Frame.bgr(red[..., ::-1]), yuv):
        assert prepared(frame, shape).ravel().tolist() == [76] * 4


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "center_crop"])
def test_the_transform_leads_back_to_the_source(resize):
    pixels = np.zeros((400, 600), np.uint8)
    pixels[150:210, 260:340] = 255
    preparer, payload = planned(Frame.gray(pixels).crop(101, 81, 400, 200), ("N", 1, 100, 100), resize=resize)
    out = np.empty(preparer.shape, preparer.dtype)

    (transform,) = preparer.write(payload, out)

    ys, xs = np.nonzero(out[0, 0] > 128)
    found = Mapper(astuple(transform.source), astuple(transform.target)).to_source(
        [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
    )
    np.testing.assert_allclose(found, [260, 150, 340, 210], atol=2)
    assert (out[0, 0, :25] == 114).all() == (out[0, 0, 75:] == 114).all() == (resize == "letterbox")


def test_crop_fraction_keeps_the_middle():
    pixels = noise(16, 20, 3)

    out = prepared(Frame.rgb(pixels), ("N", 14, 14, 3), resize="center_crop", crop_fraction=0.875)

    np.testing.assert_array_equal(out[0], pixels[1:15, 3:17])


@pytest.mark.parametrize("side", [4, 8, 16, 32])
def test_preparing_leaves_the_senders_planes_as_they_were(side):
    frame = Frame.i420(noise(16, 16), noise(8, 8), noise(8, 8))
    preparer, payload = planned(frame, ("N", 3, side, side))
    writable = bytearray(payload)

    preparer.write(writable, np.empty(preparer.shape, preparer.dtype))

    assert writable == payload
