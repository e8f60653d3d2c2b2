import json
import os
import subprocess
import sys
import zipfile
from unittest.mock import Mock

import onnxruntime
import pytest

from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.errors import SetupError
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.devices import runtimes
from inferlane_worker.devices.names import (
    CPU,
    CUDA,
    TENSORRT,
    is_cpu,
    parse_devices,
    pinned_cpus,
    usable_cpus,
)
from inferlane_worker.devices.precision import is_reduced
from inferlane_worker.devices.providers import providers_for
from inferlane_worker.devices.session import check_device, open_session
from inferlane_worker.loading.inspection import inspect_model
from tests.support.graphs import load, mlp, save

ALLOWED = sorted(os.sched_getaffinity(0))
without_cuda = pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="CUDA is installed")


def python(code, **environment):
    command = [
        sys.executable,
        "-c",
        f"import json, os, sys\nfrom inferlane_worker.devices.names import *\n{code}",
    ]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def test_devices_are_parsed():
    first, second, third = parse_devices(
        "cuda:1,gpu_mem_limit=5 | openvino:HETERO:GPU,CPU,precision=FP16|cpu:0-2,5"
    )
    assert (first.label, first.which, first.options) == ("cuda:1", "1", {"gpu_mem_limit": "5"})
    assert (second.which, second.options) == ("HETERO:GPU,CPU", {"precision": "FP16"})
    assert third.cpus == {0, 1, 2, 5}
    assert list(map(is_cpu, ["cpu", "CPUExecutionProvider", "openvino:CPU", "cuda:0|cpu"])) == [1, 1, 1, 0]


@pytest.mark.parametrize(
    "text", ["", "cpu:", "cpu:3-1", "cpu:a", "cpu:0-99999999", "cuda:x", "cuda:-1", "gpu", "cpu|"]
)
def test_a_malformed_device_is_refused(text):
    with pytest.raises(SetupError, match="device"):
        is_cpu(text)


def test_only_allowed_cpus_can_be_pinned():
    assert pinned_cpus("cpu") is None
    assert pinned_cpus(f"cpu:{ALLOWED[0]}") == {ALLOWED[0]}
    with pytest.raises(SetupError, match="may not use CPU 8000"):
        pinned_cpus("cpu:8000")


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("4:cpu,cpuacct:/host/x", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_usable_cpus_honours_quotas(group, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    for name, text in {
        "proc/self/cgroup": group,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path) == expected


def test_a_prepared_process_is_pinned_and_starts_no_blas_threads():
    report = python(
        f"""prepare_process("cpu:{ALLOWED[-1]}")
early = [name for name in ("numpy", "onnxruntime") if name in sys.modules]
import numpy
threads = len(os.listdir("/proc/self/task"))
print(json.dumps([early, list(os.sched_getaffinity(0)), usable_cpus(), threads]))"""
    )
    assert report == [[], [ALLOWED[-1]], 1, 1]


@without_cuda
@pytest.mark.parametrize(
    ("device", "message"),
    [
        (
            "cuda:0",
            "no CUDAExecutionProvider; run `inferlane install-runtime cuda` to install onnxruntime-gpu",
        ),
        ("tensorrt:0", "install-runtime tensorrt"),
        ("openvino:GPU", "install-runtime openvino"),
        ("cdua:0|cpu", 'did you mean "cuda"'),
        ("cuda:0|openvino:NPU", "cuda:0.*openvino:NPU"),
    ],
)
def test_a_missing_device_stops_the_load(device, message, tmp_path, monkeypatch):
    monkeypatch.setenv(runtimes.FOLDER_VARIABLE, str(tmp_path))
    with pytest.raises(SetupError, match=message):
        load(mlp(), tmp_path, device)


@without_cuda
def test_a_fallback_list_reports_the_device_in_use(tmp_path):
    model = load(mlp(), tmp_path, "cuda:0|cpu")
    assert (model.device, model.provider) == ("cpu", CPU)
    [note] = ModelReplica(model).info().notes
    assert note.startswith('it falls back to cpu, since device "cuda:0" is not available: ')


@without_cuda
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_listed_but_does_not_start_is_not_replaced_by_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    with pytest.raises(SetupError, match='device "cuda:0" is not available'):
        load(mlp(), tmp_path, "cuda:0")


def test_options_come_from_the_configuration_and_the_device(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    configured = {"tensorrt": {"trt_fp16_enable": True, "a": 1}, CUDA: {"use_tf32": False}}
    chosen = dict(providers_for(parse_devices("tensorrt:1,a=2")[0], configured, 1))
    assert list(chosen) == [TENSORRT, CUDA, CPU]
    assert chosen[TENSORRT] == {"device_id": "1", "trt_fp16_enable": "True", "a": "2"}
    assert chosen[CUDA].items() >= {"device_id": "1", "use_tf32": "0"}.items()
    with pytest.raises(SetupError, match='did you mean "cuda"'):
        providers_for(parse_devices("cpu")[0], {"cudda": {}}, 1)


@pytest.fixture
def gpu_providers(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    return lambda text, **configured: providers_for(parse_devices(text)[0], configured, 1)


@pytest.mark.parametrize(
    ("device", "configured", "tf32", "exact"),
    [
        ("cuda:0", {}, "0", True),
        ("tensorrt:0", {}, "0", True),
        ("tensorrt:0,use_tf32=0", {}, "0", True),
        ("cuda:0,use_tf32=1", {}, "1", False),
        ("cuda:0", {"cuda": {"use_tf32": True}}, "1", False),
        ("tensorrt:0,use_tf32=1", {}, "1", False),
        ("tensorrt:0", {"tensorrt": {"trt_fp16_enable": True}}, "0", False),
    ],
)
def test_cuda_uses_tf32_only_when_asked(device, configured, tf32, exact, gpu_providers):
    chosen = gpu_providers(device, **configured)
    assert dict(chosen)[CUDA]["use_tf32"] == tf32
    assert "use_tf32" not in dict(chosen).get(TENSORRT, {})
    assert is_reduced(chosen) != exact


@pytest.mark.parametrize(
    ("device", "override"),
    [
        ("tensorrt:0", "0"),
        ("openvino:GPU|tensorrt:0", "0"),
        ("tensorrt:0,use_tf32=1", None),
        ("cuda:0", None),
    ],
)
def test_a_tensorrt_process_turns_tf32_off_unless_asked(device, override, monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    code = f"prepare_process({device!r}); print(json.dumps(os.environ.get('NVIDIA_TF32_OVERRIDE')))"
    assert python(code) == override


def test_tensorrt_cannot_have_tf32_for_one_model(gpu_providers):
    with pytest.raises(SetupError, match='write the device as "tensorrt:0,use_tf32=1"'):
        gpu_providers("tensorrt:0", tensorrt={"use_tf32": True})


@pytest.mark.parametrize(
    ("device", "table", "start"),
    [
        ("tensorrt:0", {}, "inferlane_"),
        ("tensorrt:0", {"trt_engine_cache_enable": True, "trt_engine_cache_prefix": "mine"}, "mine_"),
        ("tensorrt:0,trt_engine_cache_prefix=flag", {"trt_engine_cache_enable": True}, "flag_"),
    ],
)
def test_no_two_engines_share_a_name_in_the_tensorrt_cache(
    device, table, start, gpu_providers, tmp_path, monkeypatch
):
    create = Mock(return_value=Mock(["disable_fallback", "get_providers"], get_providers=lambda: [TENSORRT]))
    monkeypatch.setattr(onnxruntime, "InferenceSession", create)
    monkeypatch.setattr(onnxruntime, "preload_dlls", Mock(), raising=False)
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    # With no path given, the cache is the working folder.
    monkeypatch.chdir(tmp_path)
    providers = gpu_providers(device, tensorrt=table)

    def passed():
        return dict(create.call_args.kwargs["providers"])[TENSORRT]["trt_engine_cache_prefix"]

    def prefix(graph, external=False, **settings):
        (tmp_path / "weights").unlink(missing_ok=True)
        path = save(graph, tmp_path, save_as_external_data=external, location="weights", size_threshold=0)
        source = inspect_model(ModelConfig(path=path, **settings)).source
        open_session(source, path, providers, 1, False)
        assert passed().startswith(start + source.version)
        return passed()

    check_device(parse_devices(device)[0], providers)
    names = [passed(), prefix(mlp(1)), prefix(mlp(1, seed=1)), prefix(mlp(1), free_batch_axis=True)]
    names += [prefix(mlp(1, seed), external=True) for seed in (2, 3)]
    assert prefix(mlp(1)) == names[1]
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    names.append(prefix(mlp(1)))
    assert len(set(names)) == len(names)


def test_a_runtime_is_installed_apart_and_used_only_by_its_devices(tmp_path, monkeypatch):
    monkeypatch.setenv(runtimes.FOLDER_VARIABLE, str(tmp_path / "runtimes"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with zipfile.ZipFile(wheel := tmp_path / "other-1-py3-none-any.whl", "w") as archive:
        archive.writestr("onnxruntime/__init__.py", "__version__ = 'other'")
        archive.writestr("other-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: other\nVersion: 1\n")
        archive.writestr("other-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("other-1.dist-info/RECORD", "")
    folder = runtimes.install("cuda", str(wheel))
    with pytest.raises(SetupError, match="gave no onnxruntime"):
        runtimes.install("cuda", str(tmp_path / "absent.whl"))
    assert list(folder.parent.iterdir()) == [folder]

    code = "prepare_process({!r}); import onnxruntime; print(json.dumps(onnxruntime.__version__))"
    assert python(code.format("tensorrt:0|cpu")) == "other"
    assert python(code.format("cpu")) == onnxruntime.__version__


def test_an_unknown_runtime_is_refused():
    with pytest.raises(SetupError, match='did you mean "openvino"'):
        runtimes.install("openvion")
