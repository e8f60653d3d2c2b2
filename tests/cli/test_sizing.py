import os
from pathlib import Path

import pytest

from inferlane_cli.sizing import plan_workers
from inferlane_schemas.config import ModelConfig


def on(*devices):
    return ModelConfig(path=Path("model.onnx"), devices=list(devices))


@pytest.mark.parametrize(
    ("cpus", "workers", "threads"),
    [(1, None, [1]), (2, None, [1, 1]), (10, None, [3, 3, 2, 2]), (8, 1, [8]), (2, 3, [1, 1, 1])],
)
def test_workers_share_out_the_cpus(cpus, workers, threads):
    plans = plan_workers({"a": on()}, [], workers, cpus)
    assert [plan.threads for plan in plans] == threads
    assert len({plan.name for plan in plans}) == len(plans)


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
    assert [(p.device, p.threads) for p in plan_workers({"a": on(*devices)}, [], None, 8)] == expected


def test_models_on_one_device_share_its_worker():
    plans = plan_workers({"a": on("cuda:0"), "b": on("cuda:0", "cpu"), "c": on()}, [], None, 4)
    assert {plan.device: list(plan.models) for plan in plans} == {"cuda:0": ["a", "b"], "cpu": ["b", "c"]}


def test_devices_on_the_command_line_replace_the_models_own_and_workers_count_for_each():
    plans = plan_workers({"a": on("cpu")}, ["cuda:0", "cuda:1"], 2, 4)
    assert [plan.device for plan in plans] == ["cuda:0", "cuda:0", "cuda:1", "cuda:1"]


def test_a_fallback_list_is_one_worker():
    assert [p.device for p in plan_workers({"a": on(["cuda:0", "cpu"])}, [], None, 4)] == ["cuda:0|cpu"]
