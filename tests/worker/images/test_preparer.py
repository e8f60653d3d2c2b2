import sys

import numpy as np
import pytest

from inferlane import Frame
from inferlane_schemas.config.tables import ImageConfig
from inferlane_schemas.config.toml import load_config
from inferlane_schemas.errors import InferenceError, SetupError
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.images.preparer import check_images
from tests.support.images import noise, planned, prepared

FRAME = Frame.rgb(noise(50, 90, 3))


@pytest.mark.parametrize(
    ("declared", "config", "shape"),
    [
        (("N", 3, 8, 6), {}, (1, 3, 8, 6)),
        ((1, 8, 6, 3), {}, (1, 8, 6, 3)),
        (("N", 1, 8, 3), {}, (1, 1, 8, 3)),
        (("N", 3, "H", "W"), {}, (1, 3, 50, 90)),
        (("N", 3, "H", "W"), {"width": 7, "height": 5}, (1, 3, 5, 7)),
        (("N", 3, "H", "W"), {"multiple_of": 32}, (1, 3, 64, 96)),
        (("N", 3, 10, "W"), {}, (1, 3, 10, 18)),
        (("N", 8, 6, "C"), {}, (1, 8, 6, 3)),
        (None, {}, (1, 3, 50, 90)),
        (None, {"layout": "nhwc", "color": "gray"}, (1, 50, 90, 1)),
    ],
)
def test_size_and_layout_come_from_the_model_where_it_fixes_them(declared, config, shape):
    preparer, _ = planned(FRAME, declared, "float32", **config)

    assert (preparer.rows, preparer.dtype, preparer.shape) == (1, "float32", shape)


def test_a_package_can_be_written_in_parts_into_slices_of_a_buffer():
    pixels = noise(3, 4, 6, 3)
    batch = Frame.rgb(pixels[:2])
    preparer, payload = planned([batch, Frame.rgb(pixels[2]), batch])
    buffer = np.zeros((7, 4, 6, 3), np.uint8)

    transforms = preparer.write(payload, buffer[1:3]) + preparer.write(
        memoryview(payload), buffer[3:6], first=2
    )

    np.testing.assert_array_equal(buffer[1:6], pixels[[0, 1, 2, 0, 1]])
    assert len(transforms) == preparer.rows == 5
    assert not buffer[[0, 6]].any()


def test_rows_of_different_sizes_name_the_item():
    with pytest.raises(InferenceError, match="item 1 becomes 5x4 but item 0 becomes 4x4"):
        planned([FRAME.crop(0, 0, 4, 4), FRAME.crop(0, 0, 5, 4)])


def test_a_small_package_cannot_ask_for_unbounded_memory():
    with pytest.raises(InferenceError, match=r"too_large: .* float32 \[4000,3,640,640\]"):
        planned([FRAME] * 4000, ("N", 3, 640, 640), "float32")


def test_a_frame_for_an_input_that_is_no_image_is_refused():
    with pytest.raises(InferenceError, match=r'invalid_input: input "x": .* float32 \[N,784\]'):
        prepared(FRAME, ("N", 784), "float32")


@pytest.mark.parametrize(
    ("name", "config", "text"),
    [
        ("imgae", {}, 'did you mean "image"'),
        ("image", {"width": 9}, "width = 9"),
        ("image", {"color": "gray"}, "1 channel"),
        ("image", {"layout": "nhwc"}, "as nhwc"),
        ("image", {"mean": [1, 2]}, "mean has 2 values for 3"),
        ("image", {"std": [1, 0, 1]}, "std cannot be 0"),
    ],
)
def test_a_table_that_contradicts_the_model_stops_the_load(name, config, text):
    with pytest.raises(SetupError, match=f'model "m" .*{text}'):
        check_images("m", [Port("image", "float32", ("N", 3, 8, 8))], {name: ImageConfig(**config)})


def test_the_table_is_read_from_the_configuration_file(tmp_path):
    path = tmp_path / "serve.toml"
    path.write_text('[models.m]\npath = "m.onnx"\n[models.m.images.x]\nmean = [1, 2.5, 3]\nstd = 255\n')
    assert load_config(path).models["m"].images == {"x": ImageConfig(mean=[1, 2.5, 3], std=255)}

    path.write_text(path.read_text() + 'resize = "centre_crop"')
    with pytest.raises(SetupError, match='did you mean "center_crop"'):
        load_config(path)


def test_without_opencv_the_error_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "inferlane_worker.images.pixels", raising=False)
    monkeypatch.setitem(sys.modules, "cv2", None)

    with pytest.raises(SetupError, match=r"inferlane\[vision\]"):
        check_images("m", [Port("x", "float32", None)], {"x": ImageConfig()})
    with pytest.raises(InferenceError, match=r"inferlane\[vision\]"):
        planned(FRAME)
