"""A model's own files say how its frames are prepared.

The sizes and crops that are expected here are those of transformers 4.57, timm 1.0 and ultralytics 8.4.
"""

import json
import sys

import cv2
import msgspec
import numpy as np
import pytest
from onnx import helper
from PIL import Image

from inferlane import Frame
from inferlane_cli.output.model_summary import describe_model
from inferlane_schemas.config.tables import ImageConfig
from inferlane_schemas.errors import InferenceError, SetupError
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.models.files.reading import model_files
from tests.support.graphs import load, parse
from tests.support.images import noise, saved, served_frames, served_with

PREPROCESSOR, CONFIG = "preprocessor_config.json", "config.json"
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
VALUES = {"image_mean": MEAN, "image_std": STD}
VIT = {"image_processor_type": "ViTImageProcessor", "size": 8, **VALUES}
CONVNEXT = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 28, "resample": 3, **VALUES}
DETR = {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 40, "longest_edge": 70}}
TIMM = {"input_size": [3, 28, 28], "crop_pct": 0.875, "test_input_size": [3, 36, 36], "test_crop_pct": 1.0}
YOLO = {"author": "Ultralytics", "task": "detect", "stride": "32", "imgsz": "[96, 128]"}
PIXELS = noise(61, 90, 3)
WHITE = Frame.rgb(np.full((20, 30, 3), 255, np.uint8))


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def by_pillow(resized, corner, crop, resample, mean=MEAN, std=STD):
    picture = np.asarray(Image.fromarray(PIXELS).resize(resized, resample))
    picture = picture[corner[1] :, corner[0] :][: crop[1], : crop[0]]
    return ((picture / 255 - mean) / std).transpose(2, 0, 1)[None]


def assert_close(got, expected):
    """Within the rounding between Pillow's two passes. On noise, a shift of one pixel is fifty times that."""
    assert got.shape == expected.shape
    assert np.abs(got - expected).mean() < 0.5 / 255 / 0.225


def named(processor, **settings):
    return {PREPROCESSOR: {"image_processor_type": processor, **VALUES, **settings}}


@pytest.mark.parametrize(
    ("files", "steps"),
    [
        ({PREPROCESSOR: VIT}, ((8, 8), (0, 0), (8, 8), 2)),
        ({PREPROCESSOR: {"size": 8}, CONFIG: {"model_type": "vit"}}, ((8, 8), (0, 0), (8, 8), 2, 0.5, 0.5)),
        ({"processor_config.json": {"image_processor": VIT}}, ((8, 8), (0, 0), (8, 8), 2)),
        ({PREPROCESSOR: CONVNEXT}, ((47, 32), (9, 2), (28, 28), 3)),
        ({PREPROCESSOR: CONVNEXT | {"size": 384}}, ((384, 384), (0, 0), (384, 384), 3)),
        (named("DeiTImageProcessor", size=32, crop_size=28), ((32, 32), (2, 2), (28, 28), 3)),
        (named("CLIPImageProcessorFast", size=32, crop_size=[20, 30]), ((47, 32), (8, 6), (30, 20), 3)),
        ({PREPROCESSOR: DETR}, ((59, 40), (0, 0), (59, 40), 2)),
        (named("DetrFeatureExtractor", size=50, max_size=70), ((70, 47), (0, 0), (70, 47), 2)),
        (named("YolosImageProcessor", size=40), ((48, 32), (0, 0), (48, 32), 2)),
        (
            named("RTDetrImageProcessor", size={"height": 16, "width": 24}),
            ((24, 16), (0, 0), (24, 16), 2, 0, 1),
        ),
        ({CONFIG: {"pretrained_cfg": TIMM}}, ((47, 32), (10, 2), (28, 28), 3)),
        ({CONFIG: TIMM | {"architecture": "x", "crop_mode": "squash"}}, ((32, 32), (2, 2), (28, 28), 3)),
    ],
)
def test_frames_are_prepared_as_the_files_say(files, steps, tmp_path):
    replica = served_with(write(tmp_path, files))

    for frame in (Frame.rgb(PIXELS), Frame.encoded(saved(Image.fromarray(PIXELS), "PNG"))):
        assert_close(served_frames(replica, frame), by_pillow(*steps))


def test_a_timm_export_at_its_test_size_gets_the_test_crop(tmp_path):
    replica = served_with(write(tmp_path, {CONFIG: {"pretrained_cfg": TIMM}}), "float[N,3,36,36]")

    assert_close(served_frames(replica, Frame.rgb(PIXELS)), by_pillow((53, 36), (8, 0), (36, 36), 3))


def test_mobilevit_gets_blue_first(tmp_path):
    replica = served_with(write(tmp_path, named("MobileViTImageProcessor", size=8, crop_size=8)))
    red = Frame.rgb(np.full((9, 9, 3), (255, 0, 0), np.uint8))

    np.testing.assert_allclose(served_frames(replica, red)[0, :, 0, 0], [0, 0, 1], atol=1e-6)


@pytest.mark.parametrize(
    ("declared", "metadata", "picture", "bars"),
    [
        ("float[N,3,96,128]", YOLO, (128, 43), (26, 27)),
        ("float[N,3,H,W]", YOLO, (128, 43), (10, 11)),
        ("float[N,3,H,W]", YOLO | {"head": "RTDETRDecoder"}, (128, 96), (0, 0)),
    ],
)
def test_an_ultralytics_detector_gets_its_letterbox(declared, metadata, picture, bars, tmp_path):
    pixels = PIXELS[:30]
    expected = np.pad(cv2.resize(pixels, picture), (bars, (0, 0), (0, 0)), constant_values=114) / 255

    got = served_frames(served_with(tmp_path, declared, metadata), Frame.rgb(pixels))

    np.testing.assert_allclose(got[0].transpose(1, 2, 0), expected, atol=1e-6)


def test_crops_of_different_shapes_get_the_whole_letterbox(tmp_path):
    crops = [Frame.rgb(PIXELS).crop(0, 0, 90, 20), Frame.rgb(PIXELS).crop(0, 0, 20, 60)]

    assert served_frames(served_with(tmp_path, metadata=YOLO), crops).shape == (2, 3, 96, 128)


def test_an_ultralytics_classifier_gets_the_middle(tmp_path):
    replica = served_with(tmp_path, metadata=YOLO | {"task": "classify", "imgsz": "[32, 32]"})

    assert_close(served_frames(replica, Frame.rgb(PIXELS)), by_pillow((47, 32), (8, 0), (32, 32), 2, 0, 1))


@pytest.mark.parametrize(
    ("table", "steps"),
    [
        (
            {},
            "resize the shorter edge to 32, crop the middle 28x28, antialiased cubic, rgb, mean [123.675",
        ),
        ({"interpolation": "linear"}, "crop the middle 28x28, linear, rgb, mean [123.675"),
        ({"width": 16, "height": 12}, "center_crop 0.875 to 16x12, antialiased cubic"),
        ({"resize": "stretch"}, "stretch to 28x28, antialiased cubic"),
        ({"std": 255}, "rgb, mean 0, std 255"),
        ({"color": "bgr"}, "bgr, mean [103.53, 116.28, 123.675], std [57.375, 57.12, 58.395]"),
    ],
)
def test_a_table_wins_key_by_key(table, steps, tmp_path):
    images = {"pixel_values": ImageConfig(**table)}

    [shown] = served_with(write(tmp_path, {PREPROCESSOR: CONVNEXT}), images=images).info().preparations

    assert steps in shown.steps
    assert shown.origin == f"the images table over {PREPROCESSOR}"


def test_a_size_in_a_table_keeps_the_letterbox(tmp_path):
    replica = served_with(tmp_path, metadata=YOLO, images={"pixel_values": ImageConfig(width=64, height=64)})

    assert served_frames(replica, WHITE)[0, 0, [0, 32], 0] == pytest.approx([114 / 255, 1])


@pytest.mark.parametrize(
    ("files", "metadata", "declared", "text"),
    [
        ({PREPROCESSOR: VIT | {"size": 9}}, {}, "", r"images of 9x9, but the input is float32 \[N,3,8,8\]"),
        ({PREPROCESSOR: DETR}, {}, "", "needs a free width and height"),
        ({PREPROCESSOR: VIT}, {}, "float[N,1,8,8]", "mean has 3 values for 1 channel"),
        ({PREPROCESSOR: VIT}, {}, "uint8[N,3,8,8]", "but the input is uint8"),
        ({PREPROCESSOR: VIT | {"do_rescale": False}}, {}, "", "for pixels from 0 to 1"),
        ({PREPROCESSOR: VIT | {"do_resize": False}}, {}, "", "do_resize is false"),
        ({PREPROCESSOR: VIT | {"resample": 5}}, {}, "", "resample is 5"),
        ({PREPROCESSOR: VIT | {"size": "big"}}, {}, "", "got `str` .*size"),
        ({PREPROCESSOR: VIT | {"image_std": 0}}, {}, "", "std cannot be 0"),
        (named("SamImageProcessor"), {}, "", 'its processor, "SamImageProcessor"'),
        (named("CLIPImageProcessor", size=6, crop_size=8), {}, "", "needs padding"),
        ({PREPROCESSOR: DETR | {"pad_size": 80}}, {}, "float[N,3,H,W]", "pad_size"),
        ({PREPROCESSOR: {"size": 8}}, {}, "", "no image_processor_type"),
        ({PREPROCESSOR: '{"size": 8,'}, {}, "", f"{PREPROCESSOR}: it is not valid JSON"),
        ({CONFIG: "{"}, {}, "", f"{CONFIG}: it is not valid JSON"),
        ({CONFIG: ""}, {}, "", f"{CONFIG}: it is empty"),
        ({CONFIG: {"model_type": "vit"}}, {}, "", f"{PREPROCESSOR} is missing"),
        ({CONFIG: {"pretrained_cfg": TIMM | {"crop_mode": "border"}}}, {}, "", 'crop_mode "border"'),
        ({}, YOLO, "", "Ultralytics metadata: it makes images of 128x96"),
        ({}, YOLO | {"imgsz": "exit()"}, "", r'its imgsz, "exit\(\)"'),
        ({}, YOLO | {"imgsz": "8", "task": "dream"}, "", 'task "dream"'),
    ],
)
def test_what_cannot_be_followed_refuses_frames_until_a_table_settles_it(
    files, metadata, declared, text, tmp_path
):
    arguments = (write(tmp_path, files), declared or "float[N,3,8,8]", metadata)
    replica = served_with(*arguments)

    with pytest.raises(InferenceError, match=f'invalid_input: .*takes no frames: .*{text}.*"pixel_values"'):
        served_frames(replica, WHITE)
    [shown] = replica.info().preparations
    assert shown.refusal and not shown.steps
    settled = served_with(*arguments, images={"pixel_values": ImageConfig(width=8, height=8)})
    assert served_frames(settled, WHITE).shape[2:] == (8, 8)


def test_a_table_that_settles_the_size_keeps_the_files_mean_and_std(tmp_path):
    table = {"pixel_values": ImageConfig(resize="stretch")}
    replica = served_with(write(tmp_path, {PREPROCESSOR: DETR}), "float[N,3,8,8]", images=table)

    assert served_frames(replica, WHITE)[0, :, 0, 0] == pytest.approx((1 - np.array(MEAN)) / STD, 1e-5)


def test_a_file_speaks_only_of_an_input_that_it_can_mean(tmp_path):
    def origins(first, second):
        text = f"(float[N,3,8,8] {first}, float[N,3,8,8] {second}, float[N,4] k) => (float[N,3,8,8] y)"
        info = ModelReplica(load(parse(f"{text} {{ y = Add({first}, {second}) }}"), tmp_path)).info()
        return ["refused" if each.refusal else each.origin for each in info.preparations]

    write(tmp_path, {CONFIG: {"port": 8000}})
    assert origins("left", "right") == ["the defaults", "the defaults"]
    write(tmp_path, {PREPROCESSOR: VIT})
    assert origins("mask", "pixel_values") == ["the defaults", PREPROCESSOR]
    assert origins("left", "right") == ["refused", "refused"]


def test_without_the_vision_extra_such_a_model_still_loads(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "inferlane_worker.images.pixels", raising=False)
    monkeypatch.setitem(sys.modules, "cv2", None)

    replica = served_with(write(tmp_path, {PREPROCESSOR: VIT}))

    with pytest.raises(InferenceError, match=r"inferlane\[vision\]"):
        served_frames(replica, WHITE)


def test_a_model_that_runs_only_at_its_makers_size_is_tried_at_that_size(tmp_path):
    model = parse("(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Reshape(x, s) }", s=[0, 3, 20, 24])

    loaded = load(model, write(tmp_path, {PREPROCESSOR: VIT | {"size": [20, 24]}}))

    assert loaded.samples[0]["x"].shape == (1, 3, 20, 24)


def test_side_files_are_listed_and_count_in_the_version(tmp_path):
    inner = write(tmp_path / "onnx", {})
    listed, states = None, []
    for folder, files in [
        (inner, {}),
        (tmp_path, {PREPROCESSOR: VIT}),
        (tmp_path, {PREPROCESSOR: VIT | {"size": 9}}),
        (tmp_path, {CONFIG: {}}),
        (inner, {PREPROCESSOR: VIT}),
    ]:
        write(folder, files)
        info = served_with(inner).info()
        listed = listed or model_files(inner / "model.onnx")
        assert {folder / name for name in files} <= set(listed)
        states.append((info.version, info.preparations[0].origin))

    versions, origins = zip(*states, strict=True)
    assert len(set(versions)) == len(versions)
    assert origins == ("the defaults", *[f"../{PREPROCESSOR}"] * 3, PREPROCESSOR)


def test_files_above_any_other_folder_are_not_read(tmp_path):
    replica = served_with(write(write(tmp_path, {PREPROCESSOR: VIT}) / "models", {}))

    assert replica.info().preparations[0].origin == "the defaults"


@pytest.mark.parametrize(
    ("table", "right"),
    [
        (
            {"mean": MEAN, "std": STD},
            r"mean = \[123.675, 116.28, 103.53\] and std = \[58.395, 57.12, 57.375\]",
        ),
        ({"mean": 0.5, "std": 0.5}, "mean = 127.5 and std = 127.5"),
        ({"mean": 0.5}, "mean = 127.5 and std = 255"),
        ({"mean": 120, "std": 0.2}, "mean = 120 and std = 51"),
    ],
)
def test_mean_and_std_for_pixels_from_0_to_1_are_refused_with_the_right_numbers(table, right, tmp_path):
    with pytest.raises(SetupError, match=f"write {right}$"):
        served_with(tmp_path, images={"pixel_values": ImageConfig(**table)})


@pytest.mark.parametrize(
    ("declared", "table", "white"),
    [
        ("float[N,3,H,W]", {"mean": 0, "std": 1}, 255),
        ("float[N,3,H,W]", {"std": 1 / 257}, 65535),
        ("int16[N,3,H,W]", {"mean": 128, "std": 0.5}, 254),
    ],
)
def test_small_numbers_that_can_be_meant_are_followed(declared, table, white, tmp_path):
    replica = served_with(tmp_path, declared, images={"pixel_values": ImageConfig(**table)})

    assert served_frames(replica, WHITE).max() == pytest.approx(white)


def classifier(folder, config=None, metadata=None, classes=3):
    model = parse(f"(float[N,{classes}] x) => (float[N,{classes}] y) {{ y = Relu(x) }}")
    helper.set_model_props(model, metadata or {})
    return ModelReplica(load(model, write(folder, {CONFIG: config} if config else {}))).info()


@pytest.mark.parametrize(
    ("config", "metadata", "labels", "note"),
    [
        ({"id2label": {"2": "c", "0": "a"}}, {}, ("a", "", "c"), ""),
        ({"id2label": {"0": "a", "1": "b"}, "architectures": ["DetrForObjectDetection"]}, {}, ("a", "b"), ""),
        ({"id2label": {"0": "LABEL_0", "1": "LABEL_1"}}, {}, (), ""),
        ({"id2label": {"0": "a", "1": "b"}}, {}, (), "names 2 classes, but the outputs are [1, 3]"),
        ({"id2label": {"cat": "0"}}, {}, (), "no labels from config.json"),
        ({"id2label": {"99999999999": "a"}}, {}, (), "class numbers"),
        ({"id2label": {"2": "\ud800"}}, {}, ("", "", "?"), ""),
        (
            {"pretrained_cfg": TIMM, "label_names": ["n1", "n2", "n3"], "label_descriptions": {"n2": "elm"}},
            {},
            ("n1", "elm", "n3"),
            "",
        ),
        ({}, YOLO | {"names": "{0: 'ash', 1: \"o'ak\", 2: '榆'}"}, ("ash", "o'ak", "榆"), ""),
        ({}, YOLO | {"names": "open('x')"}, (), "its names"),
    ],
)
def test_labels_come_from_the_model_or_its_folder(config, metadata, labels, note, tmp_path):
    info = classifier(tmp_path, config, metadata)

    assert (info.labels, dict(info.metadata)) == (labels, metadata)
    assert note in "".join(info.notes) and bool(info.notes) == bool(note)


def test_many_classes_and_long_metadata_keep_the_description_small(tmp_path):
    names = {index: f"class number {index}" for index in range(21_843)}

    info = classifier(tmp_path, metadata=YOLO | {"names": repr(names)}, classes=len(names))

    assert len(msgspec.msgpack.encode(info)) < 1000
    assert (info.labels, dict(info.metadata)) == ((), YOLO)
    assert "21843 labels" in info.notes[0] and '"names"' in info.notes[1]


def test_check_and_status_show_the_preparation_and_its_origin(tmp_path):
    def lines(**arguments):
        return describe_model(msgspec.to_builtins(served_with(tmp_path, **arguments).info()))[2:-1]

    assert lines(metadata=YOLO | {"names": "['ash', 'elm', 'oak']"}) == [
        "  frames  pixel_values: letterbox within 128x96, to a multiple of 32, fill 114, linear, rgb, "
        "mean 0, std 255; from the Ultralytics metadata",
        '  labels  3: "ash", "elm", ...',
    ]
    assert lines(declared="float[N,3,8,8]", metadata=YOLO)[0].startswith(
        "  frames  pixel_values: refused: the Ultralytics metadata: it makes images of 128x96"
    )
