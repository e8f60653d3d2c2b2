"""TensorRT builds its engine at load, once, for every shape that it will be sent. A stand-in plays it."""

import numpy as np
import pytest

from inferlane_schemas.arrays.values import pack_values
from inferlane_schemas.config.tables import ImageConfig, ModelConfig, PaddingConfig
from inferlane_schemas.errors import SetupError
from inferlane_worker.devices.names import CPU, CUDA, TENSORRT
from inferlane_worker.loading.load import load_model
from tests.support.gpus import Gpus
from tests.support.graphs import assert_same, bare, image_model, load, mlp, normal
from tests.support.models import requantised, tokens
from tests.support.text_models import MAX_TOKENS, embedding_of, text_folder
from tests.support.worker_jobs import JobRig


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Gpus(monkeypatch)


def served(graph, folder, options=None, **config):
    return JobRig(load(graph, folder, "tensorrt:0", provider_options={"tensorrt": options or {}}, **config))


def check(rig, graph, *feeds):
    for feed, answer in zip(feeds, rig.answers(*map(pack_values, feeds)), strict=True):
        assert_same(answer["y"], bare(graph)(feed)["y"])


def refusal(rig, **feed):
    [failure] = rig.answers(pack_values(feed))
    assert failure.code == "invalid_input"
    return failure.message


def test_any_number_of_rows_runs_on_the_one_engine_built_at_load(gpus, tmp_path):
    rig = served(mlp(), tmp_path)
    assert (gpus.events, gpus.options[0]["trt_profile_max_shapes"]) == (["build"], "x:32x8")
    check(rig, mlp(), *({"x": normal(rows, 8, seed=rows)} for rows in (1, 7, 100, 0)))
    assert gpus.events == ["build"] and rig.replica.batched


@pytest.mark.parametrize("config", [{"max_batch": 1}, {"max_batch": 2}, {"batch_sizes": [2, 48]}])
def test_the_profile_follows_the_batching_table(gpus, tmp_path, config):
    rig = served(mlp(), tmp_path, **config)
    check(rig, mlp(), {"x": normal(100, 8)})
    assert gpus.events == ["build"] and rig.replica.batched


def test_an_engine_is_cached_by_default_and_new_weights_get_their_own(gpus, tmp_path):
    for graph in (mlp(), mlp(), mlp(seed=1)):
        served(graph, tmp_path)
    assert gpus.events == ["build"] * 2
    assert len(list((tmp_path / "cache/inferlane/tensorrt").glob("*.lock"))) == 2
    served(mlp(), tmp_path, {"trt_engine_cache_enable": False})
    assert gpus.events == ["build"] * 3


def test_a_cache_that_cannot_be_made_is_noted(gpus, tmp_path):
    (tmp_path / "cache").touch()
    [note] = served(mlp(), tmp_path).replica.info().notes
    assert "its engine is built at each start" in note


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"image_sizes": [(300, 320), (400, 310)]}, None),
        ({}, {"trt_profile_min_shapes": "x:1x3x300x310", "trt_profile_max_shapes": "x:4x3x400x320"}),
    ],
)
def test_images_run_at_the_sizes_given_and_at_no_others(gpus, tmp_path, config, options):
    rig = served(image_model(), tmp_path, options, **config)
    check(rig, image_model(), {"x": normal(5, 3, 300, 320)}, {"x": normal(1, 3, 400, 310)})
    assert "got 401" in refusal(rig, x=normal(1, 3, 401, 310))
    assert gpus.events == ["build"] and rig.replica.batched


def test_the_size_that_frames_are_prepared_at_is_enough(gpus, tmp_path):
    rig = served(image_model(), tmp_path, images={"x": ImageConfig(width=40, height=30)})
    check(rig, image_model(), {"x": normal(2, 3, 30, 40)})
    assert "takes 30 to 30 on axis 2, got 40" in refusal(rig, x=normal(1, 3, 40, 40))


def test_padding_buckets_bound_the_length(gpus, tmp_path):
    rig = served(tokens(), tmp_path, padding=PaddingConfig(buckets=[8, 24]))
    feeds = [{"ids": np.ones((1, n), np.int64), "mask": np.ones((1, n), np.float32)} for n in (1, 9, 24, 25)]
    check(rig, tokens(), *feeds[:3])
    assert "takes 1 to 24 on axis 1, got 25" in refusal(rig, **feeds[3])
    assert gpus.events == ["build"]


def test_a_text_model_needs_no_table(gpus, tmp_path):
    config = ModelConfig(text_folder(tmp_path) / "onnx" / "model.onnx")
    texts = ["a", "b " * (MAX_TOKENS - 2)]
    [answer] = JobRig(load_model("m", config, "tensorrt:0", 1)).answers(pack_values({"text": texts}))
    np.testing.assert_allclose(answer["embedding"], [embedding_of(text) for text in texts], atol=1e-5)
    assert gpus.events == ["build"]


def test_an_unbatched_model_refuses_more_rows_than_its_profile(gpus, tmp_path):
    rig = served(requantised(), tmp_path)
    check(rig, requantised(), {"x": normal(32, 3)})
    assert "takes 1 to 32 on axis 0, got 33" in refusal(rig, x=normal(33, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, 'trt_profile_max_shapes = "x:32x3xSIZExSIZE"'),
        ({"trt_profile_max_shapes": "x:8x3x64"}, 'must give input "x" 4 sizes'),
        ({"trt_profile_max_shapes": "x=8,3,64,64"}, "give each input once"),
        ({"trt_profile_max_shapes": "x:8x3x9x9", "trt_profile_min_shapes": "x:1x3x10x9"}, "in rising order"),
        ({"trt_profile_max_shapes": "x:8x3x9x9", "trt_profile_min_shapes": "x:2x3x9x9"}, "must have 1 to 8"),
    ],
)
def test_a_profile_that_cannot_be_known_stops_the_load(gpus, tmp_path, options, message):
    with pytest.raises(SetupError, match=message):
        served(image_model(), tmp_path, options)
    assert not gpus.events


def test_a_free_axis_inside_a_fixed_model_must_be_named(gpus, tmp_path):
    gpus.inner, gpus.placed = {"found"}, [TENSORRT, CUDA, TENSORRT]
    with pytest.raises(SetupError, match="add those tensors to trt_profile_min_shapes"):
        served(mlp(rows=1), tmp_path)
    sizes = {"min": 1, "opt": 4, "max": 9}
    rig = served(mlp(rows=1), tmp_path, {f"trt_profile_{k}_shapes": f"found:{n}" for k, n in sizes.items()})
    [note] = rig.replica.info().notes
    assert gpus.events == ["build"] and "in several parts" in note


def test_a_model_that_it_leaves_whole_to_cuda_is_refused(gpus, tmp_path):
    gpus.placed = [CUDA, CPU]
    with pytest.raises(SetupError, match="runs none of its operators; put it on cuda"):
        served(mlp(), tmp_path, precision="bf16")


def test_a_cache_may_be_moved_and_a_broken_engine_is_named(gpus, tmp_path):
    served(mlp(), tmp_path)
    moved = (tmp_path / "cache/inferlane/tensorrt").rename(tmp_path / "moved")
    served(mlp(), tmp_path, {"trt_engine_cache_path": str(moved)})
    assert gpus.events == ["build"]
    (engine := min(moved.iterdir())).write_text("cut short")
    with pytest.raises(SetupError, match=f"; delete {engine}"):
        served(mlp(), tmp_path, {"trt_engine_cache_path": str(moved)})


def test_a_freed_axis_is_tried_even_with_small_batches(gpus, tmp_path):
    rig = served(mlp(rows=1), tmp_path, free_batch_axis=True, max_batch=2, check_outputs=False)
    check(rig, mlp(), {"x": normal(5, 8)})
    assert gpus.events == ["build"]
