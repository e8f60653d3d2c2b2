import os
from pathlib import Path

import pytest

from inferlane_cli.supervisor.sizing import lone_worker_specs, worker_specs
from inferlane_schemas.config.tables import ModelConfig, NodeConfig
from inferlane_schemas.pipelines.graph import FunctionSpec


def on(*devices, **keys):
    return ModelConfig(path=Path("model.onnx"), devices=list(devices), **keys)


def function(**keys):
    return FunctionSpec(NodeConfig(function="steps:f", outputs=["y"], **keys), Path(), ["0"])


@pytest.mark.parametrize(
    ("cpus", "workers", "threads"),
    [(1, None, [1]), (2, None, [1, 1]), (10, None, [3, 3, 2, 2]), (8, 1, [8]), (2, 3, [1, 1, 1])],
)
def test_workers_share_out_the_cpus(cpus, workers, threads):
    specs = worker_specs({"a": on()}, [], workers, cpus)
    assert [spec.threads for spec in specs] == threads
    assert len({spec.name for spec in specs}) == len(specs)


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        (["cuda:0", "cuda:1"], [("cuda:0", 1), ("cuda:1", 1)]),
        (["cuda:0", "cuda:0"], [("cuda:0", 1), ("cuda:0", 1)]),
        (["cpu:0-2", "cpu"], [("cpu:0-2", 3), ("cpu", 5)]),
        (["cpu:0-3", "cpu:0-3"], [("cpu:0-3", 2), ("cpu:0-3", 2)]),
    ],
)
def test_each_device_named_gets_a_worker(devices, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert [(p.device, p.threads) for p in worker_specs({"a": on(*devices)}, [], None, 8)] == expected


def test_models_on_one_device_share_its_worker():
    specs = worker_specs({"a": on("cuda:0"), "b": on("cuda:0", "cpu"), "c": on()}, [], None, 4)
    assert {spec.device: list(spec.models) for spec in specs} == {"cuda:0": ["a", "b"], "cpu": ["b", "c"]}


def test_devices_on_the_command_line_replace_the_models_own_and_workers_count_for_each():
    specs = worker_specs({"a": on("cpu")}, ["cuda:0", "cuda:1"], 2, 4)
    assert [spec.device for spec in specs] == ["cuda:0", "cuda:0", "cuda:1", "cuda:1"]


def test_a_fallback_list_is_one_worker():
    assert [p.device for p in worker_specs({"a": on(["cuda:0", "cpu"])}, [], None, 4)] == ["cuda:0|cpu"]


def test_a_model_with_workers_of_its_own_is_in_no_other():
    specs = worker_specs({"a": on(threads=3), "b": on(workers=1), "c": on(workers=2, threads=1)}, [], 2, 8)
    assert [spec.models for spec in specs] == [{"a": 3}, {"a": 3}, {"b": 8}, {"c": 1}, {"c": 1}]


def test_thirty_models_with_one_worker_each_are_in_memory_once_in_a_few_processes():
    models = {f"m{number}": on(workers=1) for number in range(30)}
    specs = worker_specs(models, [], None, 2)
    assert sorted(name for spec in specs for name in spec.models) == sorted(models)
    assert sorted(len(spec.models) for spec in specs) == [7, 7, 8, 8]


def test_an_edit_moves_no_other_model_and_renames_no_worker():
    models = {f"m{number}": on(workers=1) for number in range(6)}
    before = worker_specs(models, [], None, 2)
    del models["m0"], models["m2"]
    after = worker_specs({"shared": on(), "new": on(workers=1), **models}, [], None, 2, before)
    homes = [{name: spec.name for spec in specs for name in spec.models} for specs in (before, after)]
    assert all(homes[0][name] == homes[1][name] for name in models)
    assert len({spec.name for spec in after}) == len(after)


def test_each_function_has_processes_to_itself():
    served = {"a": on(), "p/f": function(), "p/g": function(workers=1)}
    expected = [("worker-0", None), ("worker-1", None), ("p/f-0", "p/f"), ("p/f-1", "p/f"), ("p/g-0", "p/g")]
    assert [(spec.name, spec.function) for spec in worker_specs(served, [], None, 2)] == expected
    lone = lone_worker_specs(served, "host", None, None, 2)
    assert [(spec.name, spec.models) for spec in lone] == [
        ("host", {"a": 2}),
        ("host/p/f", {}),
        ("host/p/g", {}),
    ]
