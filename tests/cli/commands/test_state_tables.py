"""`check`, `bench` and `optimize` on models with state, or with rows on other axes."""

import tomllib

import numpy as np
import pytest

from inferlane_cli.commands.check.pairing import suggested_state
from inferlane_cli.commands.optimize.samples import read_samples, with_rows
from inferlane_schemas.wire.model_info import Port
from tests.support.graphs import load, lstm, mlp, normal, parse, save
from tests.support.service import cli, output, refusal

STATE = 'state = { h0 = "hn", c0 = "cn" }'


def configured(graph, folder, *lines):
    path = folder / "inferlane.toml"
    path.write_text("\n".join(["[models.net]", f'path = "{save(graph, folder).name}"', *lines]))
    return path


def ports(*names, dtype="float32", shape=("N", 4)):
    return [Port(name, dtype, shape) for name in names]


@pytest.mark.parametrize(
    "table",
    [
        {"state": "stateN"},
        {"h0": "hn", "c0": "cn"},
        {"h": "h_n", "c_0": "c_n"},
        {"c_in": "c_out", "h_in": "h_out"},
        {"r1i": "r1o", "r2i": "r2o"},
        {"past_key_values.0.key": "present.0.key", "past_key_values.1.key": "present.1.key"},
        {"past_0": "present_0", "past_1": "present_1"},
        {"past": "present"},
        {"cached_len_0": "new_cached_len_0", "cached_len_1": "new_cached_len_1"},
        {"input_state": "output_state"},
    ],
    ids=str,
)
def test_names_that_pair_up_are_suggested(table):
    assert suggested_state(ports("input", *table), ports("output", *reversed(table.values()))) == table


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        (ports("x"), ports("y")),
        (ports("state"), ports("stateN")),
        (ports("input_0", "input_1"), ports("output_0", "output_1", "output_2")),
        (ports("image_in", "mask"), ports("image_out", "score")),
        (ports("x", "mask"), ports("y", "mask")),
        (ports("x", "h0"), ports("y", "hn", dtype="float16")),
        (ports("x", "h0"), ports("y", "hn", shape=("N", 5))),
    ],
)
def test_a_plain_model_gets_no_suggestion(inputs, outputs):
    assert suggested_state(inputs, outputs) == {}


def test_check_suggests_a_table_that_it_then_accepts(tmp_path):
    first, plain = output("check", save(lstm(), tmp_path, "net"), save(mlp(), tmp_path, "mlp")).split(
        "\nmlp,"
    )
    assert "h0: float32 [2,N,4], rows on axis 1" in first and "[models.net]" in first and "state" not in plain
    suggestion = first.splitlines()[-1]
    assert tomllib.loads(suggestion) == tomllib.loads(STATE)
    shown = output("check", configured(lstm(), tmp_path, suggestion))
    assert "  state   h0: float32 [2,N,4], rows on axis 1, from output hn\n" in shown
    assert "pair up" not in shown and "input   h0" not in shown


def test_check_suggests_the_context_that_silero_needs_until_it_is_there(tmp_path):
    graph = parse(
        """(float[N,T] input, float[2,N,4] state, int64 sr) => (float[N,T] output, float[2,N,4] stateN) {
        output = Relu(input) stateN = Relu(state) }"""
    )
    lines = [line for line in output("check", save(graph, tmp_path, "net")).splitlines() if " = {" in line]
    tables = {"state": {"state": "stateN"}, "context": {"input": 64}, "constants": {"sr": 16000}}
    assert tomllib.loads("\n".join(lines)) == tables
    assert lines[1] in output("check", configured(graph, tmp_path, lines[0], lines[2]))
    assert "Silero" not in output("check", configured(graph, tmp_path, *lines))


def test_check_shows_context_and_constants(tmp_path):
    graph = parse("(float[N,6] x, float gain) => (float[N,6] y) { y = Mul(x, gain) }")
    shown = output("check", configured(graph, tmp_path, "context = { x = 2 }", "constants = { gain = 0.5 }"))
    assert shown.splitlines()[1:5] == [
        "  input   x: float32 [N,4]",
        "  output  y: float32 [N,6]",
        "  context x: the stream's last 2 values go in front",
        "  const   gain: 0.5",
    ]


def test_check_refuses_a_table_that_does_not_fit(tmp_path):
    done = cli("check", configured(lstm(), tmp_path, 'state = { h0 = "h_n" }'))
    assert done.returncode == 1 and 'did you mean "hn"?' in done.stderr


@pytest.mark.parametrize("table", [STATE, ""])
def test_bench_makes_up_one_row_on_each_inputs_own_axis(table, tmp_path):
    config = configured(lstm(2, sequence_first=True), tmp_path, table)
    report = output("bench", config, "--seconds", "0.01", "--workers", "1")
    assert "x float32 [16,1,3]" in report and ("h0 float32 [2,1,4]" in report) == (not table)


def test_optimize_refuses_a_model_with_state_and_says_what_to_give(tmp_path):
    np.save(tmp_path / "x.npy", normal(20, 2, 3))
    text = refusal("optimize", configured(lstm(), tmp_path, STATE), "--samples", tmp_path / "x.npy")
    assert "model.onnx itself, with samples that hold every input" in text


def test_optimize_takes_each_file_whole_where_rows_are_not_first(tmp_path):
    model, state = load(lstm(sequence_first=True), tmp_path), normal(2, 1, 4)
    for seed in range(8):
        np.savez(tmp_path / f"{seed}.npz", x=normal(5, 1, 3, seed=seed), h0=state, c0=state)
    samples = read_samples(model, [str(tmp_path / "*.npz")])
    assert len(samples) == 8
    assert [array.shape for array in model.run(with_rows(model, samples[0].feed, 6))] == [
        (5, 6, 4),
        *[(2, 6, 4)] * 2,
    ]
