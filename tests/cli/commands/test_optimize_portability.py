"""A model that was quantised on one kind of CPU gives the same answers on another."""

import numpy as np
import pytest

from inferlane_cli.commands.optimize import candidates, quantizing
from inferlane_worker.devices.saturation import sums_saturate
from tests.support.graphs import assert_same, bare, load, parse

# Large weights of one sign make the largest sums.
RNG = np.random.default_rng(0)
WEIGHTS = RNG.uniform(0.8, 1, (32, 64)).astype(np.float32)
PRODUCT = parse("(float[N,64] x) => (float[N,32] y) { y = MatMul(x, w) }", 17, w=WEIGHTS.T)
GEMM = parse("(float[N,64] x) => (float[N,32] y) { y = Gemm<transB=1>(x, w) }", 17, w=WEIGHTS)
CONVOLUTION = parse(
    "(float[N,16,4,4] x) => (float[N,32,3,3] y) { y = Conv(x, w) }", 17, w=WEIGHTS.reshape(32, 16, 2, 2)
)


@pytest.mark.parametrize("made_with_saturation", [False, True])
@pytest.mark.parametrize(
    ("name", "graph"),
    [("int8", CONVOLUTION), ("int8", GEMM), ("int8-products", PRODUCT), ("int8-dynamic", PRODUCT)],
    ids=["convolution", "gemm", "products", "dynamic"],
)
def test_a_quantised_model_is_right_wherever_it_was_made(
    name, graph, made_with_saturation, tmp_path, monkeypatch
):
    for module in (candidates, quantizing):
        monkeypatch.setattr(module, "sums_saturate", lambda: made_with_saturation)
    shape = [axis.dim_value or 8 for axis in graph.graph.input[0].type.tensor_type.shape.dim]
    feed = {"x": np.random.default_rng(1).uniform(0.5, 1, shape).astype(np.float32)}
    with candidates.quietly():
        quantized = candidates.candidates(graph, [feed], tmp_path)[name]()

    expected = bare(graph)(feed)["y"]
    assert_same(load(quantized, tmp_path).run(feed)[0], expected, 0.02)
    if sums_saturate() and not made_with_saturation:
        # The runtime's default kernels really do get this model wrong here.
        assert np.abs(bare(quantized)(feed)["y"] / expected - 1).max() > 0.1
