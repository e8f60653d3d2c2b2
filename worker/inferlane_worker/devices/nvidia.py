"""Asks NVIDIA's driver what it is and which GPUs it has. Imports neither numpy nor onnxruntime.

GPUs are numbered as `cuda:N` numbers them, so `CUDA_VISIBLE_DEVICES` applies. Asking starts the driver in
this process, and a child that is forked afterwards cannot use it.
"""

import ctypes
import sys
from dataclasses import dataclass

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

# From `CUdevice_attribute` in cuda.h.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class NoDriverError(Exception):
    """The driver's library does not load. The message is the loader's own."""


class _CallError(Exception):
    """A call to the driver failed. The message names the call and its status."""


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]


@dataclass(frozen=True)
class Driver:
    # The newest CUDA release that the driver supports, such as (12, 4).
    cuda: tuple[int, int]
    gpus: tuple[Gpu, ...]
    # Why there are no GPUs, if the driver gave a reason.
    fault: str | None = None


def find_driver() -> Driver:
    """Raises NoDriverError if there is none."""
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise NoDriverError(str(error)) from None
    version = 0
    try:
        # The version can be read even when the driver cannot start.
        version = _number(library, "cuDriverGetVersion")
        _call(library, "cuInit", 0)
        gpus = tuple(_gpu(library, index) for index in range(_number(library, "cuDeviceGetCount")))
    except _CallError as error:
        if not version:
            # The CUDA toolkit has a stub of the library, for linking, in which every call fails.
            raise NoDriverError(f"{LIBRARY}: {error}") from None
        return Driver(_release(version), (), str(error))
    return Driver(_release(version), gpus)


def driver_first() -> str:
    """What to add to the advice to install a runtime, which is of no use without a driver."""
    try:
        find_driver()
    except NoDriverError as error:
        return f", but first install NVIDIA's driver, or pass the GPU into the container ({error})"
    return ""


def compute_capability(index: int) -> tuple[int, int] | None:
    """The generation of GPU number `index`, such as (8, 0) for an A100. None if there is no such GPU."""
    try:
        gpus = find_driver().gpus
    except NoDriverError:
        return None
    return gpus[index].capability if 0 <= index < len(gpus) else None


def _release(version: int) -> tuple[int, int]:
    return version // 1000, version % 1000 // 10


def _gpu(library: ctypes.CDLL, index: int) -> Gpu:
    handle = _number(library, "cuDeviceGet", index)
    name = ctypes.create_string_buffer(256)
    _call(library, "cuDeviceGetName", name, len(name), handle)
    major = _number(library, "cuDeviceGetAttribute", _CAPABILITY_MAJOR, handle)
    minor = _number(library, "cuDeviceGetAttribute", _CAPABILITY_MINOR, handle)
    return Gpu(name.value.decode(errors="replace"), (major, minor))


def _number(library: ctypes.CDLL, function: str, *arguments: int) -> int:
    """Call a function that writes an integer through its first argument."""
    result = ctypes.c_int()
    _call(library, function, ctypes.pointer(result), *arguments)
    return result.value


def _call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    if status := getattr(library, function)(*arguments):
        name = ctypes.c_char_p()
        library.cuGetErrorName(status, ctypes.pointer(name))
        raise _CallError(f"{function} gave {name.value.decode() if name.value else f'error {status}'}")
