"""Frames into a function and out of it: the same pixels and places, by reference or as a copy."""

import random

import numpy as np
import pytest

from inferlane import Frame, InferenceError
from inferlane.steps import crop
from inferlane_schemas.arrays.frame import rows_of
from inferlane_schemas.arrays.inputs import pack_value
from inferlane_schemas.wire.images import plane_shapes
from inferlane_worker.functions.frames import GivenFrames


def received(value):
    frames, (spec, data) = GivenFrames(), pack_value("x", value, None)
    return frames, frames.unpack(0, spec, data), data


def passed_on(frames, value, given_bytes):
    """What the next function gets, and whether no pixel was copied for it."""
    spec, data = frames.pack("y", value)
    by_reference = frames.passed((spec,)) == [0]
    return GivenFrames().unpack(0, spec, given_bytes if by_reference else data), by_reference and not data


def contents(value):
    frames = value if isinstance(value, list) else [value]
    rows = [row for each in frames for row in rows_of(each)]
    return [(row.format, row.origin, [plane.tolist() for plane in row.to_planes()]) for row in rows]


def random_crop(rng, frame):
    x, y = rng.randrange(frame.width), rng.randrange(frame.height)
    return rng.choice(
        [frame, frame.crop(x, y, rng.randint(1, frame.width - x), rng.randint(1, frame.height - y))]
    )


def random_frames(rng, seed):
    format, count = rng.choice(["nv12", "i420", "rgb", "gray"]), rng.choice([1, 1, 3])
    shapes = plane_shapes(format, rng.randint(4, 13), rng.randint(4, 13)).values()
    pixels = np.random.default_rng(seed)
    made = [
        getattr(Frame, format)(*(pixels.integers(0, 256, (count, *s), np.uint8) for s in shapes))
        for _ in "ab"
    ]
    return rng.choice([random_crop(rng, made[0]), [random_crop(rng, rng.choice(made)) for _ in range(3)]])


def test_any_crops_of_any_frames_arrive_with_their_pixels_and_places():
    ways = set()
    for seed in range(400):
        rng = random.Random(seed)
        sent = random_frames(rng, seed)
        frames, got, data = received(sent)
        assert isinstance(got, list) == isinstance(sent, list) and contents(got) == contents(sent), seed
        rows = [row for each in (got if isinstance(got, list) else [got]) for row in rows_of(each)]
        crops = [random_crop(rng, rng.choice(rows)) for _ in range(rng.randint(1, 3))]
        returned = rng.choice([crops, crops[0], got])
        again, by_reference = passed_on(frames, returned, data)
        assert isinstance(again, list) == isinstance(returned, list), seed
        assert contents(again) == contents(returned), seed
        ways.add(by_reference)
    assert ways == {False, True}


def test_a_whole_frame_is_never_copied_and_a_small_crop_travels_alone():
    frames, frame, data = received(Frame.gray(np.zeros((720, 1280), np.uint8)))
    assert passed_on(frames, frame, data)[1]
    assert passed_on(frames, [frame.crop(0, 0, 8, 8), frame.crop(1200, 700, 8, 8)], data)[1]
    assert len(frames.pack("y", frame.crop(100, 100, 20, 10))[1]) == 200


FRAME = Frame.gray(np.zeros((100, 200), np.uint8))
BOXES = [[10.5, 20, 30, 60], [190, 90, 260, 120], [50, 50, 53, 90], [np.nan, 0, 9, 9], [300, 0, 320, 9]]


def cut(frame=FRAME, boxes=BOXES, row=0, **options):
    count = len(boxes)
    found = crop(**options)(frame, np.float32(boxes), np.arange(count), np.full(count, row))
    return dict(
        zip(found["which"].tolist(), [(*c.origin, c.width, c.height) for c in found["crops"]], strict=True)
    )


def test_crop_chooses_by_class_and_size_and_keeps_its_margin_inside_the_frame():
    assert cut() == {0: (10, 20, 20, 40), 1: (190, 90, 10, 10), 2: (50, 50, 3, 40)}
    assert list(cut(min_size=11)) == [0] == list(cut(limit=1))
    assert cut(classes=[1, 2], margin=0.5) == {1: (155, 75, 45, 25), 2: (48, 30, 7, 70)}
    assert cut(FRAME.crop(20, 30, 100, 50)) == {0: (20, 30, 10, 30), 2: (50, 50, 3, 30)}
    assert cut(boxes=[]) == cut(np.array([]), []) == {}


@pytest.mark.parametrize(
    ("keys", "cause"), [({"row": 1}, "in row 1"), ({"frame": np.zeros((1, 4, 4, 3))}, "send a Frame")]
)
def test_crop_names_what_is_wrong_with_its_inputs(keys, cause):
    with pytest.raises(InferenceError, match=cause):
        cut(**keys)


@pytest.mark.parametrize("options", [{"classes": ["car"]}, {"classes": []}, {"margin": -1}, {"limit": 0}])
def test_crop_refuses_bad_options(options):
    with pytest.raises(ValueError, match=f"option {next(iter(options))}"):
        crop(**options)


def test_crops_that_were_copied_out_one_by_one_can_be_sent_on_together():
    pixels = np.random.default_rng(0)
    frame = Frame.i420(
        *(pixels.integers(0, 256, shape, np.uint8) for shape in ((90, 90), (45, 45), (45, 45)))
    )
    crops = [frame.crop(3, 5, 7, 9), frame.crop(70, 61, 10, 10)]
    assert contents(received([received(each)[1] for each in crops])[1]) == contents(crops)
