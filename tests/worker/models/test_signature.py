import pytest

from inferlane_schemas.errors import InferenceError
from inferlane_schemas.wire.common import TensorSpec
from inferlane_worker.models.signature import check_signature
from tests.support.graphs import image_model, load, mlp, parse

PAIR = """(float[N,S] left, float[N,S] right, float[1] gain) => (float[] y)
    { a = Add(left, right) y = Mul(a, gain) }"""


def spec(name, *shape, dtype="float32"):
    return TensorSpec(name, dtype, shape)


def refusal(model, *tensors):
    with pytest.raises(InferenceError) as raised:
        check_signature(model, tensors)
    assert raised.value.code == "invalid_input"
    return raised.value.message


def test_an_empty_name_is_the_only_required_input(tmp_path):
    model = load(parse("(float[N] x, float k) => (float[N] y) { y = Mul(x, k) }", k=2.0), tmp_path)
    assert check_signature(model, (spec("k"), spec("", 3))) == (spec("k"), spec("x", 3))
    assert "twice" in refusal(model, spec("", 3), spec("x", 3))


def test_names_are_checked(tmp_path):
    model = load(parse(PAIR, gain=[1.0]), tmp_path)
    assert 'send a dict of "left", "right"' in refusal(model, spec("", 1, 2))
    assert 'missing input "right" (float32 [N,S])' in refusal(model, spec("left", 1, 2))
    assert 'no input "rihgt"; did you mean "right"?' in refusal(
        model, spec("left", 1, 2), spec("rihgt", 1, 2)
    )


def test_order_is_kept_and_axes_of_one_name_may_differ(tmp_path):
    tensors = (spec("right", 2, 1), spec("left", 2, 5))
    assert check_signature(load(parse(PAIR, gain=[1.0]), tmp_path), tensors) == tensors


@pytest.mark.parametrize(
    ("tensor", "ending"),
    [
        (spec("x", 8, 8, dtype="float64"), "got float64 [8,8]; reshape it to 4 axes and convert with astype"),
        (spec("x", 3, 8, 8), "add the leading axis"),
        (spec("x", 1, 2, 3, 8, 8), "remove the leading axis"),
        (spec("x", 1, 8, 8, 3), "move the channels first with transpose(0, 3, 1, 2)"),
        (spec("x", 1, 4, 8, 8), "make axis 1 of size 3"),
    ],
)
def test_a_wrong_tensor_is_told_how_to_change(tensor, ending, tmp_path):
    message = refusal(load(image_model(), tmp_path), tensor)
    assert message.startswith('model "model" input "x": expected float32 [N,3,H,W], got ')
    assert message.endswith(ending)


def test_a_fixed_batch_takes_any_rows_only_when_batched(tmp_path):
    assert check_signature(load(mlp(4), tmp_path), (spec("x", 9, 8),)) == (spec("x", 9, 8),)
    assert "expected float32 [4,8]" in refusal(load(mlp(4), tmp_path, batching="off"), spec("x", 9, 8))


def test_image_sizes_limit_height_and_width(tmp_path):
    model = load(image_model(), tmp_path, image_sizes=[(8, 12), (6, 6)])
    assert check_signature(model, (spec("", 2, 3, 8, 12),)) == (spec("x", 2, 3, 8, 12),)
    assert "8x12 or 6x6, got 12x8" in refusal(model, spec("x", 2, 3, 12, 8))


def test_check_inputs_false_only_resolves_the_name(tmp_path):
    model = load(mlp(), tmp_path, check_inputs=False)
    assert check_signature(model, (spec("", 7, dtype="int8"),)) == (spec("x", 7, dtype="int8"),)
