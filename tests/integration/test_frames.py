"""Frames, crops, lists and top-k through a service, against references made without it."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from inferlane import Frame, Transform
from tests.support.graphs import assert_same, parse, save
from tests.support.images import distance, noise, saved
from tests.support.models import affine, echo
from tests.support.rig import Rig
from tests.support.service import codes, fails, serve, until

MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
# Levels for black, from black to white, and across the chroma.
LEVELS = {"limited": (16, 219, 224), "full": (0, 255, 255)}
BARS = np.array([[r, g, b] for r in (191, 0) for g in (191, 0) for b in (191, 0)])


def small(rows="N"):
    return echo("uint8", f"[{rows},12,16,3]")


MODELS = {
    "puppet": affine(),
    "own_size": echo("uint8", "[N,H,W,3]"),
    "small": (small(), {"max_batch": 8}),
    "together": (small(), {"max_batch": 4, "max_wait_ms": 60_000}),
    "fixed_1": small(1),
    "fixed_4": small(4),
    "padded": (small(), {"batch_sizes": [4], "batch_strategy": "upper"}),
    "unbatched": (small(), {"batching": "off"}),
    "normalised": (
        echo("float", "[N,3,12,16]"),
        {"images": {"x": {"color": "bgr", "mean": MEAN, "std": STD}}},
    ),
    "letterbox": (echo("uint8", "[N,32,32,3]"), {"images": {"x": {"resize": "letterbox"}}}),
    "centre": (echo("uint8", "[N,32,32,3]"), {"images": {"x": {"resize": "center_crop"}}}),
    "weighted": parse(
        """(float[N,1,12,16] image, float[N,1,1,1] gain) => (float[N,1,12,16] y) { y = Mul(image, gain) }"""
    ),
    "scores": echo(),
}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("frames"))


@pytest.fixture(scope="module")
def service(rig):
    with rig.serve(MODELS, worker_timeout_s=60, client_timeout_s=60) as service:
        yield service


@pytest.fixture(scope="module")
def client(service):
    with service.client() as client:
        yield client


def to_yuv(rgb, matrix="bt601", range="limited"):
    """The standards' own equations. Chroma comes from the first pixel of each 2x2."""
    (red, blue), (black, luma_span, chroma_span) = WEIGHTS[matrix], LEVELS[range]
    rgb = rgb / 255
    y = rgb @ [red, 1 - red - blue, blue]
    u, v = (128 + chroma_span * (rgb[..., c] - y) / (2 - 2 * w) for c, w in ((2, blue), (0, red)))
    return [plane.round().astype(np.uint8) for plane in (black + luma_span * y, u[::2, ::2], v[::2, ::2])]


def picture(seed=0):
    """48x64 pixels in blocks of 2x2, which subsampled chroma keeps."""
    return noise(24, 32, 3, seed=seed).clip(1, 254).repeat(2, axis=0).repeat(2, axis=1)


def nv12(rgb):
    y, u, v = to_yuv(rgb)
    return Frame.nv12(y, np.dstack([u, v]))


def png(rgb):
    return Frame.encoded(saved(Image.fromarray(rgb), "PNG"))


KINDS = {
    "nv12": nv12,
    "i420": lambda rgb: Frame.i420(*to_yuv(rgb)),
    "rgb": Frame.rgb,
    "bgr": lambda rgb: Frame.bgr(rgb[..., ::-1]),
    "png": png,
}


def assert_pixels(got, expected, kind="rgb"):
    assert distance(got, np.asarray(expected)) <= (2 if kind in ("nv12", "i420") else 0)


def cut(rgb, x, y, width, height):
    return rgb[y : y + height, x : x + width]


def batch_sizes(rig, model, since):
    return [run["shape"][0] for run in rig.executions(model)[since:]]


@pytest.mark.parametrize("range", LEVELS)
@pytest.mark.parametrize("matrix", WEIGHTS)
@pytest.mark.parametrize("format", ["nv12", "i420"])
def test_colour_bars_from_a_padded_1080p_buffer(client, format, matrix, range):
    bars = np.tile(BARS.repeat(240, axis=0), (2, 1, 1))
    y, u, v = (plane[0] for plane in to_yuv(bars, matrix, range))
    luma, chroma = noise(1088, 2048), noise(544 * 2048)
    luma[:1080, :1920] = y
    if format == "nv12":
        chroma.reshape(544, 1024, 2)[:540, :960] = np.stack([u, v], axis=1)
    else:
        chroma.reshape(2, 544, 1024)[:, :540, :960] = np.stack([u, v])[:, None]
    data = luma.tobytes() + chroma.tobytes()
    layout = {"stride": 2048, "padded_height": 1088, "matrix": matrix, "range": range}

    got = client.infer("own_size", Frame.from_buffer(data, format, 1920, 1080, **layout))["y"]

    assert got.shape == (1, 1080, 1920, 3)
    assert_pixels(got[0, [0, 1079]], bars, format)
    with fails("invalid_input", "plane"):
        Frame.from_buffer(data[: 1920 * 1620], format, 1920, 1080, **layout)


@pytest.mark.parametrize("kind", KINDS)
def test_frames_and_crops_keep_their_size_and_pixels(client, kind):
    frame = KINDS[kind](rgb := picture())
    boxes = [(0, 0, 64, 48), (1, 1, 5, 3), (2, 3, 8, 7), (63, 47, 1, 1), (33, 10, 31, 38)]

    assert_pixels(client.infer("own_size", frame)["y"], [rgb], kind)
    for box, result in zip(boxes, client.map("own_size", [frame.crop(*box) for box in boxes]), strict=True):
        assert_pixels(result.outputs["y"], [cut(rgb, *box)], kind)
        assert result.transforms == {"x": [Transform(box, (0, 0, *box[2:]))]}


@pytest.mark.parametrize("kind", ["nv12", "png"])
@pytest.mark.parametrize(
    ("model", "allowed"),
    [("small", range(1, 9)), ("fixed_1", [1]), ("fixed_4", [4]), ("padded", [4]), ("unbatched", [37])],
)
def test_many_crops_come_back_in_order(rig, client, model, allowed, kind):
    pictures = [picture(1), picture(2)]
    frames, since = [KINDS[kind](rgb) for rgb in pictures], len(rig.executions(model))
    boxes = [(n * 7 % 48, n * 5 % 36, 16, 12) for n in range(37)]

    (result,) = client.map(model, [[frames[n % 2].crop(*box) for n, box in enumerate(boxes)]])

    assert_pixels(result.outputs["y"], [cut(pictures[n % 2], *box) for n, box in enumerate(boxes)], kind)
    assert [transform.source for transform in result.transforms["x"]] == boxes
    assert set(batch_sizes(rig, model, since)) <= set(allowed)


@pytest.mark.parametrize("model", ["fixed_4", "padded"])
def test_filler_rows_are_not_published(client, model):
    rgb = noise(12, 16, 3)
    (result,) = client.map(model, [Frame.rgb(rgb)])

    assert_pixels(result.outputs["y"], [rgb])
    assert len(result.transforms["x"]) == 1


def test_frames_of_any_kind_share_a_batch_with_plain_tensors(rig, client):
    images, since = [picture(seed)[:12, :16] for seed in range(4)], len(rig.executions("together"))

    results = list(client.map("together", [nv12(images[0]), images[1][None], png(images[2]), [images[3]]]))

    assert batch_sizes(rig, "together", since) == [4]
    assert [bool(result.transforms) for result in results] == [True, False, True, False]
    assert_pixels(np.concatenate([result.outputs["y"] for result in results]), images, "nv12")


def test_a_damaged_jpeg_fails_alone(rig, service, client):
    files = [saved(Image.fromarray(noise(12, 16, 3, seed=seed)), "JPEG", quality=95) for seed in range(5)]
    files[2] = files[2][:-150]
    with rig.halted(service), client.stream("small") as stream:
        for data in files:
            stream.send(Frame.encoded(data))
        until(lambda: service.metric("inferlane_pending_requests") == 6)
    results = list(stream.results())

    assert codes(results) == ["ok", "ok", "invalid_input", "ok", "ok"]
    for data, result in zip(files, results, strict=True):
        if not result.error:
            expected = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[None, ..., ::-1]
            assert distance(result.outputs["y"], expected) <= 2


def test_a_damaged_item_of_a_long_list_is_named(client):
    good = saved(Image.fromarray(picture()), "JPEG")
    with fails("invalid_input", "frame 11"):
        client.infer("small", [Frame.encoded(good[:-300] if n == 11 else good) for n in range(20)])


def test_resizing_colour_order_mean_and_std(client):
    rgb = noise(45, 70, 3)
    expected = (cv2.resize(rgb, (16, 12))[..., ::-1] - np.array(MEAN)) / STD

    got = client.infer("normalised", Frame.rgb(rgb))["y"]

    assert got.dtype == np.float32 and distance(got[0], expected.transpose(2, 0, 1)) <= 1.01 / min(STD)


def test_a_grey_frame_beside_a_tensor_input(client):
    gray, gain = noise(12, 16), np.full((1, 1, 1, 1), 255, np.float32)

    got = client.infer("weighted", {"image": Frame.gray(gray), "gain": gain})["y"]

    assert_same(got, gray[None, None].astype(np.float32))


@pytest.mark.parametrize(
    ("model", "transform"),
    [
        ("letterbox", Transform((101, 51, 128, 64), (0, 8, 32, 16))),
        ("centre", Transform((133, 51, 64, 64), (0, 0, 32, 32))),
    ],
)
def test_producer_and_consumer_map_a_box_back_to_the_frame(service, client, model, transform):
    rgb = np.zeros((200, 300, 3), np.uint8)
    rgb[67:91, 149:181] = 255
    with service.client() as consumer:
        subscription = consumer.subscribe(model, timeout_s=60)
        with client.stream(model, model) as stream:
            stream.send(Frame.rgb(rgb).crop(101, 51, 128, 64))
        results = [*stream.results(), *subscription]

    assert [result.transforms for result in results] == [{"x": [transform]}] * 2
    for result in results:
        rows, columns = np.nonzero(result.outputs["y"][0, ..., 0] > 200)
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert result.transforms["x"][0].to_source(box).tolist() == [149, 67, 181, 91]
        assert result.outputs["y"][0, 0, 0, 0] == (114 if model == "letterbox" else 0)


def test_a_list_is_one_request(client):
    images = noise(3, 12, 16, 3)
    for items in (
        list(images),
        list(images[:, None]),
        [Frame.rgb(image) for image in images],
        Frame.rgb(images),
    ):
        assert_pixels(client.infer("small", items)["y"], images)
    assert client.infer("small", [])["y"].shape == (0, 12, 16, 3)
    assert client.infer("scores", list(np.eye(3, dtype=np.float32)))["y"].tolist() == np.eye(3).tolist()


def test_what_cannot_be_prepared_is_refused_in_its_place(client):
    frame = Frame.rgb(rgb := picture())
    refused = {
        "item 1": [rgb, rgb[1:]],
        "item 2": [frame, frame, nv12(rgb)],
        "do not nest": [[frame]],
        "item 1 becomes 3x3": [frame.crop(0, 0, 2, 2), frame.crop(0, 0, 3, 3)],
        "outside the 64x48 image": png(rgb).crop(60, 0, 5, 5),
    }

    *results, last = client.map("own_size", [*refused.values(), frame])

    for text, result in zip(refused, results, strict=True):
        assert result.error.code == "invalid_input" and text in result.error.message
    assert_pixels(last.outputs["y"], [rgb])
    with fails("invalid_input", "cannot take a frame"):
        client.infer("scores", frame)


def test_only_the_top_travels_and_ties_are_all_kept(client):
    scores = np.float32([[1, 5, 3, 3, 0], [9, 8, 7, 6, 5]])
    futures = [client.submit("scores", scores, top=top) for top in (2, None, 1)]
    two, whole, one = (future.result() for future in futures)

    assert two.keys() == {"index", "score"} and two["index"].tolist() == [[1, 2, 3], [0, 1, -1]]
    np.testing.assert_array_equal(two["score"], [[5, 3, 3], [9, 8, np.nan]])
    assert whole["y"].tolist() == scores.tolist() and one["index"].tolist() == [[1], [0]]


def test_the_top_of_more_crops_than_a_batch_holds(client):
    gray = np.zeros((12, 16 * 20), np.uint8)
    gray[0, np.arange(20) * 16 + np.arange(20) % 16] = 255
    frame = Frame.gray(gray)

    (result,) = client.map("small", [[frame.crop(16 * n, 0, 16, 12) for n in range(20)]], top=1)

    assert result.outputs["index"].tolist() == [[n % 16 * 3 + c for c in range(3)] for n in range(20)]
    assert len(result.transforms["x"]) == 20


def test_tensors_serve_beside_a_file_that_does_not_fit_and_frames_once_it_is_mended(tmp_path):
    def write(size):
        settings = {"image_processor_type": "ViTImageProcessor", "size": size, "image_mean": [0.5, 0.4, 0.3]}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))

    write(9)
    white, tensor = Frame.rgb(np.full((20, 30, 3), 255, np.uint8)), np.ones((1, 3, 8, 8), np.float32)
    with serve(save(echo("float", "[N,3,8,8]"), tmp_path)) as service, service.client() as client:
        refused, served = client.map("model", [white, tensor])
        assert refused.error.code == "invalid_input" and "preprocessor_config.json" in refused.error.message
        assert_same(served.outputs["y"], tensor)

        write(8)
        until(lambda: not next(iter(client.map("model", [white]))).error)
        assert client.infer("model", white)["y"][0, :, 0, 0] == pytest.approx([1, 1.2, 1.4], 1e-5)
