"""`inferlane optimize`. Speeds are made up, except in one test that does not depend on them."""

import json
import math
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from PIL import Image

from inferlane_cli.commands._shared.bf16_advice import bf16_advice
from inferlane_cli.commands.optimize import judging, samples, search
from inferlane_cli.commands.optimize.graphs import for_quantizing
from inferlane_cli.commands.optimize.judging import Tolerance, compare
from inferlane_cli.commands.optimize.precisions import Tried
from inferlane_cli.commands.optimize.rounding import compensated
from inferlane_cli.commands.optimize.samples import Sample, divide, read_samples
from inferlane_cli.commands.optimize.stem import fold_stems
from inferlane_schemas.config.load import load_sources
from inferlane_schemas.config.tables import ImageConfig
from inferlane_schemas.errors import SetupError
from tests.support.graphs import assert_same, bare, load, mlp, normal, parse, save
from tests.support.service import cli
from tests.support.tuning import error_of, invoke


def cnn(rows="N", opset=17):
    nodes = """a = Conv<pads = [1,1,1,1]>(x, w, b) r = Relu(a) c = Conv<dilations = [2,2]>(r, v) s = Relu(c)
        p = GlobalAveragePool(s) f = Flatten(p) y = Gemm<transB = 1>(f, u)"""
    weights = {"w": normal(8, 3, 3, 3), "b": normal(8), "v": normal(8, 8, 3, 3), "u": normal(5, 8)}
    return parse(f"(float[{rows},3,8,8] x) => (float[{rows},5] y) {{ {nodes} }}", opset, **weights)


def wide():
    text = "(float[N,130] x) => (float[N,6] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, v) }"
    return parse(text, w=normal(130, 128) / 12, v=normal(128, 6, seed=1) / 12)


@pytest.fixture(autouse=True)
def speeds(monkeypatch, tmp_path):
    """Each candidate's speed-up, by name."""
    table = {"int8": 2.0}
    monkeypatch.setattr(
        judging, "execution_seconds", lambda model, _: 1 / table.get(model.config.path.stem, 1)
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INFERLANE_RUNTIMES", str(tmp_path / "no runtimes"))
    np.save("images.npy", normal(60, 3, 8, 8, seed=1))
    np.save("rows.npy", normal(90, 130, seed=2))
    return table


def optimize(*arguments):
    done = invoke("optimize", *arguments, "--json")
    assert done.stdout, repr(done.exception)
    report = json.loads(done.stdout)
    assert done.exit_code == (0 if report["chosen"] else 1)
    return report | {"candidates": {candidate["name"]: candidate for candidate in report["candidates"]}}


def error_between(original, written, x):
    a, b = (bare(path)({"x": x})["y"] for path in (original, written))
    return np.linalg.norm(a - b) / np.linalg.norm(a)


@pytest.mark.parametrize(("rows", "opset", "external"), [("N", 17, False), (4, 11, True)])
def test_the_fastest_is_written_beside_the_untouched_original(tmp_path, rows, opset, external):
    path = save(cnn(rows, opset), tmp_path, save_as_external_data=external)
    before = path.read_bytes()
    report = optimize(path, "--samples", "images.npy", "--max-error", 0.1)
    written = tmp_path / "model.optimized.onnx"
    assert (report["chosen"], report["output"], path.read_bytes()) == ("int8", str(written), before)
    assert (report["calibration_samples"], report["evaluation_samples"]) == (20, 40)
    assert report["candidates"]["graph"]["rejected"] == "not 10% faster"
    assert 0 < error_between(path, written, normal(4, 3, 8, 8, seed=9)) < 0.1
    onnx.checker.check_model(written)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    assert load(onnx.load(written, load_external_data=False), elsewhere).verdict.batched
    assert "is never replaced" in error_of("optimize", path, "--samples", "images.npy")


def test_nothing_is_written_beyond_the_tolerance_and_the_advice_works(tmp_path):
    command = ["optimize", save(cnn(), tmp_path), "--samples", "images.npy", "--output", "new.onnx"]
    done = invoke(*command, "--max-error", 0.00001)
    assert done.exit_code == 1 and not (tmp_path / "new.onnx").exists()
    verdict, _, flags = done.stdout.splitlines()[-1].partition("; int8 would with ")
    assert verdict == "no candidate qualifies, so nothing was written"
    assert "wrote new.onnx: int8, 2.00 times as fast" in invoke(*command, *flags.split()).stdout


@pytest.mark.parametrize(
    ("batching", "chosen"), [("auto", "int8-products"), ("on", "int8-products"), ("off", "int8-dynamic")]
)
def test_a_candidate_that_mixes_rows_is_only_for_unbatched_models(tmp_path, speeds, batching, chosen):
    speeds.update({"int8-products": 3, "int8-dynamic": 4})
    save(wide(), tmp_path)
    (tmp_path / "service.toml").write_text(f'models.m = {{ path = "model.onnx", batching = "{batching}" }}')
    report = optimize("service.toml", "--samples", "rows.npy", "--max-error", 0.2)
    assert report["chosen"] == chosen and not report["candidates"]["int8-dynamic"]["batched"]
    if batching != "off":
        assert report["candidates"]["int8-dynamic"]["rejected"].startswith("not safe to batch")


def test_a_tie_goes_to_the_closer_outputs(tmp_path, speeds):
    speeds.update({"int8": 2.05, "int8-blocks": 2})
    path = save(wide(), tmp_path)
    report = optimize(path, "--samples", "rows.npy", "--min-agreement", 0.5)
    assert report["chosen"] == "int8-blocks", report
    assert 0 < error_between(path, report["output"], normal(9, 130, seed=9)) < 0.03


def test_a_model_with_nothing_to_gain_in_a_real_process(tmp_path):
    path = save(parse("(float[N,130] x) => (float[N,130] y) { y = Relu(x) }"), tmp_path)
    done = cli("optimize", path, "--samples", "rows.npy", "--json")
    [candidate] = json.loads(done.stdout)["candidates"]
    assert (candidate["name"], candidate["errors"], done.stderr) == ("graph", {"y": 0}, "")
    assert (done.returncode == 0) == (tmp_path / "model.optimized.onnx").exists()


def test_images_are_prepared_as_the_configuration_says(tmp_path):
    for level in range(8):
        Image.new("RGB", (20, 30), (level, 100, 200)).save(f"{level}.png")
    model = load(cnn(), tmp_path, images={"x": ImageConfig(color="bgr", mean=100.0, std=2.0)})
    feeds = np.concatenate([sample.feed["x"] for sample in read_samples(model, ["*.png"])])
    assert feeds.shape == (8, 3, 8, 8)
    np.testing.assert_allclose(feeds[:, :, 0, 0], [[50, 0, level / 2 - 50] for level in range(8)])


def test_too_many_samples_are_drawn_from_evenly(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_MOST", 30)
    np.save("sorted.npy", np.arange(1000, dtype=np.float32).repeat(8).reshape(-1, 8))
    drawn = {sample.feed["x"][0, 0] for sample in read_samples(load(mlp(), tmp_path), ["sorted.npy"])}
    assert len(drawn) == 30 and {value // 250 for value in drawn} == {0, 1, 2, 3}


def test_no_file_is_both_calibrated_on_and_judged_by():
    frames = [Sample(f"{clip}#{n}", clip, {}) for clip in "abcdef" for n in range(10)]
    calibrating, judged = ({sample.file for sample in part} for part in divide(frames))
    assert (len(calibrating), len(judged), calibrating & judged) == (2, 4, set())


@pytest.mark.parametrize(
    ("content", "flags", "advice"),
    [
        (normal(7, 8), [], "holds 7, and at least 8 are needed"),
        (normal(9, 7), [], "make axis 1 of size 8"),
        (np.zeros((9, 8)), [], "convert with astype"),
        (np.full((9, 8), np.nan, np.float32), [], "bad.npy#0: it holds NaN"),
        (normal(9, 8), ["--samples", "absent.npy"], "absent.npy: "),
        (normal(9, 8), ["--output", "model.onnx"], "is never replaced"),
        (normal(9, 8), ["--output", "absent/new.onnx"], "a folder that you may write to"),
        (normal(9, 8), ["--model", "modle"], 'did you mean "model"'),
    ],
)
def test_mistakes(tmp_path, content, flags, advice):
    np.save("bad.npy", content)
    assert advice in error_of("optimize", save(mlp(), tmp_path), "--samples", "bad.npy", *flags)
    assert [path.name for path in tmp_path.glob("*.onnx")] == ["model.onnx"]


def test_mistaken_models(tmp_path):
    assert "does not exist" in error_of("optimize", "absent/m.onnx", "--samples", "rows.npy")
    (tmp_path / "two.toml").write_text('models.a.path = "a.onnx"\nmodels.b.path = "b.onnx"')
    assert "name one with --model" in error_of("optimize", "two.toml", "--samples", "rows.npy")
    path = save(parse("(float[N,130] x) => (float[N,1] y) { y = MatMul(x, w) }", w=normal(130, 1)), tmp_path)
    assert "no class scores" in error_of("optimize", path, "--samples", "rows.npy", "--min-agreement", 0.9)


def test_agreement_stands_in_for_the_error_of_scores_and_labels_only():
    def outputs(scores, box):
        return [{"label": np.argmax(scores, 1), "y": np.float32(scores), "box": np.float32([box])}]

    original = outputs([[3, 0], [0, 4]], 10)
    moved = compare(original, outputs([[3, 0], [3, 0]], 10))
    assert (moved.errors, moved.agreement) == ({"label": 0.5, "y": 1, "box": 0}, 0.5)
    assert Tolerance(None, 0.5).fault(moved) is None
    assert Tolerance(None, 0.6).fault(moved) == "agreement is under 0.6"
    assert Tolerance(0.9, 0.5).fault(moved) == 'the error of "y" is over 0.9'
    assert '"box"' in Tolerance(None, 0.5).fault(compare(original, outputs([[3, 0], [0, 4]], 11)))
    broken = compare(original, outputs([[np.nan, 0], [0, 4]], 10))
    assert (broken.error, broken.agreement) == (math.inf, 0.5)


def test_compensated_rounding_beats_the_nearest_integers_on_new_inputs():
    inputs = normal(4000, 6) @ normal(6, 600, seed=1) + 0.1 * normal(4000, 600, seed=2)
    weights = normal(16, 600, seed=3) * 30
    ours, nearest = (
        np.linalg.norm(inputs[3000:] @ (weights - rounded).T)
        for rounded in (compensated(weights, inputs[:3000], 127), np.rint(weights))
    )
    assert ours < nearest / 2


@pytest.mark.parametrize(
    ("size", "kernel", "pads", "folds"),
    [
        ("12,16", (7, 7), "3,3,3,3", True),
        ("12,16", (6, 5), "2,1,2,2", True),
        ("12,16", (5, 5), "0,0,0,0", True),
        ("13,16", (7, 7), "3,3,3,3", False),
        ("H,W", (7, 7), "3,3,3,3", False),
    ],
)
def test_folding_the_first_convolution_changes_no_output(tmp_path, size, kernel, pads, folds):
    node = f"y = Conv<strides = [2,2], pads = [{pads}]>(x, w)"
    text = f"(float[N,3,{size}] x) => (float[N,4,P,Q] y) {{ {node} }}"
    original = parse(text, w=normal(4, 3, *kernel))
    fold_stems(folded := for_quantizing(original, tmp_path))
    assert (folded.graph.node[0].op_type == "SpaceToDepth") == folds
    feed = {"x": normal(2, 3, 12 if folds else 13, 16)}
    assert_same(bare(folded)(feed)["y"], bare(original)(feed)["y"])


def test_help_loads_none_of_their_libraries():
    code = "import sys, inferlane_cli.main; print({'numpy', 'onnx', 'onnxruntime'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_precision_that_qualifies_is_printed_as_a_table_that_loads(tmp_path, monkeypatch, speeds):
    def run(precision, feeds, timed):
        if precision == "fp16":
            raise SetupError('model "model": it cannot')
        outputs = [{"y": bare(wide())(feed)["y"] * 1.01} for feed in feeds]
        return Tried(outputs, 2.5, None, {"devices": ["openvino:CPU"], "precision": precision})

    monkeypatch.setattr(search, "on_device", lambda *_: nullcontext(SimpleNamespace(run=run)))
    speeds.clear()
    arguments = ("optimize", save(wide(), tmp_path), "--samples", "rows.npy", "--device", "openvino:CPU")
    done = invoke(*arguments)
    assert done.exit_code == 0 and "does not run: it cannot" in done.stdout
    (tmp_path / "pasted.toml").write_text(done.stdout[done.stdout.index("[models.") :])
    model = load_sources([tmp_path / "pasted.toml"]).models["model"]
    assert (model.precision, model.devices) == ("bf16", ["openvino:CPU"])
    strict = invoke(*arguments, "--max-error", 0.005)
    assert strict.exit_code == 1 and "bf16 would with --max-error 0.01" in strict.stdout
    assert not list(tmp_path.glob("*.optimized.onnx"))


@pytest.mark.parametrize(("flags", "named"), [("avx2 avx512_bf16 amx_bf16", "AMX"), ("avx512f", None)])
def test_bf16_is_advised_only_for_a_cpu_that_has_it(tmp_path, flags, named):
    (tmp_path / "cpuinfo").write_text(f"flags\t: fpu {flags}\n")
    advice = bf16_advice("try it", tmp_path / "cpuinfo")
    assert advice.startswith(f"this CPU has {named},") if named else advice is None
