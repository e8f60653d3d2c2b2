"""Loads the libraries of the CUDA and TensorRT providers, and says why such a provider did not start.

NVIDIA's wheels are not on the library path. The loader reuses a library that is already in the process, so
loading each one by its path lets the provider find it by name.

When a provider's library does not load, onnxruntime only logs the loader's message and goes on without the
provider. Loading that library again here gives the same message.
"""

import contextlib
import ctypes
import importlib
import io
import re
from pathlib import Path

import onnxruntime

from inferlane_worker.devices import builds, runtimes
from inferlane_worker.devices.names import Device
from inferlane_worker.devices.nvidia import LIBRARY, Driver, NoDriverError, driver_first, find_driver
from inferlane_worker.devices.providers import DeviceError

KINDS = ("cuda", "tensorrt")

_NOT_FOUND = re.compile(r"([\w.+-]+): cannot open shared object file")
# What onnxruntime appends to a failed CUDA call: the host name and a place in its own source.
_CALL_SITE = re.compile(r" ; GPU=-?\d+ ; hostname=.*")
_TENSORRT_LIBRARIES = ("libnvinfer", "libnvonnxparser")
# Only onnxruntime supplies this symbol, so its absence says nothing about the provider.
_HOST_SYMBOL = "Provider_GetHost"


def preload(device: Device) -> None:
    if hasattr(onnxruntime, "preload_dlls"):
        # It prints its own advice for a missing library, which does not apply to a runtime's folder.
        with contextlib.redirect_stdout(io.StringIO()):
            onnxruntime.preload_dlls()
    if device.kind == "tensorrt":
        # NVIDIA's package loads its libraries when imported. Without it, the system's TensorRT is used.
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorrt_libs")


def start_error(device: Device, reported: str) -> DeviceError:
    """The error for a provider that did not start. `reported` is what onnxruntime raised."""
    if message := _provider_load_failure(device):
        return DeviceError(device, message, _library_fix(device, message))
    try:
        driver = find_driver()
    except NoDriverError as error:
        return DeviceError(device, str(error), _driver_fix())
    return DeviceError(device, *_driver_trouble(device, driver, _CALL_SITE.sub("", reported)))


def _site() -> Path:
    """The folder that holds the onnxruntime in use, and the NVIDIA wheels that were installed with it."""
    return Path(onnxruntime.__file__).parents[1]


def _built_for() -> int | None:
    """The major release of CUDA that the onnxruntime in use links."""
    major = str(getattr(onnxruntime, "cuda_version", "")).partition(".")[0]
    return int(major) if major.isdecimal() else None


def _load_failure(library: Path) -> str | None:
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        return None if _HOST_SYMBOL in str(error) else str(error)
    return None


def _provider_load_failure(device: Device) -> str | None:
    library = _site() / "onnxruntime" / "capi" / f"libonnxruntime_providers_{device.kind}.so"
    message = _load_failure(library) if library.exists() else None
    # A library that is installed but failed to preload looks missing. Its own failure is the cause.
    if message and (missing := _NOT_FOUND.match(message)):
        for folder in (*_site().glob("nvidia/*/lib"), _site() / "tensorrt_libs"):
            if (folder / missing[1]).exists():
                return _load_failure(folder / missing[1]) or message
    return message


def _library_fix(device: Device, message: str) -> str:
    missing = found[1] if (found := _NOT_FOUND.match(message)) else None
    if missing == LIBRARY:
        return _driver_fix()
    if missing is None:
        fix = "check LD_LIBRARY_PATH for another version of that library"
    else:
        fix = f"add the folder that holds {missing} to LD_LIBRARY_PATH"
    lacks_tensorrt = missing is not None and missing.startswith(_TENSORRT_LIBRARIES)
    in_runtime = _site() == runtimes.serving(device.kind)
    if not runtimes.installed(device.kind) and (lacks_tensorrt or not in_runtime):
        return f"run `inferlane install-runtime {device.kind}`, or {fix}{driver_first()}"
    return f"{fix}, or delete the incomplete runtime in {_site()}" if in_runtime else fix


def _driver_fix() -> str:
    oldest = builds.DRIVERS.get(_built_for() or 0)
    driver = f"NVIDIA driver {oldest} or later" if oldest else "the NVIDIA driver"
    return f"install {driver}, or in a container, pass the GPU in (`docker run --gpus all`)"


def _driver_trouble(device: Device, driver: Driver, reported: str) -> tuple[str, str]:
    """The cause and the fix, when the provider's libraries and the driver all load."""
    found = f"this machine has {builds.describe(driver)}"
    if not driver.gpus:
        return found, "check that `nvidia-smi` lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it"
    if int(device.which or 0) >= len(driver.gpus):
        last = f"{device.kind}:{len(driver.gpus) - 1}"
        return (
            f"the last GPU that the driver lists is {last}",
            "choose another, or check CUDA_VISIBLE_DEVICES",
        )
    built = _built_for() or 0
    fitting = builds.fitting_cuda(device.kind, driver)
    fixes = []
    if built > driver.cuda[0]:
        fixes.append(f"upgrade to driver {builds.DRIVERS.get(built, f'for CUDA {built}')} or later")
    if fitting is not None and fitting < built:
        fixes.append(f"replace the runtime with its CUDA {fitting} build (`--cuda {fitting}`)")
    if fixes:
        return f"{reported}; the runtime is built for CUDA {built}, and {found}", ", or ".join(fixes)
    return reported, "check the provider's options, and that `nvidia-smi` shows free memory on this GPU"
