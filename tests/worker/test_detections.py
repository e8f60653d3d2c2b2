"""`detect` in a worker, for packages that are spread over batches and for heads that need their size."""

import numpy as np
import pytest

from inferlane_schemas.arrays.values import pack_values
from inferlane_schemas.wire.detection import Detect
from tests.support.detectors import ultralytics_detector
from tests.support.graphs import load, parse
from tests.support.worker_jobs import JobRig

DFINE = parse(
    """(float[N,3,H,W] images, float[1,2] orig_target_sizes)
    => (float[N,1] labels, float[N,1,4] boxes, float[N,1] scores) {
        mean = ReduceMean<keepdims=0>(images, all) scores = Unsqueeze(mean, one) labels = Sub(scores, scores)
        sizes = Concat<axis=1>(orig_target_sizes, orig_target_sizes) box = Mul(sizes, shares)
        rows = Unsqueeze(labels, one) boxes = Add(rows, box) }""",
    all=[1, 2, 3],
    one=[1],
    shares=[0.25, 0.25, 0.5, 0.5],
)


def test_a_package_that_is_spread_over_batches_keeps_each_box_in_its_row(tmp_path):
    images = np.zeros((7, 3, 64, 64), np.float32)
    images[[1, 4, 6], :, 32:, :32] = 1
    rig = JobRig(load(ultralytics_detector(), tmp_path, max_batch=2))
    [found] = rig.answers(pack_values({"images": images}), reduction=Detect(min_score=0.8))
    assert (found["row"].tolist(), found["boxes"].tolist()) == ([1, 4, 6], [[0, 32, 32, 64]] * 3)
    assert max(rig.batches) <= 2


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_head_that_scales_its_boxes_must_be_given_its_input_s_size(tmp_path, is_constant):
    sizes = {"orig_target_sizes": [[64.0, 32.0]]}
    rig = JobRig(load(DFINE, tmp_path, constants=sizes if is_constant else {}))
    given = {} if is_constant else {name: np.float32(value) for name, value in sizes.items()}
    right, wrong = (
        pack_values({"images": np.ones((1, 3, 32, width), np.float32), **given}) for width in (64, 48)
    )
    found, refusal = rig.answers(right, wrong, reduction=Detect("dfine"))
    assert found["boxes"].tolist() == [[16, 8, 32, 16]]
    assert "must be the input's own size, [48, 32]" in refusal.message
