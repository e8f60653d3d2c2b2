"""A stand-in for NVIDIA's driver library, with the calls, constants and statuses of cuda.h."""

import ctypes

from inferlane_worker.devices import nvidia

ABSENT = "libcuda.so.1: cannot open shared object file: No such file or directory"
P100, V100 = ("Tesla P100", 6, 0), ("Tesla V100", 7, 0)
T4, H100, RTX5090 = ("Tesla T4", 7, 5), ("NVIDIA H100", 9, 0), ("GeForce RTX 5090", 12, 0)

_NOT_INITIALIZED, _STUB, _NO_DEVICE = 3, 34, 100
_NAMES = {_NO_DEVICE: b"CUDA_ERROR_NO_DEVICE", 803: b"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"}
# A handle need not equal the GPU's number.
_FIRST_HANDLE = 40


class DriverLibrary:
    """`version` is as the driver gives it: 12040 for CUDA 12.4. With 0, this is the toolkit's stub."""

    def __init__(self, version, *gpus, status=0):
        self.version, self.gpus, self.started = version, gpus, False
        self.status = status or (0 if gpus else _NO_DEVICE)

    def cuDriverGetVersion(self, result):
        result[0] = self.version
        return 0 if self.version else _STUB

    def cuInit(self, flags):
        self.started = not self.status
        return self.status

    def cuDeviceGetCount(self, result):
        result[0] = len(self.gpus)
        return 0 if self.started else _NOT_INITIALIZED

    def cuDeviceGet(self, result, index):
        result[0] = _FIRST_HANDLE + index
        return 0

    def cuDeviceGetName(self, result, size, handle):
        result.value = self.gpus[handle - _FIRST_HANDLE][0].encode()
        return 0

    def cuDeviceGetAttribute(self, result, attribute, handle):
        result[0] = self.gpus[handle - _FIRST_HANDLE][{75: 1, 76: 2}[attribute]]
        return 0

    def cuGetErrorName(self, status, result):
        result[0] = _NAMES.get(status)
        return 0 if status in _NAMES else 1


def use_driver(monkeypatch, library):
    """Have this process load `library` as the driver, or find no driver if it is None."""
    real = ctypes.CDLL

    def load(name, *arguments, **options):
        if name != nvidia.LIBRARY:
            return real(name, *arguments, **options)
        if library is None:
            raise OSError(ABSENT)
        return library

    monkeypatch.setattr(ctypes, "CDLL", load)
