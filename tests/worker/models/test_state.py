"""State and context in a worker, against plain loops on bare onnxruntime."""

from itertools import pairwise

import msgpack
import numpy as np
import pytest

from inferlane import Frame
from inferlane_schemas.config.tables import PaddingConfig
from inferlane_schemas.errors import SetupError
from inferlane_schemas.wire.common import STATE, TRANSFORM
from tests.support.graphs import assert_same, bare, load, lstm, mlp, normal, parse
from tests.support.stream_rig import StreamRig

LSTM = {"h0": "hn", "c0": "cn"}
SUM = {"s": "t"}


def summing(kind="float[N,2]"):
    return parse(f"({kind} x, {kind} s) => ({kind} y, {kind} t) {{ t = Add(x, s) y = Identity(t) }}")


def looped(graph, steps, zeros, table):
    """A plain loop over one stream's inputs for `x`. Gives each step's `y`."""
    run, state, results = bare(graph), zeros, []
    for x in steps:
        outputs = run({"x": x, **state})
        state = {name: outputs[output] for name, output in table.items()}
        results.append(outputs["y"])
    return results


def served(rigs, streams, **terms):
    """Each stream's replies. The streams step together, and the rigs take turns."""
    states, replies = None, []
    for number, xs in enumerate(zip(*streams, strict=True)):
        replies.append(rigs[number % len(rigs)].steps([{"x": x} for x in xs], states, **terms))
        assert [reply.error for reply in replies[-1]] == [None] * len(xs)
        states = [reply.state for reply in replies[-1]]
    return list(zip(*replies, strict=True))


def assert_results(replies, expected):
    for reply, y in zip(replies, expected, strict=True):
        assert list(reply.outputs) == ["y"] and reply.roles[-1] == STATE
        assert_same(reply.outputs["y"], y)


def lstm_zeros(rows):
    return dict.fromkeys(LSTM, np.zeros((2, rows, 4), np.float32))


@pytest.mark.parametrize("sequence_first", [False, True])
@pytest.mark.parametrize(
    ("exported", "config"),
    [
        ("N", {}),
        ("?", {}),
        ("N", {"batching": "off"}),
        ("N", {"max_batch": 2}),
        ("N", {"batch_sizes": [4]}),
        (4, {}),
        (1, {}),
        (1, {"free_batch_axis": True}),
    ],
)
def test_each_row_of_each_stream_has_its_own_state(exported, config, sequence_first, tmp_path):
    rig = StreamRig(load(lstm(exported, sequence_first), tmp_path, state=LSTM, **config))
    assert rig.info.batched == (config.get("batching") != "off")
    counts = [1, 1, 1, 2, 2, 5]
    shapes = [(3, rows, 3) if sequence_first else (rows, 3, 3) for rows in counts]
    streams = [[normal(*shape, seed=10 * n + step) for step in range(3)] for n, shape in enumerate(shapes)]
    for rows, steps, replies in zip(counts, streams, served([rig], streams), strict=True):
        assert_results(replies, looped(lstm("N", sequence_first), steps, lstm_zeros(rows), LSTM))
    assert (max(rig.batches) > 1) == (rig.info.max_batch > 1)


def test_the_steps_of_many_streams_are_one_batch_and_one_answer(tmp_path):
    rig = StreamRig(load(lstm(), tmp_path, state=LSTM, batch_sizes=[64]))
    served([rig], [[normal(1, 2, 3, seed=n)] * 2 for n in range(64)])
    assert (rig.batches, rig.answers) == ([64, 64], 2)


def test_a_first_step_shares_a_batch_with_later_ones(tmp_path):
    rig, x = StreamRig(load(summing(), tmp_path, state=SUM, batch_sizes=[2])), normal(1, 2)
    old, new = rig.steps([{"x": x}, {"": x}], [rig.step({"x": x}).state, None])
    assert_results([old, new], [2 * x, x])
    assert rig.batches == [1, 2]


def test_callers_see_neither_state_nor_context_nor_constants(tmp_path):
    graph = parse(
        "(float[N,6] x, float[N,6] s, float k) => (float[N,6] y, float[N,6] t) "
        "{ t = Add(x, s) y = Mul(t, k) }"
    )
    rig = StreamRig(
        load(graph, tmp_path, state=SUM, context={"x": 2}, constants={"k": 2}, check_inputs=False)
    )
    assert [(port.name, port.shape) for port in rig.info.inputs] == [("x", ("N", 4))]
    assert ([port.name for port in rig.info.outputs], rig.info.stateful) == (["y"], True)
    x = normal(1, 4)
    for feed, text in [
        ({"x": x, "s": normal(1, 6)}, 'keeps input "s" as each stream\'s state; leave it out'),
        ({"x": x, "k": np.float32(1)}, 'takes input "k" from its constants table; leave it out'),
        ({"x": normal(1, 6)}, "expected float32 [N,4], got float32 [1,6]"),
    ]:
        reply = rig.step(feed)
        assert (reply.error.code, reply.state) == ("invalid_input", None) and text in reply.error.message


def test_state_goes_on_through_every_way_of_serving_one_signature(tmp_path):
    ways = [
        (lstm(), {}),
        (lstm(), {"batching": "off"}),
        (lstm(4), {}),
        (lstm(1), {"free_batch_axis": True}),
        (lstm(), {"state": dict(reversed(LSTM.items()))}),
    ]
    rigs = [StreamRig(load(graph, tmp_path, **{"state": LSTM} | config)) for graph, config in ways]
    steps = [normal(2, 3, 3, seed=step) for step in range(6)]
    assert_results(served(rigs, [steps])[0], looped(lstm(), steps, lstm_zeros(2), LSTM))


@pytest.mark.parametrize("batching", ["auto", "off"])
@pytest.mark.parametrize(("name", "dtype"), [("float", "float32"), ("int16", "int16"), ("bool", "bool")])
def test_context_is_the_streams_last_values_however_short_its_requests(name, dtype, batching, tmp_path):
    graph = parse(f"({name}[N,2,L] x) => ({name}[N,2,L] y) {{ y = Identity(x) }}")
    rig = StreamRig(load(graph, tmp_path, context={"x": 5}, batching=batching, max_batch=2))
    assert rig.info.stateful
    signals = [
        (normal(rows, 2, 14, seed=n) * 3).astype(np.int8).astype(dtype) for n, rows in enumerate([1, 1, 3])
    ]
    cuts = [0, 2, 3, 3, 10, 14]
    spans = list(pairwise(cuts))
    streams = [[signal[..., start:end] for start, end in spans] for signal in signals]
    for signal, replies in zip(signals, served([rig], streams), strict=True):
        whole = np.pad(signal, [(0, 0), (0, 0), (5, 0)])
        assert_results(replies, [whole[..., start : end + 5] for start, end in spans])


def test_the_axis_of_a_context_is_never_taken_for_rows(tmp_path):
    rig = StreamRig(load(parse("(float[L] x) => (float[L] y) { y = Neg(x) }"), tmp_path, context={"x": 1}))
    steps = [np.float32([1, 2]), np.float32([3])]
    assert not rig.info.batched
    assert_results(served([rig], [steps])[0], [np.float32([0, -1, -2]), np.float32([-2, -3])])


@pytest.mark.parametrize(("rows", "batching"), [("N", "auto"), ("N", "off"), (3, "auto")])
def test_a_cache_starts_empty_and_only_equal_lengths_share_a_batch(rows, batching, tmp_path):
    text = f"""(float[{rows},T,2] x, float[{rows},P,2] s) => (float[{rows},2] y, float[{rows},Q,2] t) {{
        t = Concat<axis=1>(s, x) y = ReduceMean<keepdims=0>(t, one) }}"""
    rig = StreamRig(load(parse(text, one=[1]), tmp_path, state=SUM, batching=batching))
    lengths = [[1, 2, 1], [2, 1, 1], [2, 2, 1]]
    streams = [
        [normal(1, n, 2, seed=9 * i + j) for j, n in enumerate(each)] for i, each in enumerate(lengths)
    ]
    for steps, replies in zip(streams, served([rig], streams), strict=True):
        assert_results(replies, [np.concatenate(steps[:n], 1).mean(1) for n in (1, 2, 3)])
    assert sorted(rig.batches[-2:]) == ([1, 2] if batching == "auto" else [1, 1])


def test_a_cache_of_limited_length_starts_empty(tmp_path):
    text = """(float[N,T] x, float[N,P] s) => (float[N,Q] y, float[N,R] t) {
        y = Concat<axis=1>(s, x) t = Slice(y, start, end, one) }"""
    rig = StreamRig(load(parse(text, start=[-3], end=[2**62], one=[1]), tmp_path, state=SUM))
    x = normal(1, 6)
    assert_results(served([rig], [np.split(x, 3, 1)])[0], [x[:, :2], x[:, :4], x[:, 1:]])


# The state's free axes, and how it is added to the frame.
VIDEO = {
    "broadcast": ("C,P,Q", "t = Add(x, s)"),
    "exact": ("3,H,W", "c = Concat<axis=1>(x, s) a, b = Split<axis=1, num_outputs=2>(c) t = Add(a, b)"),
}


@pytest.mark.parametrize("kind", VIDEO)
def test_a_recurrent_video_model_takes_frames(kind, tmp_path):
    (axes, body), frame = VIDEO[kind], "float[N,3,H,W]"
    graph = parse(f"({frame} x, float[N,{axes}] s) => ({frame} y, {frame} t) {{ {body} y = Identity(t) }}")
    rig = StreamRig(load(graph, tmp_path, state=SUM, batch_sizes=[2]))
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3, 6, 8, 3), np.uint8)
    for own, replies in zip(
        pixels, served([rig], [list(map(Frame.rgb, own)) for own in pixels]), strict=True
    ):
        assert_results(replies, own.transpose(0, 3, 1, 2)[:, np.newaxis].cumsum(0, np.float32) / 255)
        assert replies[-1].roles == ["", TRANSFORM, STATE]
    assert rig.batches == [2, 2, 2]


def test_state_without_rows_is_shared_only_where_it_is_equal(tmp_path):
    text = "(float[N,2] x, float s) => (float[N,2] y, float t) { t = Add(s, one) y = Mul(x, t) }"
    rig = StreamRig(load(parse(text, one=1.0), tmp_path, state=SUM, batch_sizes=[4]))
    x = normal(1, 2)
    first = rig.step({"x": x}).state
    second = rig.step({"x": x}, first).state
    assert_results(rig.steps([{"x": x}] * 3, [first, second, first]), [2 * x, 3 * x, 2 * x])
    assert sorted(rig.batches[2:]) == [1, 2]


@pytest.mark.parametrize("rows", ["N", "?"])
def test_a_graph_that_mixes_rows_keeps_state_for_each_request_whole(rows, tmp_path):
    text = f"""(float[{rows},2] x, float[1,{rows},2] s) => (float[{rows},2] y, float[1,{rows},2] t) {{
        flat = Squeeze(s, zero) both = Concat<axis=1>(flat, x) sum = MatMul(both, w)
        y = Softmax<axis=0>(sum) t = Unsqueeze(y, zero) }}"""
    graph = parse(text, zero=[0], w=normal(4, 2))
    rig, steps = StreamRig(load(graph, tmp_path, state=SUM)), [normal(3, 2, seed=step) for step in range(3)]
    assert not rig.info.batched and "Softmax" in rig.info.batching_reason
    zeros = {"s": np.zeros((1, 3, 2), np.float32)}
    assert_results(served([rig], [steps])[0], looped(graph, steps, zeros, SUM))


def test_top_classes_come_with_the_state(tmp_path):
    rig = StreamRig(load(summing(), tmp_path, state=SUM))
    streams = np.float32([[[[5, 0]], [[0, 1]]], [[[0, 5]], [[1, 0]]]])
    replies = served([rig], streams, reduction=1)
    assert [each[1].outputs["index"].item() for each in replies] == [0, 1]
    assert replies[0][1].roles[-1] == STATE


@pytest.mark.parametrize("batching", ["auto", "off"])
@pytest.mark.parametrize("table", [{"state": SUM}, {"context": {"x": 1}}])
def test_a_request_with_other_rows_than_its_state_fails_alone(table, batching, tmp_path):
    graph = summing() if "state" in table else parse("(float[N,3] x) => (float[N,3] y) { y = Neg(x) }")
    rig = StreamRig(load(graph, tmp_path, batching=batching, **table))
    one, two = (rig.step({"x": normal(rows, 2)}).state for rows in (1, 2))
    wrong, right = rig.steps([{"x": normal(2, 2)}] * 2, [one, two])
    assert (wrong.error.code, wrong.state, right.error) == ("invalid_input", None, None)
    assert "keep that size throughout a stream" in wrong.error.message


def test_a_failed_step_gives_no_state_and_spares_its_neighbours(tmp_path):
    text = """(int64[N] x, float[N,2] s) => (float[N,2] y, float[N,2] t) {
        e = Gather(table, x) t = Add(e, s) y = Identity(t) }"""
    rig = StreamRig(load(parse(text, table=(table := normal(3, 2))), tmp_path, state=SUM))
    state = rig.step({"x": np.int64([1])}).state
    before, failed, after = rig.steps([{"x": np.int64([index])} for index in (0, 9, 2)], [state] * 3)
    assert (failed.error.code, failed.state) == ("model_failed", None)
    assert_results([before, after], [table[[0]] + table[1], table[[2]] + table[1]])


@pytest.mark.parametrize(
    ("graph", "config", "x"),
    [
        (summing("float[N,3]"), {"state": SUM}, normal(1, 3)),
        (summing("float[N,1,2]"), {"state": SUM}, normal(1, 1, 2)),
        (summing("int32[N,2]"), {"state": SUM}, np.int32([[1, 2]])),
        (summing(), {"state": {"x": "t"}}, normal(1, 2)),
        (summing(), {"state": SUM, "context": {"x": 1}}, normal(1, 1)),
    ],
)
def test_state_from_another_signature_is_lost(graph, config, x, tmp_path):
    state = StreamRig(load(graph, tmp_path, **config)).step({"": x}).state
    reply = StreamRig(load(summing(), tmp_path, state=SUM)).step({"x": normal(1, 2)}, state)
    assert (reply.error.code, reply.state) == ("state_lost", None)
    assert 'model "model" cannot continue the stream' in reply.error.message


@pytest.mark.parametrize(("axes", "shape", "held"), [("N,L", (1, 4), "1,2"), ("L", (4,), "2")])
def test_a_context_of_another_length_is_lost(axes, shape, held, tmp_path):
    graph, feed = parse(f"(float[{axes}] x) => (float[{axes}] y) {{ y = Neg(x) }}"), {"x": normal(*shape)}
    old, new = (StreamRig(load(graph, tmp_path, context={"x": length})) for length in (2, 3))
    error = new.step(feed, old.step(feed).state).error
    assert error.code == "state_lost" and f'context of "x" is float32 [{held}]' in error.message


def described(description, size):
    header = msgpack.packb(description)
    return (len(header).to_bytes(4, "little") + header).ljust(size, b"\0")


def test_malformed_state_fails_only_its_own_request(tmp_path):
    rig, x = StreamRig(load(summing(), tmp_path, state=SUM)), normal(1, 2)
    good = rig.step({"x": x}).state
    header_bytes = 4 + good[0]
    flipped = [
        good[:i] + bytes([good[i] ^ bit]) + good[i + 1 :] for i in range(header_bytes) for bit in (4, 128)
    ]
    shapes = ([2**40, 2**40], [0, 2**62], [-1, 2], [1, 3], [1] * 33)
    forged = [described([["s", "float32", shape]], len(good)) for shape in shapes]
    forged += [described(each, len(good)) for each in ([], [["s", "string", [1, 2]]], {"s": 1})]
    bad = [*flipped, *forged, b"", b"\1", good[:-1], good + bytes(8), b"\xff" * len(good), b"\x91" * 5000]
    replies = rig.steps([{"x": x}] * (2 * len(bad)), [state for each in bad for state in (each, good)])
    assert {(reply.error.code, reply.state) for reply in replies[::2]} == {("state_lost", None)}
    assert_results(replies[1::2], [2 * x] * len(bad))


def test_a_model_without_state_ignores_it(tmp_path):
    rig, x = StreamRig(load(mlp(), tmp_path)), normal(1, 8)
    reply = rig.step({"": x}, b"anything")
    assert (rig.info.stateful, reply.roles) == (False, [""])
    assert_same(reply.outputs["y"], bare(mlp())({"x": x})["y"])


def test_a_request_of_no_rows_leaves_no_state(tmp_path):
    reply = StreamRig(load(lstm(), tmp_path, state=LSTM)).step({"x": normal(0, 2, 3)})
    assert (reply.outputs["y"].shape, reply.state) == ((0, 2, 4), None)


FED_BY = "(float[N,2] x, float[N,2] s) => (float[N,2] y, %s t) { y = Add(x, s) t = %s }"
NEVER_RUNS = "(float[N,2] x, float[N,K] s) => (float[N,2] y, float[N,K] t) { y = MatMul(s, w) t = Neg(s) }"
TEXT = "(string[N,2] x, string[N,2] s) => (string[N,2] y, string[N,2] t) { y = Identity(x) t = Identity(s) }"
REFUSED = [
    (
        lstm(),
        {"state": {"h_0": "hn"}},
        'state names "h_0", which is no input of the model; did you mean "h0"?',
    ),
    (lstm(), {"state": {"h0": "h_n"}}, 'which is no output of the model; did you mean "hn"?'),
    (lstm(), {"state": {"hn": "h0"}}, 'write "h0" = "hn"'),
    (lstm(), {"state": {"h0": "hn", "c0": "hn"}}, 'feeds output "hn" to 2 inputs'),
    (lstm(), {"context": {"xx": 1}}, 'context names "xx"'),
    (lstm(), {"constants": {"xx": 1}}, 'constants names "xx"'),
    (lstm(), {"state": LSTM, "context": {"h0": 1}}, 'input "h0" is in both state and context'),
    (lstm(), {"state": LSTM, "constants": {"h0": 1}}, 'input "h0" is in both state and constants'),
    (lstm(), {"state": {"x": "y"}}, 'is float32 [N,T,3], but output "y" is float32 [N,T,4]'),
    (lstm(), {"state": LSTM, "padding": PaddingConfig()}, "remove the padding table"),
    (lstm(), {"context": {"x": 3}}, "leaves no room for a request; make it less than 3"),
    (mlp(), {"state": {"x": "y"}}, "state takes every output"),
    (summing("float"), {"context": {"x": 1}}, "no last axis"),
    (parse(TEXT), {"state": SUM}, "state must be numbers"),
    (parse(TEXT), {"context": {"x": 1}}, "context must be numbers"),
    (parse(FED_BY % ("int64[N,2]", "Cast<to=7>(y)")), {"state": SUM}, "int64"),
    (
        parse(FED_BY % ("float[N,K]", "Compress<axis=1>(y, keep)"), keep=[True, False]),
        {"state": SUM},
        "came as float32 [1,1]",
    ),
    (parse(NEVER_RUNS, w=normal(5, 2)), {"state": SUM}, "no trial input runs with its free axes at 0 or 1"),
]


@pytest.mark.parametrize(("graph", "config", "text"), REFUSED, ids=[text for _, _, text in REFUSED])
def test_tables_that_do_not_fit_are_refused(graph, config, text, tmp_path):
    with pytest.raises(SetupError) as refusal:
        load(graph, tmp_path, **config)
    assert text in str(refusal.value)
