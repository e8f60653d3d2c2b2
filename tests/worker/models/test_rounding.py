"""Rounding passes, and a change to a small value is not hidden by large ones beside it."""

import numpy as np
import pytest

from inferlane_worker.models.rounding import FULL_PRECISION, REDUCED_PRECISION, same
from tests.support.graphs import normal


def detections(boxes, classes):
    """[1, boxes, 4 + classes]: coordinates up to 640, and then scores."""
    rng = np.random.default_rng(0)
    parts = rng.uniform(100, 640, (1, boxes, 4)), rng.uniform(0, 0.5, (1, boxes, classes))
    return np.concatenate(parts, axis=2).astype(np.float32)


@pytest.mark.parametrize(("tolerance", "change"), [(FULL_PRECISION, 0.005), (REDUCED_PRECISION, 0.05)])
@pytest.mark.parametrize(("boxes", "classes"), [(1, 2), (10, 80), (300, 2), (300, 80)])
@pytest.mark.parametrize("layout", [np.asarray, lambda x: x.transpose(0, 2, 1), lambda x: x.reshape(1, -1)])
def test_a_score_is_not_judged_on_the_scale_of_the_boxes(layout, boxes, classes, tolerance, change):
    expected = detections(boxes, classes)
    got = expected * np.float32(1 + tolerance / 2)
    assert same(layout(expected), layout(got), tolerance)
    got[0, 0, 5] += change
    assert not same(layout(expected), layout(got), tolerance)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3, 1e6])
@pytest.mark.parametrize("shape", [(1, -1), (1, 64, -1)])
def test_sums_in_another_order_are_the_same_even_near_zero(shape, scale):
    x, w = normal(1, 1024) * np.float32(scale / 32), normal(1024, 4096, seed=1)
    halves = x[:, :500] @ w[:500] + x[:, 500:] @ w[500:]
    assert same((x @ w).reshape(shape), halves.reshape(shape), FULL_PRECISION)
    assert not same((x @ w).reshape(shape), halves.reshape(shape) * np.float32(1.01), FULL_PRECISION)


def test_a_masked_logit_excuses_no_other():
    expected = normal(1, 4, 32)
    expected[..., 20:] = np.finfo(np.float32).min
    got = expected.copy()
    got[0, 0, 0] += 0.01
    assert not same(expected, got, FULL_PRECISION)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_must_stay_in_their_places(odd):
    with_odd, without = np.float32([1, odd]), np.float32([1, 0])
    assert same(with_odd, with_odd * np.float32(1.0001), FULL_PRECISION)
    assert not same(with_odd, without, FULL_PRECISION)
    assert not same(without, with_odd, FULL_PRECISION)


def test_integers_and_shapes_must_be_equal():
    assert not same(np.array([100_000]), np.array([100_001]), REDUCED_PRECISION)
    assert not same(normal(1, 4), normal(4), REDUCED_PRECISION)
