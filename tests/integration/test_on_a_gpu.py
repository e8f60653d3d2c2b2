"""A real device through real processes. `make test-gpu` runs these, which fail without the device."""

import os
import signal

import numpy as np
import pytest

from inferlane_worker.devices.names import parse_devices
from inferlane_worker.models.rounding import relative_error
from tests.support import real_models
from tests.support.graphs import bare, mlp, save
from tests.support.models import affine, assert_answers, configure, lookup, rows, write_config
from tests.support.pipeline_rig import pipeline
from tests.support.real_cases import MODELS, check_answers
from tests.support.service import ANY_ADDRESSES, cli, codes, refusal, serve, until

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]
DEVICE = os.environ.get("INFERLANE_TEST_DEVICE", "cuda:0")
[PARSED] = parse_devices(DEVICE)
# TensorRT must know these, and the other devices ignore them.
PROFILES = {
    "minilm": {"max": "input_ids:32x64,attention_mask:32x64,token_type_ids:32x64"},
    "ocr_det": {"min": "x:1x3x32x32", "max": "x:8x3x128x128"},
    "ocr_cls": {"min": "x:1x3x48x192", "max": "x:8x3x48x192"},
    "ocr_rec": {"min": "x:1x3x48x160", "max": "x:8x3x48x320"},
}


@pytest.fixture(scope="module")
def env():
    return real_models.runtime_environment(PARSED.runtime)


def real_model(name, folder, **keys):
    path = MODELS[name][0]()
    options = {f"trt_profile_{kind}_shapes": shapes for kind, shapes in PROFILES.get(name, {}).items()}
    table = {"path": path, "devices": [DEVICE], "provider_options": {"tensorrt": options}, **keys}
    return path, write_config(folder, models={path.stem: table})


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "minilm", "ocr_det", "ocr_cls", "ocr_rec"])
def test_a_real_model_gives_the_cpu_s_lone_answers(name, env, tmp_path):
    path, config = real_model(name, tmp_path)
    with serve(config, env=env) as service:
        check_answers(service, path, MODELS[name][1]())
        info = service.model(path.stem)["info"]
    assert info["batched"] and [each["device"] for each in info["accuracy"]] == [DEVICE]


@pytest.mark.parametrize("name", ["resnet18", "minilm"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_lower_precision_is_close_unless_the_device_lacks_it(name, precision, env, tmp_path):
    path, config = real_model(name, tmp_path, precision=precision)
    if f"cannot compute in {precision}" in (checked := cli("check", config, env=env, timeout=900)).stderr:
        pytest.skip(checked.stderr)
    feeds, alone = MODELS[name][1](), bare(path)
    with serve(config, env=env) as service, service.client() as client:
        for feed, result in zip(feeds, client.map(path.stem, feeds), strict=True):
            [want], [got] = alone(feed).values(), result.outputs.values()
            assert got.dtype == want.dtype and relative_error(want, got) < 0.05


def test_a_device_that_is_not_there_stops_the_start(env, tmp_path):
    absent = "openvino:GPU.9" if PARSED.kind == "openvino" else f"{PARSED.kind}:99"
    error = refusal("serve", save(mlp(), tmp_path), *ANY_ADDRESSES, "--device", absent, env=env)
    assert f'device "{absent}" is not available' in error


@pytest.fixture
def service(env, tmp_path):
    chained = pipeline({"a": {"model": "mlp"}, "b": {"model": "affine", "inputs": ["a"]}})
    config = configure(
        tmp_path, {"mlp": mlp(), "affine": affine(), "lookup": lookup()}, pipelines={"chained": chained}
    )
    with serve(config, "--device", DEVICE, env=env) as service:
        yield service


def chain_of(first):
    run_first, run_second = bare(first), bare(affine())
    return lambda feed: run_second({"x": run_first(feed)["y"]})


def test_a_reload_serves_the_new_weights_alone_and_in_a_chain(service, tmp_path):
    inputs, version = rows(50), service.model("mlp")["info"]["version"]
    with service.client() as client:
        assert_answers(client.map("chained", inputs), chain_of(mlp()), inputs)
        save(mlp(seed=1), tmp_path, "mlp")
        until(lambda: all(each["versions"]["mlp"] != version for each in service.status()["workers"]), 600)
        assert_answers(client.map("mlp", inputs), bare(mlp(seed=1)), inputs)
        before = service.status()["workers"][0]["answered"]
        assert_answers(client.map("chained", inputs), chain_of(mlp(seed=1)), inputs)
        assert service.status()["workers"][0]["answered"] - before == len(inputs)


@pytest.mark.parametrize("name", ["mlp", "chained"])
def test_a_killed_worker_loses_nothing(service, name):
    with service.client() as client:
        [pid], inputs = service.worker_pids(), rows(20_000)
        first = next(results := client.map(name, inputs))
        os.kill(pid, signal.SIGKILL)
        assert_answers([first, *results], bare(mlp()) if name == "mlp" else chain_of(mlp()), inputs)


def test_a_bad_index_fails_its_own_request_and_spoils_no_other(service):
    with service.client() as client:
        results = client.map("lookup", [np.array([index]) for index in (1, 99, 2)])
        assert codes(results) == ["ok", "model_failed", "ok"]
