import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferlane_schemas.arrays.topk import top_k
from inferlane_schemas.errors import InferenceError


@given(st.lists(st.integers(0, 6), max_size=12), st.integers(1, 14))
def test_a_score_is_kept_when_fewer_than_k_beat_it(scores, k):
    kept = [(i, score) for i, score in enumerate(scores) if sum(other > score for other in scores) < k]

    assert top_k(np.array(scores, np.uint8), k) == [sorted(kept, key=lambda entry: (-entry[1], entry[0]))]


def test_each_row_is_ranked_over_its_other_axes_without_nan():
    scores = np.array([[0.5, np.nan, 2], [-np.inf, 1, 0]], np.float16).reshape(2, 3, 1, 1)

    assert top_k(scores, 2) == [[(2, 2), (0, 0.5)], [(1, 1), (2, 0)]]
    assert top_k(scores[:0], 2) == []


@pytest.mark.parametrize(("scores", "k"), [(np.array(["a"], object), 1), (np.ones(3), 0)])
def test_strings_and_a_k_of_zero_are_refused(scores, k):
    with pytest.raises(InferenceError, match="top"):
        top_k(scores, k)
