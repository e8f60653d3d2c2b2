"""A model runs on the device that was asked for, with the threads that there is room for."""

import os
import sys

import psutil
import pytest

from inferlane_worker.devices.names import usable_cpus
from tests.support.graphs import mlp, save
from tests.support.models import affine, assert_answers, assert_outputs, configure, rows
from tests.support.rig import request, run_affine
from tests.support.rigged_command import LAG
from tests.support.service import ANY_ADDRESSES, COMMAND, refusal, serve

# No machine has it, whichever runtime is installed.
ABSENT_GPU = "cuda:999"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")


def test_a_missing_device_stops_the_start_with_the_cause_and_the_fix(tmp_path):
    error = refusal("serve", save(mlp(), tmp_path), *ANY_ADDRESSES, "--device", ABSENT_GPU)
    assert f'device "{ABSENT_GPU}" is not available' in error
    assert "inferlane install-runtime cuda" in error


@linux_only
def test_a_cpu_that_the_process_may_not_use_stops_the_start(tmp_path):
    assert "may not use CPU 8000" in refusal(
        "serve", save(mlp(), tmp_path), *ANY_ADDRESSES, "--device", "cpu:8000"
    )


@linux_only
def test_each_device_gets_a_worker_that_is_pinned_or_falls_back_as_listed(tmp_path, run_mlp):
    cpu, (x,) = max(os.sched_getaffinity(0)), rows(1)
    served = {
        "mlp": (mlp(), {"devices": [f"cpu:{cpu}", [ABSENT_GPU, "cpu"]]}),
        "pinned": (affine(), {"devices": [f"cpu:{cpu}"]}),
    }
    with serve(configure(tmp_path, served), workers=None) as service, service.client() as client:
        workers = {worker["device"]: worker for worker in client.status()["workers"]}
        assert {device: set(worker["providers"]) for device, worker in workers.items()} == {
            f"cpu:{cpu}": {"mlp", "pinned"},
            "cpu": {"mlp"},
        }
        pinned = psutil.Process(workers[f"cpu:{cpu}"]["pid"])
        assert pinned.cpu_affinity() == [cpu]
        # The thread that only waits for `serve` to end is older than the pinning.
        assert sum(os.sched_getaffinity(thread.id) != {cpu} for thread in pinned.threads()) <= 1
        assert service.metric("inferlane_workers", model="mlp", device="cpu") == 1
        assert service.metric("inferlane_model_workers", model="mlp", provider="CPUExecutionProvider") == 2
        assert_outputs(client.infer("mlp", x), run_mlp({"x": x}))


def test_a_faster_worker_gets_more_work(rig):
    with (
        rig.serve({"puppet": (affine(), {"max_batch": 1})}, workers=2) as service,
        service.client() as client,
    ):
        slow, fast = service.worker_pids()
        inputs = [request(LAG, slow) for _ in range(300)]
        assert_answers(client.map("puppet", inputs), run_affine, inputs)
        answered = {worker["pid"]: worker["answered"] for worker in client.status()["workers"]}
    assert answered[fast] > 2 * answered[slow]


@linux_only
def test_two_cpus_get_two_compute_threads_in_all(tmp_path):
    """Any library's pool grows with the CPUs, so each worker must look like one that has a single CPU."""
    if usable_cpus() < 2:
        pytest.skip("needs two CPUs")
    model, threads = save(mlp(), tmp_path), []
    for count in (1, 2):
        cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:count]))
        with serve(model, workers=None, command=["taskset", "-c", cpus, *COMMAND]) as service:
            workers = service.status()["workers"]
            assert [worker["threads"] for worker in workers] == [1] * count
            threads += [psutil.Process(worker["pid"]).num_threads() for worker in workers]
    assert len(set(threads)) == 1
