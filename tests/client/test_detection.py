"""Each kind's outputs are made from known boxes, by the inverse of its makers' decoding."""

import cv2
import numpy as np
import pytest

from inferlane.detection import decode, nms
from inferlane_gateway.protocols.frigate.rows import asked_for, rows_for

WIDTH, HEIGHT = 96, 64
CELLS = [(s, x, y) for s in (8, 16, 32) for y in range(HEIGHT // s) for x in range(WIDTH // s)]
# Two boxes, one that the first suppresses, and one with too low a score.
FOUND = np.float32(
    [[10, 12, 30, 40, 0.9, 2], [60, 20, 90, 50, 0.7, 0], [11, 12, 31, 40, 0.6, 2], [40, 0, 50, 9, 0.3, 1]]
)
CENTRES, SIZES = (FOUND[:, :2] + FOUND[:, 2:4]) / 2, FOUND[:, 2:4] - FOUND[:, :2]
SCORES = np.eye(3)[FOUND[:, 5].astype(int)] * FOUND[:, 4:5]


def yolo():
    output = np.zeros((1, len(CELLS), 7))
    output[0, 5:9] = np.hstack([CENTRES, SIZES, SCORES])
    return [output.transpose(0, 2, 1)]


def yolo_with_anchors():
    heads = {s: np.zeros((1, 3, 8, HEIGHT // s, WIDTH // s)) for s in (32, 8, 16)}
    anchors = [(8, 1, (19, 36)), (16, 0, (36, 75)), (8, 2, (40, 28)), (32, 0, (142, 110))]
    for (stride, anchor, size), centre, box, scores in zip(anchors, CENTRES, SIZES, SCORES, strict=True):
        x, y = (centre // stride).astype(int)
        offset = (centre / stride - (x, y) + 0.5) / 2
        heads[stride][0, anchor, :, y, x] = [*offset, *np.sqrt(box / size) / 2, 0.95, *scores / 0.95]
    return [head.reshape(1, 24, *head.shape[3:]) for head in heads.values()]


def yolox():
    output = np.zeros((1, len(CELLS), 8))
    for cell, centre, size, scores in zip((27, 107, 124, 3), CENTRES, SIZES, SCORES, strict=True):
        stride, x, y = CELLS[cell]
        output[0, cell] = [*centre / stride - (x, y), *np.log(size / stride), 0.95, *scores / 0.95]
    return [output]


def background(columns):
    """A small box on each cell, as trained heads give where there is nothing."""
    rows = np.zeros((len(CELLS), columns))
    rows[:, :4] = [((x + 0.5) * s, (y + 0.5) * s, s, s) for s, x, y in CELLS]
    return rows


def with_objectness(rows):
    """Class scores are never trained on background, and stay high there."""
    rows[:, 4:] = 1e-4, 0.6, 0.1, 0.3
    rows[5:9] = np.hstack([CENTRES, SIZES, [[0.95]] * 4, SCORES / 0.95])
    return [rows[None]]


def finished(count=300):
    return [np.vstack([FOUND, np.zeros((count - 4, 6))])[None]]


def queries(logits, nothing):
    """Boxes and logits for 100 queries, of which all but the first four find `nothing`."""
    boxes = np.full((100, 4), 0.1)
    boxes[:4] = np.hstack([CENTRES, SIZES]) / [WIDTH, HEIGHT, WIDTH, HEIGHT]
    return [boxes[None], np.vstack([logits, [nothing] * 96])[None]]


def rfdetr():
    shares = SCORES + 1e-6
    return queries(np.log(shares / (1 - shares)), [-7, -4, -8])


def detr():
    """Three classes and "no object" make the logits as wide as the boxes."""
    return queries(np.log(np.hstack([SCORES + 1e-12, 1 - FOUND[:, 4:5]])) + 9, [-3, 1, 0, 8])[::-1]


def yolov6():
    rows = background(8)
    rows[5:9] = np.hstack([CENTRES, SIZES, [[0]] * 4, SCORES])
    rows[:, 4] = 1
    return [rows[None]]


# The kind, the outputs, and whether the makers suppress overlapping boxes.
CASES = {
    "yolov8": ("yolo-generic", yolo(), True),
    "yolov8 transposed": ("yolo-generic", [yolo()[0].transpose(0, 2, 1)], True),
    "yolov8 p6": ("yolo-generic", [np.pad(yolo()[0], [(0, 0), (0, 0), (0, 2)])], True),
    "yolov5": ("yolo-generic", with_objectness(np.tile(background(8), (3, 1))), True),
    "yolov7 with anchors": ("yolo-generic", yolo_with_anchors(), True),
    "yolov10": ("yolo-generic", finished(), False),
    "yolov10 of 50 boxes": ("yolo-generic", finished(50), False),
    "yolox": ("yolox", yolox(), True),
    "yolox in pixels": ("yolox", with_objectness(background(8)), True),
    "yolov6": ("yolox", yolov6(), True),
    "dfine": ("dfine", [FOUND[None, :, 5].astype(np.int64), FOUND[None, :, :4], FOUND[None, :, 4]], False),
    "rfdetr": ("rfdetr", rfdetr(), False),
    "detr": ("detr", detr(), False),
}
YOLONAS = np.insert(FOUND, 0, 0, axis=1)


@pytest.mark.parametrize("case", CASES)
def test_boxes_come_back_for_each_image(case):
    kind, outputs, suppresses = CASES[case]
    batch = {
        str(i): np.concatenate([output, np.zeros_like(output), output]) for i, output in enumerate(outputs)
    }
    first, empty, last = decode(kind, batch, WIDTH, HEIGHT)
    np.testing.assert_allclose([first, last], [FOUND[: 2 if suppresses else 3]] * 2, atol=2e-3)
    assert empty.shape == (0, 6)
    np.testing.assert_allclose(decode(kind, outputs, WIDTH, HEIGHT, max_iou=0.5), [FOUND[:2]], atol=2e-3)


@pytest.mark.parametrize("kind", ["yolo-generic", "yolox", "yolonas", "dfine", "rfdetr", "detr"])
@pytest.mark.parametrize("case", CASES)
def test_a_head_is_refused_as_any_kind_but_its_own(case, kind):
    own, outputs, _ = CASES[case]
    if case == "yolov8 transposed":
        # Only the background tells it from YOLOX's.
        outputs = [np.where(outputs[0].any(axis=2, keepdims=True), outputs[0], background(7))]
    if case == "yolox":
        outputs = [
            np.where(outputs[0].any(axis=2, keepdims=True), outputs[0], [0.5] * 4 + [1e-4] + [0.3] * 3)
        ]
    names = {"rfdetr": ("dets", "labels"), "detr": ("logits", "pred_boxes")}.get(own, "abc")
    named = dict(zip(names, outputs, strict=False))
    if kind == own:
        assert len(decode(kind, named, WIDTH, HEIGHT)[0]) >= 2
    else:
        with pytest.raises(ValueError, match=f"a {kind} model gives"):
            decode(kind, named, WIDTH, HEIGHT)


def extended(*channels):
    """YOLOv8's head with more channels after the classes."""
    return np.concatenate([yolo()[0], np.tile(np.reshape(channels, (1, -1, 1)), len(CELLS))], axis=1)


IN_SHARES = [WIDTH, HEIGHT, WIDTH, HEIGHT]
REFUSED = {
    "pose": ("yolo-generic", extended(40, 20, 0.9), {}, "scores run from 0 to 1, but it has 40"),
    "rotated": ("yolo-generic", extended(-0.5), {}, "but it has -0.5"),
    "rotated by a little": ("yolo-generic", extended(0.5), {"task": "obb"}, 'the task "obb"'),
    "more channels than names": (
        "yolo-generic",
        extended(0.5),
        {"names": "['a', 'b', 'c']"},
        "4 classes.* 3",
    ),
    "segmentation": ("yolo-generic", [extended(0.1), np.zeros((1, 1, 16, 24))], {}, "segmentation"),
    "another size": ("yolo-generic", np.zeros((1, 84, 8400)), {}, "96x64 has 126 cells"),
    "boxes in shares": ("yolo-generic", background(7).T[None] / WIDTH, {}, "not in pixels"),
    "heads of logits": ("yolo-generic", [head - 5 for head in yolo_with_anchors()], {}, "final sigmoid"),
    "rt-detr": ("yolo-generic", finished()[0] / [*IN_SHARES, 1, 1], {}, "RT-DETR"),
    "rt-detr by name": ("yolo-generic", finished(), {"head": "RTDETRDecoder"}, "RT-DETR"),
    "finished centres": ("yolo-generic", np.float32([[[60, 30, 9, 9, 0.9, 1]]]), {}, "not corners"),
    "finished pose": ("yolo-generic", np.zeros((1, 300, 57)), {"end2end": "True"}, r"\[1,300,57\]"),
    "a class beyond the names": ("yolo-generic", finished(), {"names": "{0: 'a', 1: 'b'}"}, "class 2.* 2"),
    "class before score": ("yolonas", YOLONAS[:, [0, 1, 2, 3, 4, 6, 5]], {}, "score and class"),
    "scores first": ("dfine", CASES["dfine"][1][::-1], {}, "in that order"),
    "queries in pixels": ("rfdetr", [rfdetr()[0] * IN_SHARES, rfdetr()[1]], {}, "from 0 to 1"),
    "queries with scores": ("rfdetr", [rfdetr()[0], 1 / (1 + np.exp(-rfdetr()[1]))], {}, "not logits"),
    "text": ("yolonas", np.array([["a"] * 7]), {}, "this one gives"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_other_heads_are_refused_with_the_reason(case):
    kind, outputs, metadata, reason = REFUSED[case]
    with pytest.raises(ValueError, match=reason):
        decode(kind, outputs, WIDTH, HEIGHT, metadata=metadata)


@pytest.mark.parametrize("metadata", [{"end2end": "True"}, [("args", "{'nms': True}")]])
def test_metadata_tells_finished_boxes_from_a_grid_of_as_many(metadata):
    found = decode("yolo-generic", finished(len(CELLS)), WIDTH, HEIGHT, metadata=metadata)
    np.testing.assert_allclose(found, [FOUND[:3]])


def test_yolov5_of_one_class_is_not_taken_for_finished_boxes():
    output = np.zeros((1, 3 * len(CELLS), 6))
    output[0, 7] = 20, 26, 20, 28, 0.9, 1
    np.testing.assert_allclose(decode("yolo-generic", output, WIDTH, HEIGHT), [[[10, 12, 30, 40, 0.9, 0]]])


def test_an_rfdetr_query_can_be_of_two_classes():
    boxes, logits = rfdetr()
    logits[0, 0, 1] = 0
    [found] = decode("rfdetr", {"labels": logits, "dets": boxes}, WIDTH, HEIGHT)
    np.testing.assert_allclose(found, [*FOUND[:3], [*FOUND[0, :4], 0.5, 1]], atol=1e-4)


def test_boxes_are_suppressed_before_they_are_clipped():
    output = np.zeros((1, 5, len(CELLS)))
    output[0, :, :2] = np.transpose([[5, 30, 10, 20, 0.9], [-20, 30, 60, 20, 0.8]])
    [found] = decode("yolo-generic", output, WIDTH, HEIGHT)
    assert found[:, :4].tolist() == [[0, 20, 10, 40]] * 2


def test_yolonas_stops_at_a_negative_class():
    rows = np.vstack([YOLONAS, [0, 0, 0, 5, 5, 1, -1], [0, 0, 0, 5, 5, 1, 1]])
    np.testing.assert_allclose(decode("yolonas", rows, WIDTH, HEIGHT), [FOUND[:3]])
    assert decode("yolonas", np.zeros((0, 7)), WIDTH, HEIGHT)[0].shape == (0, 6)


def for_frigate(kind, outputs):
    """Frigate's rows that hold a detection, in the form of FOUND."""
    rows = rows_for(asked_for(kind), dict(zip("abc", outputs, strict=False)), WIDTH, HEIGHT)
    return rows[rows[:, 1] > 0][:, [3, 2, 5, 4, 1, 0]] * [*IN_SHARES, 1, 1]


def test_frigate_gets_yolonas_unsuppressed_and_the_others_suppressed():
    np.testing.assert_allclose(for_frigate("yolonas", [YOLONAS]), FOUND[:3], atol=1e-4)
    for case in ("yolov5", "yolov10", "dfine", "detr"):
        np.testing.assert_allclose(for_frigate(*CASES[case][:2]), FOUND[:2], atol=1e-4)


def test_frigate_numbers_rfdetr_from_the_second_column(caplog):
    boxes, logits = rfdetr()
    # A better box in the first column, which Frigate has no number for, must not suppress the others.
    logits[0, 0, 0] = 9
    np.testing.assert_allclose(for_frigate("rfdetr", [boxes, logits]), [[10, 12, 30, 40, 0.9, 1]], atol=1e-4)
    assert "first class" in caplog.text


def test_boxes_are_clipped_and_nonsense_is_left_out():
    boxes = np.float32([[[-5, -5, 200, 30], [np.nan, 0, 9, 9], [300, 0, 400, 9]]])
    [found] = decode("dfine", [np.zeros((1, 3)), boxes, np.ones((1, 3))], WIDTH, HEIGHT)
    assert found.tolist() == [[0, 0, WIDTH, 30, 1, 0]]


@pytest.mark.parametrize("kind", ["yolo-generic", "yolox", "yolonas", "dfine", "rfdetr", "detr"])
def test_other_outputs_are_named_in_the_error(kind):
    with pytest.raises(ValueError, match=r"this one gives float32 \[1,1000\]"):
        decode(kind, [np.zeros((1, 1000), np.float32)], WIDTH, HEIGHT)


@pytest.mark.parametrize("seed", range(5))
def test_nms_agrees_with_opencv(seed):
    random = np.random.default_rng(seed)
    sized = np.hstack([random.uniform(0, 100, (300, 2)), random.uniform(5, 40, (300, 2))])
    corners = np.hstack([sized[:, :2], sized[:, :2] + sized[:, 2:]])
    scores, classes = random.uniform(0.1, 1, 300), random.integers(0, 3, 300)
    assert nms(corners, scores).tolist() == list(cv2.dnn.NMSBoxes(sized.tolist(), scores.tolist(), 0, 0.4))
    expected = cv2.dnn.NMSBoxesBatched(sized.tolist(), scores.tolist(), classes.tolist(), 0, 0.4)
    assert nms(corners, scores, classes=classes, limit=50).tolist() == list(expected[:50])


def test_three_heads_of_yolov5_are_not_decoded_with_the_anchors_of_yolov7():
    heads = [np.zeros((1, 18, 64 // stride, 64 // stride), np.float32) for stride in (8, 16, 32)]

    assert [len(found) for found in decode("yolo-generic", heads, 64, 64)] == [0]
    with pytest.raises(ValueError, match="anchors are not known here; export it with its grid"):
        decode("yolo-generic", heads, 64, 64, metadata={"stride": "32", "names": "{0: 'person'}"})


@pytest.mark.parametrize("count", [1, 64, 65, 700])
def test_nms_keeps_the_same_boxes_however_many_steps_it_takes(count):
    random = np.random.default_rng(count)
    starts, sizes = random.integers(0, 60, (count, 2)), random.integers(1, 30, (count, 2))
    scores, classes = random.permutation(count) + 1.0, random.integers(0, 3, count)

    kept = nms(np.hstack([starts, starts + sizes]), scores, max_iou=0.3125, classes=classes)

    sized = np.hstack([starts, sizes]).tolist()
    assert kept.tolist() == list(cv2.dnn.NMSBoxesBatched(sized, scores.tolist(), classes.tolist(), 0, 0.3125))
