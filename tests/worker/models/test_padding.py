"""A padding table is refused if it changes answers, and what the refusal says to write gives lone answers."""

import re
import tomllib

import numpy as np
import pytest

from inferlane_schemas.config.tables import PaddingConfig
from inferlane_schemas.errors import SetupError
from inferlane_worker.models.padding.resolve import padding_for
from tests.support.graphs import assert_same, bare, load, normal, parse

# Ways to turn a mask [N,L] into `bias`, which is 0 for the places that count.
BIASES = {
    "int64": "f = Cast<to=1>(MASK) gone = Sub(one, f) bias = Mul(gone, lowest)",
    "bool": "bias = Where(MASK, lowest, zero)",
    "float": "bias = Identity(MASK)",
}


def encoder(kind="int64", mask="attention_mask", vocabulary=100):
    """Averages the embeddings of the tokens that count, so equal tokens hide a wrong mask."""
    text = f"""(int64[N,L] ids, {kind}[N,L] MASK) => (float[N,1,4] y) {{
        {BIASES[kind]} weights = Softmax(bias) wide = Unsqueeze(weights, second)
        embedded = Gather(table, ids) y = MatMul(wide, embedded) }}"""
    lowest = np.finfo(np.float32).min
    weights = {"one": 1.0, "zero": 0.0, "lowest": lowest, "second": [1], "table": normal(vocabulary, 4)}
    return parse(text.replace("MASK", mask), **weights)


def over_length(nodes, output="float[] y", **weights):
    return parse(f"(float[N,L] x) => ({output}) {{ {nodes} }}", second=[1], **weights)


@pytest.fixture
def resolve(tmp_path):
    def resolve(graph, batching="auto", **table):
        return padding_for(load(graph, tmp_path, batching=batching, padding=PaddingConfig(**table)))

    return resolve


@pytest.fixture
def advised(resolve):
    """The padding that results from writing what the refusal says."""

    def advised(graph, **table):
        with pytest.raises(SetupError) as refusal:
            resolve(graph, **table)
        return resolve(graph, **table | tomllib.loads(re.search(r"\w+ = \{.*\}", str(refusal.value))[0]))

    return advised


def assert_harmless(graph, padding, feed):
    padded = {
        name: np.pad(x, [(0, 0), (0, 5)], constant_values=padding.values[name]) for name, x in feed.items()
    }
    length = next(iter(feed.values())).shape[1]
    assert_same(padding.trimmed("y", bare(graph)(padded)["y"], length), bare(graph)(feed)["y"])


@pytest.mark.parametrize("batching", ["auto", "on"])
@pytest.mark.parametrize("vocabulary", [100, 10, 3])
@pytest.mark.parametrize("mask", ["attention_mask", "m"])
def test_a_pad_id_that_also_fills_the_mask_is_refused(mask, vocabulary, batching, advised):
    graph = encoder(mask=mask, vocabulary=vocabulary)
    padding = advised(graph, value=1, batching=batching)
    assert padding.values == {"ids": 1, mask: 0}
    assert_harmless(graph, padding, {"ids": np.array([[0, 2, 2]]), mask: np.ones((1, 3), np.int64)})


@pytest.mark.parametrize(("kind", "dtype"), [("bool", bool), ("float", np.float32)])
def test_a_mask_that_marks_the_padding_is_not_filled_with_zeros(kind, dtype, advised):
    graph = encoder(kind, "padding_mask")
    feed = {"ids": np.array([[5, 2, 9]]), "padding_mask": np.zeros((1, 3), dtype)}
    assert_harmless(graph, advised(graph), feed)


@pytest.mark.parametrize(("operator", "sign"), [("ReduceMax", -1), ("ReduceMin", 1)])
def test_zeros_that_change_only_rows_of_one_sign_are_refused(operator, sign, advised):
    graph = over_length(f"y = {operator}(x, second)")
    assert_harmless(graph, advised(graph), {"x": sign * np.float32([[3, 1, 2]])})


def test_an_output_that_grows_is_named_for_trim(advised):
    graph = over_length("y = Tanh(x)")
    assert_harmless(graph, advised(graph, trim=[]), {"x": normal(1, 3)})


def test_a_changed_score_is_seen_beside_large_coordinates(resolve):
    nodes = """total = ReduceSum(x, second) box = Add(total, far) mean = ReduceMean(x, second)
        small = Mul(mean, little) score = Sigmoid(small) y = Concat<axis=1>(box, score)"""
    with pytest.raises(SetupError, match=r'"y" changes .* remove the padding table'):
        resolve(over_length(nodes, far=[640.0] * 4, little=0.05))


def test_batching_on_accepts_a_change_that_no_pad_value_avoids_and_says_so(resolve, caplog):
    assert resolve(over_length("y = ReduceMean(x, second)"), batching="on")
    assert 'although output "y" changes' in caplog.text


def test_a_bucket_that_the_model_cannot_run_is_refused(resolve):
    nodes = "s = Shape<start=1>(x) places = Slice(table, zero, s) y = Add(x, places)"
    graph = over_length(nodes, "float[N,L] y", table=normal(20), zero=[0])
    assert resolve(graph) and resolve(graph, buckets=[8, 20])
    with pytest.raises(SetupError, match=r"padded to length 24.* buckets"):
        resolve(graph, buckets=[8, 24])


@pytest.mark.parametrize("batching", ["auto", "on"])
@pytest.mark.parametrize("value", [-1, 0.5, 256, float("nan")])
def test_a_pad_value_must_fit_its_input(value, batching, advised):
    graph = parse("(uint8[N,L] x) => (uint8[N,L] y) { y = Identity(x) }")
    assert advised(graph, value=value, batching=batching).values == {"x": 0}
