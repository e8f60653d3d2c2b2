"""Maps a device to onnxruntime's providers and their options."""

from collections.abc import Mapping

import onnxruntime

from inferlane_schemas.errors import SetupError, choices, quoted
from inferlane_worker import runtimes
from inferlane_worker.devices import CPU, CUDA, OPENVINO, TENSORRT, Device, short_name

Providers = list[tuple[str, dict[str, str]]]
Configured = Mapping[str, Mapping[str, str | int | bool]]

# Exhaustive search stalls on every new shape, and doubling the arena leaves no room for a second model.
_CUDA_DEFAULTS = {"cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}
_HINTS = {
    "cuda": "check that `nvidia-smi` lists this GPU, and run `inferlane install-runtime cuda`",
    "tensorrt": "check that `nvidia-smi` lists this GPU and that TensorRT is on the library path",
    "openvino": "check that this device and its driver are present; openvino:CPU needs none",
}


class DeviceError(SetupError):
    """The device cannot be used, whatever the model."""

    def __init__(self, device: Device, cause: str, fix: str | None = None) -> None:
        fix = fix or _HINTS.get(device.kind, "check the device's driver and the provider's options")
        super().__init__(f"device {quoted(device.label)} is not available: {cause}; {fix}")


def providers_for(device: Device, configured: Configured, threads: int) -> Providers:
    """The device's provider first, then those that take the nodes it leaves."""
    known = {short_name(name): name for name in (*onnxruntime.get_all_providers(), CUDA, TENSORRT, OPENVINO)}
    for key in configured:
        if short_name(key) not in known:
            raise SetupError(f"provider_options names no provider {quoted(key)}; {choices(key, known)}")
    if device.kind not in known:
        raise SetupError(f"there is no device {quoted(device.label)}; {choices(device.kind, known)}")
    provider = known[device.kind]
    if provider not in onnxruntime.get_available_providers():
        raise _missing(device, provider)
    names = [provider, *([CUDA] if provider == TENSORRT else []), *([] if provider == CPU else [CPU])]
    chosen = [(name, _options(name, device, configured, threads)) for name in names]
    chosen[0][1].update(device.options)
    return chosen


def _missing(device: Device, provider: str) -> DeviceError:
    cause = f"onnxruntime {onnxruntime.__version__} has no {provider}"
    if device.runtime is None:
        return DeviceError(device, cause, "install a build of onnxruntime that has it")
    if runtimes.installed(device.runtime):
        return DeviceError(device, cause, "a process holds one runtime, so give this device its own worker")
    package = runtimes.PACKAGES[device.runtime].partition("[")[0]
    return DeviceError(
        device, cause, f"run `inferlane install-runtime {device.runtime}` to install {package}"
    )


def _options(provider: str, device: Device, configured: Configured, threads: int) -> dict[str, str]:
    options = dict(_CUDA_DEFAULTS) if provider == CUDA else {}
    if provider == OPENVINO:
        options["device_type"] = device.which.upper() or "CPU"
        if device.on_host:
            options["num_of_threads"] = str(threads)
    elif provider != CPU and device.which:
        options["device_id"] = device.which
    for key, table in configured.items():
        if short_name(key) == short_name(provider):
            options.update({name: _text(provider, value) for name, value in table.items()})
    return options


def _text(provider: str, value: str | int | bool) -> str:
    """Each provider parses booleans in its own way."""
    if not isinstance(value, bool) or provider == TENSORRT:
        return str(value)
    return str(value).lower() if provider == OPENVINO else str(int(value))
