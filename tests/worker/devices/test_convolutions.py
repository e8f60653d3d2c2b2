"""A streaming model's convolutions give the same with a second axis as without."""

import numpy as np
import onnx
import pytest

from inferlane_worker.devices.convolutions import with_second_axis
from inferlane_worker.loading import load as loading
from inferlane_worker.models.files.reading import Source, all_nodes
from tests.support.graphs import assert_same, bare, load, normal, parse
from tests.support.stream_rig import StreamRig

PORTS = "(float[N,32,T] x) => (float[N,?,?] y)"


def rewritten(model):
    """The model, and how many of its convolutions have changed."""
    after = onnx.load_from_string(with_second_axis(Source(model.SerializeToString(), {}, "")).data)
    return after, sum(node.op_type == "Squeeze" for node in all_nodes(after))


@pytest.mark.parametrize("opset", [11, 13, 21])
@pytest.mark.parametrize(
    ("attributes", "weights"),
    [
        ("", (48, 32, 3)),
        ("<kernel_shape=[3], pads=[2,0], dilations=[2]>", (129, 32, 3)),
        ("<strides=[3], pads=[1,2]>", (32, 32, 5)),
        ('<auto_pad="SAME_LOWER", strides=[2]>', (32, 32, 4)),
        ("<group=32>", (32, 1, 3)),
        ("<group=2>", (64, 16, 2)),
    ],
)
def test_any_convolution_over_one_axis(attributes, weights, opset):
    model = parse(
        f"{PORTS} {{ y = Conv{attributes}(x, w, b) }}", opset, w=normal(*weights), b=normal(weights[0])
    )
    after, changed = rewritten(model)
    assert changed == 1
    for feed in ({"x": normal(1, 32, 5)}, {"x": normal(7, 32, 18)}):
        assert_same(bare(after)(feed)["y"], bare(model)(feed)["y"])


def test_branches_with_weights_from_outside_and_the_same_names():
    branch = "g () => (float[N,?,?] z) {{ c = Conv<pads=[{0},1]>(x, w) z = Conv(c, w) }}".format
    choosing = f"y = If<then_branch={branch(0)}, else_branch={branch(1)}>(b)"
    text = f"(float[N,32,T] x, bool b) => (float[N,?,?] y) {{ {choosing} }}"
    after, changed = rewritten(model := parse(text, w=normal(32, 32, 3) / 8))
    assert changed == 4
    for choice in (True, False):
        feed = {"x": normal(2, 32, 9), "b": np.array(choice)}
        assert_same(bare(after)(feed)["y"], bare(model)(feed)["y"])


@pytest.mark.parametrize(
    ("ports", "weights"),
    [
        (PORTS, (20, 32, 3)),
        (PORTS, (32, 32, 1)),
        ("(float[N,32,H,W] x) => (float[N,?,?,?] y)", (32, 32, 3, 3)),
        ("(float[N,32,T] x, float[32,32,3] w) => (float[N,?,?] y)", (32, 32, 3)),
    ],
    ids=["few channels", "one position", "two axes", "weights that a caller may send"],
)
def test_other_convolutions_stay(ports, weights):
    assert rewritten(parse(f"{ports} {{ y = Conv(x, w) }}", w=normal(*weights)))[1] == 0


def test_a_convolution_stays_beside_the_normalization_that_is_folded_into_it():
    text = f"{PORTS} {{ c = Conv(x, w) y = BatchNormalization(c, b, b, b, b) }}"
    assert rewritten(parse(text, w=normal(32, 32, 3), b=abs(normal(32))))[1] == 0


def test_an_error_names_the_model_s_own_node():
    model = parse(f"{PORTS} {{ y = Conv(x, w) }}", w=normal(32, 32, 3))
    model.graph.node[0].name = "stem"
    with pytest.raises(Exception, match="Name:'stem"):
        bare(rewritten(model)[0])({"x": normal(1, 32, 2)})


def test_only_a_model_with_state_is_changed_and_its_steps_equal_one_long_input(tmp_path, monkeypatch):
    changed = []
    monkeypatch.setattr(
        loading, "with_second_axis", lambda each: changed.append(each) or with_second_axis(each)
    )
    model, signal = parse(f"{PORTS} {{ y = Conv(x, w) }}", w=normal(32, 32, 3)), normal(1, 32, 10)
    load(model, tmp_path)
    assert not changed
    rig = StreamRig(load(model, tmp_path, context={"x": 2}))
    second = rig.step({"x": signal[..., 5:]}, rig.step({"x": signal[..., :5]}).state)
    assert changed and rig.info.batched
    assert_same(second.outputs["y"], bare(model)({"x": signal})["y"][..., 3:])
