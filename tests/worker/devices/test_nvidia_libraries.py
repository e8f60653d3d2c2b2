"""A GPU provider that does not start, with stand-ins for the loader, the driver and onnxruntime-gpu."""

import ctypes
import sys
from pathlib import Path
from unittest.mock import Mock

import onnxruntime
import pytest

from inferlane_worker.devices import runtimes
from inferlane_worker.devices.names import CPU, CUDA, TENSORRT, parse_devices
from inferlane_worker.devices.providers import DeviceError, providers_for
from inferlane_worker.devices.session import check_device
from tests.support.nvidia_driver import ABSENT, H100, V100, DriverLibrary, use_driver

WORKING = DriverLibrary(13000, H100)
CUDA_FAILURE = "CUDA failure 2: out of memory ; GPU=0 ; hostname=a ; file=/src/provider.cc ; line=67"


def not_found(library):
    return f"{library}: cannot open shared object file: No such file or directory"


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def load_library(path):
    """A stand-in library's file holds the message with which it fails to load."""
    if message := Path(path).read_text():
        raise OSError(message)


@pytest.fixture
def gpu_build(tmp_path, monkeypatch):
    """Makes onnxruntime look like a CUDA 13 build in this runtime's folder, or in the environment."""
    monkeypatch.setenv(runtimes.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0", raising=False)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Please follow"), raising=False)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "InferenceSession", Mock(side_effect=RuntimeError(CUDA_FAILURE)))
    monkeypatch.setattr(ctypes, "CDLL", load_library)

    def use(runtime, failure="", driver=WORKING):
        site = runtimes.folder(runtime) if runtime else tmp_path / "site-packages"
        for kind in ("cuda", "tensorrt"):
            put(site / f"onnxruntime/capi/libonnxruntime_providers_{kind}.so", failure)
        monkeypatch.setattr(onnxruntime, "__file__", str(site / "onnxruntime/__init__.py"))
        use_driver(monkeypatch, driver)
        return site

    return use


def start(text):
    [device] = parse_devices(text)
    check_device(device, providers_for(device, {}, 1))


def refusal(text):
    with pytest.raises(DeviceError) as caught:
        start(text)
    return str(caught.value)


@pytest.mark.parametrize(
    ("device", "runtime", "failure", "fix"),
    [
        ("cuda:0", "cuda", ABSENT, "install NVIDIA driver 580 or later"),
        ("cuda:0", None, ABSENT, "install NVIDIA driver 580 or later"),
        ("cuda:0", "cuda", not_found("libcudnn.so.9"), "delete the incomplete runtime"),
        ("cuda:0", "tensorrt", not_found("libcudnn.so.9"), "holds libcudnn.so.9 to LD_LIBRARY_PATH"),
        ("cuda:0", None, not_found("libcudnn.so.9"), "run `inferlane install-runtime cuda`"),
        ("cuda:0", "cuda", "libstdc++.so.6: version `GLIBCXX_3.4.30' not found", "another version"),
        ("tensorrt:0", "cuda", not_found("libnvinfer.so.10"), "run `inferlane install-runtime tensorrt`"),
        ("tensorrt:0", "tensorrt", not_found("libnvinfer.so.10"), "holds libnvinfer.so.10 to"),
    ],
)
def test_the_loaders_message_is_shown_with_a_fix_that_fits(device, runtime, failure, fix, gpu_build, capsys):
    gpu_build(runtime, failure)
    error = refusal(device)
    assert f"is not available: {failure}; " in error and fix in error
    assert ("install-runtime" in error) == ("install-runtime" in fix)
    assert capsys.readouterr().out == ""


def test_a_missing_driver_is_named_before_a_large_install(gpu_build):
    gpu_build("cuda", not_found("libnvinfer.so.10"), None)
    assert "but first install NVIDIA's driver" in refusal("tensorrt:0")


def test_an_installed_library_that_does_not_load_is_not_called_missing(gpu_build):
    site = gpu_build("tensorrt", not_found("libnvinfer.so.10"))
    put(site / "tensorrt_libs/libnvinfer.so.10", "libc.so.6: version `GLIBC_2.28' not found")
    assert "GLIBC_2.28" in refusal("tensorrt:0")


@pytest.mark.parametrize("failure", ["", "provider.so: undefined symbol: Provider_GetHost"])
@pytest.mark.parametrize(
    ("device", "driver", "cause", "fix"),
    [
        ("cuda:0", None, ABSENT, "install NVIDIA driver 580"),
        ("cuda:0", DriverLibrary(13000), "CUDA_ERROR_NO_DEVICE", "nvidia-smi"),
        ("cuda:1", WORKING, "the last GPU that the driver lists is cuda:0", "choose another"),
        ("cuda:0", DriverLibrary(12040, H100), "CUDA 12.4", "; upgrade to driver 580 or later, or replace"),
        ("cuda:0", DriverLibrary(11080, H100), "CUDA 11.8", "; upgrade to driver 580 or later"),
        ("cuda:0", DriverLibrary(13000, V100), "Tesla V100", "; replace the runtime with its CUDA 12 build"),
        ("cuda:0", WORKING, "CUDA failure 2: out of memory; check", "check the provider's options"),
    ],
)
def test_when_the_libraries_load_the_driver_gives_the_cause(device, driver, cause, fix, failure, gpu_build):
    gpu_build("cuda", failure, driver)
    error = refusal(device)
    assert cause in error and fix in error and "install-runtime" not in error


@pytest.mark.parametrize(
    ("imported", "fix"), [("cuda", "with a build that has it"), ("openvino", "its own worker")]
)
def test_an_installed_runtime_is_not_advised_when_the_provider_is_absent(
    imported, fix, gpu_build, monkeypatch
):
    gpu_build("cuda")
    gpu_build(imported)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    assert refusal("cuda:0").endswith(fix)


def test_tensorrt_is_loaded_before_its_provider_starts(gpu_build, monkeypatch):
    site = gpu_build("tensorrt")
    put(site / "tensorrt_libs/__init__.py")
    monkeypatch.syspath_prepend(site)
    loaded = []

    def create(*_, providers, **__):
        loaded.append(sys.modules.pop("tensorrt_libs", None) is not None)
        return Mock(get_providers=lambda: [name for name, _ in providers])

    monkeypatch.setattr(onnxruntime, "InferenceSession", create)
    start("cuda:0")
    start("tensorrt:0")
    assert loaded == [False, True]


def test_each_nvidia_runtime_stands_in_for_the_other_only_when_that_is_absent(gpu_build):
    tensorrt = gpu_build("tensorrt")
    assert [runtimes.serving(kind) for kind in ("cuda", "tensorrt", "openvino")] == [tensorrt, tensorrt, None]
    cuda = gpu_build("cuda")
    assert [runtimes.serving(kind) for kind in ("cuda", "tensorrt")] == [cuda, tensorrt]
