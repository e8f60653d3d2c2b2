"""Each kind's outputs are made from known boxes, by the inverse of its published decoding."""

import cv2
import numpy as np
import pytest

from inferlane.detection import decode, nms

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


def rfdetr():
    shares = np.hstack([1 - FOUND[:, 4:5], SCORES + 1e-12])
    return [np.hstack([CENTRES, SIZES])[None] / [WIDTH, HEIGHT, WIDTH, HEIGHT], np.log(shares)[None] + 500]


CASES = {
    "yolo": ("yolo-generic", yolo()),
    "yolo transposed": ("yolo-generic", [yolo()[0].transpose(0, 2, 1)]),
    "yolo with anchors": ("yolo-generic", yolo_with_anchors()),
    "yolox": ("yolox", yolox()),
    "dfine": ("dfine", [FOUND[None, :, 5].astype(np.int64), FOUND[None, :, :4], FOUND[None, :, 4]]),
    "rfdetr": ("rfdetr", rfdetr()),
}


@pytest.mark.parametrize("case", CASES)
def test_boxes_come_back_for_each_image(case):
    kind, outputs = CASES[case]
    batch = {
        str(i): np.concatenate([output, np.zeros_like(output), output]) for i, output in enumerate(outputs)
    }
    first, empty, last = decode(kind, batch, WIDTH, HEIGHT)
    np.testing.assert_allclose([first, last], [FOUND[:2]] * 2, atol=2e-3)
    assert empty.shape == (0, 6)


def test_yolonas_stops_at_a_negative_class():
    rows = np.vstack([np.insert(FOUND, 0, 0, axis=1), [0, 0, 0, 5, 5, 1, -1], [0, 0, 0, 5, 5, 1, 1]])
    np.testing.assert_allclose(decode("yolonas", rows, WIDTH, HEIGHT), [FOUND[:2]])
    assert decode("yolonas", np.zeros((0, 7)), WIDTH, HEIGHT)[0].shape == (0, 6)


def test_boxes_are_clipped_and_nonsense_is_left_out():
    boxes = np.float32([[[-5, -5, 200, 30], [np.nan, 0, 9, 9], [300, 0, 400, 9]]])
    [found] = decode("dfine", [np.zeros((1, 3)), boxes, np.ones((1, 3))], WIDTH, HEIGHT)
    assert found.tolist() == [[0, 0, WIDTH, 30, 1, 0]]


@pytest.mark.parametrize("kind", ["yolo-generic", "yolox", "yolonas", "dfine", "rfdetr"])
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
